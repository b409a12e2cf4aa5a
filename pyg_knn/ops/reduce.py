"""The kernel call under every reduction: any statistics of groups of rows, in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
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
from pyg_knn.ops.library import dynamic_size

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
    values, device = as_values("src", src), src.device
    dtype, shape = values.dtype, [*values.shape]
    rows = height = shape[dim]
    input_rows = (values.data_ptr(), 0, 0, height)
    if source is not None or weight is not None:
        source = as_index("edge_index", checks.as_tensor("source", source), device)
        rows = source.numel()
        if weight is not None and weight.shape != (rows,):
            raise ValueError(f"'edge_weight' must have shape [{rows}] (got {list(weight.shape)})")
        weight = None if weight is None else dense(weight, dtype, device)
        input_rows = (values.data_ptr(), source.data_ptr(), address(weight), height)
    if is_ptr:
        groups = as_index("indptr", groups, device)
        size = max(groups.numel() - 1, 0)
    else:
        groups = as_index("index", groups, device, rows)
        if size is None:
            size = group_count(groups)
    outer, width = outer_and_width(shape, dim, rows, size)
    types, results = _result_types(wanted & ~COUNT, dtype), outer * size * width
    # A GPU groups the rows while the host allocates the results.
    job = (results and (height or not rows)) and backend.kernels.begin_reduction(
        (TYPE_CODES[dtype], outer, width, groups.data_ptr(), is_ptr, rows, size),
        input_rows,
        wanted,
        not torch.are_deterministic_algorithms_enabled(),
        backend.allocator,
        backend.stream(),
    )
    shape[dim], outputs, addresses = size, [], []
    for result_type in types:
        outputs.append(output := allocate(values, shape, result_type, results))
        addresses.append(output.data_ptr())
    if wanted & COUNT:
        if size and not results:  # without columns, no kernel would count
            zeros = values.new_zeros(rows)
            outputs += reduce_kernel(backend, zeros, groups, is_ptr, 0, size, COUNT)
        else:
            outputs.append(allocate(groups, [size], torch.int64, size))
        addresses.append(outputs[-1].data_ptr())
    if not (job and job.finish(addresses)):
        explain_fault(groups, is_ptr, rows, size, source, height)
    if dtype is not src.dtype:
        return [o.to(t) for o, t in zip(outputs, _result_types(wanted, src.dtype), strict=True)]
    return outputs


def reduce_fake(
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
        size = cast(int, torch.sym_max(groups.size(0) - 1, 0))
    elif size is None:
        size = dynamic_size()
    return [
        src.new_empty([size] if statistic == COUNT else resized(src.shape, dim, size), dtype=dtype)
        for statistic, dtype in zip(members(wanted), _result_types(wanted, src.dtype), strict=True)
    ]
