"""Which trials a seed stands for, and their figures."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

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

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ms


def keys(families: Sequence[str], each: int) -> Iterator[str]:
    return (f"{family}/{number}" for number in range(each) for family in families)


def drawn(
    key: str, seed: int, device: torch.device, real: Sequence[Tensor], most: int
) -> tuple[str, Trial]:
    """A family's names take turns, in an order that the seed sets."""
    family, number = key.split("/")
    names = random.Random(seed).sample(sorted(FAMILIES[family]), len(FAMILIES[family]))
    name = names[int(number) % len(names)]
    for attempt in count():
        with suppress(TooLarge):
            draw = Draw(f"{seed}/{key}/{attempt}", device, real, most)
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
    if not trial.is_right(result):
        raise AssertionError(f"{key} is wrong: {workload}")
    parts = result.to_dict() if hasattr(result, "to_dict") else result
    moved = sum(t.nbytes for t in tree_leaves([parts, *trial.inputs]) if isinstance(t, Tensor))
    del result, parts
    ms, times = median_ms(trial.run, device, seconds), {}
    for name, prepare in trial.peers.items():
        try:
            if name not in skipped and (run := prepare()):
                times[name] = _peer_ms(run, device, seconds, 5 * ms)
        except ImportError:
            pass
        except Exception as error:
            print(f"{name} failed on {key}: {error!r:.100}", file=sys.stderr)
    if not times:
        half = torch.ones(moved // 2, dtype=torch.uint8, device=device)
        times["floor"] = median_ms(half.clone, device, seconds)
    return Result(key, workload, ms, *min(times.items(), key=lambda item: item[1]))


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
