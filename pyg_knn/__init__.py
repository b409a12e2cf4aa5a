"""Exact, fast kNN graphs for PyTorch Geometric, on CUDA and the CPU."""

from importlib import import_module
from types import ModuleType

from pyg_knn.ops.batch import batch_to_ptr, ptr_to_batch
from pyg_knn.ops.knn import knn, knn_graph, knn_table, nearest

__version__ = "0.1.0"
__all__ = ["batch_to_ptr", "knn", "knn_graph", "knn_table", "nearest", "ptr_to_batch"]


def __getattr__(name: str) -> ModuleType:
    # PyG takes seconds to import, and the functions do not need it.
    if name == "transforms":
        return import_module("pyg_knn.transforms")
    raise AttributeError(f"module 'pyg_knn' has no attribute '{name}'")
