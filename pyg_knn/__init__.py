"""Exact, fast graphs, sampling, selection and reductions for PyG, on CUDA and the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyg_knn.ops import composite as composite  # where torch_scatter keeps four functions
from pyg_knn.ops.batch import batch_to_ptr, ptr_to_batch
from pyg_knn.ops.composite import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from pyg_knn.ops.fps import fps
from pyg_knn.ops.gather_reduce import gather_reduce
from pyg_knn.ops.knn import knn, knn_graph, knn_table, nearest
from pyg_knn.ops.pairwise import cdist, pdist
from pyg_knn.ops.periodic import edge_vectors, periodic_knn_graph, periodic_radius_graph
from pyg_knn.ops.radius import radius, radius_graph, radius_table
from pyg_knn.ops.scatter import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_sum,
)
from pyg_knn.ops.segment import (
    gather_coo,
    gather_csr,
    segment_add_coo,
    segment_add_csr,
    segment_coo,
    segment_csr,
    segment_max_coo,
    segment_max_csr,
    segment_mean_coo,
    segment_mean_csr,
    segment_min_coo,
    segment_min_csr,
    segment_sum_coo,
    segment_sum_csr,
)
from pyg_knn.ops.topk import segment_topk, topk
from pyg_knn.ops.voxel import grid_cluster, voxel_grid
from pyg_knn.plugin import disable, enable

if TYPE_CHECKING:
    from pyg_knn.nn.accelerate import accelerate

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "batch_to_ptr",
    "cdist",
    "disable",
    "edge_vectors",
    "enable",
    "fps",
    "gather_coo",
    "gather_csr",
    "gather_reduce",
    "grid_cluster",
    "knn",
    "knn_graph",
    "knn_table",
    "nearest",
    "pdist",
    "periodic_knn_graph",
    "periodic_radius_graph",
    "ptr_to_batch",
    "radius",
    "radius_graph",
    "radius_table",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
    "segment_topk",
    "topk",
    "voxel_grid",
]


def __getattr__(name: str) -> Any:
    # PyG takes seconds to import, and the functions do not need it.
    if name in ("distributed", "nn", "transforms"):
        return import_module(f"pyg_knn.{name}")
    if name == "accelerate":
        return import_module("pyg_knn.nn.accelerate").accelerate
    raise AttributeError(f"module 'pyg_knn' has no attribute '{name}'")
