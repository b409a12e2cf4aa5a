"""Exact, fast neighbour graphs and sampling for PyTorch Geometric, on CUDA and the CPU."""

from importlib import import_module
from types import ModuleType

from pyg_knn.ops.batch import batch_to_ptr, ptr_to_batch
from pyg_knn.ops.fps import fps
from pyg_knn.ops.knn import knn, knn_graph, knn_table, nearest
from pyg_knn.ops.periodic import edge_vectors, periodic_knn_graph, periodic_radius_graph
from pyg_knn.ops.radius import radius, radius_graph, radius_table
from pyg_knn.ops.voxel import grid_cluster, voxel_grid

__version__ = "0.1.0"
__all__ = [
    "batch_to_ptr",
    "edge_vectors",
    "fps",
    "grid_cluster",
    "knn",
    "knn_graph",
    "knn_table",
    "nearest",
    "periodic_knn_graph",
    "periodic_radius_graph",
    "ptr_to_batch",
    "radius",
    "radius_graph",
    "radius_table",
    "voxel_grid",
]


def __getattr__(name: str) -> ModuleType:
    # PyG takes seconds to import, and the functions do not need it.
    if name == "transforms":
        return import_module("pyg_knn.transforms")
    raise AttributeError(f"module 'pyg_knn' has no attribute '{name}'")
