"""What every transform here does first: find the points of each store, and their examples."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import E_KEYS, N_KEYS, BaseStorage
from torch_geometric.transforms import BaseTransform

import pyg_knn
from pyg_knn.ops import checks

from . import records

ALWAYS_OF_THE_GRAPH = frozenset({*E_KEYS, "adj", "adj_t", "num_edges"})
# These keep their meaning even when they happen to be as long as the nodes or the edge list.
OF_THE_EXAMPLE = frozenset({"ptr", "face", "cell", "pbc"})


class Points(NamedTuple):
    """At most one of `batch` and `ptr` is set."""

    data: Any
    store: BaseStorage
    values: Tensor
    batch: Tensor | None
    ptr: Tensor | None
    slices: Tensor | None  # a collated batch's ptr, on the host

    def batch_vector(self) -> Tensor | None:
        batch = self.store.get("batch")
        if batch is None and self.ptr is not None:
            batch = pyg_knn.ptr_to_batch(self.ptr)
        return None if batch is None else batch.to(self.values.device).long()


class PointTransform(BaseTransform):
    shown: ClassVar[tuple[str, ...]]  # every argument that changes the result
    attr: str = "pos"

    @abstractmethod
    def apply(self, points: Points) -> None:
        """Changes `points.data`, which is a shallow copy."""

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        if not isinstance(data, (Data, HeteroData)):
            raise TypeError(f"'data' must be Data or HeteroData (got {type(data).__name__})")
        stores = [store for store in data.node_stores if self.attr in store]
        if not stores:
            raise ValueError(f"'{self.attr}' is missing from the data, which has {data.keys()}")
        for nodes in stores:
            values = checks.as_tensor(self.attr, nodes[self.attr])
            checks.check_points(self.attr, values)
            slices = self._node_slices(data, nodes, len(values))
            batch, ptr = None, nodes.get("ptr")
            if ptr is None:
                batch = nodes.get("batch")
                ptr = slices if batch is None else None
            self.apply(Points(data, nodes, values, batch, ptr, slices))
        return data

    def _node_slices(self, data: Any, nodes: BaseStorage, size: int) -> Tensor | None:
        """The points may have been set after collation."""
        noted = records.read(data, records.SLICES, nodes)
        for key in (self.attr, "pos", "x"):
            if isinstance(slices := noted.get(key), Tensor) and int(slices[-1]) == size:
                return slices
        return nodes["ptr"].cpu() if noted and "ptr" in nodes else None

    def graph_keys(self, points: Points, edges: BaseStorage) -> list[str]:
        """The keys that describe a store's edges."""
        data, num_nodes = points.data, len(points.values) if edges is points.store else None
        slices = records.read(data, records.SLICES, edges)
        count = records.length(data, edges, "edge_index") if "edge_index" in edges else None

        def is_per_edge(key: str) -> bool:
            if key == self.attr or key in N_KEYS or key in OF_THE_EXAMPLE:
                return False
            if key in ALWAYS_OF_THE_GRAPH:
                return True
            # Link prediction's labels belong to their own list of pairs.
            if "edge_label" in key and f"{key.removesuffix('_index')}_index" in edges:
                return False
            if count is None or records.length(data, edges, key) != count:
                return False
            if "edge" in key:
                return True
            # By shape alone, it must not fit the nodes or the examples just as well.
            own, of_edges = slices.get(key), slices.get("edge_index")
            if isinstance(own, Tensor) and of_edges is not None:
                return own.equal(of_edges) and count not in (len(own) - 1, num_nodes)
            return count not in (1, num_nodes)

        keys = [key for key in edges if is_per_edge(key)]
        followers = [f"{key}_{suffix}" for key in keys for suffix in ("batch", "ptr")]
        return keys + [key for key in followers if key in edges and key not in keys]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.shown)
        return f"{type(self).__name__}({arguments})"
