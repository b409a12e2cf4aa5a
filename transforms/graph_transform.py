"""What every graph-building transform does around its search: drop the old graph, store the new
one, and keep a batch's records right."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.distance import as_rows, pair_distance

from . import records
from .point_transform import Points, PointTransform

# "edge_index" and the per-edge attributes that go with it.
Graph = dict[str, Tensor]


class GraphTransform(PointTransform):
    reserved: ClassVar[tuple[str, ...]] = ("edge_index", "batch", "ptr")

    def __init__(self, loop: bool, flow: str, attr: str, distance: str | None) -> None:
        checks.is_source_to_target(flow)
        if distance == attr or distance in self.reserved:
            raise ValueError(f"'distance' would overwrite '{distance}'")
        self.loop = loop
        self.flow = flow
        self.attr = attr
        self.distance = distance

    @abstractmethod
    def build(self, points: Points) -> Graph:
        """The graph, with each example's edges together and the examples in order."""

    def lengths(self, points: Points, graph: Graph) -> Tensor:
        return pair_distance(*edge_ends(points, graph), cosine=False)

    def most_edges(self, sizes: Tensor) -> Tensor | None:
        """A bound on the edges of examples of these sizes. Meeting it saves a read-back."""
        return None

    def apply(self, points: Points) -> None:
        data, nodes, kind = points.data, points.store, points.store._key
        graph = self.build(points)
        if self.distance is not None:
            graph[self.distance] = self.lengths(points, graph)

        edges = nodes if kind is None else data[kind, "near", kind]
        old = self.graph_keys(points, edges)
        for key in old:
            del edges[key]
        for key, value in graph.items():
            edges[key] = value
        if points.slices is None:
            return

        slices = self._edge_slices(graph["edge_index"], points.slices)
        offsets = points.slices[:-1]
        increments = {key: torch.zeros_like(offsets) for key in graph if key != "edge_index"}
        increments["edge_index"] = (
            offsets if edges is nodes else offsets.view(-1, 1, 1).repeat(1, 2, 1)
        )
        records.rewrite(data, records.SLICES, edges, old, dict.fromkeys(graph, slices))
        records.rewrite(data, records.INCREMENTS, edges, old, increments)

    def _edge_slices(self, edge_index: Tensor, node_slices: Tensor) -> Tensor:
        most = None if edge_index.is_cpu else self.most_edges(node_slices.diff())
        if most is not None:
            slices = torch.cat([node_slices[:1], most.cumsum(0)])
            if int(slices[-1]) == edge_index.size(1):
                return slices
        # Either row is sorted by example, which is all that this search needs.
        return torch.searchsorted(edge_index[0], node_slices.to(edge_index.device)).cpu()


def edge_ends(points: Points, graph: Graph) -> tuple[Tensor, Tensor]:
    rows, (source, target) = as_rows(points.values), graph["edge_index"]
    return rows.index_select(0, source), rows.index_select(0, target)
