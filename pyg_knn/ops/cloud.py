"""A ragged batch of points, checked and laid out as csrc/core/cloud.h reads it."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dense(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Spends no tensor operation on the usual input."""
    if tensor.dtype != dtype or tensor.device != device:
        tensor = tensor.to(device, dtype)
    return tensor.contiguous()


class Cloud:
    """Errors call the points `name`, and add `suffix` to "batch" and "ptr"."""

    __slots__ = (
        "batch",
        "dim",
        "ids",
        "is_ragged",
        "limit",
        "name",
        "points",
        "ptr",
        "size",
        "suffix",
    )

    def __init__(
        self,
        name: str,
        suffix: str,
        points: Tensor,
        batch: Tensor | None,
        ptr: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        shape, device = points.shape, points.device
        self.size, self.dim = shape[0], shape[1] if len(shape) == 2 else 1
        checks.check_size(name, self.size)
        if batch is not None:
            if ptr is not None:
                raise ValueError(f"give 'batch{suffix}' or 'ptr{suffix}', not both")
            checks.check_index("batch" + suffix, batch)
            if batch.numel() != self.size:
                raise ValueError(
                    f"'batch{suffix}' has {len(batch)} entries, but '{name}' has {self.size} rows"
                )
            batch = dense(batch, torch.int64, device)
        elif ptr is not None:
            checks.check_index("ptr" + suffix, ptr)
            checks.check_size("ptr" + suffix, ptr.numel())
            if ptr.numel() == 0 or ptr.device != device:
                checks.check_ptr_values("ptr" + suffix, ptr, self.size)
            ptr = dense(ptr, torch.int64, device)
        self.points = dense(points, dtype, device)
        if self.dim == 0:  # all such points are equal
            self.points, self.dim = self.points.new_zeros(self.size), 1
        self.is_ragged = batch is not None or ptr is not None
        self.batch, self.ptr, self.name, self.suffix = batch, ptr, name, suffix
        self.ids: Tensor | None = None
        self.limit: tuple[int, str] | None = None  # on the examples, and the argument that sets it

    def fields(self) -> tuple[int, ...]:
        ptr_size = 0 if self.ptr is None else self.ptr.numel()
        return (
            self.points.data_ptr(),
            address(self.ids),
            address(self.batch),
            address(self.ptr),
            self.size,
            ptr_size,
        )

    def check_batch_size(self, batch_size: int | None) -> None:
        if self.ptr is not None and batch_size is not None and self.ptr.numel() - 1 > batch_size:
            raise ValueError(
                f"'batch_size' is {batch_size}, "
                f"but 'ptr{self.suffix}' has {len(self.ptr) - 1} examples"
            )

    def limit_examples(self, name: str, values: Tensor | None) -> None:
        """`values` has one row for all examples, or one for each."""
        if values is None or (rows := values.shape[0]) == 1:
            return
        if self.batch is None:
            examples = 1 if self.ptr is None else self.ptr.numel() - 1
            if rows != examples:
                raise ValueError(
                    f"'{name}' is for {rows} examples, but the points are in {examples}"
                )
        if self.limit is None or rows < self.limit[0]:
            self.limit = (rows, name)

    def normalise(self, backend: Backend) -> None:
        """Replaces the points by the unit vectors that cosine search compares."""
        units, is_double = torch.empty_like(self.points), self.points.dtype == torch.float64
        backend.kernels.unit_vectors(
            address(self.points), address(units), self.size, self.dim, is_double, backend.stream()
        )
        self.points = units

    def sort(self) -> None:
        if self.batch is not None:
            self.batch, order = self.batch.sort(stable=True)
            self.points, self.ids = self.points.index_select(0, order), order.int()

    def check_layout(self, batch_size: int | None) -> None:
        """Reads the batch or the ptr back, and raises if it is bad."""
        if self.ptr is not None:
            checks.check_ptr_values("ptr" + self.suffix, self.ptr, self.size)
        if self.batch is not None:
            checks.check_batch_values("batch" + self.suffix, self.batch, batch_size)
            if self.limit is not None and (highest := int(self.batch.max())) >= self.limit[0]:
                rows, name = self.limit
                raise ValueError(f"'{name}' is for {rows} examples, but 'batch' holds {highest}")
