"""Conversions between the two descriptions of a ragged batch."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.cloud import address, dense
from pyg_knn.ops.library import define, dynamic_size
from pyg_knn.ops.results import indices_fake
from pyg_knn.ops.search import Self
from pyg_knn.ops.survey import Survey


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
    if batch.is_cpu:
        ptr = batch.new_empty(batch_size + 1)
        is_regular = backend.kernels.batch_to_ptr(address(batch), size, address(ptr), batch_size)
    else:
        # The survey of points without coordinates checks the batch vector alone.
        cloud = (0, 0, address(batch), 0, size, 0)
        search = (cloud, cloud, 0, False, False, Self.ORDINARY, 0, 0, 2.0, True)
        mailbox = backend.mailbox() if waits else 0
        found = backend.kernels.survey_search(search, batch_size - 1, mailbox, backend.stream())
        is_regular = found is None or not Survey(*found).irregular
    if not is_regular:
        checks.check_ascending("batch", batch)
        checks.check_batch_values("batch", batch, batch_size)
    if batch.is_cpu:
        return ptr
    return torch.searchsorted(batch, torch.arange(batch_size + 1, device=batch.device))


def _batch_to_ptr_fake(batch: Tensor, batch_size: int | None) -> Tensor:
    size = dynamic_size() if batch_size is None else batch_size + 1
    return batch.new_empty(size, dtype=torch.int64)


def _ptr_to_batch_kernel(backend: Backend, ptr: Tensor) -> Tensor:
    checks.check_index("ptr", ptr)
    on_host, entries = ptr.cpu(), ptr.numel()
    checks.check_size("ptr", entries)
    size = int(on_host[-1]) if entries else -1
    if ptr.is_cpu and 0 <= size <= checks.MOST_POINTS:
        offsets = dense(ptr, torch.int64, ptr.device)
        batch = offsets.new_empty(size)
        if backend.kernels.ptr_to_batch(address(batch), size, address(offsets), entries - 1):
            return batch
    checks.check_ptr_values("ptr", on_host)
    checks.check_size("batch", size)
    # On a GPU, repeat_interleave gives each example to one warp, however large it is.
    ends = dense(ptr[1:], torch.int64, ptr.device)
    return torch.searchsorted(ends, torch.arange(size, device=ptr.device), right=True)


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
