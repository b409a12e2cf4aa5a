"""Distances between all pairs of rows. docs/selection.md has the rules in full."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.checks import WORKING_DTYPES, as_real, as_tensor
from pyg_knn.ops.distance import slopes
from pyg_knn.ops.groups import allocate
from pyg_knn.ops.library import define_differentiable

_KERNEL_DTYPES = (torch.float32, torch.float64)

# A second derivative works on this many differences at a time.
_BLOCK_VALUES = 2**24


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The `[..., N, M]` distances of order `p` between rows of `[..., N, D]` and `[..., M, D]`.

    As `torch.cdist`, but always from differences, so that nearby points lose nothing.

    >>> cdist(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), torch.tensor([[3.0, 0.0]]))
    tensor([[3.],
            [4.]])
    """
    dtype, other = _working_dtype("x1", x1), _working_dtype("x2", x2)
    if other is not dtype:
        dtype = torch.promote_types(dtype, other)
    a, b = _as_dtype(x1, dtype), _as_dtype(x2, dtype)
    if a.dim() > 2 or b.dim() > 2:
        batch = _batch_shape(a.shape, b.shape)
        a, b = a.expand(*batch, *a.shape[-2:]), b.expand(*batch, *b.shape[-2:])
    distances = _distances(a, as_real("p", p), b)
    return _narrowed(distances, x1) if x1.dtype is x2.dtype else distances


def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    """The distances of order `p` between rows i < j of `[N, D]`, by i and then by j.

    >>> pdist(torch.tensor([[0.0], [1.0], [3.0], [7.0]]))
    tensor([1., 3., 7., 2., 6., 4.])
    """
    dtype = _working_dtype("x", x)
    return _narrowed(_distances(_as_dtype(x, dtype), as_real("p", p), None), x)


def _working_dtype(name: str, points: Tensor) -> torch.dtype:
    checks.check_values(name, as_tensor(name, points), WORKING_DTYPES)
    return WORKING_DTYPES[points.dtype]


def _as_dtype(points: Tensor, dtype: torch.dtype) -> Tensor:
    return points if points.dtype is dtype else points.to(dtype)


def _narrowed(distances: Tensor, points: Tensor) -> Tensor:
    """Half types come back as they went in, but for under autocast, as with torch's."""
    if points.dtype not in (torch.float16, torch.bfloat16):
        return distances
    keeps_wide = torch.is_autocast_enabled(points.device.type)
    return distances if keeps_wide else distances.to(points.dtype)


def _batch_shape(first: torch.Size, second: torch.Size) -> torch.Size:
    sizes = zip(first[:-2][::-1], second[:-2][::-1], strict=False)
    if min(len(first), len(second)) < 2 or any(a != 1 and b != 1 and a != b for a, b in sizes):
        raise _unsuited(first, second)
    return (
        first[:-2] if first[:-2] == second[:-2] else torch.broadcast_shapes(first[:-2], second[:-2])
    )


def _unsuited(first: torch.Size, second: torch.Size) -> ValueError:
    return ValueError(
        "'x1' and 'x2' must have shapes [..., N, D] and [..., M, D] whose batch dimensions "
        f"broadcast (got {list(first)} and {list(second)})"
    )


def _result_shape(own: Tensor, other: Tensor | None) -> list[int]:
    shape = own.shape
    if other is None:
        if len(shape) != 2:
            raise ValueError(f"'x' must have shape [N, D] (got {list(shape)})")
        return [shape[0] * (shape[0] - 1) // 2]
    theirs = other.shape
    if not 2 <= len(shape) == len(theirs) or shape[-1] != theirs[-1] or shape[:-2] != theirs[:-2]:
        raise _unsuited(shape, theirs)
    return [*shape[:-1], theirs[-2]]


def _fields(a: Tensor, b: Tensor, p: float, is_triangle: bool) -> tuple[Any, ...]:
    """The Pairs of csrc/core/pairs.h, for contiguous points whose shapes suit each other."""
    dtype = a.dtype
    if b.dtype is not dtype or dtype not in _KERNEL_DTYPES:
        raise TypeError(f"the points must be float32 or float64 (got {dtype}, {b.dtype})")
    if a.device != b.device:
        raise ValueError(f"'x1' is on {a.device}, but 'x2' is on {b.device}")
    *batch, rows, dim = a.shape
    sizes = (prod(batch), rows, b.shape[-2], dim)
    if not p >= 0 or max(sizes) > checks.MOST_POINTS:
        checks.check_order(p)
        raise ValueError(f"a side of {list(a.shape)} or {list(b.shape)} passes 2^31 - 1")
    return a.data_ptr(), b.data_ptr(), *sizes, dtype is torch.float64, p, is_triangle


def _distances_kernel(backend: Backend, x1: Tensor, p: float, x2: Tensor | None) -> Tensor:
    shape, a = _result_shape(x1, x2), x1.contiguous()
    b = a if x2 is None else x2.contiguous()
    fields = _fields(a, b, p, x2 is None)
    distances = allocate(a, shape, a.dtype, prod(shape))
    if 0 in shape or a.shape[-1] == 0:
        return distances.zero_()
    backend.kernels.distances(fields, distances.data_ptr(), backend.stream())
    return distances


def _pull_kernel(
    backend: Backend,
    x1: Tensor,
    p: float,
    wanted: list[bool],
    x2: Tensor | None,
    gradient: Tensor,
    distances: Tensor,
) -> list[Tensor]:
    """The gradients of those of `x1` and `x2` that are `wanted`."""
    shape, a = (*_result_shape(x1, x2),), x1.contiguous()
    b = a if x2 is None else x2.contiguous()
    fields = _fields(a, b, p, x2 is None)
    if not (
        gradient.shape == distances.shape == shape
        and gradient.dtype is distances.dtype is a.dtype
        and gradient.device == distances.device == a.device
    ):
        raise ValueError(f"the gradient and the distances must be {a.dtype} of shape {list(shape)}")
    results = [*map(torch.empty_like, compress((a, b), wanted))]
    if 0 in shape or a.shape[-1] == 0:
        return [result.zero_() for result in results]
    is_one = not any(gradient.stride())  # as the gradient of a sum is
    gradient, distances = gradient if is_one else gradient.contiguous(), distances.contiguous()
    first = results[0].data_ptr() if wanted[0] else 0
    second = results[-1].data_ptr() if wanted[1] and x2 is not None else 0
    arrays = (gradient.data_ptr(), distances.data_ptr(), is_one, first, second)
    backend.kernels.pull(fields, *arrays, backend.allocator, backend.stream())
    return results


def _pull_fake(x1: Tensor, p: float, wanted: list[bool], x2: Tensor, *_: Tensor) -> list[Tensor]:
    return [points.new_empty(points.shape) for points in compress((x1, x2), wanted)]


class _Distances(Function):
    @staticmethod
    def forward(ctx: Any, x1: Tensor, x2: Tensor | None, done: tuple[Tensor, float]) -> Tensor:
        distances, ctx.p = done
        ctx.save_for_backward(x1, x2, distances)
        return distances

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, distances = ctx.saved_tensors
        of_x1, of_x2, _ = ctx.needs_input_grad
        found = _pull(x1, ctx.p, [of_x1, of_x2], x2, gradient, distances)
        return found[0] if of_x1 else None, found[-1] if of_x2 else None, None


class _Pull(Function):
    """Its derivative computes the distances afresh, so the given ones get none."""

    @staticmethod
    def forward(
        ctx: Any, below: Callable[..., list[Tensor]], *arguments: Any
    ) -> tuple[Tensor, ...]:
        x1, ctx.p, ctx.wanted, x2, gradient, _ = arguments
        ctx.save_for_backward(x1, x2, gradient)
        return (*below(*arguments),)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, gradient = ctx.saved_tensors
        first = outer[0] if ctx.wanted[0] else torch.zeros_like(x1)
        if x2 is not None:
            second = outer[-1] if ctx.wanted[1] else torch.zeros_like(x2)
            for_x1, for_x2, for_gradient = _second_pull(x1, x2, gradient, first, second, ctx.p)
            return None, for_x1, None, None, for_x2, for_gradient, None
        upper = torch.ones(len(x1), len(x1), dtype=torch.bool, device=x1.device).triu(1)
        square = gradient.new_zeros(upper.shape).masked_scatter(upper, gradient)
        for_x1, for_x2, for_square = _second_pull(x1, x1, square, first, first, ctx.p)
        return None, for_x1 + for_x2, None, None, None, for_square[upper], None


def _second_pull(
    x1: Tensor, x2: Tensor, gradient: Tensor, first: Tensor, second: Tensor, p: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the first three, given those of the gradients of `x1` and `x2`."""

    def pull(x1: Tensor, x2: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        terms = gradient[..., None] * slopes(x1[..., None, :] - x2[..., None, :, :], p)
        return terms.sum(-2), -terms.sum(-3)

    step, for_x2, others = max(1, _BLOCK_VALUES // max(1, x2.numel())), torch.zeros_like(x2), []
    for rows, weights, outer in zip(
        *(t.split(step, -2) for t in (x1, gradient, first)), strict=True
    ):
        for_rows, part, for_weights = torch.func.vjp(pull, rows, x2, weights)[1]((outer, second))
        for_x2 = for_x2 + part
        others.append((for_rows, for_weights))
    for_x1, for_gradient = (torch.cat(parts, -2) for parts in zip(*others, strict=True))
    return for_x1, for_x2, for_gradient


_distances = define_differentiable(
    "distances(Tensor x1, float p, Tensor? x2) -> Tensor",
    _distances_kernel,
    lambda x1, _, x2: x1.new_empty(_result_shape(x1, x2)),
    lambda below, x1, p, x2: _Distances.apply(x1, x2, (below(x1, p, x2), p)),
)
_pull = define_differentiable(
    "pull(Tensor x1, float p, bool[2] wanted, Tensor? x2, Tensor gradient, Tensor distances) "
    "-> Tensor[]",
    _pull_kernel,
    _pull_fake,
    lambda *arguments: [*_Pull.apply(*arguments)],
)
