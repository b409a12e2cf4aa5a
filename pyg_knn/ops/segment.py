"""Reductions of consecutive rows, and their inverses, under torch_scatter's names.

All work along the last dimension of their index or ptr, whose other dimensions broadcast.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.broadcast import Lines, last_dim, size_of_out, statistics
from pyg_knn.ops.groups import resized, with_zero_row
from pyg_knn.ops.operators import spread
from pyg_knn.ops.reduce import ARG_MAX, ARG_MIN, MAX, MEAN, MIN, SUM, named
from pyg_knn.ops.scatter import scatter, scatter_max, scatter_mean, scatter_min, scatter_sum
from pyg_knn.ops.spread import COPY


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter`, which notices a sorted index by itself, and is right for any other.

    >>> segment_coo(torch.tensor([1, 2, 4]), torch.tensor([0, 2, 2]))
    tensor([1, 0, 6])
    """
    return scatter(src, index, last_dim(src, "index", index), out, dim_size, reduce)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_sum` along the last dimension of `index`."""
    return scatter_sum(src, index, last_dim(src, "index", index), out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_mean` along the last dimension of `index`."""
    return scatter_mean(src, index, last_dim(src, "index", index), out, dim_size)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_min` along the last dimension of `index`."""
    return scatter_min(src, index, last_dim(src, "index", index), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_max` along the last dimension of `index`."""
    return scatter_max(src, index, last_dim(src, "index", index), out, dim_size)


def segment_csr(
    src: Tensor, indptr: checks.Ptr, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the rows from each offset in `indptr` to the next, and overwrites `out` if given.

    Rows before the first offset and from the last one on belong to no group.

    >>> segment_csr(torch.tensor([1, 2, 4, 8]), torch.tensor([1, 1, 3]))
    tensor([0, 6])
    """
    return _segment_csr(src, indptr, out, named(reduce))[0]


def segment_sum_csr(src: Tensor, indptr: checks.Ptr, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with "sum"."""
    return _segment_csr(src, indptr, out, SUM)[0]


def segment_mean_csr(src: Tensor, indptr: checks.Ptr, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with "mean"."""
    return _segment_csr(src, indptr, out, MEAN)[0]


def segment_min_csr(
    src: Tensor, indptr: checks.Ptr, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The minima and their places, as for `scatter_min`."""
    values, arg = _segment_csr(src, indptr, out, MIN | ARG_MIN)
    return values, arg


def segment_max_csr(
    src: Tensor, indptr: checks.Ptr, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The maxima and their places, as for `scatter_max`."""
    values, arg = _segment_csr(src, indptr, out, MAX | ARG_MAX)
    return values, arg


segment_add_coo = segment_sum_coo
segment_add_csr = segment_sum_csr


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Gives each row the entry of `src` for its group, and overwrites `out` if given.

    >>> gather_coo(torch.tensor([5, 6, 7]), torch.tensor([0, 2, 2]))
    tensor([5, 7, 7])
    """
    dim = last_dim(src, "index", index)
    result = _gather(src, index, False, dim, index.size(dim))
    if out is None:
        return result
    size_of_out(out, src, dim, index.size(dim))
    return out.copy_(result)


def gather_csr(src: Tensor, indptr: checks.Ptr, out: Tensor | None = None) -> Tensor:
    """`gather_coo` for a ptr. Without `out`, the last offset is read back.

    Rows that belong to no group are 0, or stay as they are in `out`.

    >>> gather_csr(torch.tensor([5, 6, 7]), torch.tensor([0, 1, 1, 3]))
    tensor([5, 7, 7])
    """
    ptr = checks.as_tensor("indptr", checks.as_ptr("indptr", indptr))
    dim = last_dim(src, "indptr", ptr)
    if max(ptr.size(dim) - 1, 0) != src.size(dim):
        raise ValueError(f"'indptr' must have {src.size(dim) + 1} entries (got {ptr.size(dim)})")
    if out is None:
        rows = None if dim == 0 else max(int(ptr.max()), 0) if ptr.numel() else 0
        return _gather(src, ptr, True, dim, rows)
    rows = size_of_out(out, src, dim)
    ones = src.new_ones([*src.shape[: dim + 1], *[1] * (src.dim() - dim - 1)], dtype=torch.float32)
    has_group = _gather(ones, ptr, True, dim, rows) > 0
    return out.copy_(torch.where(has_group, _gather(src, ptr, True, dim, rows), out))


def _segment_csr(src: Tensor, indptr: checks.Ptr, out: Tensor | None, wanted: int) -> list[Tensor]:
    ptr = checks.as_tensor("indptr", checks.as_ptr("indptr", indptr))
    dim = last_dim(src, "indptr", ptr)
    values, *rest = statistics(src, ptr, True, dim, None, wanted)
    if out is not None:
        size_of_out(out, src, dim, values.size(dim))
        values = out.copy_(values)
    return [values, *rest]


def _gather(src: Tensor, groups: Tensor, is_ptr: bool, dim: int, rows: int | None) -> Tensor:
    if dim == 0 or rows is None:
        return spread(src, groups, is_ptr, 0, rows, COPY)
    lines = Lines(resized(src.shape, dim, rows), groups, is_ptr, dim, src.size(dim))
    if not lines.own_shape:
        return spread(src, lines.groups, is_ptr, dim, rows, COPY)
    if is_ptr:
        src = with_zero_row(src, dim)
    flat = spread(lines.flatten(src), lines.groups, is_ptr, 0, lines.count * rows, COPY)
    return lines.restore(flat, rows)
