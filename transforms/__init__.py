"""PyG transforms that build graphs."""

from .knn_graph import KNNGraph

__all__ = ["KNNGraph"]
