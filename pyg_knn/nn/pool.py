"""PyG's global pools and `knn_interpolate`, on these kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric.nn import pool as stock

from pyg_knn import gather_coo, gather_reduce, knn, scatter, scatter_sum
from pyg_knn.ops.groups import wide


def global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The sum of each example's nodes. With `size`, nothing is read back from a GPU.

    >>> global_add_pool(torch.tensor([1.0, 2, 4]), torch.tensor([0, 0, 1]))
    tensor([3., 4.])
    """
    return stock.global_add_pool(x, None) if batch is None else _pool(x, batch, size, "sum")


def global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The mean of each example's nodes."""
    if batch is None:
        return stock.global_mean_pool(x, None)
    return _pool(x if x.is_floating_point() else x * 1.0, batch, size, "mean")


def global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The maximum of each example's nodes."""
    return stock.global_max_pool(x, None) if batch is None else _pool(x, batch, size, "max")


def _pool(x: Tensor, batch: Tensor, size: int | None, reduce: str) -> Tensor:
    dim = -1 if x.dim() == 1 else -2
    if batch.shape != (x.size(dim),):
        raise ValueError(f"'batch' must have shape [{x.size(dim)}] (got {list(batch.shape)})")
    return scatter(x, batch, dim, None, size, reduce)


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """The mean of `x` over the k nearest `pos_x` of each `pos_y`, by inverse squared distance.

    It is differentiable in `x` alone. A point without neighbours gets 0.

    >>> x, pos_x = torch.tensor([[10.0], [20]]), torch.tensor([[0.0], [3]])
    >>> knn_interpolate(x, pos_x, torch.tensor([[1.0]]))
    tensor([[12.]])
    """
    if x.size(0) != pos_x.size(0):
        raise ValueError(f"'x' has {x.size(0)} rows, but 'pos_x' has {pos_x.size(0)}")
    edges, size = knn(pos_x, pos_y, k, batch_x, batch_y), pos_y.size(0)
    target, source = edges.unbind()
    dtype = torch.promote_types(x.dtype, torch.result_type(pos_x, 1.0))
    own, others = (pos.detach().to(wide(dtype)) for pos in (pos_y, pos_x))
    squares = (gather_coo(others, source) - gather_coo(own, target)).square()
    weights = (squares.sum(1) if squares.dim() == 2 else squares).clamp(min=1e-16).reciprocal()
    # Shares fit a half type, where the weights would not.
    shares = weights / gather_coo(scatter_sum(weights, target, dim_size=size), target)
    return gather_reduce(x, edges.flip(0), "sum", shares.to(dtype), size)
