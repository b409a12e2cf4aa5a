"""PyG's aggregations on these kernels. Each is a subclass of PyG's, and takes its arguments."""

from __future__ import annotations

import copy
import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import aggr as stock

from pyg_knn.ops.broadcast import as_dim
from pyg_knn.ops.groups import wide
from pyg_knn.ops.operators import FEW_VALUES, reduce_groups, softmax
from pyg_knn.ops.reduce import MAX, MEAN, MIN, PRODUCT, SUM, VARIANCE, members, named

# Under this variance, PyG's standard deviation is zero.
_LEAST_VARIANCE = 1e-5


def _layout(
    x: Tensor, index: Tensor | None, ptr: Tensor | None, dim_size: int | None, dim: int
) -> tuple[Tensor, bool, int, int | None]:
    """The operators' arguments for the groups."""
    if index is not None:
        return index, False, as_dim(x, dim), dim_size
    if ptr is None:
        raise ValueError("an aggregation needs 'index' or 'ptr' (got neither)")
    return ptr, True, as_dim(x, dim), None


def _statistics(x: Tensor, layout: tuple[Any, ...], wanted: int) -> dict[int, Tensor]:
    if x.is_floating_point():
        return dict(zip(members(wanted), reduce_groups(x, *layout, wanted), strict=True))
    # PyG's mean of integers does not round.
    return {
        s: reduce_groups(x * 1.0 if s & (MEAN | VARIANCE) else x, *layout, s)[0]
        for s in members(wanted)
    }


def _suits_torch(x: Tensor, index: Tensor | None, dim: int) -> bool:
    """On the CPU its sums repeat as ours do, and a small one's derivative stays out of Python."""
    return (
        x.is_cpu
        and x.requires_grad
        and not torch.compiler.is_compiling()
        and x.numel() < FEW_VALUES
        and x.element_size() > 2
        and index is not None
        and index.is_cpu
        and index.shape == (x.shape[dim],)
    )


class _OnKernels(stock.Aggregation):
    """PyG's aggregations reach their sums, means and extremes through `reduce`."""

    def reduce(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        reduce: str = "sum",
    ) -> Tensor:
        wanted, layout = named(reduce), _layout(x, index, ptr, dim_size, dim)
        if x.is_complex() or (wanted & (SUM | MEAN) and _suits_torch(x, index, dim)):
            return super().reduce(x, index, ptr if index is None else None, dim_size, dim, reduce)
        if x.is_floating_point():
            return reduce_groups(x, *layout, wanted)[0]
        return _statistics(x, layout, wanted)[wanted]


class _Basic(_OnKernels):
    """One that follows from the statistics of a single pass, which others can share."""

    needs: ClassVar[int]

    def result(self, found: dict[int, Tensor], semi_grad: bool) -> Tensor:
        return found[self.needs]

    def __str__(self) -> str:
        # MessagePassing keeps this as its `aggr`, and fuses sparse inputs only under a plain name.
        return _PLAIN_NAMES.get(type(self), repr(self))


class SumAggregation(_Basic, stock.SumAggregation):
    """The sum of each group.

    >>> SumAggregation()(torch.tensor([[1.0], [2], [4]]), torch.tensor([1, 0, 1]))
    tensor([[2.],
            [5.]])
    """

    needs = SUM


class MeanAggregation(_Basic, stock.MeanAggregation):
    """The mean of each group."""

    needs = MEAN


class MaxAggregation(_Basic, stock.MaxAggregation):
    """The maximum of each group. The first of several takes the whole gradient."""

    needs = MAX


class MinAggregation(_Basic, stock.MinAggregation):
    """The minimum of each group. The first of several takes the whole gradient."""

    needs = MIN


class MulAggregation(_Basic, stock.MulAggregation):
    """The product of each group."""

    needs = PRODUCT

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        return self.reduce(x, index, ptr, dim_size, dim, "mul")


class _Dispersion(_Basic):
    """One that follows from the variance."""

    needs = MEAN | VARIANCE

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        layout = _layout(x, index, ptr, dim_size, dim)
        return self.result(_statistics(x, layout, self.needs), _has_semi_grad(self))

    def result(self, found: dict[int, Tensor], semi_grad: bool) -> Tensor:
        mean, variance = found[MEAN], found[VARIANCE]
        if semi_grad:
            # Of the mean square less the squared mean, only the latter has a gradient.
            square = mean.to(wide(mean.dtype)).square()
            variance = variance.detach() - (square - square.detach())
        return self.from_variance(variance).to(mean.dtype)

    def from_variance(self, variance: Tensor) -> Tensor:
        return variance


def _has_semi_grad(aggregation: _Basic) -> bool:
    """PyG's standard deviation keeps the option in its variance."""
    return getattr(getattr(aggregation, "var_aggr", aggregation), "semi_grad", False)


class VarAggregation(_Dispersion, stock.VarAggregation):
    """The variance of each group, which stays accurate when the mean is far from zero."""


class StdAggregation(_Dispersion, stock.StdAggregation):
    """The standard deviation of each group, or 0 where the variance is at most 1e-5."""

    def from_variance(self, variance: Tensor) -> Tensor:
        deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt()
        return deviation.masked_fill(deviation <= math.sqrt(_LEAST_VARIANCE), 0)


class SoftmaxAggregation(_OnKernels, stock.SoftmaxAggregation):
    """The sum of each group, weighted by the softmax of `t` times itself."""

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        if self.channels != 1:
            self.assert_two_dimensional_input(x, dim)
        is_plain = not isinstance(self.t, Tensor) and self.t == 1 and x.is_floating_point()
        scores, layout = (
            x if is_plain else x * (self.t * 1.0),
            _layout(x, index, ptr, dim_size, dim),
        )
        shares = softmax(scores.detach() if self.semi_grad else scores, *layout, None)
        return reduce_groups(x * shares, *layout, SUM)[0]


class PowerMeanAggregation(_OnKernels, stock.PowerMeanAggregation):
    """The `p`-th root of the mean `p`-th power of each group."""


class MultiAggregation(_OnKernels, stock.MultiAggregation):
    """Several aggregations, combined. All but softmax and power mean share one pass."""

    aggrs: Any

    def __init__(
        self,
        aggrs: list[stock.Aggregation | str],
        aggrs_kwargs: list[dict[str, Any]] | None = None,
        mode: str | None = "cat",
        mode_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(aggrs, aggrs_kwargs, mode, mode_kwargs)
        self._move_parts_to_kernels()

    def _move_parts_to_kernels(self) -> None:
        self.aggrs = torch.nn.ModuleList(map(on_kernels, self.aggrs))
        self.fused_aggr = None

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        basic = [aggr for aggr in self.aggrs if type(aggr) in _BASIC]
        wanted = 0
        for aggr in basic:
            wanted |= aggr.needs
        found = _statistics(x, _layout(x, index, ptr, dim_size, dim), wanted) if basic else {}

        def has_semi_grad(aggr: _Basic) -> bool:
            if index is not None and x.dim() == 2:  # PyG then takes the variance's word for all
                return any(getattr(other, "semi_grad", False) for other in basic)
            return _has_semi_grad(aggr)

        return self.combine(
            [
                aggr.result(found, has_semi_grad(aggr))
                if type(aggr) in _BASIC
                else aggr(x, index, ptr, dim_size, dim)
                for aggr in self.aggrs
            ]
        )

    def __repr__(self) -> str:
        lines = "".join(f"  {aggr!r},\n" for aggr in self.aggrs)
        return f"{type(self).__name__}([\n{lines}], mode={self.mode})"


_PLAIN_NAMES: dict[type, str] = {
    SumAggregation: "sum",
    MeanAggregation: "mean",
    MaxAggregation: "max",
    MinAggregation: "min",
}
_BASIC = (*_PLAIN_NAMES, MulAggregation, VarAggregation, StdAggregation)
EQUALS: dict[type, type] = {
    getattr(stock, ours.__name__): ours
    for ours in (*_BASIC, SoftmaxAggregation, PowerMeanAggregation, MultiAggregation)
}


def on_kernels(aggregation: Any) -> Any:
    """Our equal of one of PyG's, with the same parameters and hooks; anything else as it is."""
    if type(aggregation) not in EQUALS:
        return aggregation
    ours = copy.copy(aggregation)
    ours._modules = dict(ours._modules)
    become_ours(ours)
    if isinstance(ours, MultiAggregation):
        ours._move_parts_to_kernels()
    return ours


def become_ours(aggregation: Any) -> None:
    """In place, for one of EQUALS. Its parts stay as they are."""
    aggregation.__class__ = EQUALS[type(aggregation)]
    if isinstance(aggregation, MultiAggregation):
        aggregation.fused_aggr = None


def plain_statistic(aggregation: Any) -> int | None:
    """SUM, MEAN, MIN or MAX, if that is all that it does."""
    return aggregation.needs if type(aggregation) in _PLAIN_NAMES else None
