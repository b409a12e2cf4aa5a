"""torch's own CPU scatter, for the layouts in which grouping the rows cannot pay."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from pyg_knn.ops.groups import SURELY_SMALL, aligned, group_count, resized
from pyg_knn.ops.reduce import MAX, MIN, SUM

_NAMES = {SUM: "sum", MIN: "amin", MAX: "amax"}
_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def stock_scatter(
    src: Tensor, index: Tensor, dim: int, size: int | None, wanted: int
) -> Tensor | None:
    """None where the kernels are faster, torch's result would differ, or the input is bad."""
    if torch.compiler.is_compiling() or (
        index.dim() == 1 and src.dim() > dim + 1 and src.shape[-1] > 1
    ):
        return None
    if not (
        wanted in _NAMES
        and (wanted == SUM or not src.requires_grad)  # torch shares out the gradient of a tie
        and src.dtype in _TYPES
        and src.layout == torch.strided
        and index.dtype is torch.int64
        and index.is_cpu
    ):
        return None
    shape = list(src.shape)
    index, size = aligned("index", index, shape, dim), group_count(index) if size is None else size
    later = range(dim + 1, len(shape))
    is_single = prod(shape[dim + 1 :]) == 1
    if (
        not (
            any(index.stride(d) and shape[d] > 1 for d in later)  # no two columns share groups
            or (is_single and size > shape[dim])  # most groups are empty
            or (
                is_single and wanted == SUM and src.numel() > shape[dim]
            )  # many lines of one column
        )
        or prod(resized(shape, dim, size)) >= SURELY_SMALL
    ):
        return None
    zeros = src.new_zeros(resized(shape, dim, size))
    try:
        if wanted == SUM:
            return zeros.scatter_add_(dim, index, src)
        return zeros.scatter_reduce_(dim, index, src, _NAMES[wanted], include_self=False)
    except (IndexError, RuntimeError):
        return None  # the kernels say what is wrong
