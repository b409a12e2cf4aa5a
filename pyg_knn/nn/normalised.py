"""BatchNorm over the messages `own[target] + other[source]`, with none of them stored.

Its statistics follow from each node's count, mean and variance, and an extreme passes through it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.nn.functional import pad

from pyg_knn.ops.edge_norm import gradients_again
from pyg_knn.ops.operators import reduce_groups
from pyg_knn.ops.reduce import ARG_OF, COUNT, MEAN, VARIANCE


class Found(NamedTuple):
    result: Tensor  # meaningless for a node without messages
    counts: Tensor  # [nodes, 1]
    mean: Tensor
    variance: Tensor
    own: Tensor  # zero for a node without messages
    centred: Tensor  # each node's reduced message, less the mean
    deviations: Tensor | None  # the same for its mean message
    winners: Tensor | None  # the sources of the extremes


def normalised(
    norm: Any, own: Tensor, other: Tensor, source: Tensor, target: Tensor, statistic: int
) -> tuple[Tensor, Tensor]:
    """The MEAN, MIN or MAX of each node's messages after `norm`, which is updated; their count."""
    is_live = norm.training or norm.running_mean is None
    inputs = (own, other, norm.weight, norm.bias, source, target, statistic, norm.eps)
    if (
        is_live
        and statistic != MEAN
        and norm.weight is not None
        and norm.bias is not None
        and not torch.compiler.is_compiling()
        and forward_ad._current_level < 0
    ):
        result, count, mean, variance = _LiveExtreme.apply(*inputs)
    else:
        running = None if is_live else (norm.running_mean, norm.running_var)
        result, count, mean, variance = find(*inputs, running)[:4]
    if norm.training and norm.track_running_stats:
        _update(norm, mean.detach(), variance.detach(), source.size(0))
    return result, count


def find(
    own: Tensor,
    other: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    source: Tensor,
    target: Tensor,
    statistic: int,
    eps: float,
    running: tuple[Tensor, Tensor] | None = None,
) -> Found:
    def of_neighbours(values: Tensor, wanted: int) -> list[Tensor]:
        return reduce_groups(values, target, False, 0, own.size(0), wanted, source)

    deviations = winners = None
    if running is None:
        means, variances, count = of_neighbours(other, MEAN | VARIANCE | COUNT)
    if statistic == MEAN and running is None:
        chosen = means
    elif statistic == MEAN or weight is None:
        chosen, count = of_neighbours(other, statistic | COUNT)
    else:
        # A negative scale turns the order round. The winner's own value is looked up, for the
        # gradient of a scale that is zero.
        ranks = other.detach() * weight.detach().sign()
        arg, count = of_neighbours(ranks, ARG_OF[statistic] | COUNT)
        winners = pad(source.long(), (0, 1))[arg]
        chosen = other.gather(0, winners)

    count = count[:, None]
    own = own.masked_fill(count == 0, 0)
    if running is None:
        means, shares = own + means, count.to(own.dtype) / source.size(0)
        mean = (shares * means).sum(0)
        deviations = means - mean
        variance = (shares * torch.addcmul(variances, deviations, deviations)).sum(0)
    else:
        mean, variance = running
    scale = (variance.to(own.dtype) + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    centred = own + chosen - mean
    result = centred * scale if bias is None else torch.addcmul(bias, centred, scale)
    return Found(result, count, mean, variance, own, centred, deviations, winners)


class _LiveExtreme(Function):
    """`find` as training has it, with a derivative in far fewer operators than autograd's."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        found = find(*inputs)
        ctx.save_for_backward(*inputs[:6], *found[1:])
        ctx.mark_non_differentiable(*found[1:4])
        ctx.set_materialize_grads(False)
        ctx.constants = inputs[6:]
        return found[:4]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 8
        *inputs, count, mean, variance, own, centred, deviations, winners = ctx.saved_tensors
        if torch.is_grad_enabled():  # a further derivative is to come
            rest = (*inputs[4:], *ctx.constants)
            again = gradients_again(
                lambda *first: find(*first, *rest).result, (*inputs[:4],), gradient
            )
            return *again, *[None] * 4

        _, other, weight, _, source, target = inputs
        inverse = (variance + ctx.constants[1]).rsqrt()
        for_bias, for_weight = gradient.sum(0), (gradient * centred).sum(0) * inverse
        # Through the statistics, every message gets `offset + slope * (message - mean)`.
        scale = inverse * weight
        factor = scale / -source.size(0)
        offset, slope = factor * for_bias, factor * for_weight * inverse
        for_winner = gradient * scale
        for_own = for_winner.addcmul(torch.addcmul(offset, deviations, slope), count)

        sent, degree = reduce_groups(own, source, False, 0, other.size(0), MEAN | COUNT, target)
        degree = degree[:, None]
        for_other = torch.addcmul(offset - slope * mean, sent.add_(other), slope).mul_(degree)
        for_other.masked_fill_(degree == 0, 0).scatter_add_(0, winners, for_winner)
        return for_own, for_other, for_weight, for_bias, *[None] * 4


def _update(norm: Any, mean: Tensor, variance: Tensor, edges: int) -> None:
    batches, dtype = norm.num_batches_tracked.add_(1), norm.running_mean.dtype
    momentum = batches.to(dtype).reciprocal() if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(dtype), momentum)
    norm.running_var.lerp_((variance * (edges / (edges - 1))).to(dtype), momentum)
