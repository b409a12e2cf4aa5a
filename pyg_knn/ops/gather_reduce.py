"""Message passing in one step, with no tensor of messages."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.operators import reduce_groups
from pyg_knn.ops.reduce import named


def gather_reduce(
    x: Tensor,
    edge_index: Tensor,
    reduce: str = "sum",
    edge_weight: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Reduces the rows `edge_weight * x[edge_index[0]]` by `edge_index[1]`, without storing them.

    Args:
        x: `[N, ...]`.
        edge_index: `[2, E]`, in any order. It is fastest with row 1 sorted, as in our graphs.
        reduce: "sum" (or "add"), "mean", "min" or "max".
        edge_weight: `[E]`.
        dim_size: The number of rows of the result; N by default.

    It is differentiable in `x` and `edge_weight`. A node without edges gets 0.

    >>> gather_reduce(torch.tensor([1.0, 2, 4]), torch.tensor([[1, 2, 0], [0, 0, 1]]))
    tensor([6., 1., 0.])
    """
    wanted = named(reduce, ("sum", "add", "mean", "min", "max"))
    if checks.as_tensor("x", x).dim() == 0:
        raise ValueError("'x' must have a dimension for the nodes (got shape [])")
    if checks.as_tensor("edge_index", edge_index).dim() != 2 or edge_index.size(0) != 2:
        raise ValueError(f"'edge_index' must have shape [2, E] (got {list(edge_index.shape)})")
    size = x.size(0) if dim_size is None else checks.as_count("dim_size", dim_size)
    if edge_weight is not None:
        dtype = torch.promote_types(x.dtype, checks.as_tensor("edge_weight", edge_weight).dtype)
        x, edge_weight = x.to(dtype), edge_weight.to(x.device, dtype)
    source, target = edge_index.to(x.device).unbind()
    return reduce_groups(x, target, False, 0, size, wanted, source, edge_weight)[0]
