"""The host's side of top-k, for rows of one length or under a ptr. See csrc/core/selection.h."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops.cloud import address
from pyg_knn.ops.groups import allocate, as_index, check_offsets

LONGEST_ROW = 2**32 - 2

# The bytes, the fraction bits and the lack of a sign of each type that the kernels take.
FORMATS = {
    torch.float16: (2, 10, False),
    torch.bfloat16: (2, 7, False),
    torch.float32: (4, 23, False),
    torch.float64: (8, 52, False),
    **{dtype: (dtype.itemsize, 0, False) for dtype in (torch.int16, torch.int32, torch.int64)},
    **{dtype: (dtype.itemsize, 0, True) for dtype in (torch.uint16, torch.uint32, torch.uint64)},
}
BYTES = (torch.bool, torch.uint8, torch.int8)
DTYPES = {*FORMATS, *BYTES}


def as_offsets(ptr: Tensor, values: Tensor) -> Tensor:
    """One from another device is checked here, to spare it a device-side assert."""
    offsets = as_index("ptr", ptr, values.device)
    if ptr.numel() == 0:
        raise ValueError("'ptr' must have at least one entry (got none)")
    if ptr.device != values.device:
        check_offsets("ptr", ptr, values.numel())
    return offsets


def select(
    backend: Backend, values: Tensor, ptr: Tensor | None, k: int, largest: bool
) -> tuple[Tensor, Tensor]:
    """Along the last dimension. A ptr cuts that into rows, and then there is no other."""
    if values.dtype in BYTES:
        best, indices = select(backend, values.short(), ptr, k, largest)
        return best.to(values.dtype), indices
    *shape, length = values.shape
    if not 0 <= k <= LONGEST_ROW or length > LONGEST_ROW:
        raise ValueError(f"'k' and a row must be from 0 to {LONGEST_ROW:,} (got {k:,}, {length:,})")
    if ptr is None:
        rows = values.numel() // length if length else 0
    else:
        shape = [rows := ptr.numel() - 1]
    shape.append(k)
    best = allocate(values, shape, values.dtype, rows * k)
    indices = allocate(values, shape, torch.int64, rows * k)
    if rows * k == 0:
        return best, indices
    values = values.contiguous()
    fields = (values.data_ptr(), address(ptr), rows, length, k, *FORMATS[values.dtype], largest)
    outputs = (best.data_ptr(), indices.data_ptr())
    is_right = backend.kernels.select(fields, *outputs, backend.allocator, backend.stream())
    if not is_right and ptr is not None:
        check_offsets("ptr", ptr, length)
    return best, indices
