"""Softmax, logsumexp and the standard deviation within groups, under torch_scatter's names."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.broadcast import Lines, as_dim, as_size, size_of_out, statistics
from pyg_knn.ops.operators import softmax
from pyg_knn.ops.reduce import COUNT, PEAK, TOTAL, VARIANCE


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group, in the shape and the type of `src`.

    >>> scatter_softmax(torch.tensor([7.0, 1, 7]), torch.tensor([2, 0, 2]))
    tensor([0.5000, 1.0000, 0.5000])
    """
    return _softmax(src, index, dim, dim_size, None)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`. `eps` is added to a sum that is at least 1."""
    return _softmax(src, index, dim, dim_size, checks.as_real("eps", eps))


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The logarithm of each group's sum of exponentials, or 0 for an empty group."""
    dim, size = _checked(src, index, dim, out, dim_size)
    peak, total = statistics(src, index, False, dim, size, PEAK | TOTAL)
    is_empty = total == 0
    result = peak + (total + checks.as_real("eps", eps)).masked_fill(is_empty, 1).log()
    if out is None:
        return result.to(src.dtype)
    return out.copy_(torch.where(is_empty, out, torch.logaddexp(out.clone(), result)))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation. Where that is 0, so is its gradient.

    `out` is added to the sums of squared deviations, and then overwritten.

    >>> scatter_std(torch.tensor([1.0, 5, 2, 3]), torch.tensor([0, 1, 0, 0]))
    tensor([1., 0.])
    """
    dim, size = _checked(src, index, dim, out, dim_size)
    variance, count = statistics(src, index, False, dim, size, VARIANCE | COUNT)
    squares = variance * count if out is None else variance * count + out
    is_zero = (squares == 0) | (count == 0)
    variance = squares.masked_fill(is_zero, 1) / (count - int(unbiased)).clamp(min=1)
    result = variance.sqrt().masked_fill(is_zero, 0)
    return result.to(src.dtype) if out is None else out.copy_(torch.where(count == 0, out, result))


def _checked(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> tuple[int, int | None]:
    dim = as_dim(src, dim)
    checks.as_tensor("index", index)
    if not src.is_floating_point():
        raise ValueError(f"'src' must hold floats (got {src.dtype})")
    return dim, as_size(dim_size) if out is None else size_of_out(out, src, dim)


def _softmax(
    src: Tensor, index: Tensor, dim: int, dim_size: int | None, log_eps: float | None
) -> Tensor:
    dim, size = _checked(src, index, dim, None, dim_size)
    if index.dim() == 1 and index.numel() == src.size(dim):
        return softmax(src, index, False, dim, size, log_eps)
    lines = Lines(list(src.shape), index, False, dim, size)
    flat = softmax(lines.flatten(src), lines.groups, False, lines.dim, lines.flat_size, log_eps)
    return lines.restore(flat, src.size(dim))
