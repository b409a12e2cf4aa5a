"""Conversions between the two descriptions of a ragged batch."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.cloud import dense
from pyg_knn.ops.library import define, dynamic_size
from pyg_knn.ops.results import indices_fake


def batch_to_ptr(batch: Tensor, batch_size: int | None = None) -> Tensor:
    """The int64 offsets of the examples in a sorted batch vector.

    With `batch_size` nothing is read back from a GPU.

    >>> batch_to_ptr(torch.tensor([0, 0, 2]), batch_size=4)
    tensor([0, 2, 2, 3, 3])
    """
    return _batch_to_ptr(checks.as_tensor("batch", batch), checks.as_batch_size(batch_size))


def ptr_to_batch(ptr: checks.Ptr) -> Tensor:
    """The int64 batch vector of the examples that start at these offsets.

    >>> ptr_to_batch([0, 2, 2, 3])
    tensor([0, 0, 2])
    """
    return _ptr_to_batch(checks.as_tensor("ptr", checks.as_ptr("ptr", ptr)))


def _batch_to_ptr_kernel(backend: Backend, batch: Tensor, batch_size: int | None) -> Tensor:
    checks.check_index("batch", batch)
    size, waits = batch.numel(), batch_size is None
    checks.check_size("batch", size)
    batch = dense(batch, torch.int64, batch.device)
    if batch_size is None:
        batch_size = max(int(batch[-1]) + 1, 0) if size else 0
    checks.check_size("ptr", batch_size + 1)
    ptr, mailbox = batch.new_empty(batch_size + 1), backend.mailbox() if waits else 0
    if not backend.kernels.batch_to_ptr(
        batch.data_ptr(), size, ptr.data_ptr(), batch_size, mailbox, backend.stream()
    ):
        checks.check_ascending("batch", batch)
        checks.check_batch_values("batch", batch, batch_size)
    return ptr


def _batch_to_ptr_fake(batch: Tensor, batch_size: int | None) -> Tensor:
    size = dynamic_size() if batch_size is None else batch_size + 1
    return batch.new_empty(size, dtype=torch.int64)


def _ptr_to_batch_kernel(backend: Backend, ptr: Tensor) -> Tensor:
    checks.check_index("ptr", ptr)
    examples = ptr.numel() - 1
    checks.check_size("ptr", examples + 1)
    size = int(ptr[-1]) if examples >= 0 else -1
    if not 0 <= size <= checks.MOST_POINTS:
        checks.check_ptr_values("ptr", ptr)
        checks.check_size("batch", size)
    ptr = dense(ptr, torch.int64, ptr.device)
    batch = ptr.new_empty(size)
    if not backend.kernels.ptr_to_batch(
        batch.data_ptr(), size, ptr.data_ptr(), examples, backend.mailbox(), backend.stream()
    ):
        checks.check_ptr_values("ptr", ptr)
    return batch


_batch_to_ptr = define(
    "batch_to_ptr(Tensor batch, SymInt? batch_size) -> Tensor",
    _batch_to_ptr_kernel,
    _batch_to_ptr_fake,
)
_ptr_to_batch = define(
    "ptr_to_batch(Tensor ptr) -> Tensor",
    _ptr_to_batch_kernel,
    indices_fake,
)
