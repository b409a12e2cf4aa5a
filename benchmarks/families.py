"""The families of cases, under the names that benchmarks/workloads.py gives them."""

from . import fps, knn, layer, radius, scatter, tiny

FAMILIES = {
    "knn": knn.FAMILY,
    "radius": radius.FAMILY,
    "tiny": tiny.FAMILY,
    "periodic": radius.PERIODIC_FAMILY,
    "fps": fps.FAMILY,
    "scatter": scatter.FAMILY,
    "softmax": scatter.SOFTMAX_FAMILY,
    "gather_reduce": scatter.GATHER_FAMILY,
    "layer": layer.FAMILY,
}
