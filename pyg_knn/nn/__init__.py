"""Aggregations, layers and pools that take the place of PyG's of the same names."""

from pyg_knn.nn.aggregation import (
    MaxAggregation,
    MeanAggregation,
    MinAggregation,
    MulAggregation,
    MultiAggregation,
    PowerMeanAggregation,
    SoftmaxAggregation,
    StdAggregation,
    SumAggregation,
    VarAggregation,
)
from pyg_knn.nn.conv import DynamicEdgeConv, EdgeConv, GravNetConv, PointNetConv
from pyg_knn.nn.pool import global_add_pool, global_max_pool, global_mean_pool, knn_interpolate

__all__ = [
    "DynamicEdgeConv",
    "EdgeConv",
    "GravNetConv",
    "MaxAggregation",
    "MeanAggregation",
    "MinAggregation",
    "MulAggregation",
    "MultiAggregation",
    "PointNetConv",
    "PowerMeanAggregation",
    "SoftmaxAggregation",
    "StdAggregation",
    "SumAggregation",
    "VarAggregation",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "knn_interpolate",
]
