"""The DGCNN paper's layer in training on a GPU: a linear layer, BatchNorm, a ReLU and a maximum.

The general fusion would keep the GPU waiting for the host, so this one has kernels of its own.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear

from pyg_knn import knn_table
from pyg_knn.nn.aggregation import plain_statistic
from pyg_knn.nn.fusion import linear_dtype, shared_origin
from pyg_knn.nn.network import (
    Step,
    is_batch_norm,
    is_linear,
    is_plain,
    is_untouched,
    never_falls,
    steps_of,
)
from pyg_knn.nn.normalised import find
from pyg_knn.ops.edge_norm import MOST_NEIGHBOURS, EdgeNorm, Running, Settings, backend_for
from pyg_knn.ops.reduce import MAX


def paper_layer(layer: Any, x: Tensor, batch: Tensor | None) -> Tensor | None:
    """The output of a fusable `DynamicEdgeConv`, or None if it is not of that kind."""
    backend, steps = backend_for(x), steps_of(layer.nn)
    if backend is None or len(steps) < 2 or not (is_linear(steps[0]) and is_batch_norm(steps[1])):
        return None
    first, norm, *rest = steps
    weight, slope = first.weight, _slope_of(rest)
    dtype, channels = linear_dtype(x.dtype, weight), weight.shape[0]
    tracks = norm.track_running_stats
    vectors = (norm.weight, norm.bias, *((norm.running_mean, norm.running_var) if tracks else ()))
    if not (
        norm.training
        and slope is not None
        and dtype is not None
        and weight.dtype in (torch.float32, torch.float64)
        and weight.numel() > 0
        and weight.shape[1] == 2 * x.shape[1]
        and 2 <= layer.k <= min(x.shape[0], MOST_NEIGHBOURS)
        and plain_statistic(layer.aggr_module) == MAX
        and is_untouched(layer.aggr_module)
        and all(_suits(vector, channels, weight) for vector in vectors)
    ):
        return None

    points = x.detach()
    table = knn_table(points, points, layer.k, batch, batch)[0]
    with torch.autocast(x.device.type, enabled=False):  # in half precision the parts would cancel
        origin = shared_origin(x, x).to(weight.dtype)
        halves = weight.reshape(channels, 2, -1).transpose(0, 1).flatten(0, 1)
        projected, running = linear(x - origin, halves), None
        if tracks:
            with torch.no_grad():
                shift = linear(origin, halves[:channels], first.bias)
            batches = norm.num_batches_tracked.add_(1)
            running = Running(norm.running_mean, norm.running_var, shift, batches, norm.momentum)
    settings = Settings(backend, norm.eps, slope, running, partial(_reference, norm.eps, slope))
    return EdgeNorm.apply(projected, table, norm.weight, norm.bias, first.bias, settings).to(dtype)


def _slope_of(activations: list[Step]) -> float | None:
    """Below zero, if they amount to a ReLU that never falls."""
    if len(activations) != 1:
        return None if activations else 1.0
    if is_plain(activations[0], nn.LeakyReLU) and never_falls(activations[0]):
        return activations[0].negative_slope
    return 0.0 if is_plain(activations[0], nn.ReLU) else None


def _suits(vector: Tensor | None, channels: int, weight: Tensor) -> bool:
    return (
        type(vector) in (Tensor, nn.Parameter)
        and vector is not None
        and (vector.shape, vector.dtype, vector.device)
        == ((channels,), weight.dtype, weight.device)
        and vector.is_contiguous()
    )


def _reference(
    eps: float, slope: float, projected: Tensor, table: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    own, other = projected.chunk(2, 1)
    target, slots = (table >= 0).nonzero().unbind(1)
    found = find(own - other, other, weight, bias, table[target, slots], target, MAX, eps)
    return leaky_relu(found.result, slope).masked_fill(found.counts == 0, 0)
