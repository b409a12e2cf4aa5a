"""Brings torch_scatter's indices and ptrs, of any shape, down to the operators' one dimension."""

from __future__ import annotations

import math
from typing import Any, cast

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.groups import aligned, along, check_range, group_count, resized
from pyg_knn.ops.operators import reduce_groups
from pyg_knn.ops.reduce import ARG_MAX, ARG_MIN, COUNT, MEAN, SUM, members
from pyg_knn.ops.stock import may_suit_stock, stock_scatter


def as_dim(src: Tensor, dim: Any) -> int:
    return checks.as_axis(dim, checks.as_tensor("src", src).dim())


def as_size(dim_size: Any) -> int | None:
    return None if dim_size is None else checks.as_count("dim_size", dim_size)


def last_dim(src: Tensor, name: str, groups: Tensor) -> int:
    """The segment functions work along the last dimension of their index or ptr."""
    if not 1 <= checks.as_tensor(name, groups).dim() <= checks.as_tensor("src", src).dim():
        raise ValueError(
            f"'{name}' must have 1 to {src.dim()} dimensions (got shape {list(groups.shape)})"
        )
    return groups.dim() - 1


class Lines:
    """Lays the lines that have groups of their own end to end, along dimension 0.

    A ptr's lines are parted by one more group each, for the rows that they leave out.
    """

    def __init__(
        self, shape: list[int], groups: Tensor, is_ptr: bool, dim: int, size: int | None
    ) -> None:
        name = "indptr" if is_ptr else "index"
        checks.check_index(name, groups.new_empty(0))
        if is_ptr:
            size = cast(int, torch.sym_max(groups.size(-1) - 1, 0))
        wanted = resized(shape, dim, groups.size(-1)) if is_ptr else shape
        groups = aligned(name, groups, wanted, dim)
        others = [d for d in range(len(shape)) if d != dim]
        shared = [d for d in others if shape[d] == 1 or (shape[d] and groups.stride(d) == 0)]
        own = [d for d in others if d not in shared]
        self.order, self.own_shape = [*own, dim, *shared], [shape[d] for d in own]
        self.rows, self.count = shape[dim], math.prod(self.own_shape)

        lines = groups.permute(self.order)
        for _ in shared:
            lines = lines.select(-1, 0)
        self.groups, self.dim, self.size, self.flat_size = lines, dim, size, size
        if not own:
            return
        if size is None:
            size = max(int(lines.max()) + 1, 0) if lines.numel() else 0
        limit, step = (self.rows + 1, self.rows) if is_ptr else (size, size)
        if lines.is_cpu and not torch.compiler.is_compiling():
            check_range(name, lines, limit)
            for line in lines[(lines.diff() < 0).any(-1)][:1] if is_ptr else ():
                checks.check_ascending(name, line)
        lines = lines.reshape(self.count, wanted[dim]).long()
        flat = lines + torch.arange(self.count, device=lines.device)[:, None] * step
        if not lines.is_cpu or torch.compiler.is_compiling():
            # An entry out of range must not slip into another line.
            flat = flat.masked_fill(lines.clamp(0, limit - 1) != lines, -1)
        self.groups, self.dim, self.size = flat.flatten(), 0, size
        self.length = wanted[dim] if is_ptr else size  # a line's groups, with a ptr's extra one
        self.flat_size = self.count * size
        if is_ptr:
            self.groups = torch.cat([self.groups, flat.new_full((1,), self.count * self.rows)])

    def flatten(self, tensor: Tensor) -> Tensor:
        """For a tensor with an entry for each row, or for each group."""
        if not self.own_shape:
            return tensor
        return tensor.permute(self.order).flatten(0, len(self.own_shape))

    def restore(self, flat: Tensor, length: int) -> Tensor:
        if not self.own_shape:
            return flat
        lines = flat.unflatten(0, [*self.own_shape, length])
        return lines.movedim(tuple(range(len(self.order))), tuple(self.order)).contiguous()

    def restore_statistic(self, flat: Tensor, statistic: int, dim: int) -> Tensor:
        if statistic == COUNT:
            flat = along(flat, self.dim, len(self.order) - len(self.own_shape))
        if not self.own_shape:
            return flat
        assert self.size is not None
        if statistic & (ARG_MIN | ARG_MAX):
            line = torch.arange(flat.size(0), device=flat.device) // max(self.length, 1)
            flat = (flat - along(line, 0, flat.dim()) * self.rows).clamp(max=self.rows)
        return self.restore(flat, self.length).narrow(dim, 0, self.size).contiguous()


def statistics(
    src: Tensor, groups: Tensor, is_ptr: bool, dim: int, size: int | None, wanted: int
) -> list[Tensor]:
    """As the operator gives them, but with a count that broadcasts against the rest."""
    if src.is_complex() and wanted in (SUM, MEAN):
        parts = torch.view_as_real(src.resolve_conj())
        return [torch.view_as_complex(statistics(parts, groups, is_ptr, dim, size, wanted)[0])]
    if src.is_cpu and not is_ptr and may_suit_stock(src, groups, dim, wanted):
        size = group_count(groups) if size is None else size
        result = stock_scatter(src, groups, dim, size, wanted)
        if result is not None:
            return [result]
    if groups.dim() == 1 if is_ptr else groups.shape == (src.shape[dim],):
        results = reduce_groups(src, groups, is_ptr, dim, size, wanted)
        return [*results[:-1], along(results[-1], dim, src.dim())] if wanted & COUNT else results
    lines = Lines(list(src.shape), groups, is_ptr, dim, size)
    flat = lines.flatten(src)
    results = reduce_groups(flat, lines.groups, is_ptr, lines.dim, lines.flat_size, wanted)
    return [
        lines.restore_statistic(result, statistic, dim)
        for statistic, result in zip(members(wanted), results, strict=True)
    ]


def size_of_out(out: Tensor, src: Tensor, dim: int, size: int | None = None) -> int:
    if checks.as_tensor("out", out).dtype != src.dtype or out.device != src.device:
        raise TypeError(
            f"'out' must be {src.dtype} on {src.device} (got {out.dtype} on {out.device})"
        )
    if size is None:
        size = out.size(dim) if out.dim() == src.dim() else 0
    if list(out.shape) != resized(src.shape, dim, size):
        raise ValueError(
            f"'out' must have shape {resized(src.shape, dim, size)} (got {list(out.shape)})"
        )
    return size
