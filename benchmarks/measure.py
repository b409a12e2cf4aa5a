"""The one timer, and the one check of an answer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SAMPLED_ROWS = 256


@dataclass
class Contender:
    """Only `run` is timed. `neighbours` turns its result into `[examples, size, k]` indices,
    each counted within its example."""

    run: Callable[[], Any]
    neighbours: Callable[[Any], Tensor]


def median_ms(run: Callable[[], Any], device: torch.device, seconds: float) -> float:
    """The wall time of a call and the wait for its device, over at least three calls."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: list[float] = []
    wait()
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


class Reference:
    """Float64 brute force on a seeded sample of the rows."""

    def __init__(self, points: Tensor, k: int) -> None:
        self.points = points.double()
        generator = torch.Generator().manual_seed(0)
        self.example, self.query = (
            torch.randint(size, (SAMPLED_ROWS,), generator=generator).to(points.device)
            for size in points.shape[:2]
        )
        self.expected = torch.stack(
            [
                (self.points[e] - self.points[e, q]).square().sum(1).topk(k, largest=False).values
                for e, q in zip(self.example.tolist(), self.query.tolist(), strict=True)
            ]
        )

    def share_right(self, neighbours: Tensor) -> float:
        """A row is right if its points are distinct and as near as the true ones, to rounding."""
        index = neighbours.to(self.points.device)[self.example, self.query].long()
        centres = self.points[self.example, self.query, None]
        found = (self.points[self.example[:, None], index] - centres).square().sum(2).sort().values
        as_near = torch.isclose(found, self.expected, rtol=2e-6, atol=0).all(1)
        distinct = (index.sort().values.diff() > 0).all(1)
        return float((as_near & distinct).double().mean())
