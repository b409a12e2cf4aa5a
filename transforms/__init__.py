"""PyG transforms that build graphs and sample points."""

from .farthest_point_sampling import FarthestPointSampling
from .grid_sampling import GridSampling
from .knn_graph import KNNGraph
from .periodic_graph import PeriodicKNNGraph, PeriodicRadiusGraph
from .radius_graph import RadiusGraph

__all__ = [
    "FarthestPointSampling",
    "GridSampling",
    "KNNGraph",
    "PeriodicKNNGraph",
    "PeriodicRadiusGraph",
    "RadiusGraph",
]
