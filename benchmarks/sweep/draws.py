"""Seeded random inputs, and what a trial on them consists of."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import workloads

Run = Callable[[], Any]

FLOATS = [torch.float32] * 5 + [torch.float16, torch.bfloat16, torch.float64]
DTYPES = [*FLOATS, *FLOATS, torch.uint8, torch.int16, torch.int32, torch.int64]


class TooLarge(Exception):
    """The draw would take too long or too much memory, and is to be made again."""


@dataclass
class Trial:
    run: Run
    is_right: Callable[[Any], bool]  # of what `run` returns
    # Each gets a peer's own layout ready, outside the timer. None is out of that peer's range.
    peers: Mapping[str, Callable[[], Run | None]] = field(default_factory=dict)
    inputs: Sequence[Tensor] = ()  # with the results, what must at least be moved


@dataclass
class Cloud:
    points: Tensor
    sizes: Tensor  # on the CPU
    batch: Tensor | None

    @property
    def ptr(self) -> Tensor:
        return torch.nn.functional.pad(self.sizes.cumsum(0), (1, 0)).to(self.points.device)

    def floats(self) -> Tensor:
        """In the type that distances are computed in."""
        is_wide = self.points.dtype in (torch.float64, torch.int32, torch.int64)
        return self.points.double() if is_wide else self.points.float()

    def in_order(self) -> Tensor:
        order = slice(None) if self.batch is None else self.batch.argsort(stable=True)
        return self.floats()[order]

    def examples(self) -> list[Tensor]:
        return list(self.in_order().split(self.sizes.tolist()))

    def padded(self, fill: float) -> Tensor:
        slots = torch.arange(int(self.sizes.max())) < self.sizes[:, None]
        points = self.in_order()
        padded = points.new_full((*slots.shape, points.size(1)), fill)
        padded[slots.to(points.device)] = points
        return padded

    def members(self, example: int) -> Tensor:
        if self.batch is None:
            return torch.arange(len(self.points), device=self.points.device)
        return (self.batch == example).nonzero()[:, 0]

    def example_of(self, row: int) -> int:
        return 0 if self.batch is None else int(self.batch[row])

    def collated(self, **others: Tensor) -> Any:
        from torch_geometric.data import Batch, Data

        clouds = [Data(pos=pos, **others) for pos in self.points.split(self.sizes.tolist())]
        return clouds[0] if self.batch is None else Batch.from_data_list(clouds)


class Draw(random.Random):
    """Notes what it has drawn, so that a workload describes itself."""

    def __init__(
        self, seed: str, device: torch.device, real: Sequence[Tensor], sizes: tuple[int, int]
    ) -> None:
        super().__init__(seed)
        self.device, self.real, (self.least, self.most) = device, real, sizes
        self.notes: dict[str, Any] = {}
        torch.manual_seed(self.getrandbits(32))

    def count(self, name: str, low: int, high: int) -> int:
        """Log-uniform."""
        self.notes[name] = round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))
        return self.notes[name]

    def size(self) -> int:
        """Of points or rows."""
        return self.count("n", self.least, self.most)

    def pick(self, name: str, options: Sequence[Any]) -> Any:
        self.notes[name] = self.choice(options)
        return self.notes[name]

    def limit(self, amount: float, cpu: float, cuda: float) -> None:
        if not self.fits(amount, cpu, cuda):
            raise TooLarge

    def fits(self, amount: float, cpu: float, cuda: float) -> bool:
        return amount <= (cuda if self.device.type == "cuda" else cpu)

    def sizes(self, total: int, groups: int, mixed: bool) -> Tensor:
        """Equal to within one, or log-normal over several orders of magnitude. None is zero."""
        weights = (2.5 * mixed * torch.randn(groups, dtype=torch.float64)).exp()
        ends = (weights.cumsum(0) / weights.sum() * (total - groups)).round().long()
        return ends.diff(prepend=ends.new_zeros(1)) + 1

    def values(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.limit(math.prod(shape), 2e7, 4e8)
        values = torch.randn(*shape, device=self.device)
        return (values if dtype.is_floating_point else (values.abs() * 20).clamp_max(255)).to(dtype)

    def cloud(
        self,
        dim: int | None = None,
        dtypes: Sequence[torch.dtype] = DTYPES,
        most_examples: int = 100_000,
        may_shuffle: bool = True,
    ) -> Cloud:
        size = self.size()
        dim = dim or (3 if self.random() < 0.5 else self.count("dim", 1, 1024))
        self.notes["dim"] = dim
        self.limit(size * dim, 1e7, 4e7)
        shapes = ["uniform", "gauss", "clusters", "features" if dim > 3 else "uniform"]
        shape = self.pick("shape", shapes + (dim == 3) * ["surface", "lidar", "real", "real"])
        if shape != "real":
            case = workloads.Case(shape, 1, size, dim, 0)
            points = torch.from_numpy(workloads.points(case, self.getrandbits(32))[0])
        elif self.real and size <= len(real := self.choice(self.real)):
            points = real[torch.randperm(len(real))[:size].sort().values]
        else:
            raise TooLarge
        points, dtype = points.to(self.device), self.pick("dtype", dtypes)
        if not dtype.is_floating_point:
            points = (points - points.min()) / (points.max() - points.min())
            points = points * min(torch.iinfo(dtype).max, 10**6)
        examples = self.count("examples", 1, min(size // 4, most_examples) * (self.random() < 0.7))
        sizes = self.sizes(size, examples, examples > 1 and self.pick("mixed", [False, True]))
        if may_shuffle and examples > 1:
            self.pick("shuffled", [False, False, False, True])
        return self.grouped(points.to(dtype), sizes)

    def grouped(self, points: Tensor, sizes: Tensor) -> Cloud:
        batch = torch.repeat_interleave(sizes.to(self.device))
        if self.notes.get("shuffled"):
            batch = batch[torch.randperm(len(batch), device=self.device)]
        return Cloud(points, sizes, batch if len(sizes) > 1 else None)

    def queries(self, cloud: Cloud) -> Cloud:
        """The points themselves, or far fewer or far more, among them or off to one side."""
        if self.random() < 0.25:
            return cloud
        size = len(cloud.points)
        wanted = self.count("queries", max(size // 3000, 1), min(size * 300, self.most))
        sizes = (cloud.sizes * wanted // size).clamp_min(1)
        self.notes["queries"] = int(sizes.sum())
        self.limit(int(sizes.sum()) * cloud.points.size(1), 1e7, 4e7)
        points = cloud.floats()
        chosen = points[torch.randint(size, (int(sizes.sum()),), device=self.device)]
        away = 0.05 * torch.randn_like(chosen) + self.pick("apart", [0, 0, 0, 3])
        chosen = chosen + away * points.std(0)
        if not cloud.points.is_floating_point():
            chosen = chosen.clamp(0, min(torch.iinfo(cloud.points.dtype).max, 10**9))
        return self.grouped(chosen.to(cloud.points.dtype), sizes)

    def with_backward(self, inputs: Sequence[Tensor]) -> Callable[[Run], Run]:
        """Gives what adds the backward pass to a call, in a third of the draws that have one."""
        if not inputs[0].is_floating_point() or not self.pick("backward", [False, False, True]):
            return lambda run: run
        for tensor in inputs:
            tensor.requires_grad_()

        def wrap(run: Run) -> Run:
            upstream = torch.randn_like(first(run()))

            def step() -> Any:
                result = run()
                torch.autograd.grad(first(result), inputs, upstream, allow_unused=True)
                return result

            return step

        return wrap


def first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def is_close(found: Tensor, truth: Tensor, slack: float = 1) -> bool:
    """To the precision of `found`, on the scale of the largest of `truth` that its type holds."""
    if not found.is_floating_point():
        return torch.equal(found, truth.to(found.dtype))
    found, truth, info = found.detach(), truth.detach(), torch.finfo(found.dtype)
    fits = truth.abs() < info.max / 2
    error, scale = (found - truth).abs().where(fits, 0), truth.abs().where(fits, 0).max()
    return bool(error.max() <= slack * max(4 * info.eps, 1e-4) * (scale + 1e-3))
