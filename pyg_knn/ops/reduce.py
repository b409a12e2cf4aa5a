"""The operator under every reduction: any statistics of groups of rows, in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import memory
from pyg_knn.ops.cloud import address, dense
from pyg_knn.ops.groups import (
    TYPE_CODES,
    allocate,
    as_index,
    as_values,
    explain_fault,
    group_count,
    outer_and_width,
    resized,
    wide,
)
from pyg_knn.ops.library import define, dynamic_size

# Bits of a mask, in the order of Statistic in csrc/core/reduction.h. Results come in this order.
STATISTICS = tuple(1 << bit for bit in range(11))
SUM, MEAN, PRODUCT, MIN, MAX, ARG_MIN, ARG_MAX, VARIANCE, PEAK, TOTAL, COUNT = STATISTICS
ARG_OF = {MIN: ARG_MIN, MAX: ARG_MAX}
BY_NAME = {"sum": SUM, "add": SUM, "mean": MEAN, "mul": PRODUCT, "min": MIN, "max": MAX}

# What one pass can give, beside the count.
_INTEGER_PASSES = (SUM | MEAN, PRODUCT, MIN | ARG_MIN, MAX | ARG_MAX)
_FLOAT_PASSES = (sum(_INTEGER_PASSES) | VARIANCE, PEAK | TOTAL)


def named(reduce: str, allowed: Sequence[str] = tuple(BY_NAME)) -> int:
    if reduce not in allowed:
        raise ValueError(f"'reduce' must be one of {', '.join(allowed)} (got {reduce!r})")
    return BY_NAME[reduce]


def members(wanted: int) -> list[int]:
    return [statistic for statistic in STATISTICS if wanted & statistic]


@cache
def _result_types(wanted: int, dtype: torch.dtype) -> list[torch.dtype]:
    passes = _FLOAT_PASSES if dtype.is_floating_point else _INTEGER_PASSES
    if all(wanted & ~(COUNT | served) for served in passes):
        raise TypeError(f"no one pass over {dtype} gives the statistics {wanted:#b}")
    return [
        torch.int64 if s & (ARG_MIN | ARG_MAX | COUNT) else wide(dtype) if s >= VARIANCE else dtype
        for s in members(wanted)
    ]


def reduce_kernel(
    backend: Backend,
    src: Tensor,
    groups: Tensor,
    is_ptr: bool,
    dim: int,
    size: int | None,
    wanted: int,
    source: Tensor | None = None,
    weight: Tensor | None = None,
) -> list[Tensor]:
    """Row r is `weight[r] * src[source[r]]` along `dim`. `groups` is an index or a ptr."""
    values, shape, device = as_values("src", src), src.shape, src.device
    dtype, height = values.dtype, shape[dim]
    if source is not None:
        source = as_index("edge_index", source, device)
    rows = height if source is None else source.numel()
    if weight is not None:
        if source is None or weight.shape != (rows,):
            raise ValueError(f"'edge_weight' must have shape [{rows}] (got {list(weight.shape)})")
        weight = dense(weight, dtype, device)
    if is_ptr:
        groups = as_index("indptr", groups, device)
        size = max(groups.numel() - 1, 0)
    else:
        groups = as_index("index", groups, device, rows)
        if size is None:
            size = group_count(groups)
    outer, width = outer_and_width(shape, dim, rows, size)
    result_shape, results = resized(shape, dim, size), outer * size * width
    types = _result_types(wanted, dtype)
    outputs = [
        allocate(result_shape, result_type, device, results)
        for result_type in (types[:-1] if wanted & COUNT else types)
    ]
    if wanted & COUNT:
        if size and not results:  # without columns, no kernel would count
            zeros = values.new_zeros(rows)
            outputs += reduce_kernel(backend, zeros, groups, is_ptr, 0, size, COUNT)
        else:
            outputs.append(allocate([size], torch.int64, device, size))

    start = groups.data_ptr()
    if not (results and (height or not rows)) or not backend.kernels.reduce(
        (TYPE_CODES[dtype], outer, width, 0 if is_ptr else start, start * is_ptr, rows, size),
        (values.data_ptr(), address(source), address(weight), height),
        wanted,
        not torch.are_deterministic_algorithms_enabled(),
        [output.data_ptr() for output in outputs],
        memory.scratch,
        device,
        backend.stream(),
    ):
        explain_fault(groups, is_ptr, rows, size, source, height)
    if dtype is not src.dtype:
        return [o.to(t) for o, t in zip(outputs, _result_types(wanted, src.dtype), strict=True)]
    return outputs


def _reduce_fake(
    src: Tensor,
    groups: Tensor,
    is_ptr: bool,
    dim: int,
    size: int | None,
    wanted: int,
    source: Tensor | None = None,
    weight: Tensor | None = None,
) -> list[Tensor]:
    if is_ptr:
        size = torch.sym_max(groups.size(0) - 1, 0)
    elif size is None:
        size = dynamic_size()
    return [
        src.new_empty([size] if statistic == COUNT else resized(src.shape, dim, size), dtype=dtype)
        for statistic, dtype in zip(members(wanted), _result_types(wanted, src.dtype), strict=True)
    ]


reduce_groups = define(
    "reduce(Tensor src, Tensor groups, bool is_ptr, int dim, SymInt? size, int wanted, "
    "Tensor? source=None, Tensor? weight=None) -> Tensor[]",
    reduce_kernel,
    _reduce_fake,
)
