"""Message passing for messages that start as `own[target] + other[source]`.

A first linear layer has that form, with each part computed once for a node. If only a BatchNorm and
rising activations follow, an extreme passes through them to `other`, and BatchNorm's statistics
follow from each node's count, mean and variance. Then no message is ever stored.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.nn import MessagePassing

from pyg_knn.nn.aggregation import plain_statistic
from pyg_knn.nn.network import Step, is_batch_norm, is_linear, is_untouched, never_falls, run
from pyg_knn.ops.operators import reduce_groups, spread
from pyg_knn.ops.reduce import ARG_MAX, ARG_MIN, COUNT, MAX, MEAN, MIN, SUM, VARIANCE
from pyg_knn.ops.spread import ADD

# Values in all messages. With fewer, a GPU waits for the host, and fusion takes more operators.
LEAST_FUSED_ON_GPU = 2**23

_STAGES = ("propagate", "message", "aggregate", "update")
_HOOKS = tuple(f"_{stage}_forward{when}_hooks" for stage in _STAGES[:3] for when in ("", "_pre"))


def is_fusable(layer: Any, original: type, *features: Tensor | None) -> bool:
    """Whether `propagate` would do nothing but `original`'s message and the aggregation."""
    return (
        not any(stage in layer.__dict__ for stage in _STAGES)
        and not any(getattr(layer, hooks) for hooks in _HOOKS)
        and not layer.explain
        and layer.decomposed_layers == 1
        and layer.node_dim in (0, -2)
        and layer.aggr_module is not None
        and type(layer) is original
        and all(
            x is None or (x.dim() == 2 and x.is_floating_point() and (x.is_cpu or x.is_cuda))
            for x in features
        )
    )


def is_worth_fusing(edge_index: Any, first: Any) -> bool:
    """For a network's first step."""
    if not (
        is_linear(first)
        and isinstance(edge_index, Tensor)
        and edge_index.layout == torch.strided
        and edge_index.dim() == 2
        and edge_index.size(0) == 2
    ):
        return False
    if edge_index.is_cpu or torch.compiler.is_compiling():
        return True
    return edge_index.size(1) * first.weight.size(0) >= LEAST_FUSED_ON_GPU


def linear_dtype(inputs: torch.dtype, weight: Tensor) -> torch.dtype | None:
    """That of a linear layer's output, or None if it would refuse the inputs."""
    device = weight.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (inputs, weight.dtype):
        return torch.get_autocast_dtype(device)
    return inputs if inputs == weight.dtype else None


def shared_origin(a: Tensor, b: Tensor) -> Tensor:
    """The point of their bounding box that is nearest to zero.

    Measured from it, an offset no longer cancels, and no point is larger than it was.
    """
    points = a.detach() if a is b else torch.cat([a.detach(), b.detach()])
    if points.size(0) == 0:
        return points.new_zeros(points.size(1))
    lowest, highest = points.aminmax(dim=0)
    return lowest.clamp(min=0).minimum(highest).nan_to_num(0, 0, 0)


def needs_no_messages(layer: MessagePassing, steps: list[Step], edges: int) -> bool:
    """For the steps after the first linear layer."""
    statistic = plain_statistic(layer.aggr_module)
    # BatchNorm has rules of its own for fewer than two values.
    has_few_edges = not torch.compiler.is_compiling() and edges < 2
    if statistic is None or not is_untouched(layer.aggr_module) or has_few_edges:
        return False
    activations = steps[1:] if steps and is_batch_norm(steps[0]) else steps
    return all(map(never_falls, activations)) if statistic & (MIN | MAX) else not activations


def pass_messages(
    layer: MessagePassing,
    own: Tensor,
    other: Tensor,
    source: Tensor,
    target: Tensor,
    steps: list[Any],
    dtype: torch.dtype,
) -> Tensor:
    """Aggregates what `steps` make of the messages, as if those were of `dtype`."""
    size = own.size(0)
    if not needs_no_messages(layer, steps, source.size(0)):
        messages = spread(own, target, False, 0, None, ADD, other, source)
        return layer.aggregate(run(steps, messages.to(dtype)), target, dim_size=size)

    def of_neighbours(values: Tensor, wanted: int) -> list[Tensor]:
        return reduce_groups(values, target, False, 0, size, wanted, source)

    statistic = plain_statistic(layer.aggr_module)
    norm, steps = (steps[0], steps[1:]) if steps and is_batch_norm(steps[0]) else (None, steps)
    is_live = norm is not None and (norm.training or norm.running_mean is None)
    if is_live:
        means, variances, count = of_neighbours(other, MEAN | VARIANCE | COUNT)
    if statistic in (SUM, MEAN):
        chosen, count = (means, count) if is_live else of_neighbours(other, MEAN | COUNT)
    elif norm is None or norm.weight is None:
        chosen, count = of_neighbours(other, MAX | COUNT if statistic == MAX else MIN | COUNT)
    else:
        # A negative scale turns the order round. The winner's own value is looked up, for the
        # gradient of a scale that is zero.
        ranks = other.detach() * norm.weight.detach().sign()
        arg, count = of_neighbours(ranks, (ARG_MAX if statistic == MAX else ARG_MIN) | COUNT)
        chosen = other.gather(0, pad(source.long(), (0, 1))[arg])

    count = count[:, None]
    is_empty = count == 0
    own = own.masked_fill(is_empty, 0)
    result = own + chosen
    if norm is not None:
        mean, variance = norm.running_mean, norm.running_var
        if is_live:
            mean, variance = _moments(norm, own + means, variances, count, source.size(0))
        scale = (variance.to(own.dtype) + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        result = result - mean
        result = result * scale if norm.bias is None else torch.addcmul(norm.bias, result, scale)
    result = (result * count if statistic == SUM else result).to(dtype)
    return run(steps, result).masked_fill(is_empty, 0) if steps or norm else result


def _moments(
    norm: Any, means: Tensor, variances: Tensor, count: Tensor, edges: int
) -> tuple[Tensor, Tensor]:
    """The mean and the variance of all messages, from each node's. It updates `norm`'s own."""
    shares = count.to(means.dtype) / edges
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if norm.training and norm.track_running_stats:
        with torch.no_grad():
            batches, dtype = norm.num_batches_tracked.add_(1), norm.running_mean.dtype
            momentum = batches.to(dtype).reciprocal() if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(dtype), momentum)
            norm.running_var.lerp_((variance * (edges / (edges - 1))).to(dtype), momentum)
    return mean, variance
