from __future__ import annotations

import pyg_knn
from pyg_knn.ops import checks

from .graph_transform import Graph, GraphTransform
from .point_transform import Points


class RadiusGraph(GraphTransform):
    """Replaces the graph by the edges between all points of `data[attr]` that are closer than `r`.

    It takes `Data`, `HeteroData` and batches of either. `distance` names an attribute to receive
    the edges' lengths. The other arguments are those of `pyg_knn.radius_graph`.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> RadiusGraph(1.5)(Data(pos=torch.tensor([[0.0], [1.0], [3.0]]))).edge_index.tolist()
    [[1, 0], [0, 1]]
    """

    shown = ("r", "loop", "max_num_neighbors", "flow", "keep", "attr", "distance")

    def __init__(
        self,
        r: float,
        loop: bool = False,
        max_num_neighbors: int | None = None,
        flow: str = "source_to_target",
        num_workers: int = 1,
        keep: str = "first",
        attr: str = "pos",
        distance: str | None = None,
    ) -> None:
        super().__init__(loop, flow, attr, distance)
        checks.keeps_nearest(keep)
        self.r = checks.as_real("r", r)
        checks.check_radius(self.r)
        self.max_num_neighbors = checks.as_cap(max_num_neighbors)
        self.num_workers = num_workers
        self.keep = keep

    def build(self, points: Points) -> Graph:
        edge_index = pyg_knn.radius_graph(
            points.values,
            self.r,
            points.batch,
            self.loop,
            self.max_num_neighbors,
            self.flow,
            ptr=points.ptr,
            keep=self.keep,
        )
        return {"edge_index": edge_index}
