"""The k nearest neighbours, as edges or as tables. docs/reference.md has the rules in full."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks, scripted
from pyg_knn.ops.checks import Ptr, as_batch, as_batch_size, as_count, as_ptr, as_tensor
from pyg_knn.ops.cloud import Cloud
from pyg_knn.ops.library import define
from pyg_knn.ops.results import (
    PAIR,
    define_table,
    each_row_fake,
    edges_fake,
    pair_arguments,
    table_fake,
)
from pyg_knn.ops.search import Search, Self, cloud_pair


@scripted.scripted_as(scripted.knn)
def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr_x: Ptr | None = None,
    ptr_y: Ptr | None = None,
    p: float = 2.0,
) -> Tensor:
    """For each query in `y`, the `k` nearest points of its example in `x`.

    Returns int64 `[2, E]`: row 0 is the query, ascending, and row 1 the point, ascending by
    (distance, index). An example with too few points gives fewer edges. `p` is any Minkowski
    order that `cdist` takes.

    >>> x = torch.tensor([[0.0, 0.0], [1.0, 0.0], [5.0, 5.0]])
    >>> knn(x, torch.tensor([[4.0, 4.0]]), 2)
    tensor([[0, 0],
            [2, 1]])
    """
    return _knn(*_arguments(x, y, k, batch_x, batch_y, cosine, batch_size, ptr_x, ptr_y, p))


@scripted.scripted_as(scripted.knn_graph)
def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr: Ptr | None = None,
    p: float = 2.0,
) -> Tensor:
    """The edges to each point from the `k` nearest points of its example.

    Returns int64 `[2, E]` as `[neighbour, centre]`, or the reverse for `flow="target_to_source"`.
    With `loop`, a point is its own first neighbour; without, it never is one.

    >>> knn_graph(torch.tensor([0.0, 1.0, 3.0]), 1)
    tensor([[1, 0, 1],
            [0, 1, 2]])
    """
    return _knn_graph(
        as_tensor("x", x),
        as_count("k", k),
        as_batch("batch", batch),
        as_ptr("ptr", ptr),
        as_batch_size(batch_size),
        bool(cosine),
        bool(loop),
        checks.is_source_to_target(flow),
        checks.as_real("p", p),
    )


def knn_table(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr_x: Ptr | None = None,
    ptr_y: Ptr | None = None,
    p: float = 2.0,
) -> tuple[Tensor, Tensor]:
    """The search of `knn` as `(index, distance)`, each `[len(y), k]` and padded with -1 and inf.

    The distances are true ones, not squared, and are differentiable. With no batch, or with ptrs
    on the GPU, nothing is read back, so the call can be captured in a CUDA graph.

    >>> knn_table(torch.tensor([0.0, 3.0]), torch.tensor([2.0]), 3)
    (tensor([[ 1,  0, -1]]), tensor([[1., 2., inf]]))
    """
    arguments = _arguments(x, y, k, batch_x, batch_y, cosine, batch_size, ptr_x, ptr_y, p)
    distance, index = _knn_table(*arguments)
    return index, distance


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """For each point of `x`, the index of the nearest point of its example in `y`.

    Raises `ValueError` if a point has none.

    >>> nearest(torch.tensor([0.0, 9.0, 4.0]), torch.tensor([10.0, 1.0]))
    tensor([1, 0, 1])
    """
    return _nearest(
        as_tensor("x", x),
        as_tensor("y", y),
        as_batch("batch_x", batch_x),
        as_batch("batch_y", batch_y),
    )


def _arguments(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    cosine: bool,
    batch_size: int | None,
    ptr_x: Ptr | None,
    ptr_y: Ptr | None,
    p: float,
) -> tuple[Any, ...]:
    """In the order of _ARGUMENTS."""
    return (
        *pair_arguments(x, y, batch_x, batch_y, ptr_x, ptr_y),
        as_count("k", k),
        bool(cosine),
        as_batch_size(batch_size),
        checks.as_real("p", p),
    )


_ARGUMENTS = f"{PAIR}, SymInt k, bool cosine, SymInt? batch_size, float p=2.0"


def _search(backend: Backend, *arguments: Any) -> Search:
    return Search(backend, *cloud_pair(*arguments[:6]), *arguments[6:])


def _knn_graph_kernel(
    backend: Backend,
    x: Tensor,
    k: int,
    batch: Tensor | None,
    ptr: Tensor | None,
    batch_size: int | None,
    cosine: bool,
    loop: bool,
    source_to_target: bool,
    p: float = 2.0,
) -> Tensor:
    cloud = Cloud("x", "", x, batch, ptr, checks.check_points("x", x))
    own = Self.FIRST if loop else Self.SKIPPED
    search = Search(backend, cloud, cloud, k, cosine, batch_size, p, own)
    return search.edges(neighbour_row=0 if source_to_target else 1)


def _nearest_kernel(
    backend: Backend, x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None
) -> Tensor:
    queries, points = cloud_pair(x, y, batch_x, batch_y, None, None)
    index, served = Search(backend, points, queries, 1).edges(neighbour_row=0)
    if len(index) < len(x):
        # The queries ascend, so they equal their places up to the first that is missing.
        missing = int((served == torch.arange(len(served), device=x.device)).sum())
        raise ValueError(
            f"point {missing} of 'x' has no nearest point: "
            "it is not finite, or its example has no finite point in 'y'"
        )
    return index.clone()


def _sums_kernel(backend: Backend, x: Tensor, y: Tensor, k: int, own: int) -> tuple[Tensor, Tensor]:
    search = Search(backend, *cloud_pair(x, y, None, None, None, None), k, own=Self(own))
    search.rooted = False
    return search.table(wait=True)


# A table of one cloud as (sums, index), from which tables can be merged exactly. `own` is a Self.
knn_sums = define(
    "knn_sums(Tensor x, Tensor y, SymInt k, int own) -> (Tensor, Tensor)",
    _sums_kernel,
    lambda x, y, k, _: table_fake(x, y, k),
)
_knn = define(
    f"knn({_ARGUMENTS}) -> Tensor",
    lambda *arguments: _search(*arguments).edges(neighbour_row=1),
    edges_fake,
)
_knn_graph = define(
    "knn_graph(Tensor x, SymInt k, Tensor? batch, Tensor? ptr, SymInt? batch_size, bool cosine, "
    "bool loop, bool source_to_target, float p=2.0) -> Tensor",
    _knn_graph_kernel,
    edges_fake,
)
_knn_table = define_table(
    "knn_table",
    _ARGUMENTS,
    lambda *arguments: _search(*arguments).table(),
    metric_of=lambda *arguments: (arguments[-3], arguments[-1]),
)
_nearest = define(
    "nearest(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y) -> Tensor",
    _nearest_kernel,
    each_row_fake,
)
