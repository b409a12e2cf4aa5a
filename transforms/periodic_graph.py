"""The periodic graphs, which read `cell` and `pbc` and also write `edge_shift`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

import pyg_knn
from pyg_knn.ops import checks
from pyg_knn.ops.distance import pair_distance

from . import records
from .graph_transform import Graph, GraphTransform
from .point_transform import Points
from .radius_graph import RadiusGraph


class PeriodicTransform(GraphTransform):
    reserved = (*GraphTransform.reserved, "edge_shift", "cell", "pbc")

    def lengths(self, points: Points, graph: Graph) -> Tensor:
        vectors = pyg_knn.edge_vectors(
            points.values,
            graph["edge_index"],
            graph["edge_shift"],
            _cell(points),
            points.batch_vector(),
        )
        return pair_distance(vectors, vectors.new_zeros(()), cosine=False)


class PeriodicRadiusGraph(PeriodicTransform, RadiusGraph):
    """`RadiusGraph` in the periodic `data.cell`, along the axes of `data.pbc` or else along all.

    It sets `edge_index` and `edge_shift`, as `pyg_knn.periodic_radius_graph` returns them.

    >>> from torch_geometric.data import Data
    >>> crystal = Data(pos=torch.zeros(1, 3), cell=torch.eye(3), pbc=[True, True, False])
    >>> PeriodicRadiusGraph(1.1)(crystal)
    Data(pos=[1, 3], cell=[3, 3], pbc=[3], edge_index=[2, 4], edge_shift=[4, 3])
    """

    def build(self, points: Points) -> Graph:
        edge_index, shift = pyg_knn.periodic_radius_graph(
            points.values,
            self.r,
            _cell(points),
            _pbc(points),
            points.batch,
            self.loop,
            self.max_num_neighbors,
            self.flow,
            ptr=points.ptr,
            keep=self.keep,
        )
        return {"edge_index": edge_index, "edge_shift": shift}


class PeriodicKNNGraph(PeriodicTransform):
    """The graph of `pyg_knn.periodic_knn_graph`. The rest is as for `PeriodicRadiusGraph`.

    >>> from torch_geometric.data import Data
    >>> crystal = Data(pos=torch.zeros(1, 2), cell=torch.tensor([[2.0, 0.0], [0.0, 3.0]]))
    >>> PeriodicKNNGraph(3, distance="length")(crystal).length
    tensor([2., 2., 3.])
    """

    shown = ("k", "loop", "flow", "attr", "distance")

    def __init__(
        self,
        k: int,
        loop: bool = False,
        flow: str = "source_to_target",
        attr: str = "pos",
        distance: str | None = None,
    ) -> None:
        super().__init__(loop, flow, attr, distance)
        self.k = checks.as_count("k", k)

    def build(self, points: Points) -> Graph:
        edge_index, shift = pyg_knn.periodic_knn_graph(
            points.values,
            self.k,
            _cell(points),
            _pbc(points),
            points.batch,
            self.loop,
            self.flow,
            ptr=points.ptr,
        )
        return {"edge_index": edge_index, "edge_shift": shift}


def _find(points: Points, key: str) -> tuple[Tensor | None, bool]:
    """The attribute of the node type, or else of the whole data, and whether it was collated."""
    store = points.store if key in points.store else points.data.stores[0]
    value: Any = store.get(key)
    collated = key in records.read(points.data, records.SLICES, store)
    if value is None or isinstance(value, Tensor):
        return value, collated
    # Arrays and lists reach a batch as a list of them.
    value = torch.tensor(np.array(value), device="cpu")
    return value.flatten(0, 1) if collated and value.dim() > 1 else value, collated


def _cell(points: Points) -> Tensor:
    cell, _ = _find(points, "cell")
    if cell is None:
        raise ValueError(f"'cell' is missing from the data, which has {points.data.keys()}")
    return cell


def _pbc(points: Points) -> bool | Tensor:
    pbc, collated = _find(points, "pbc")
    if pbc is None:
        return True
    if pbc.dim() == 1 and len(pbc) == (points.data.num_graphs if collated else 1):
        # One flag for each example.
        return pbc[:, None].expand(-1, points.values.size(1) if points.values.dim() == 2 else 1)
    return pbc
