"""What every graph-building transform does around its search: find the points of each store, drop
the old graph, and keep a batch's records right, so that it can still be taken apart."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import E_KEYS, N_KEYS, BaseStorage
from torch_geometric.transforms import BaseTransform

from pyg_knn.ops import checks

# "edge_index" and the per-edge attributes that go with it.
Graph = dict[str, Tensor]

ALWAYS_OF_THE_GRAPH = frozenset({*E_KEYS, "adj", "adj_t", "num_edges"})
# These keep their meaning even when they happen to be as long as the edge list.
NEVER_OF_THE_GRAPH = frozenset({*N_KEYS, "ptr", "face", "cell", "pbc"})


class GraphTransform(BaseTransform):
    shown: ClassVar[tuple[str, ...]]  # every argument that changes the result
    attr: str

    @abstractmethod
    def build(self, points: Tensor, batch: Tensor | None, ptr: Tensor | None) -> Graph:
        """The graph, with each example's edges together and the examples in order."""

    def most_edges(self, sizes: Tensor) -> Tensor | None:
        """A bound on the edges of examples of these sizes. Meeting it saves a read-back."""
        return None

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        if not isinstance(data, (Data, HeteroData)):
            raise TypeError(f"'data' must be Data or HeteroData (got {type(data).__name__})")
        stores = [store for store in data.node_stores if self.attr in store]
        if not stores:
            raise ValueError(f"'{self.attr}' is missing from the data, which has {data.keys()}")
        for nodes in stores:
            kind = nodes._key
            self._replace_graph(data, nodes, nodes if kind is None else data[kind, "near", kind])
        return data

    def _replace_graph(self, data: Any, nodes: BaseStorage, edges: BaseStorage) -> None:
        points = checks.as_tensor(self.attr, nodes[self.attr])
        checks.check_points(self.attr, points)
        node_slices = self._node_slices(data, nodes, len(points))
        batch, ptr = None, nodes.get("ptr")
        if ptr is None:
            batch = nodes.get("batch")
            ptr = node_slices if batch is None else None
        graph = self.build(points, batch, ptr)

        old = self._old_graph(data, edges, len(points) if edges is nodes else None)
        for key in old:
            del edges[key]
        for key, value in graph.items():
            edges[key] = value
        if node_slices is None:
            return

        slices = self._edge_slices(graph["edge_index"], node_slices)
        offsets = node_slices[:-1]
        increments = {key: torch.zeros_like(offsets) for key in graph if key != "edge_index"}
        increments["edge_index"] = (
            offsets if edges is nodes else offsets.view(-1, 1, 1).repeat(1, 2, 1)
        )
        _rewrite_records(data, "_slice_dict", edges, old, dict.fromkeys(graph, slices))
        _rewrite_records(data, "_inc_dict", edges, old, increments)

    def _node_slices(self, data: Any, nodes: BaseStorage, size: int) -> Tensor | None:
        """A collated batch's ptr, on the host. The points may have been set after collation."""
        records = _records(data, "_slice_dict", nodes)
        for key in (self.attr, "pos", "x"):
            if isinstance(slices := records.get(key), Tensor) and int(slices[-1]) == size:
                return slices
        return nodes["ptr"].cpu() if records and "ptr" in nodes else None

    def _edge_slices(self, edge_index: Tensor, node_slices: Tensor) -> Tensor:
        most = self.most_edges(node_slices.diff())
        if most is not None:
            slices = torch.cat([node_slices[:1], most.cumsum(0)])
            if int(slices[-1]) == edge_index.size(1):
                return slices
        # Either row is sorted by example, which is all that this search needs.
        return torch.searchsorted(edge_index[0], node_slices.to(edge_index.device)).cpu()

    def _old_graph(self, data: Any, edges: BaseStorage, num_nodes: int | None) -> list[str]:
        """The keys that describe the edges which are about to go."""
        slices = _records(data, "_slice_dict", edges)
        count = _length(data, edges, "edge_index") if "edge_index" in edges else None

        def is_per_edge(key: str) -> bool:
            if key == self.attr or key in NEVER_OF_THE_GRAPH:
                return False
            if key in ALWAYS_OF_THE_GRAPH:
                return True
            # Link prediction's labels belong to their own list of pairs.
            if "edge_label" in key and f"{key.removesuffix('_index')}_index" in edges:
                return False
            if count is None or _length(data, edges, key) != count:
                return False
            if "edge" in key:
                return True
            # By shape alone, it must not fit the nodes or the examples just as well.
            own, of_edges = slices.get(key), slices.get("edge_index")
            if isinstance(own, Tensor) and of_edges is not None:
                return own.equal(of_edges) and count not in (len(own) - 1, num_nodes)
            return count not in (1, num_nodes)

        old = [key for key in edges if is_per_edge(key)]
        followers = [f"{key}_{suffix}" for key in old for suffix in ("batch", "ptr")]
        return old + [key for key in followers if key in edges and key not in old]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.shown)
        return f"{type(self).__name__}({arguments})"


def _length(data: Any, store: BaseStorage, key: str) -> int | None:
    """Along the dimension that collation joins."""
    value = store[key]
    if isinstance(value, (list, tuple)):
        return len(value)
    if not isinstance(value, (Tensor, np.ndarray)) or value.ndim == 0:
        return None
    dim = data.__cat_dim__(key, value, store)
    return value.shape[dim] if isinstance(dim, int) else None


def _records(data: Any, name: str, store: BaseStorage) -> dict[str, Any]:
    """What collation noted about a store's attributes; nothing if `data` is not a batch."""
    records = vars(data.stores[0]).get(name, {})  # HeteroData reads `data.*_dict` as a query
    return records if store._key is None else records.get(store._key, {})


def _rewrite_records(
    data: Any, name: str, store: BaseStorage, dropped: list[str], added: dict[str, Tensor]
) -> None:
    # The caller's batch shares these dictionaries, so they are replaced and not edited.
    kept = {key: value for key, value in _records(data, name, store).items() if key not in dropped}
    own = kept | added
    setattr(data, name, own if store._key is None else getattr(data, name) | {store._key: own})
