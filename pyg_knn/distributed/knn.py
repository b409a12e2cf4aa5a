"""The kNN graph of a sharded cloud.

Each rank searches its own shard, and then asks the others in turn. A query goes only where its
k-th distance reaches, and only points within that distance come back, so each answer shrinks the
next. Lists hold the sums that the search compares, with NaN in their empty slots.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pyg_knn.distributed.ring import Ring
from pyg_knn.distributed.shard import Shard
from pyg_knn.ops import checks, memory
from pyg_knn.ops.knn import knn_sums
from pyg_knn.ops.search import Self
from pyg_knn.ops.topk import topk


def knn_graph(x: Tensor, k: int, loop: bool = False, group: ProcessGroup | None = None) -> Tensor:
    """This rank's edges of `pyg_knn.knn_graph` on all ranks' `x`, joined in rank order.

    Every rank of `group` must call it. Returns int64 `[2, E]` as `[neighbour, centre]`, with
    indices into the whole cloud, for the centres in this rank's `x`.
    """
    with Ring(group, x) as ring:
        k = checks.as_count("k", k)
        shard = Shard(ring, x, function="knn_graph", k=k, loop=bool(loop))
        k = min(k, shard.total - (not loop))
        if k <= 0:
            return x.new_zeros((2, 0), dtype=torch.int64)
        return _edges(_neighbours(shard, k, loop), shard.start)


def _neighbours(shard: Shard, k: int, loop: bool) -> Tensor:
    """`[len(shard), k]`, padded with -1."""
    sums, index = knn_sums(shard.points, shard.points, k, Self.FIRST if loop else Self.SKIPPED)
    is_empty = index < 0
    index.add_(shard.start).masked_fill_(is_empty, -1)
    if loop:
        sums[:, 0] = -1  # ahead of its duplicates on lower ranks
    sums.masked_fill_(is_empty, torch.nan)
    del is_empty

    limits = _limits(sums)
    for step, peer, rows in shard.errands(limits, slots=k):
        answer = _answer(shard, shard.send(step, rows), shard.ring.shift(step, limits[rows]), k)
        counts, new_sums, new_index = (shard.ring.shift(-step, part) for part in answer)
        answered = counts.nonzero()[:, 0]
        rows, start = rows[answered], shard.starts[peer]
        is_filled = torch.arange(k, device=rows.device) < counts[answered, None]
        new = [
            values.new_full(is_filled.shape, padding).masked_scatter_(is_filled, values)
            for values, padding in [(new_sums, torch.nan), (new_index.long() + start, -1)]
        ]
        merged_sums, index[rows] = _merged(sums[rows], index[rows], new, start)
        sums[rows], limits[rows] = merged_sums, _limits(merged_sums)
    return index


def _limits(sums: Tensor) -> Tensor:
    return sums[:, -1].nan_to_num(torch.inf, torch.inf)


def _answer(shard: Shard, queries: Tensor, limits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """How many of this shard's points each query can use; then their sums, and their rows."""
    near = shard.near(queries, limits)
    sums, index = knn_sums(shard.points[near], queries, min(k, len(near)), Self.ORDINARY)
    is_useful = (sums <= limits[:, None]) & (index >= 0)
    slots = is_useful.view(-1).nonzero()[:, 0]
    return is_useful.sum(1, dtype=torch.int32), sums.take(slots), near[index.take(slots)].int()


def _merged(sums: Tensor, index: Tensor, new: list[Tensor], start: int) -> tuple[Tensor, Tensor]:
    """The best of two lists, where the `new` one is from the shard that begins at `start`."""
    # `topk` ranks NaN last and breaks ties by position, so the shards must stand in their order.
    is_before = index < start
    all_sums = [sums.where(is_before, torch.nan), new[0], sums.masked_fill(is_before, torch.nan)]
    payload = torch.cat([index, new[1], index], 1)
    sums, index = topk(torch.cat(all_sums, 1), sums.size(1), largest=False, payload=payload)
    return sums, index.masked_fill_(sums.isnan(), -1)


def _edges(index: Tensor, start: int) -> Tensor:
    centres = torch.arange(start, start + len(index), device=index.device)
    edges = memory.allocate((2, *index.shape), torch.int64, index.device, index.numel())
    edges[0], edges[1] = index, centres[:, None]
    is_ragged = bool((index[:, -1] < 0).any())
    del index
    return edges[:, edges[0] >= 0] if is_ragged else edges.view(2, -1)
