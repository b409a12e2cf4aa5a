"""The derivatives of the operators in reduce.py and spread.py.

Each is made of differentiable operators, so it has derivatives of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from pyg_knn.ops.groups import along, resized, wide
from pyg_knn.ops.library import differentiate
from pyg_knn.ops.reduce import (
    ARG_MAX,
    ARG_MIN,
    ARG_OF,
    COUNT,
    MAX,
    MEAN,
    MIN,
    PEAK,
    PRODUCT,
    SUM,
    TOTAL,
    VARIANCE,
    members,
    reduce_groups,
)
from pyg_knn.ops.spread import ADD, COPY, TO_WINNER, row_products, softmax, spread

Gradients = tuple[Tensor | None, ...]

# What the derivative of a statistic needs from the forward pass.
_NEEDS = {MEAN: COUNT, VARIANCE: COUNT, TOTAL: PEAK, **ARG_OF}


def _plus(a: Tensor | None, b: Tensor) -> Tensor:
    return b if a is None else a + b


class _Rows:
    """How an operator's rows and groups belong together."""

    def __init__(
        self, groups: Tensor, is_ptr: bool, dim: int, rows: int, count: int | None
    ) -> None:
        self.layout, self.dim, self.rows, self.count = (groups, is_ptr, dim), dim, rows, count

    def reduce(self, src: Tensor, statistic: int = SUM, source: Tensor | None = None) -> Tensor:
        return reduce_groups(src, *self.layout, self.count, statistic, source)[0]

    def spread(self, src: Tensor, rule: int = COPY, operand: Tensor | None = None) -> Tensor:
        return spread(src, *self.layout, self.rows, rule, operand)

    def winners(self, arg: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """An empty group's arg becomes a row that exists, and its value zero."""
        return arg.clamp(max=self.rows - 1), values.masked_fill(arg == self.rows, 0)

    def products_of_others(self, src: Tensor) -> Tensor:
        is_zero = src == 0
        factors, zeros = src.masked_fill(is_zero, 1), src.masked_fill(~is_zero, 0)
        other_zeros = self.spread(self.reduce(is_zero.int())) - is_zero.int()
        # Where there is just one, it stands here as itself, which keeps the next derivative right.
        lone_zero = self.spread(self.reduce(zeros)) - zeros
        rest = self.spread(self.reduce(factors, PRODUCT)) / factors
        return rest * torch.where(other_zeros == 1, lone_zero, other_zeros == 0)


class _Reduce(Function):
    @staticmethod
    def forward(
        ctx: Any,
        below: Callable[..., list[Tensor]],
        src: Tensor,
        groups: Tensor,
        is_ptr: bool,
        dim: int,
        size: int | None,
        wanted: int,
        source: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        ctx.asked = members(wanted)
        ctx.kept = list({_NEEDS[s]: None for s in ctx.asked if s in _NEEDS})
        needed = wanted | sum(ctx.kept)
        outputs = below(src, groups, is_ptr, dim, size, needed, source, weight)
        results = dict(zip(members(needed), outputs, strict=True))
        ctx.mark_non_differentiable(
            *(results[s] for s in members(wanted & (ARG_MIN | ARG_MAX | PEAK | COUNT)))
        )
        ctx.set_materialize_grads(False)
        # Sums and extremes do not hold on to the messages.
        needs_src = wanted & (PRODUCT | VARIANCE | TOTAL) or weight is not None
        ctx.save_for_backward(
            src if needs_src else None, groups, source, weight, *(results[s] for s in ctx.kept)
        )
        ctx.is_ptr, ctx.dim, ctx.shape, ctx.dtype = is_ptr, dim, src.shape, src.dtype
        return tuple(results[s] for s in ctx.asked)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        src, groups, source, weight, *saved = ctx.saved_tensors
        kept = dict(zip(ctx.kept, saved, strict=True))
        given = {s: g for s, g in zip(ctx.asked, gradients, strict=True) if g is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if (source is not None and given.keys() & {PRODUCT, TOTAL}) or (
            weight is not None and VARIANCE in given
        ):
            raise NotImplementedError(f"no derivative of statistics {ctx.asked} of gathered rows")
        dim, height = ctx.dim, ctx.shape[ctx.dim]
        size = next(iter(given.values())).size(dim)
        rows = _Rows(groups, ctx.is_ptr, dim, height if source is None else source.size(0), size)
        needs_weight = weight is not None and ctx.needs_input_grad[8]

        def to_rows(values: Tensor) -> Tensor:
            values = values.to(ctx.dtype)
            if source is None:
                return rows.spread(values)
            return reduce_groups(values, source, False, dim, height, SUM, groups, weight)[0]

        # The sum, the mean and the variance give each row `offset + slope * row`.
        offset, for_src, for_weight = given.get(SUM), None, None
        if COUNT in kept:
            count = along(kept[COUNT], dim, len(ctx.shape)).clamp(min=1)
            if MEAN in given:
                # Half types cannot hold a large count.
                offset = _plus(offset, given[MEAN] / count.to(wide(ctx.dtype)))
            if VARIANCE in given:
                slope = 2 * given[VARIANCE] / count
                offset = _plus(offset, -slope * rows.reduce(src, MEAN, source))
        if offset is not None and ctx.needs_input_grad[1]:
            for_src = to_rows(offset)
            if VARIANCE in given:
                for_src = torch.addcmul(for_src, to_rows(slope), src)
        if offset is not None and needs_weight:
            for_weight = row_products(src, source, offset.to(ctx.dtype), groups)

        if PRODUCT in given:
            for_src = _plus(for_src, rows.spread(given[PRODUCT]) * rows.products_of_others(src))
        if TOTAL in given:
            exponentials = rows.spread(-kept[PEAK], ADD, src.to(kept[PEAK].dtype)).exp()
            for_src = _plus(for_src, rows.spread(given[TOTAL]) * exponentials)

        for extreme in [s for s in (MIN, MAX) if s in given]:
            arg = kept[ARG_OF[extreme]]
            if source is None and for_src is None:
                for_src = rows.spread(given[extreme], TO_WINNER, arg)
                continue
            if for_src is None:
                for_src = given[extreme].new_zeros(ctx.shape)
            if needs_weight and for_weight is None:
                for_weight = torch.zeros_like(weight)
            if isinstance(rows.rows, int) and rows.rows == 0:
                continue
            edge, values = rows.winners(arg, given[extreme])
            row = edge if source is None else source.long().take(edge)
            if needs_weight:
                terms = rows.winners(arg, values * src.gather(dim, row))[1]
                for_weight = for_weight.index_add(0, edge.flatten(), terms.flatten())
            if weight is not None:
                values = rows.winners(arg, values * weight.take(edge))[1]
            for_src = for_src.scatter_add_(dim, row, values)
        return (None, for_src, *[None] * 6, for_weight)[: len(ctx.needs_input_grad)]


class _Spread(Function):
    @staticmethod
    def forward(
        ctx: Any,
        below: Callable[..., Tensor],
        src: Tensor,
        groups: Tensor,
        is_ptr: bool,
        dim: int,
        rows: int | None,
        rule: int,
        operand: Tensor | None = None,
        source: Tensor | None = None,
    ) -> Tensor:
        ctx.save_for_backward(groups, operand if rule == TO_WINNER else None, source)
        ctx.is_ptr, ctx.dim, ctx.rule, ctx.shape = is_ptr, dim, rule, src.shape
        ctx.height = None if operand is None else operand.size(dim)
        return below(src, groups, is_ptr, dim, rows, rule, operand, source)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        groups, arg, source = ctx.saved_tensors
        dim = ctx.dim
        rows = _Rows(groups, ctx.is_ptr, dim, gradient.size(dim), ctx.shape[dim])
        for_src = for_operand = None
        if ctx.rule == TO_WINNER:
            padding = gradient.new_zeros(resized(ctx.shape, dim, 1))  # for empty groups
            for_src = torch.cat([gradient, padding], dim).gather(dim, arg)
        elif ctx.needs_input_grad[1]:
            for_src = rows.reduce(gradient)
        if ctx.rule == ADD and ctx.needs_input_grad[7]:
            for_operand = gradient
            if source is not None:
                for_operand = reduce_groups(gradient, source, False, dim, ctx.height, SUM)[0]
        return (None, for_src, *[None] * 5, for_operand, None)[: len(ctx.needs_input_grad)]


class _Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any,
        below: Callable[..., Tensor],
        src: Tensor,
        groups: Tensor,
        is_ptr: bool,
        dim: int,
        size: int | None,
        log_eps: float | None,
    ) -> Tensor:
        output = below(src, groups, is_ptr, dim, size, log_eps)
        ctx.save_for_backward(output, groups)
        ctx.is_ptr, ctx.dim, ctx.size, ctx.is_log = is_ptr, dim, size, log_eps is not None
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        output, groups = ctx.saved_tensors
        rows = _Rows(groups, ctx.is_ptr, ctx.dim, output.size(ctx.dim), ctx.size)
        shares, terms = (output.exp(), gradient) if ctx.is_log else (output, gradient * output)
        sums = rows.spread(rows.reduce(terms))
        return (None, torch.addcmul(terms, shares, sums, value=-1), *[None] * 5)


class _RowProducts(Function):
    @staticmethod
    def forward(ctx: Any, below: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        ctx.save_for_backward(*arguments)
        return below(*arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        left, i, right, j = ctx.saved_tensors
        for_left = reduce_groups(right, i, False, 0, left.size(0), SUM, j, gradient)[0]
        for_right = reduce_groups(left, j, False, 0, right.size(0), SUM, i, gradient)[0]
        return None, for_left, None, for_right, None


differentiate(reduce_groups, lambda *arguments: list(_Reduce.apply(*arguments)))
differentiate(spread, _Spread.apply)
differentiate(softmax, _Softmax.apply)
differentiate(row_products, _RowProducts.apply)
