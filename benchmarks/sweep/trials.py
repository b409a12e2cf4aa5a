"""Which trials a seed stands for, and their figures."""

from __future__ import annotations

import copy
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Data

from ..measure import median_ms
from . import layers, periodic, reductions, sampling, search, selection
from .draws import Draw, Run, TooLarge, Trial

FAMILIES: dict[str, dict[str, Any]] = {}
for module in (search, periodic, sampling, reductions, selection, layers):
    FAMILIES |= module.FAMILIES


class Result(NamedTuple):
    key: str  # family/number
    workload: str
    ms: float
    peer: str  # or "floor"
    peer_ms: float
    is_right: bool

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ms


def keys(families: Sequence[str], each: int) -> Iterator[str]:
    return (f"{family}/{number}" for number in range(each) for family in families)


def drawn(
    key: str, seed: int, device: torch.device, real: Sequence[Tensor], sizes: tuple[int, int]
) -> tuple[str, Trial]:
    """A family's names take turns, in an order that the seed sets."""
    family, number = key.split("/")
    names = random.Random(seed).sample(sorted(FAMILIES[family]), len(FAMILIES[family]))
    name = names[int(number) % len(names)]
    for attempt in count():
        with suppress(TooLarge):
            draw = Draw(f"{seed}/{key}/{attempt}", device, real, sizes)
            trial = FAMILIES[family][name](name, draw)
            break
    words = (
        what if value is True else f"{what}={value}".replace("torch.", "")
        for what, value in draw.notes.items()
        if value
    )
    return f"{name} {' '.join(words)}", trial


def measure(
    key: str,
    workload: str,
    trial: Trial,
    device: torch.device,
    seconds: float,
    skipped: Sequence[str],
) -> Result:
    result = trial.run()
    is_right = trial.is_right(result)
    is_data = isinstance(result, Data)
    parts = tree_leaves([result.to_dict() if is_data else result, *trial.inputs])
    moved = sum(part.nbytes for part in parts if isinstance(part, Tensor))
    data = result if is_data else None
    del result, parts
    ms, times = median_ms(trial.run, device, seconds), {}
    for name, prepare in trial.peers.items():
        try:
            if name not in skipped and (run := prepare()):
                times[name] = _peer_ms(
                    partial(_as_transform, data, run) if is_data and name != "PyG" else run,
                    device,
                    seconds,
                    5 * ms,
                )
        except ImportError:
            pass
        except Exception as error:
            print(f"{name} failed on {key}: {error!r:.100}", file=sys.stderr)
    if not times:
        half = torch.ones(moved // 2, dtype=torch.uint8, device=device)
        times["floor"] = median_ms(half.clone, device, seconds)
    return Result(key, workload, ms, *min(times.items(), key=lambda item: item[1]), is_right)


def _as_transform(data: Any, run: Run) -> None:
    """The least that a transform adds to a function: a shallow copy, which takes the result."""
    copy.copy(data).result = run()


def _peer_ms(run: Run, device: torch.device, seconds: float, hopeless_ms: float) -> float:
    """One that is slow and far behind is called just twice, since its first call may compile."""
    wait: Callable[[], Any] = torch.get_device_module(device).synchronize
    for _ in range(2):
        wait()
        start = time.perf_counter()
        run()
        wait()
    ms = 1e3 * (time.perf_counter() - start)
    return ms if ms > max(hopeless_ms, 20) else median_ms(run, device, seconds)
