"""Reductions by an index in any order, under torch_scatter's names."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.broadcast import as_dim, as_size, size_of_out, statistics
from pyg_knn.ops.groups import wide
from pyg_knn.ops.reduce import ARG_OF, COUNT, MAX, MEAN, MIN, PRODUCT, SUM, named


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries of `src` along `dim` into the groups that `index` names.

    Args:
        src: Floats or integers, of any shape.
        index: A group for each entry along `dim`, or any shape that broadcasts to `src`.
        dim: The dimension to reduce.
        out: Joins in the reduction, is overwritten, and sets the number of groups.
        dim_size: The number of groups. Without it, the largest index is read back.
        reduce: "sum" (or "add"), "mean", "mul", "min" or "max".

    An empty group gives 0, or 1 for "mul".

    >>> scatter(torch.tensor([1.0, 2, 4]), torch.tensor([2, 0, 2]), reduce="mean")
    tensor([2.0000, 0.0000, 2.5000])
    """
    return _scatter(src, index, dim, out, dim_size, named(reduce))[0]


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """`scatter` with "sum"."""
    return _scatter(src, index, dim, out, dim_size, SUM)[0]


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """`scatter` with "mul"."""
    return _scatter(src, index, dim, out, dim_size, PRODUCT)[0]


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """`scatter` with "mean". That of integers rounds down."""
    return _scatter(src, index, dim, out, dim_size, MEAN)[0]


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The minima and their places, as for `scatter_max`."""
    values, arg = _scatter(src, index, dim, out, dim_size, MIN | ARG_OF[MIN])
    return values, arg


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The maxima, and the first place of each along `dim`, which takes the whole gradient.

    The place is `src.size(dim)` for an empty group, and where `out` wins or ties.

    >>> scatter_max(torch.tensor([4, 2, 4]), torch.tensor([2, 0, 2]))
    (tensor([2, 0, 4]), tensor([1, 3, 0]))
    """
    values, arg = _scatter(src, index, dim, out, dim_size, MAX | ARG_OF[MAX])
    return values, arg


def _scatter(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, wanted: int
) -> list[Tensor]:
    dim, index = as_dim(src, dim), checks.as_tensor("index", index)
    if out is None:
        return statistics(src, index, False, dim, as_size(dim_size), wanted)

    arguments = (index, False, dim, size_of_out(out, src, dim))
    if wanted in (SUM, PRODUCT):
        (values,) = statistics(src, *arguments, wanted)
        return [out.add_(values) if wanted == SUM else out.mul_(values)]
    if wanted == MEAN and src.is_floating_point():
        mean, count = statistics(src, *arguments, MEAN | COUNT)
        return [out.copy_(out / count.clamp(min=1).to(wide(src.dtype)) + mean)]
    if wanted == MEAN:
        total, count = statistics(src.long(), *arguments, SUM | COUNT)
        return [out.copy_((out + total) // count.clamp(min=1))]
    extreme = wanted & (MIN | MAX)
    values, arg = statistics(src, *arguments, extreme | ARG_OF[extreme])
    stays = (out <= values if extreme == MIN else out >= values) | out.isnan()
    stays |= arg == src.size(dim)
    return [out.copy_(torch.where(stays, out, values)), arg.masked_fill(stays, src.size(dim))]
