from __future__ import annotations

from torch import Tensor
from torch_geometric.utils import to_undirected

import pyg_knn
from pyg_knn.ops import checks
from pyg_knn.ops.distance import pair_distance

from .graph_transform import Graph, GraphTransform, edge_ends
from .point_transform import Points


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
        super().__init__(loop, flow, attr, distance)
        self.k = checks.as_count("k", k)
        self.force_undirected = force_undirected
        self.cosine = cosine
        self.num_workers = num_workers

    def build(self, points: Points) -> Graph:
        edge_index = pyg_knn.knn_graph(
            points.values, self.k, points.batch, self.loop, self.flow, self.cosine, ptr=points.ptr
        )
        if self.force_undirected:
            edge_index = to_undirected(edge_index, num_nodes=len(points.values))
        return {"edge_index": edge_index}

    def lengths(self, points: Points, graph: Graph) -> Tensor:
        return pair_distance(*edge_ends(points, graph), self.cosine)

    def most_edges(self, sizes: Tensor) -> Tensor | None:
        if self.force_undirected:
            return None
        return sizes * (sizes if self.loop else sizes - 1).clamp_max(self.k)
