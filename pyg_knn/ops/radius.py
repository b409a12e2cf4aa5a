"""All neighbours within a radius, as edges or as tables. docs/reference.md has the rules."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks, scripted
from pyg_knn.ops.checks import Ptr, as_batch, as_batch_size, as_cap, as_ptr, as_radius, as_tensor
from pyg_knn.ops.cloud import Cloud
from pyg_knn.ops.library import define
from pyg_knn.ops.radius_search import RadiusSearch
from pyg_knn.ops.results import PAIR, define_table, edges_fake, pair_arguments
from pyg_knn.ops.search import Self, cloud_pair


@scripted.scripted_as(scripted.radius)
def radius(
    x: Tensor,
    y: Tensor,
    r: float | Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = None,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr_x: Ptr | None = None,
    ptr_y: Ptr | None = None,
    keep: str = "first",
) -> Tensor:
    """For each query in `y`, the points of its example in `x` that are closer than `r`.

    Returns int64 `[2, E]`: row 0 is the query and row 1 the point, both ascending. `r` may have one
    radius for each query. There is no cap by default. Under `max_num_neighbors`, `keep="first"`
    keeps the lowest indices and `keep="nearest"` the nearest points.

    >>> import torch
    >>> x, y = torch.tensor([3.0, 2.0, 0.1, 5.0]), torch.tensor([0.0])
    >>> radius(x, y, 5)
    tensor([[0, 0, 0],
            [0, 1, 2]])
    >>> radius(x, y, 5, max_num_neighbors=2, keep="nearest")[1]
    tensor([1, 2])
    """
    return _radius(
        *pair_arguments(x, y, batch_x, batch_y, ptr_x, ptr_y),
        as_cap(max_num_neighbors),
        *as_radius(r),
        checks.keeps_nearest(keep),
        as_batch_size(batch_size),
    )


@scripted.scripted_as(scripted.radius_graph)
def radius_graph(
    x: Tensor,
    r: float | Tensor,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr: Ptr | None = None,
    keep: str = "first",
) -> Tensor:
    """The edges to each point from the points of its example that are closer than `r`.

    Returns int64 `[2, E]` as `[neighbour, centre]`, or the reverse for `flow="target_to_source"`.
    With `loop`, a point is a neighbour of itself like any other. The rest is as for `radius`.

    >>> import torch
    >>> radius_graph(torch.tensor([0.0, 1.0, 3.0]), 2.5)
    tensor([[1, 0, 2, 1],
            [0, 1, 1, 2]])
    """
    return _radius_graph(
        as_tensor("x", x),
        as_batch("batch", batch),
        as_ptr("ptr", ptr),
        bool(loop),
        checks.is_source_to_target(flow),
        as_cap(max_num_neighbors),
        *as_radius(r),
        checks.keeps_nearest(keep),
        as_batch_size(batch_size),
    )


def radius_table(
    x: Tensor,
    y: Tensor,
    r: float | Tensor,
    max_num_neighbors: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr_x: Ptr | None = None,
    ptr_y: Ptr | None = None,
    keep: str = "first",
) -> tuple[Tensor, Tensor]:
    """The search of `radius` as `(index, distance)`, each `[len(y), max_num_neighbors]`.

    Rows ascend by index, and are padded with -1 and inf. The rest is as for `knn_table`.

    >>> import torch
    >>> radius_table(torch.tensor([0.0, 9.0, 3.0]), torch.tensor([2.0]), 5, 3)
    (tensor([[ 0,  2, -1]]), tensor([[2., 1., inf]]))
    """
    distance, index = _radius_table(
        *pair_arguments(x, y, batch_x, batch_y, ptr_x, ptr_y),
        checks.as_count("max_num_neighbors", max_num_neighbors),
        *as_radius(r),
        checks.keeps_nearest(keep),
        as_batch_size(batch_size),
    )
    return index, distance


def _search(backend: Backend, *arguments: Any) -> RadiusSearch:
    return RadiusSearch(backend, *cloud_pair(*arguments[:6]), *arguments[6:])


def _radius_graph_kernel(
    backend: Backend,
    x: Tensor,
    batch: Tensor | None,
    ptr: Tensor | None,
    loop: bool,
    source_to_target: bool,
    *reach: Any,
) -> Tensor:
    cloud = Cloud("x", "", x, batch, ptr, checks.check_points("x", x))
    own = Self.ORDINARY if loop else Self.SKIPPED
    search = RadiusSearch(backend, cloud, cloud, *reach, own=own)
    return search.edges(0 if source_to_target else 1)


# What follows the cap, in the order that RadiusSearch takes.
REACH = "float r, Tensor? radii, bool keeps_nearest, SymInt? batch_size"

_radius = define(
    f"radius({PAIR}, SymInt? cap, {REACH}) -> Tensor",
    lambda *arguments: _search(*arguments).edges(neighbour_row=1),
    edges_fake,
)
_radius_graph = define(
    "radius_graph(Tensor x, Tensor? batch, Tensor? ptr, bool loop, bool source_to_target, "
    f"SymInt? cap, {REACH}) -> Tensor",
    _radius_graph_kernel,
    edges_fake,
)
_radius_table = define_table(
    "radius_table",
    f"{PAIR}, SymInt cap, {REACH}",
    lambda *arguments: _search(*arguments).table(),
    metric_of=lambda *_: (False, 2.0),
)
