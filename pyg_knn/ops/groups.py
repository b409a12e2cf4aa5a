"""A tensor whose rows fall into groups, checked and laid out as csrc/core/reduction.h reads it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from pyg_knn.ops import checks, memory
from pyg_knn.ops.checks import MOST_POINTS as MOST_ROWS
from pyg_knn.ops.cloud import dense

# The kernels' own types, in the order of Type in csrc/core/reduction.h.
TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)
TYPE_CODES = {dtype: code for code, dtype in enumerate(TYPES)}
SMALL_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
SURELY_SMALL = 2**25  # values


def as_values(name: str, values: Tensor) -> Tensor:
    """Contiguous, and of one of TYPES."""
    if values.layout is not torch.strided:
        raise TypeError(f"'{name}' must be dense (got {values.layout})")
    if values.dtype in TYPE_CODES:
        return values.contiguous()
    if values.dtype not in SMALL_INTEGERS:
        raise TypeError(f"'{name}' must hold floats or integers (got {values.dtype})")
    return values.long().contiguous()


def as_index(name: str, index: Tensor, device: torch.device, rows: int | None = None) -> Tensor:
    if index.dtype is not torch.int64 or index.shape != (rows,) or index.device != device:
        checks.check_index(name, index)
        if rows is not None and index.numel() != rows:
            raise ValueError(f"'{name}' must have {rows} entries (got {index.numel()})")
        return dense(index, torch.int64, device)
    return index.contiguous()


def wide(dtype: torch.dtype) -> torch.dtype:
    """What floats are accumulated in."""
    return torch.promote_types(dtype, torch.float32)


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    result = list(shape)
    result[dim] = size
    return result


def along(vector: Tensor, dim: int, dims: int) -> Tensor:
    """A view that broadcasts along every dimension but `dim`."""
    return vector.view(resized([1] * dims, dim, vector.size(0)))


def aligned(name: str, groups: Tensor, shape: list[int], dim: int) -> Tensor:
    """Expands to `shape`. One dimension lies along `dim`, and more start from the first."""
    given = list(groups.shape)
    view = [1] * (dim if len(given) == 1 else 0) + given
    view += [1] * (len(shape) - len(view))
    if len(view) > len(shape) or any(a != 1 and a != b for a, b in zip(view, shape, strict=True)):
        raise ValueError(f"'{name}' of shape {given} does not suit the shape {shape}")
    return groups.reshape(view).expand(shape)


def with_zero_row(tensor: Tensor, dim: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(resized(tensor.shape, dim, 1))], dim)


def outer_and_width(shape: list[int], dim: int, rows: int, count: int) -> tuple[int, int]:
    if dim < 0:
        raise IndexError(f"'dim' must not be negative (got {dim})")
    outer, width = prod(shape[:dim]) if dim else 1, prod(shape[dim + 1 :])
    if not 0 <= outer | width | rows | count | shape[dim] <= MOST_ROWS:
        raise ValueError(
            f"{rows:,} rows, {count:,} groups ('dim_size') or a side of the shape {shape} "
            f"pass the limit of {MOST_ROWS:,}"
        )
    return outer, width


def allocate(like: Tensor, shape: list[int], dtype: torch.dtype, size: int) -> Tensor:
    if size < SURELY_SMALL:
        # Each keyword, and a shape as a list, would add to the time of a small call.
        return like.new_empty(*shape) if dtype is like.dtype else like.new_empty(shape, dtype=dtype)
    if size * dtype.itemsize > memory.capacity(like.device):
        raise memory.too_many(size, like.device, "results")
    return memory.allocate(shape, dtype, like.device, size, "results")


def group_count(index: Tensor) -> int:
    """Reads the tensor back, as do the rest."""
    if index.numel() == 0:
        return 0
    lowest, highest = torch.stack(index.aminmax()).tolist()
    if lowest < 0:
        raise IndexError(f"'index' must not be negative (got {lowest})")
    return highest + 1


def check_range(name: str, index: Tensor, size: int) -> None:
    for bound in torch.stack(index.aminmax()).tolist() if index.numel() else ():
        if not 0 <= bound < size:
            raise IndexError(f"'{name}' must be in [0, {size}) (got {bound})")


def check_offsets(name: str, ptr: Tensor, rows: int) -> None:
    checks.check_ascending(name, ptr)
    check_range(name, ptr, rows + 1)


def explain_fault(
    groups: Tensor, is_ptr: bool, rows: int, count: int, source: Tensor | None, height: int
) -> None:
    """Raises for contents that a kernel refuses."""
    if is_ptr:
        check_offsets("indptr", groups, rows)
    else:
        check_range("index" if source is None else "edge_index", groups, count)
    if source is not None:
        check_range("edge_index", source, height)
