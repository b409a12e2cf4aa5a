"""Checks the `cell` and `pbc` of a batch, and gives each one shape."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyg_knn.ops import checks


def as_pbc(value: Any) -> tuple[bool, Tensor | None]:
    """One flag for all axes, or else a tensor."""
    if isinstance(value, bool):
        return value, None
    if isinstance(value, Tensor):
        return False, value
    try:
        return False, torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"'pbc' must be a bool or hold bools (got {value!r})") from error


def working_dtype(pos: Tensor, cell: Tensor) -> torch.dtype:
    dtype = checks.check_points("pos", pos)
    if cell.dtype not in checks.WORKING_DTYPES:
        raise TypeError(f"'cell' must hold floats or integers (got {cell.dtype})")
    return torch.float64 if cell.dtype == torch.float64 else dtype


def stacked_cells(cell: Tensor, dim: int) -> Tensor:
    """`[B, dim, dim]`. Collation makes `[B * dim, dim]` of cells stored as `[dim, dim]`."""
    if cell.dim() == 3 and cell.shape[1:] == (dim, dim):
        return cell
    if cell.dim() == 2 and dim > 0 and cell.shape[1] == dim and cell.shape[0] % dim == 0:
        return cell.reshape(-1, dim, dim)
    raise ValueError(
        f"'cell' must have shape [{dim}, {dim}] or [B, {dim}, {dim}] (got {list(cell.shape)})"
    )


def stacked_pbc(pbc: Tensor, dim: int) -> Tensor:
    """`[B, dim]`."""
    if pbc.is_floating_point() or pbc.is_complex():
        raise TypeError(f"'pbc' must hold bools (got {pbc.dtype})")
    if pbc.dim() == 0:
        return pbc.expand(1, dim)
    if (pbc.dim() == 2 and pbc.shape[1] == dim) or (pbc.dim() == 1 and len(pbc) % dim == 0):
        return pbc.reshape(-1, dim)
    raise ValueError(f"'pbc' must have shape [], [{dim}] or [B, {dim}] (got {list(pbc.shape)})")
