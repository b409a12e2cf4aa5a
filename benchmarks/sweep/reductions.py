"""Scatter and segment functions, aggregations and pools."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
import torch_geometric.utils as pyg_utils
from torch import Tensor

import pyg_knn

from .draws import DTYPES, FLOATS, Cloud, Draw, Run, Trial, first, is_close

BASIC = ["sum", "mean", "min", "max"]
COMPOSITE = ["softmax", "log_softmax", "logsumexp", "std"]


def _rows(draw: Draw, dtypes: Any, may_shuffle: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Values, their index and its ptr."""
    size, width = draw.size(), draw.count("width", 1, 1024)
    groups = draw.count("groups", 1, size)
    src = draw.values((size, width), draw.pick("dtype", dtypes))
    sizes = draw.sizes(size, groups, draw.pick("mixed", [False, True]))
    draw.pick("shuffled", [False, may_shuffle])
    cloud: Cloud = draw.grouped(src, sizes)
    return src, src.new_zeros(size).long() if cloud.batch is None else cloud.batch, cloud.ptr


def _factors(draw: Draw, src: Tensor, ptr: Tensor) -> Tensor:
    """On a GPU, torch multiplies by compare-and-swap, and all rows of a group contend for it."""
    draw.limit(int(ptr.diff().max()), torch.inf, 10**4)
    return 1 + src / len(src)


def _in_pyg(src: Tensor, index: Tensor, groups: int, reduce: str) -> Tensor:
    scatter = partial(pyg_utils.scatter, index=index, dim=0, dim_size=groups)
    if reduce == "softmax":
        return pyg_utils.softmax(src, index, num_nodes=groups)
    if reduce in ("logsumexp", "log_softmax"):
        peaks = scatter(src.detach(), reduce="max")
        totals = scatter((src - peaks.index_select(0, index)).exp()).log() + peaks
        return totals if reduce == "logsumexp" else src - totals.index_select(0, index)
    if reduce == "std":
        squares = scatter((src - scatter(src, reduce="mean").index_select(0, index)).square())
        return (squares / (scatter(torch.ones_like(src[:, :1])) - 1).clamp_min(1)).sqrt()
    if reduce == "mean" and not src.is_floating_point():
        return scatter(src) // scatter(torch.ones_like(src[:, :1])).clamp_min(1)
    return scatter(src, reduce=reduce)


def _wide(src: Tensor) -> Tensor:
    return src.detach().double() if src.is_floating_point() else src.long()


def function(name: str, draw: Draw) -> Trial:
    kind, *words = name.removesuffix("_coo").removesuffix("_csr").split("_", 1)
    reduce = words[0].replace("add", "sum") if words else draw.pick("reduce", BASIC)
    dtypes = FLOATS if reduce in (*COMPOSITE, "mul") else [*DTYPES[:-4], *DTYPES[-2:]]
    src, index, ptr = _rows(draw, dtypes, may_shuffle=kind == "scatter")
    groups, options = len(ptr) - 1, {} if words else {"reduce": reduce}
    if reduce == "mul":
        src = _factors(draw, src, ptr)
    if not name.endswith("_csr"):
        options |= {"dim_size": groups} | ({"dim": 0} if kind == "scatter" else {})
    wrap, where = draw.with_backward([src]), ptr if name.endswith("_csr") else index

    def call(module: Any) -> Run:
        return wrap(partial(getattr(module, name), src, where, **options))

    def segment_reduce() -> Run | None:
        if not name.endswith("_csr") or not src.is_floating_point():
            return None
        return wrap(partial(torch.segment_reduce, src, reduce, offsets=ptr, unsafe=True))

    # torch and PyG give no arg, so they are peers only where none is asked for.
    peers: dict[str, Any] = {"torch_scatter": lambda: call(__import__("torch_scatter"))}
    if not words or reduce not in ("min", "max"):
        peers["PyG"] = lambda: wrap(partial(_in_pyg, src, index, groups, reduce))
        peers["torch"] = segment_reduce

    def is_right(found: Any) -> bool:
        return is_close(first(found), _in_pyg(_wide(src), index, groups, reduce), slack=4)

    return Trial(call(pyg_knn), is_right, peers, [src, where])


def gather(name: str, draw: Draw) -> Trial:
    rows, index, ptr = _rows(draw, DTYPES, may_shuffle=False)
    src = rows[: len(ptr) - 1].clone()
    wrap = draw.with_backward([src])

    def call(module: Any) -> Run:
        return wrap(partial(getattr(module, name), src, ptr if name == "gather_csr" else index))

    peers = {
        "torch_scatter": lambda: call(__import__("torch_scatter")),
        "torch": lambda: wrap(partial(src.index_select, 0, index)),
    }
    return Trial(call(pyg_knn), src[index].equal, peers)


def gather_reduce(name: str, draw: Draw) -> Trial:
    rows, index, ptr = _rows(draw, FLOATS, may_shuffle=True)
    x, reduce = rows[: len(ptr) - 1].clone(), draw.pick("reduce", BASIC)
    edges, wrap = torch.stack([torch.randint_like(index, len(x)), index]), draw.with_backward([x])

    def in_pyg(x: Tensor) -> Tensor:
        return _in_pyg(x.index_select(0, edges[0]), index, len(x), reduce)

    return Trial(
        wrap(partial(pyg_knn.gather_reduce, x, edges, reduce, None, len(x))),
        lambda found: is_close(found, in_pyg(_wide(x))),
        {"PyG": lambda: wrap(partial(in_pyg, x))},
    )


def module(name: str, draw: Draw) -> Trial:
    src, index, ptr = _rows(draw, FLOATS, may_shuffle=True)
    if name == "MulAggregation":
        src = _factors(draw, src, ptr)
    wrap, groups = draw.with_backward([src]), len(ptr) - 1

    def call(library: Any, src: Tensor) -> Run:
        if name.endswith("pool"):
            return partial(getattr(library, name), src, index, groups)
        arguments = [["mean", "max", "std"]] if name == "MultiAggregation" else []
        return partial(getattr(library, name)(*arguments), src, index, dim_size=groups)

    return Trial(
        wrap(call(pyg_knn.nn, src)),
        lambda found: is_close(found, call(pyg, _wide(src))(), slack=20),
        {"PyG": lambda: wrap(call(pyg, src))},
    )


FUNCTIONS = [name for name in pyg_knn.__all__ if name.startswith(("scatter", "segment"))]
MODULES = [name for name in pyg_knn.nn.__all__ if name.endswith(("Aggregation", "pool"))]
FAMILIES = {
    "reductions": {name: function for name in FUNCTIONS if name != "segment_topk"}
    | {"gather_coo": gather, "gather_csr": gather, "gather_reduce": gather_reduce},
    "aggregations": dict.fromkeys(MODULES, module),
}
