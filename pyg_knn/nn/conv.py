"""PyG's point-cloud layers on these kernels. Each subclasses PyG's, and takes its arguments.

PyG builds each class's `propagate` from the `propagate_type` comment in its source.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn.functional import linear
from torch_geometric.typing import Adj
from torch_geometric.utils import add_self_loops, remove_self_loops

from pyg_knn import gather_coo, knn
from pyg_knn.nn.aggregation import MultiAggregation, on_kernels, plain_statistic
from pyg_knn.nn.dynamic import paper_layer
from pyg_knn.nn.fusion import (
    is_fusable,
    is_worth_fusing,
    linear_dtype,
    needs_no_messages,
    pass_messages,
    shared_origin,
)
from pyg_knn.nn.network import is_plain, run, steps_of
from pyg_knn.ops.groups import wide
from pyg_knn.ops.operators import reduce_groups
from pyg_knn.ops.reduce import MAX, MEAN

Pair = tuple[Tensor, Tensor]
Batches = Tensor | tuple[Tensor | None, Tensor | None] | None


class EdgeConv(pyg.EdgeConv):
    """Aggregates `nn(cat([x_i, x_j - x_i]))` over the edges from j to i.

    >>> layer = EdgeConv(torch.nn.Linear(6, 8))
    >>> layer(torch.rand(3, 3), torch.tensor([[1, 2, 0], [0, 0, 1]])).shape
    torch.Size([3, 8])
    """

    def __init__(self, nn: Callable[..., Tensor], aggr: Any = "max", **kwargs: Any) -> None:
        super().__init__(nn, aggr, **kwargs)
        self.aggr_module: Any = on_kernels(self.aggr_module)

    def forward(self, x: Tensor | Pair, edge_index: Adj) -> Tensor:
        pair = (x, x) if isinstance(x, Tensor) else x
        result = _fused_edge_conv(self, EdgeConv, pair, edge_index)
        # propagate_type: (x: PairTensor)
        return self.propagate(edge_index, x=pair) if result is None else result


class DynamicEdgeConv(pyg.DynamicEdgeConv):
    """`EdgeConv` on the graph of each point's k nearest, itself among them, in feature space."""

    def __init__(
        self,
        nn: Callable[..., Tensor],
        k: int,
        aggr: Any = "max",
        num_workers: int = 1,
        **kwargs: Any,
    ) -> None:
        # PyG's own constructor insists on pyg-lib.
        pyg.MessagePassing.__init__(self, aggr=aggr, flow="source_to_target", **kwargs)
        self.aggr_module: Any = on_kernels(self.aggr_module)
        self.nn, self.k, self.num_workers = nn, k, num_workers
        self.reset_parameters()

    def forward(self, x: Tensor | Pair, batch: Batches = None) -> Tensor:
        if isinstance(x, Tensor) and not isinstance(batch, tuple):
            result = paper_layer(self, x, batch) if is_fusable(self, DynamicEdgeConv, x) else None
            if result is not None:
                return result
        pair = (x, x) if isinstance(x, Tensor) else x
        edge_index = _nearest_edges(pair, self.k, batch)
        result = _fused_edge_conv(self, DynamicEdgeConv, pair, edge_index)
        # propagate_type: (x: PairTensor)
        return self.propagate(edge_index, x=pair) if result is None else result


class PointNetConv(pyg.PointNetConv):
    """`global_nn` of the aggregate of `local_nn(cat([x_j, pos_j - pos_i]))`."""

    def __init__(
        self,
        local_nn: Callable[..., Tensor] | None = None,
        global_nn: Callable[..., Tensor] | None = None,
        add_self_loops: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(local_nn, global_nn, add_self_loops, **kwargs)
        self.aggr_module: Any = on_kernels(self.aggr_module)

    def forward(
        self,
        x: Tensor | tuple[Tensor | None, Tensor | None] | None,
        pos: Tensor | Pair,
        edge_index: Adj,
    ) -> Tensor:
        features = x if isinstance(x, tuple) else (x, None)
        points = (pos, pos) if isinstance(pos, Tensor) else pos
        result = self._fused(features, points, edge_index)
        if result is None:
            # propagate_type: (x: PairOptTensor, pos: PairTensor)
            return super().forward(x, pos, edge_index)
        return result if self.global_nn is None else self.global_nn(result)

    def _fused(
        self, features: tuple[Tensor | None, Tensor | None], points: Pair, edge_index: Adj
    ) -> Tensor | None:
        first, *rest = steps_of(self.local_nn) or [self.local_nn]
        if not (
            is_fusable(self, PointNetConv, *features, *points)
            and self.flow == "source_to_target"
            and is_worth_fusing(edge_index, points[1].size(0), first)
        ):
            return None
        (x, _), (pos_j, pos_i), axes = features, points, points[0].size(1)
        inputs = torch.promote_types(pos_j.dtype, pos_i.dtype)
        dtype = linear_dtype(
            inputs if x is None else torch.promote_types(inputs, x.dtype), first.weight
        )
        if (
            dtype is None
            or first.weight.size(1) != axes + (0 if x is None else x.size(1))
            or pos_i.size(1) != axes
            or any(
                a is not None and a.size(0) != b.size(0)
                for a, b in zip(features, points, strict=True)
            )
        ):
            return None
        if self.add_self_loops:
            nodes = min(pos_j.size(0), pos_i.size(0))
            edge_index = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=nodes)[0]
        source, target = edge_index.unbind()
        for_x, for_pos = first.weight.split([first.weight.size(1) - axes, axes], 1)
        x = _cast(x, for_x.dtype)

        if needs_no_messages(self, rest, source.size(0)):
            # Neighbours are often far closer to each other than to any origin, and in float32 the
            # difference of their products would cancel.
            origin, weight = shared_origin(pos_j, pos_i).double(), for_pos.double()
            own = linear(origin - pos_i, weight, _cast(first.bias, torch.float64))
            other = linear(pos_j - origin, weight)
            other = other if x is None else other + linear(x, for_x)
            return pass_messages(self, own, other, source, target, rest, dtype)
        offsets = gather_coo(pos_j, source) - gather_coo(pos_i, target)
        if x is None:
            messages = first(offsets)
        else:
            messages = gather_coo(linear(x, for_x, first.bias), source)
            messages.addmm_(offsets.to(dtype), for_pos.to(dtype).T)
        return self.aggregate(run(rest, messages), target, dim_size=pos_i.size(0))


class GravNetConv(pyg.GravNetConv):
    """The mean and the maximum of features, by distance, over neighbours in a learned space."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        space_dimensions: int,
        propagate_dimensions: int,
        k: int,
        num_workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        # PyG's own constructor insists on pyg-lib.
        pyg.MessagePassing.__init__(self, aggr=["mean", "max"], flow="source_to_target", **kwargs)
        self.aggr_module: Any = on_kernels(self.aggr_module)
        self.in_channels, self.out_channels, self.k = in_channels, out_channels, k
        self.lin_s = pyg.Linear(in_channels, space_dimensions)
        self.lin_h = pyg.Linear(in_channels, propagate_dimensions)
        self.lin_out1 = pyg.Linear(in_channels, out_channels, bias=False)
        self.lin_out2 = pyg.Linear(2 * propagate_dimensions, out_channels)
        self.reset_parameters()

    def forward(self, x: Tensor | Pair, batch: Batches = None) -> Tensor:
        x_j, x_i = (x, x) if isinstance(x, Tensor) else x
        features, space_j = self.lin_h(x_j), self.lin_s(x_j)
        space_i = space_j if isinstance(x, Tensor) else self.lin_s(x_i)
        edge_index = _nearest_edges((space_j, space_i), self.k, batch)
        source, target = edge_index.unbind()
        offsets = gather_coo(space_j, source) - gather_coo(space_i, target)
        weight, size = (-10 * offsets.pow(2).sum(-1)).exp(), x_i.size(0)
        if self._is_fusable(features):
            values = features.to(torch.promote_types(features.dtype, weight.dtype))
            parts = reduce_groups(values, target, False, 0, size, MEAN | MAX, source, weight)
            result = self.aggr_module.combine(parts)
        else:
            # propagate_type: (x: OptPairTensor, edge_weight: OptTensor)
            result = self.propagate(
                edge_index, x=(features, None), edge_weight=weight, size=(x_j.size(0), size)
            )
        return self.lin_out1(x_i) + self.lin_out2(result)

    def _is_fusable(self, features: Tensor) -> bool:
        return (
            is_fusable(self, GravNetConv, features)
            and is_plain(self.aggr_module, MultiAggregation)
            and [plain_statistic(aggr) for aggr in self.aggr_module.aggrs] == [MEAN, MAX]
        )


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def _nearest_edges(points: Pair, k: int, batch: Batches) -> Tensor:
    if points[0].dim() != 2:
        raise ValueError(f"'x' must have shape [N, F] (got {list(points[0].shape)})")
    return knn(*points, k, *(batch if isinstance(batch, tuple) else (batch, batch))).flip(0)


def _fused_edge_conv(layer: Any, original: type, x: Pair, edge_index: Adj) -> Tensor | None:
    first, *rest = steps_of(layer.nn) or [layer.nn]
    if not (is_fusable(layer, original, *x) and is_worth_fusing(edge_index, x[1].size(0), first)):
        return None
    x_j, x_i = x
    dtype = linear_dtype(torch.promote_types(x_i.dtype, x_j.dtype), first.weight)
    is_reversed = layer.flow == "target_to_source"
    if (
        dtype is None
        or not 2 * x_i.size(1) == 2 * x_j.size(1) == first.weight.size(1)
        or (is_reversed and x_i is not x_j)  # PyG has more than one reading of this
    ):
        return None
    # In half precision the two parts would cancel.
    with torch.autocast(first.weight.device.type, enabled=False):
        working = wide(dtype)
        for_own, for_offset = first.weight.to(working).chunk(2, 1)
        origin = shared_origin(x_j, x_i).to(working)
        at_origin = linear(origin, for_own, _cast(first.bias, working))
        near_j = x_j - origin
        near_i = near_j if x_i is x_j else x_i - origin
        own, other = linear(near_i, for_own - for_offset, at_origin), linear(near_j, for_offset)
    source, target = edge_index.unbind()[:: -1 if is_reversed else 1]
    return pass_messages(layer, own, other, source, target, rest, dtype)
