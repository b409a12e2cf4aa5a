"""Message passing for messages that start as `own[target] + other[source]`.

A first linear layer has that form, with each part computed once for a node. If only a BatchNorm and
rising activations follow, an extreme passes through them to `other`, and no message is ever stored.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from pyg_knn.nn.aggregation import plain_statistic
from pyg_knn.nn.network import Step, is_batch_norm, is_linear, is_untouched, never_falls, run
from pyg_knn.nn.normalised import normalised
from pyg_knn.ops.operators import reduce_groups, spread
from pyg_knn.ops.reduce import COUNT, MAX, MEAN, MIN, SUM
from pyg_knn.ops.spread import ADD

# Values in all messages. With fewer, a GPU waits for the host, and fusion takes more operators.
LEAST_FUSED_ON_GPU = 2**23
# In values that a CPU moves: what fusion costs a call, and each output of a node.
CPU_COSTS = (140_000, 12)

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


def is_worth_fusing(edge_index: Any, nodes: int, first: Any) -> bool:
    """For a network's first step."""
    if not (
        is_linear(first)
        and isinstance(edge_index, Tensor)
        and edge_index.layout == torch.strided
        and edge_index.dim() == 2
        and edge_index.size(0) == 2
    ):
        return False
    if torch.compiler.is_compiling() or (edge_index.is_cpu and torch.is_grad_enabled()):
        return True
    edges, (outputs, inputs) = edge_index.size(1), first.weight.shape
    if edge_index.is_cpu:
        return edges * (inputs + outputs) >= CPU_COSTS[0] + CPU_COSTS[1] * nodes * outputs
    return edges * outputs >= LEAST_FUSED_ON_GPU * (1 if torch.is_grad_enabled() else 8)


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

    statistic = plain_statistic(layer.aggr_module)
    assert statistic is not None
    wanted = MEAN if statistic == SUM else statistic
    has_norm = len(steps) > 0 and is_batch_norm(steps[0])
    if has_norm:
        result, count = normalised(steps[0], own, other, source, target, wanted)
    else:
        chosen, count = reduce_groups(other, target, False, 0, size, wanted | COUNT, source)
        count = count[:, None]
        result = own.masked_fill(count == 0, 0) + chosen
    result = (result * count if statistic == SUM else result).to(dtype)
    return run(steps[has_norm:], result).masked_fill(count == 0, 0) if steps else result
