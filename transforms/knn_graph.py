from __future__ import annotations

from torch import Tensor
from torch_geometric.utils import to_undirected

import pyg_knn
from pyg_knn.ops import checks
from pyg_knn.ops.distance import as_rows, pair_distance

from .graph_transform import Graph, GraphTransform


class KNNGraph(GraphTransform):
    """Replaces the graph by the exact `k`-nearest-neighbour graph of `data[attr]`.

    It takes `Data`, `HeteroData` and batches of either. `force_undirected` adds the reverse of each
    edge, and `distance` names an attribute to receive the edges' lengths. The other arguments are
    those of `pyg_knn.knn_graph`.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> KNNGraph(1, distance="length")(Data(pos=torch.tensor([[0.0], [1.0], [3.0]]))).length
    tensor([1., 1., 2.])
    """

    shown = ("k", "loop", "force_undirected", "flow", "cosine", "attr", "distance")

    def __init__(
        self,
        k: int = 6,
        loop: bool = False,
        force_undirected: bool = False,
        flow: str = "source_to_target",
        cosine: bool = False,
        num_workers: int = 1,
        attr: str = "pos",
        distance: str | None = None,
    ) -> None:
        checks.is_source_to_target(flow)
        if distance in (attr, "edge_index", "batch", "ptr"):
            raise ValueError(f"'distance' would overwrite '{distance}'")
        self.k = checks.as_count("k", k)
        self.loop = loop
        self.force_undirected = force_undirected
        self.flow = flow
        self.cosine = cosine
        self.num_workers = num_workers
        self.attr = attr
        self.distance = distance

    def build(self, points: Tensor, batch: Tensor | None, ptr: Tensor | None) -> Graph:
        edge_index = pyg_knn.knn_graph(
            points, self.k, batch, self.loop, self.flow, self.cosine, ptr=ptr
        )
        if self.force_undirected:
            edge_index = to_undirected(edge_index, num_nodes=len(points))
        graph = {"edge_index": edge_index}
        if self.distance is not None:
            rows = as_rows(points)
            ends = [rows.index_select(0, index) for index in edge_index]
            graph[self.distance] = pair_distance(ends[0], ends[1], self.cosine)
        return graph

    def most_edges(self, sizes: Tensor) -> Tensor | None:
        if self.force_undirected:
            return None
        return sizes * (sizes if self.loop else sizes - 1).clamp_max(self.k)
