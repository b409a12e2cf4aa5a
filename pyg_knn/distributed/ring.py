"""The ranks of a process group, which pass tensors around in step and fail together.

Every exchange opens with a roll call. A rank that has raised answers the next one with its error,
so that the others raise too, and none is left waiting.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

FAILED = -1
SHARED_ERRORS = (TypeError, ValueError, IndexError, torch.OutOfMemoryError)


class Ring:
    """A context for one call, in which every rank must make the same exchanges."""

    def __init__(self, group: dist.ProcessGroup | None, points: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"'group' does not hold this process, of rank {dist.get_rank()}")
        self.gpu = points.device if isinstance(points, Tensor) and points.is_cuda else None
        self.is_in_step = True  # or else a collective has failed, or all ranks are raising

        backends = dist.get_backend_config(group)
        all_have_gpus = all(self._objects(self.gpu is not None))
        has_nccl, has_cpu = "nccl" in backends, "cpu:" in backends
        self.wire = torch.device("cpu")
        if not has_cpu or (has_nccl and all_have_gpus):
            self.wire = self.gpu or torch.device("cuda", torch.cuda.current_device())

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if error is None:
            self.roll_call()
        elif self.is_in_step and isinstance(error, Exception):
            self._numbers(FAILED)
            kind = next((kind for kind in SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
            self._objects((kind, f"on rank {self.rank}, {error}"))

    def roll_call(self, count: int = 0) -> list[int]:
        """Every rank's `count`."""
        counts = self._numbers(count)
        if FAILED in counts:
            kind, message = self._objects(None)[counts.index(FAILED)]
            self.is_in_step = False
            raise kind(message)
        return counts

    def gather(self, value: Any) -> list[Any]:
        self.roll_call()
        return self._objects(value)

    def shift(self, step: int, tensor: Tensor) -> Tensor:
        """Sends to the rank `step` ahead. Returns, flat, what the rank `step` behind has sent."""
        ahead, behind = (self.rank + step) % self.size, (self.rank - step) % self.size
        lengths = self.roll_call(tensor.numel())
        if not any(lengths):
            return tensor.flatten()
        sent = tensor.to(self.wire).contiguous().view(-1)
        received = sent.new_empty(lengths[behind])
        self.roll_call()  # those two may have run out of memory
        splits = (
            [lengths[behind] * (rank == behind) for rank in range(self.size)],
            [len(sent) * (rank == ahead) for rank in range(self.size)],
        )
        self._collective(dist.all_to_all_single, received, sent, *splits)
        return received.to(tensor.device)

    def _numbers(self, own: int) -> list[int]:
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self.wire)
        numbers[self.rank] = own
        self._collective(dist.all_reduce, numbers)
        return numbers.tolist()

    def _objects(self, own: Any) -> list[Any]:
        objects = [None] * self.size
        with torch.cuda.device(self.gpu) if self.gpu else nullcontext():
            self._collective(dist.all_gather_object, objects, own)
        return objects

    def _collective(self, function: Any, *arguments: Any) -> None:
        self.is_in_step = False
        function(*arguments, group=self.group)
        self.is_in_step = True
