"""The one timer, and what every family of cases provides."""

from __future__ import annotations

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pyg_knn

from . import workloads
from .workloads import Case

SAMPLED_ROWS = 256

# Brute force is left out past this many pairs, where one call takes many seconds.
MOST_PAIRS = {"cpu": 3e9, "cuda": 2e10}


@dataclass
class Contender:
    """Only `run` is timed. `answer` turns its result into what the family's check takes."""

    run: Callable[[], Any]
    answer: Callable[[Any], Tensor]


# Takes what its family draws, and gets its own native layout ready outside the timer.
# Building an index is inside it. None where the case is out of the contender's range.
Entry = Callable[[Tensor, Case], Contender | None]


def draw_points(case: Case, seed: int, device: torch.device) -> Tensor:
    """`[examples, size, dim]`."""
    return torch.from_numpy(workloads.points(case, seed)).to(device)


def draw_normal(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


@dataclass
class Family:
    ours: dict[str, Entry]  # the lead is that of the first
    peers: dict[str, list[Entry]]  # by device type; each is named after the module it needs
    # Gives the function that tells what share of an answer is right.
    check: Callable[[Tensor, Case], Callable[[Tensor], float]]
    draw: Callable[[Case, int, torch.device], Tensor] = draw_points


def median_ms(run: Callable[[], Any], device: torch.device, seconds: float) -> float:
    """The wall time of a call and the wait for its device, over at least three calls."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: list[float] = []
    spent = 0.0
    wait()
    while len(times) < 3 or spent < seconds:
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return 1e3 * statistics.median(times)


def watch_memory(device: torch.device) -> Callable[[], int]:
    """Gives the function that tells by how many bytes the peak has passed the present use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would hide what is taken
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


def sampled_rows(points: Tensor) -> list[list[int]]:
    """Seeded pairs of an example and a point of it."""
    generator = torch.Generator().manual_seed(0)
    columns = [torch.randint(n, (SAMPLED_ROWS,), generator=generator) for n in points.shape[:2]]
    return torch.stack(columns, 1).tolist()


def ragged(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The points, their batch vector and their ptr."""
    examples, size, _ = points.shape
    ptr = torch.arange(examples + 1, device=points.device) * size
    return points.flatten(0, 1), pyg_knn.ptr_to_batch(ptr), ptr


def collated(points: Tensor, **others: Tensor) -> Any:
    from torch_geometric.data import Batch, Data

    return Batch.from_data_list([Data(pos=cloud, **others) for cloud in points])


def too_many_pairs(points: Tensor) -> bool:
    return len(points) * points.size(1) ** 2 > MOST_PAIRS[points.device.type]
