"""The families of cases, under the names that benchmarks/workloads.py gives them."""

from . import fps, knn, layer, pairwise, radius, scatter, tiny, topk, train_step

FAMILIES = {
    "knn": knn.FAMILY,
    "knn_wide": knn.WIDE_FAMILY,
    "knn_paths": knn.PATHS_FAMILY,
    "radius": radius.FAMILY,
    "tiny": tiny.FAMILY,
    "periodic": radius.PERIODIC_FAMILY,
    "fps": fps.FAMILY,
    "topk": topk.FAMILY,
    "cdist": pairwise.CDIST_FAMILY,
    "pdist": pairwise.PDIST_FAMILY,
    "scatter": scatter.FAMILY,
    "softmax": scatter.SOFTMAX_FAMILY,
    "gather_reduce": scatter.GATHER_FAMILY,
    "layer": layer.FAMILY,
    "train_step": train_step.FAMILY,
}
