"""torch's own CPU scatter, for the layouts in which grouping the rows cannot pay."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from pyg_knn.ops.groups import SURELY_SMALL, aligned, resized
from pyg_knn.ops.reduce import MAX, MIN, SUM

_NAMES = {SUM: "sum", MIN: "amin", MAX: "amax"}
_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def may_suit_stock(src: Tensor, index: Tensor, dim: int, wanted: int) -> bool:
    """Not where columns plainly share their groups, or where torch's result would differ."""
    return (
        not torch.compiler.is_compiling()
        and not (index.dim() == 1 and src.dim() > dim + 1 and src.shape[-1] > 1)
        and wanted in _NAMES
        and (wanted == SUM or not src.requires_grad)  # torch shares out the gradient of a tie
        and src.dtype in _TYPES
        and src.layout == torch.strided
        and index.dtype is torch.int64
        and index.is_cpu
    )


def stock_scatter(src: Tensor, index: Tensor, dim: int, size: int, wanted: int) -> Tensor | None:
    """None where the kernels are faster, or the input is bad."""
    shape, result_shape = list(src.shape), resized(src.shape, dim, size)
    index, rows = aligned("index", index, shape, dim), shape[dim]
    if prod(shape[dim + 1 :]) == 1:  # one column: mostly empty groups, or a sum of many lines
        is_faster = size > rows or (wanted == SUM and src.numel() > rows)
    else:  # columns with groups of their own
        is_faster = any(index.stride(d) and shape[d] > 1 for d in range(dim + 1, len(shape)))
    if not is_faster or prod(result_shape) >= SURELY_SMALL:
        return None
    zeros = src.new_zeros(result_shape)
    try:
        if wanted == SUM:
            return zeros.scatter_add_(dim, index, src)
        return zeros.scatter_reduce_(dim, index, src, _NAMES[wanted], include_self=False)
    except (IndexError, RuntimeError):
        return None  # the kernels say what is wrong
