"""The operators under the reductions, with their derivatives.

Each derivative is made of differentiable operators, so it has derivatives of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

from pyg_knn.ops.groups import along, resized, with_zero_row
from pyg_knn.ops.library import define_differentiable, is_plain_tensor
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
    reduce_fake,
    reduce_kernel,
)
from pyg_knn.ops.spread import (
    ADD,
    COPY,
    TO_WINNER,
    row_products_kernel,
    softmax_kernel,
    spread_fake,
    spread_kernel,
)

Gradients = tuple[Tensor | None, ...]

# Below this, a call into Python takes longer than the work.
FEW_VALUES = 2**17

# What the derivative of a statistic needs from the forward pass.
_NEEDS = {MEAN: COUNT, VARIANCE: COUNT, TOTAL: PEAK, **ARG_OF}
_SIMPLE = {s: s | _NEEDS.get(s, 0) for s in (SUM, MEAN, MIN, MAX)}
_SIMPLE |= {s | arg: s | arg for s, arg in ARG_OF.items()}


def _per_row(values: Tensor, count: Tensor, dim: int) -> Tensor:
    count = along(count.clamp(min=1), dim, values.dim())
    if values.element_size() > 2:
        return values / count
    return (values / count.float()).to(values.dtype)  # half types cannot hold a large count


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

    def products_of_others(self, src: Tensor) -> Tensor:
        is_zero = src == 0
        if src.is_cpu and is_plain_tensor(src) and not is_zero.any():
            return self.spread(self.reduce(src, PRODUCT)) / src
        factors, own_zeros = src.masked_fill(is_zero, 1), is_zero.int()
        other_zeros = self.spread(self.reduce(own_zeros)).sub_(own_zeros)
        rest = self.spread(self.reduce(factors, PRODUCT)) / factors
        if not torch.is_grad_enabled():
            return rest.mul_(other_zeros == 0)
        # Where there is just one, it stands here as itself, which keeps the next derivative right.
        zeros = src.where(is_zero, 0)
        lone_zero = self.spread(self.reduce(zeros)) - zeros
        return rest * torch.where(other_zeros == 1, lone_zero, other_zeros == 0)


class _Simple(Function):
    """One sum, mean or extreme of rows as they are: the commonest case, in the least time."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, done: tuple[Any, ...]) -> tuple[Tensor, ...]:
        (result, *kept), groups, is_ptr, dim, wanted = done
        ctx.save_for_backward(groups, *kept)
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.wanted = (is_ptr, dim, src.shape[dim]), wanted
        # torch's own gather then takes less time than our call.
        ctx.is_small = (
            type(values := src.numel()) is int
            and values < FEW_VALUES
            and not is_ptr
            and groups.dtype is torch.int64
            and groups.device == src.device
        )
        return (result, *kept) if wanted == _SIMPLE[wanted] else (result,)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> Gradients:
        if gradient is None:
            return None, None
        (groups, *kept), (is_ptr, dim, rows) = ctx.saved_tensors, ctx.layout
        if ctx.wanted == MEAN:
            gradient = _per_row(gradient, kept.pop(), dim)
        if ctx.is_small and not kept:
            return gradient.index_select(dim, groups), None
        return spread(gradient, groups, is_ptr, dim, rows, TO_WINNER if kept else COPY, *kept), None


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
        ctx.size = size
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
        rows = _Rows(
            groups, ctx.is_ptr, dim, height if source is None else source.size(0), ctx.size
        )
        needs_weight = weight is not None and ctx.needs_input_grad[8]

        def to_rows(values: Tensor) -> Tensor:
            values = values.to(ctx.dtype)
            if source is None:
                return rows.spread(values)
            return reduce_groups(values, source, False, dim, height, SUM, groups, weight)[0]

        # The sum, the mean and the variance give each row `offset + slope * row`.
        offset, for_src, for_weight = given.get(SUM), None, None
        if MEAN in given:
            offset = _plus(offset, _per_row(given[MEAN], kept[COUNT], dim))
        if VARIANCE in given:
            slope = 2 * _per_row(given[VARIANCE], kept[COUNT], dim)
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
            exponentials = rows.spread(-kept[PEAK], ADD, src.to(kept[PEAK].dtype)).exp_()
            for_src = _plus(for_src, rows.spread(given[TOTAL]).mul_(exponentials))

        for extreme in [s for s in (MIN, MAX) if s in given]:
            arg, values = kept[ARG_OF[extreme]], given[extreme]
            if source is None:
                for_src = _plus(for_src, rows.spread(values, TO_WINNER, arg))
                continue
            # Empty groups go to one more row, which is dropped.
            row = torch.cat([source.long(), arg.new_full((1,), height)])[arg]
            if needs_weight:
                terms = values * with_zero_row(src, dim).gather(dim, row)
                sums = terms.new_zeros(rows.rows + 1).index_add(0, arg.flatten(), terms.flatten())
                for_weight = _plus(for_weight, sums[:-1])
            if weight is not None:
                values = values * pad(weight, (0, 1))[arg]
            sums = values.new_zeros(resized(ctx.shape, dim, height + 1)).scatter_add_(
                dim, row, values
            )
            for_src = _plus(for_src, sums.narrow(dim, 0, height))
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
            for_src = with_zero_row(gradient, dim).gather(dim, arg)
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


def _apply_reduce(below: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    src, groups, is_ptr, dim, size, wanted, *others = arguments
    if others or wanted not in _SIMPLE:
        return [*_Reduce.apply(below, *arguments)]
    # The kernels start first, and run while autograd does its bookkeeping.
    results = below(src, groups, is_ptr, dim, size, _SIMPLE[wanted])
    return [*_Simple.apply(src, (results, groups, is_ptr, dim, wanted))]


reduce_groups = define_differentiable(
    "reduce(Tensor src, Tensor groups, bool is_ptr, int dim, SymInt? size, int wanted, "
    "Tensor? source=None, Tensor? weight=None) -> Tensor[]",
    reduce_kernel,
    reduce_fake,
    _apply_reduce,
)
spread = define_differentiable(
    "spread(Tensor src, Tensor groups, bool is_ptr, int dim, SymInt? rows, int rule, "
    "Tensor? operand=None, Tensor? source=None) -> Tensor",
    spread_kernel,
    spread_fake,
    _Spread.apply,
)
softmax = define_differentiable(
    "softmax(Tensor src, Tensor groups, bool is_ptr, int dim, SymInt? size, float? log_eps) "
    "-> Tensor",
    softmax_kernel,
    lambda src, *_: src.new_empty(src.shape),
    _Softmax.apply,
)
row_products = define_differentiable(
    "row_products(Tensor left, Tensor left_rows, Tensor right, Tensor right_rows) -> Tensor",
    row_products_kernel,
    lambda left, left_rows, *_: left.new_empty(left_rows.size(0)),
    _RowProducts.apply,
)
