"""Graphs in periodic cells, and their edges' vectors. docs/periodic.md has the rules in full."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import cells, checks
from pyg_knn.ops.checks import Ptr, as_batch, as_tensor
from pyg_knn.ops.crystals import Crystals
from pyg_knn.ops.distance import as_rows
from pyg_knn.ops.library import define, dynamic_size, is_plain_tensor
from pyg_knn.ops.periodic_search import PeriodicSearch

Pbc = bool | Sequence[bool] | Sequence[Sequence[bool]] | Tensor


def periodic_radius_graph(
    pos: Tensor,
    r: float | Tensor,
    cell: Tensor,
    pbc: Pbc = True,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    flow: str = "source_to_target",
    batch_size: int | None = None,
    ptr: Ptr | None = None,
    keep: str = "first",
) -> tuple[Tensor, Tensor]:
    """`radius_graph` among all periodic images, as `(edge_index, shift)`.

    `cell` is `[3, 3]` or `[B, 3, 3]`, with lattice vectors as rows. `pbc` is one bool, one for each
    axis, or one for each example and axis. An edge's vector is
    `pos[edge_index[0]] - pos[edge_index[1]] + shift @ cell`, which `edge_vectors` returns.

    >>> pos = torch.tensor([[0.1, 0.0, 0.0], [9.9, 0.0, 0.0]])
    >>> edge_index, shift = periodic_radius_graph(pos, 0.5, 10 * torch.eye(3))
    >>> edge_index.tolist(), shift.tolist()
    ([[1, 0], [0, 1]], [[-1.0, 0.0, 0.0], [1.0, 0.0, 0.0]])
    """
    return _periodic_radius_graph(
        *_system(pos, cell, pbc, batch, ptr, batch_size, loop, flow),
        checks.as_cap(max_num_neighbors),
        *checks.as_radius(r),
        checks.keeps_nearest(keep),
    )


def periodic_knn_graph(
    pos: Tensor,
    k: int,
    cell: Tensor,
    pbc: Pbc = True,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    batch_size: int | None = None,
    ptr: Ptr | None = None,
) -> tuple[Tensor, Tensor]:
    """`knn_graph` among all periodic images. The rest is as for `periodic_radius_graph`.

    >>> periodic_knn_graph(torch.zeros(1, 2), 3, torch.tensor([[2.0, 0.0], [0.0, 3.0]]))[1].tolist()
    [[-1.0, 0.0], [1.0, 0.0], [0.0, -1.0]]
    """
    return _periodic_knn_graph(
        *_system(pos, cell, pbc, batch, ptr, batch_size, loop, flow), checks.as_count("k", k)
    )


def edge_vectors(
    pos: Tensor,
    edge_index: Tensor,
    shift: Tensor | None = None,
    cell: Tensor | None = None,
    batch: Tensor | None = None,
) -> Tensor:
    """`pos[edge_index[0]] - pos[edge_index[1]] + shift @ cell`, as `[E, D]`.

    It is differentiable to any order in `pos` and `cell`. A cell for each example needs `batch`.

    >>> pos, cell = torch.tensor([[1.0], [9.0]]), torch.tensor([[10.0]])
    >>> edge_vectors(pos, *periodic_radius_graph(pos, 3, cell), cell)
    tensor([[-2.],
            [ 2.]])
    """
    checks.check_points("pos", as_tensor("pos", pos))
    if as_tensor("edge_index", edge_index).dim() != 2 or edge_index.size(0) != 2:
        raise ValueError(f"'edge_index' must have shape [2, E] (got {list(edge_index.shape)})")
    checks.check_index("edge_index", edge_index[0])
    source, target = edge_index.long().unbind()
    rows = as_rows(pos)
    if shift is None:
        return rows.index_select(0, source) - rows.index_select(0, target)

    if cell is None:
        raise ValueError("'shift' needs a 'cell' (got None)")
    dim = rows.size(1)
    if as_tensor("shift", shift).dim() != 2 or shift.size(1) != dim:
        raise ValueError(f"'shift' must have shape [E, {dim}] (got {list(shift.shape)})")
    if torch.compiler.is_compiling():
        torch._check(shift.size(0) == edge_index.size(1))  # these may not be known yet
    elif len(shift) != len(source):
        raise ValueError(
            f"'shift' must have a row for each of {len(source)} edges (got {len(shift)})"
        )
    rows = rows.to(cells.working_dtype(pos, as_tensor("cell", cell)))
    vectors = cells.stacked_cells(cell, dim).to(rows.device, rows.dtype)
    # An open axis may have any vector. Only the CPU can look without waiting.
    is_finite = (
        not torch.compiler.is_compiling()
        and vectors.is_cpu
        and is_plain_tensor(vectors)
        and bool(vectors.isfinite().all())
    )
    is_shared, is_used = vectors.size(0) == 1, None
    if not is_finite:
        is_used = (shift != 0).any(0, keepdim=True) if is_shared else shift != 0
    if not is_shared:
        if batch is None or as_tensor("batch", batch).shape != rows.shape[:1]:
            raise ValueError(
                f"'cell' holds {len(vectors)} cells, so each row of 'pos' needs a 'batch'"
            )
        # By way of the atoms, so that the backward pass does not add every edge into a few cells.
        vectors = vectors.index_select(0, batch.long()).index_select(0, target)
    result = rows.index_select(0, source) - rows.index_select(0, target)
    # A matrix product would lose digits to autocast and TF32, and spread an open axis's NaN.
    if is_used is not None:
        vectors = vectors.where(is_used.unsqueeze(2), 0)
    steps = shift.to(rows.dtype).unsqueeze(2).unbind(1)
    for step, vector in zip(steps, vectors.unbind(1), strict=True):
        result = result.addcmul(step, vector)
    return result


def _system(
    pos: Any, cell: Any, pbc: Any, batch: Any, ptr: Any, batch_size: Any, loop: bool, flow: str
) -> tuple[Any, ...]:
    """In the order of _SYSTEM."""
    return (
        as_tensor("pos", pos),
        as_tensor("cell", cell),
        *cells.as_pbc(pbc),
        as_batch("batch", batch),
        checks.as_ptr("ptr", ptr),
        checks.as_batch_size(batch_size),
        bool(loop),
        checks.is_source_to_target(flow),
    )


_SYSTEM = (
    "Tensor pos, Tensor cell, bool periodic, Tensor? pbc, Tensor? batch, Tensor? ptr, "
    "SymInt? batch_size, bool loop, bool source_to_target"
)


def _define(name: str, arguments: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(backend: Backend, *values: Any) -> tuple[Tensor, Tensor]:
        crystals = Crystals(backend, *values[:7])
        edges, shift = run(PeriodicSearch(crystals, *values[7:9]), *values[9:])
        return edges, shift if crystals.dim == 3 else shift[:, : crystals.dim].clone(
            memory_format=torch.contiguous_format
        )

    def fake(pos: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        count, dtype = dynamic_size(), cells.working_dtype(pos, cell)
        shape = (count, pos.size(1) if pos.dim() == 2 else 1)
        return pos.new_empty((2, count), dtype=torch.int64), pos.new_empty(shape, dtype=dtype)

    operator = define(f"{name}({_SYSTEM}, {arguments}) -> (Tensor, Tensor)", kernel, fake)
    # Shifts are whole numbers in a floating type, and are not to join the autograd graph.
    return lambda pos, cell, *rest: operator(pos.detach(), cell.detach(), *rest)


_periodic_radius_graph = _define(
    "periodic_radius_graph",
    "SymInt? cap, float r, Tensor? radii, bool keeps_nearest",
    PeriodicSearch.within,
)
_periodic_knn_graph = _define("periodic_knn_graph", "SymInt k", PeriodicSearch.nearest)
