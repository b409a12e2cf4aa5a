"""One rank's part of a cloud, and which queries and points need to meet."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pyg_knn.distributed.ring import Ring
from pyg_knn.ops import checks
from pyg_knn.ops.distance import as_rows

# The most values in a chunk of queries: their coordinates, and the slots for their answers.
CHUNK_VALUES = {"cpu": 2**22, "cuda": 2**26}


class Shard:
    """Checks `x`, and that all ranks have the same `arguments` and number of coordinates."""

    def __init__(self, ring: Ring, x: Any, **arguments: Any) -> None:
        checks.check_points("x", checks.as_tensor("x", x))
        checks.check_size("x", len(x))
        points = as_rows(x.detach())
        own = (len(points), points.size(1), points.dtype, bounds(points).tolist(), arguments)
        sizes, dims, dtypes, self.boxes, all_arguments = zip(*ring.gather(own), strict=True)
        for name in arguments:
            _check_agreed(f"'{name}'", {rank: of[name] for rank, of in enumerate(all_arguments)})

        # An empty shard may have any width and type.
        filled = [rank for rank, size in enumerate(sizes) if size] or [0]
        _check_agreed("the number of coordinates of 'x'", {rank: dims[rank] for rank in filled})
        is_double = any(dtypes[rank] == torch.float64 for rank in filled)
        points = points.to(torch.float64 if is_double else torch.float32)
        points = points.reshape(len(points), dims[filled[0]]).contiguous()
        self.points = points if points.size(1) else points.new_zeros(len(points), 1)
        self.ring, self.starts = ring, [0, *accumulate(sizes)]
        self.start, self.total = self.starts[ring.rank], self.starts[-1]

    def chunk_size(self, slots: int) -> int:
        values = CHUNK_VALUES["cuda" if self.points.is_cuda else "cpu"]
        return max(1, values // (self.points.size(1) + slots))

    def errands(self, limits: Tensor, slots: int) -> Iterator[tuple[int, int, Tensor]]:
        """For each other rank in turn: its step, its rank and chunks of the rows that reach it.

        `limits` are squared distances, and are read anew for each rank. All ranks get the same
        number of chunks, so some are empty.
        """
        size = self.chunk_size(slots)
        for step in range(1, self.ring.size):
            peer = (self.ring.rank + step) % self.ring.size
            rows = within(self.points, self.points.new_tensor(self.boxes[peer]), limits)
            if len(rows) > size:
                # A chunk is then a slab, and its search needs only a slab of the other shard.
                axis = int(bounds(self.points[rows[:: len(rows) // 1024 + 1]]).diff(dim=0).argmax())
                rows = rows[self.points[rows, axis].argsort()]
            for chunk in range(max(self.ring.roll_call(-(-len(rows) // size)))):
                yield step, peer, rows[chunk * size : (chunk + 1) * size]

    def send(self, step: int, rows: Tensor) -> Tensor:
        """Sends these points, and returns those of the rank `step` behind."""
        return self.ring.shift(step, self.points[rows]).view(-1, self.points.size(1))

    def near(self, queries: Tensor, limits: Tensor) -> Tensor:
        """Rows that include all within a squared distance of `limits` from `queries`."""
        box = bounds(queries)
        return within(self.points, box, limits.max()) if len(queries) else box.new_zeros(0).long()


def bounds(points: Tensor) -> Tensor:
    """The low and high corners of the finite points, or no corners if there are none."""
    if points.numel() == 0:
        return points.new_zeros(2 if len(points) else 0, 1)
    box = torch.stack(points.aminmax(dim=0))
    return box if box.isfinite().all() else bounds(points[points.isfinite().all(1)])


def within(points: Tensor, box: Tensor, limits: Tensor) -> Tensor:
    """The rows, ascending, whose squared distance to something in `box` may be `limits` or less."""
    if len(box) == 0:
        return points.new_zeros(0, dtype=torch.int64)
    # The margins cover any order of summation, overflow, and squares that are flushed to zero.
    dim, info = points.size(1), torch.finfo(points.dtype)
    gaps = points.clamp(*box).sub_(points).mul_(max(0, 1 - (dim + 4) * info.eps))
    return (gaps.square_().sum(1).sub_(dim * info.tiny) <= limits).nonzero()[:, 0]


def _check_agreed(what: str, by_rank: dict[int, Any]) -> None:
    (first, expected), *others = by_rank.items()
    for rank, value in others:
        if value != expected:
            raise ValueError(f"{what} is {expected} on rank {first}, but {value} on rank {rank}")
