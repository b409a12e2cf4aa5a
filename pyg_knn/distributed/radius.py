"""The radius graph of a sharded cloud.

Each rank searches its own shard, and sends each query to the ranks that its ball reaches. A row
ascends by index, so it is the shards' answers one after another, and needs no merging.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pyg_knn.distributed.ring import Ring
from pyg_knn.distributed.shard import Shard
from pyg_knn.ops import checks, memory
from pyg_knn.ops.batch import batch_to_ptr, ptr_to_batch
from pyg_knn.ops.radius import radius
from pyg_knn.ops.radius import radius_graph as local_radius_graph

# A chunk is sized for rows of this length. Longer ones are part of the result in any case.
USUAL_ROW = 32


class Piece(NamedTuple):
    """What one shard adds to some rows: `points[ptr[i]:ptr[i + 1]]` belongs to `rows[i]`."""

    rank: int
    rows: Tensor
    ptr: Tensor
    points: Tensor


def radius_graph(
    x: Tensor, r: float | Tensor, loop: bool = False, group: ProcessGroup | None = None
) -> Tensor:
    """This rank's edges of `pyg_knn.radius_graph` on all ranks' `x`, joined in rank order.

    `r` is the same number on all ranks, or on each a tensor with a radius for each of its points.
    The rest is as for `knn_graph`.
    """
    with Ring(group, x) as ring:
        number, radii = checks.as_radius(r)
        checks.check_radius(number)
        shard = Shard(
            ring,
            x,
            function="radius_graph",
            r=number if radii is None else "a tensor",
            loop=bool(loop),
        )
        pieces = _own_pieces(shard, local_radius_graph(shard.points, r, loop=loop))
        if radii is not None:
            radii = radii.to(x.device, torch.float64).expand(len(x))
        limits = _squares(number if radii is None else radii, shard.points)
        for step, peer, rows in shard.errands(limits, USUAL_ROW):
            their_r = number if radii is None else ring.shift(step, radii[rows])
            answer = _answer(shard, shard.send(step, rows), their_r)
            counts, index = (ring.shift(-step, part) for part in answer)
            ptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
            pieces.append(Piece(peer, rows, ptr, index))
        return _edges(shard, pieces)


def _squares(r: float | Tensor, points: Tensor) -> Tensor:
    return torch.as_tensor(r, dtype=torch.float64).square().to(points)


def _own_pieces(shard: Shard, edges: Tensor) -> list[Piece]:
    size, count = shard.chunk_size(USUAL_ROW), len(shard.points)
    ptr, pieces = batch_to_ptr(edges[1], count), []
    for first in range(0, count, size):
        part = ptr[first : first + size + 1]
        rows = torch.arange(first, first + len(part) - 1, device=ptr.device)
        index = edges[0, int(part[0]) : int(part[-1])].int()
        pieces.append(Piece(shard.ring.rank, rows, part - part[0], index))
    return pieces


def _answer(shard: Shard, queries: Tensor, r: float | Tensor) -> tuple[Tensor, Tensor]:
    """How many of this shard's points each query reaches, and their rows."""
    near = shard.near(queries, _squares(r, queries))
    asked, found = radius(shard.points[near], queries, r)
    return batch_to_ptr(asked, len(queries)).diff().int(), near.int()[found]


def _edges(shard: Shard, pieces: list[Piece]) -> Tensor:
    lengths = shard.points.new_zeros(len(shard.points), dtype=torch.int64)
    for piece in pieces:
        lengths[piece.rows] += piece.ptr.diff()
    count = int(lengths.sum())
    edges = memory.allocate((2, count), torch.int64, lengths.device, count)
    cursors = lengths.cumsum(0) - lengths
    for rank, rows, ptr, index in sorted(pieces, key=lambda piece: piece.rank):
        owners = ptr_to_batch(ptr)
        slots = (cursors[rows] - ptr[:-1]).index_select(0, owners)
        slots += torch.arange(len(index), device=slots.device)
        edges[0].scatter_(0, slots, index.long().add_(shard.starts[rank]))
        edges[1].scatter_(0, slots, (rows + shard.start).index_select(0, owners))
        cursors[rows] += ptr.diff()
    return edges
