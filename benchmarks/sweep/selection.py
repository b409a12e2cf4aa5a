"""Top-k and all distances, beside torch's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import pyg_knn

from .draws import DTYPES, FLOATS, Draw, Run, Trial, is_close


def topk(name: str, draw: Draw) -> Trial:
    length = draw.size()
    rows, k = draw.count("rows", 1, 100_000), draw.count("k", 1, min(length, 2048))
    values, dim = (
        draw.values((rows, length), draw.pick("dtype", DTYPES)),
        int(not draw.pick("columns", [False, False, True])),
    )
    values = values if dim else values.T.contiguous()
    wrap = draw.with_backward([values])
    return Trial(
        wrap(partial(pyg_knn.topk, values, k, dim)),
        lambda found: found[0].equal(values.topk(k, dim)[0]),
        {"torch": lambda: wrap(partial(values.topk, k, dim))},
    )


def segment_topk(name: str, draw: Draw) -> Trial:
    size = draw.size()
    groups = draw.count("groups", 1, min(size, 100_000))
    sizes = draw.sizes(size, groups, draw.pick("mixed", [False, True]))
    k = draw.count("k", 1, min(int(sizes.max()), 2048))
    draw.limit(groups * k, 2e7, 4e8)
    cloud = draw.grouped(draw.values((size, 1), torch.float32), sizes)
    src, ptr = cloud.points[:, 0], cloud.ptr

    def padded() -> Run | None:
        fits = draw.fits(groups * int(sizes.max()), 5e7, 1e9)
        return partial(cloud.padded(-torch.inf)[..., 0].topk, k) if fits else None

    def in_pyg() -> Run:
        from torch_geometric.nn.pool.select.topk import topk

        return partial(topk, src, k, torch.repeat_interleave(sizes).to(draw.device))

    def is_right(found: Any) -> bool:
        best = src[ptr[-2] :].sort(descending=True).values[:k]
        return found[0][-1, : len(best)].equal(best)

    run = partial(pyg_knn.segment_topk, src, k, ptr=ptr)
    return Trial(run, is_right, {"torch": padded, "PyG": in_pyg})


def distances(name: str, draw: Draw) -> Trial:
    dim, p = draw.count("dim", 1, 1024), draw.pick("p", [2.0, 2.0, 2.0, 1.0, 3.0, torch.inf])
    counts = [draw.count(side, 10, 100_000) for side in ("n", "m")[: 1 + (name == "cdist")]]
    draw.limit(counts[0] * counts[-1], 2e7, 4e8)
    draw.limit(counts[0] * counts[-1] * dim, 2e9 if p == 2 else 1e8, 5e10 if p == 2 else 2e9)
    dtype = draw.pick("dtype", FLOATS[2:5] + FLOATS[-1:])  # torch has no half types here
    sides = [draw.values((count, dim), dtype) for count in counts]
    wrap = draw.with_backward(sides)

    def is_right(found: Tensor) -> bool:
        row = (sides[0][0].double() - sides[-1]).norm(p, dim=1)
        return (
            is_close(found[0], row) if name == "cdist" else is_close(found[: len(row) - 1], row[1:])
        )

    def in_torch() -> Run | None:
        stores_differences = sides[0].requires_grad and (p != 2 or name == "pdist")
        if stores_differences and counts[0] * counts[-1] * dim > 2e9:
            return None
        return wrap(partial(getattr(torch, name), *sides, p=p))

    run = wrap(partial(getattr(pyg_knn, name), *sides, p=p))
    return Trial(run, is_right, {"torch": in_torch}, sides)


FAMILIES = {
    "top-k": {"topk": topk, "segment_topk": segment_topk},
    "distances": dict.fromkeys(["cdist", "pdist"], distances),
}
