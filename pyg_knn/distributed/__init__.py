"""The graph of one cloud that is spread over processes. docs/distributed.md has the rules."""

from pyg_knn.distributed.knn import knn_graph
from pyg_knn.distributed.radius import radius_graph

__all__ = ["knn_graph", "radius_graph"]
