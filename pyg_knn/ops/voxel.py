"""The ids of the cells of a regular grid. docs/sampling.md has the rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from ctypes import c_float
from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.cloud import Cloud
from pyg_knn.ops.library import define
from pyg_knn.ops.results import each_row_fake

PerAxis = float | Sequence[float] | Tensor

_ROUNDERS: dict[torch.dtype, Callable[[float], float]] = {
    torch.float32: lambda value: c_float(value).value,
    torch.float64: float,
}


def voxel_grid(
    pos: Tensor,
    size: PerAxis,
    batch: Tensor | None = None,
    start: PerAxis | None = None,
    end: PerAxis | None = None,
) -> Tensor:
    """For each point, the int64 id of its voxel, as PyG numbers them.

    `size`, `start` and `end` have one value, or one for each axis. The grid spans the points by
    default. No two voxels or examples share an id: a point outside the grid raises `ValueError`.

    >>> voxel_grid(torch.tensor([0, 3, 0]), 1.5, batch=torch.tensor([0, 0, 1]))
    tensor([0, 2, 3])
    """
    return _voxel_grid(
        checks.as_tensor("pos", pos),
        checks.as_batch("batch", batch),
        as_per_axis("size", size),
        None if start is None else as_per_axis("start", start),
        None if end is None else as_per_axis("end", end),
    )


def grid_cluster(
    pos: Tensor, size: PerAxis, start: PerAxis | None = None, end: PerAxis | None = None
) -> Tensor:
    """`voxel_grid` of one example.

    >>> grid_cluster(torch.tensor([[0.0, 0.0], [11.0, 9.0], [2.0, 8.0]]), [5, 5])
    tensor([0, 5, 3])
    """
    return voxel_grid(pos, size, None, start, end)


def as_per_axis(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    values = value if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0 else [value]
    reals = [checks.as_real(name, value) for value in values]
    return torch.tensor(reals, dtype=torch.float64, device="cpu")


def per_axis(name: str, values: Tensor, dim: int, dtype: torch.dtype) -> list[float]:
    """`dim` finite values, rounded to `dtype`."""
    if values.dim() > 1 or values.numel() not in (1, dim):
        raise ValueError(f"'{name}' must have 1 or {dim} values (got {values.tolist()})")
    if values.dtype not in checks.WORKING_DTYPES:
        raise TypeError(f"'{name}' must hold floats or integers (got {values.dtype})")
    given: Any = values.tolist()
    rounded = [*map(_ROUNDERS[dtype], given if values.dim() else [given])]
    if not all(map(math.isfinite, rounded)):
        raise ValueError(f"'{name}' must be finite (got {given})")
    return rounded * (dim // len(rounded))


def check_voxel_size(size: list[float]) -> None:
    if not all(value > 0 for value in size):
        raise ValueError(f"'size' must be positive (got {size})")


def _voxel_grid_kernel(
    backend: Backend,
    pos: Tensor,
    batch: Tensor | None,
    size: Tensor,
    start: Tensor | None,
    end: Tensor | None,
) -> Tensor:
    dtype = checks.check_points("pos", pos)
    cloud = Cloud("pos", "", pos, batch, None, dtype)
    sizes = per_axis("size", size, cloud.dim, dtype)
    check_voxel_size(sizes)
    ids = pos.new_empty(cloud.size, dtype=torch.int64)
    if cloud.size == 0:
        return ids

    kernels, stream, step = backend.kernels, backend.stream(), backend.kernels.VOXEL_AXES
    layout, low, high = (cloud.dim, dtype == torch.float64), [], []
    for first in range(0, cloud.dim, step):
        found = kernels.extent_of((cloud.fields(), *layout, first), backend.mailbox(), stream)
        low += found[0][: cloud.dim - first]
        high += found[1][: cloud.dim - first]
    if math.inf in high:
        row = int((~cloud.points.isfinite()).nonzero()[0, 0])
        raise ValueError(f"'pos' must be finite (got {pos[row].tolist()} in row {row})")
    least, most = found[2:]
    if least < 0:
        raise ValueError(f"'batch' must not be negative (got {least})")
    origin = low if start is None else per_axis("start", start, cloud.dim, dtype)
    corner = high if end is None else per_axis("end", end, cloud.dim, dtype)
    least = least if start is None else 0

    def cells(point: list[float]) -> list[int]:
        """As the kernel rounds them."""
        rounded, axes = _ROUNDERS[dtype], zip(point, origin, sizes, strict=True)
        return [math.floor(max(min(rounded(rounded(x - o) / s), 2.0**64), -1)) for x, o, s in axes]

    highest = cells(high)
    last = highest if end is None else cells(corner)
    if start is not None and min(cells(low)) < 0:
        raise ValueError(f"'start' is {origin}, but 'pos' goes down to {low}")
    if any(cell > limit for cell, limit in zip(highest, last, strict=True)):
        raise ValueError(f"'end' is {corner}, but 'pos' goes up to {high}")
    counts = [cell + 1 for cell in last]
    if math.prod(counts) * (most - least + 1) > 2**63:
        raise ValueError(
            f"'size' is {sizes}, which gives more voxels than int64 can number: "
            f"{counts} for each of {most - least + 1} examples"
        )

    lines = list(zip(origin, sizes, counts, strict=True))
    for first in reversed(range(0, cloud.dim, step)):
        axes = (cloud.fields(), *layout, first)
        kernels.voxel_ids(axes, lines[first : first + step], least, ids.data_ptr(), stream)
        cloud.batch, least = ids, 0
    if max(highest) * torch.finfo(dtype).eps > 1:
        _check_resolution(cloud.points.view(-1, cloud.dim).T, ids, sizes)
    return ids


def _check_resolution(axes: Tensor, ids: Tensor, size: list[float]) -> None:
    """So many cells from the start, rounding can give distant points one id."""
    voxel = ids.unique(return_inverse=True)[1].expand_as(axes)
    lowest = axes.scatter_reduce(1, voxel, axes, "amin", include_self=False).gather(1, voxel)
    if ((axes - lowest).amax(1) > axes.new_tensor(size)).any():
        raise ValueError(
            f"'size' is {size}, which is too fine for {axes.dtype} across the span of "
            "'pos': different voxels would share an id"
        )


_voxel_grid = define(
    "voxel_grid(Tensor pos, Tensor? batch, Tensor size, Tensor? start, Tensor? end) -> Tensor",
    _voxel_grid_kernel,
    each_row_fake,
)
