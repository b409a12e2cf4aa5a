"""The ids of the cells of a regular grid, in torch's operators. docs/sampling.md has the rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.cloud import Cloud
from pyg_knn.ops.library import define
from pyg_knn.ops.results import each_row_fake

PerAxis = float | Sequence[float] | Tensor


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


def per_axis(name: str, values: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """`[dim]`, finite and on the host."""
    if values.dim() > 1 or values.numel() not in (1, dim):
        raise ValueError(f"'{name}' must have 1 or {dim} values (got {values.tolist()})")
    if values.dtype not in checks.WORKING_DTYPES:
        raise TypeError(f"'{name}' must hold floats or integers (got {values.dtype})")
    rounded = values.to("cpu", dtype).expand(dim)
    if not all(map(math.isfinite, rounded.tolist())):
        raise ValueError(f"'{name}' must be finite (got {values.tolist()})")
    return rounded


def check_voxel_size(size: Tensor) -> None:
    if not (size > 0).all():
        raise ValueError(f"'size' must be positive (got {size.tolist()})")


def _voxel_grid_kernel(
    _: Backend,
    pos: Tensor,
    batch: Tensor | None,
    size: Tensor,
    start: Tensor | None,
    end: Tensor | None,
) -> Tensor:
    dtype = checks.check_points("pos", pos)
    cloud = Cloud("pos", "", pos, batch, None, dtype)
    dim, batch = cloud.dim, cloud.batch
    size = per_axis("size", size, dim, dtype)
    check_voxel_size(size)
    if cloud.size == 0:
        return pos.new_empty(0, dtype=torch.int64)

    # An axis at a time, so that every pass runs along contiguous memory.
    axes = cloud.points.view(-1, dim).T.contiguous()
    low, high = torch.stack([axes.amin(1), axes.amax(1)]).cpu()
    if not all(map(math.isfinite, low.tolist() + high.tolist())):
        row = int((~axes.isfinite()).any(0).nonzero()[0])
        raise ValueError(f"'pos' must be finite (got {pos[row].tolist()} in row {row})")
    origin = low if start is None else per_axis("start", start, dim, dtype)
    corner = high if end is None else per_axis("end", end, dim, dtype)
    lowest, highest, last = ((torch.stack([low, high, corner]) - origin) / size).floor().tolist()
    if min(lowest) < 0:
        raise ValueError(f"'start' is {origin.tolist()}, but 'pos' goes down to {low.tolist()}")
    if any(cell > limit for cell, limit in zip(highest, last, strict=True)):
        raise ValueError(f"'end' is {corner.tolist()}, but 'pos' goes up to {high.tolist()}")

    examples = 0
    if batch is not None:
        least, most = torch.stack(batch.aminmax()).tolist()
        if least < 0:
            raise ValueError(f"'batch' must not be negative (got {least})")
        batch, examples = (batch - least, most - least) if start is None else (batch, most)
    counts = [int(min(cell, 2.0**64)) + 1 for cell in last]
    if math.prod(counts) * (examples + 1) > 2**63:
        raise ValueError(
            f"'size' is {size.tolist()}, which gives more voxels than int64 can number: "
            f"{counts} for each of {examples + 1} examples"
        )

    frame = torch.stack([origin, size]).to(pos.device)[:, :, None]
    cells = (axes - frame[0]).div_(frame[1]).long()
    ids = torch.zeros_like(cells[0]) if batch is None else batch
    for axis in reversed(range(dim)):
        ids = cells[axis].add(ids, alpha=min(counts[axis], 2**63 - 1))
    if max(highest) * torch.finfo(dtype).eps > 1:
        _check_resolution(axes, ids, size)
    return ids


def _check_resolution(axes: Tensor, ids: Tensor, size: Tensor) -> None:
    """So many cells from the start, rounding can give distant points one id."""
    voxel = ids.unique(return_inverse=True)[1].expand_as(axes)
    lowest = axes.scatter_reduce(1, voxel, axes, "amin", include_self=False).gather(1, voxel)
    if ((axes - lowest).amax(1).cpu() > size).any():
        raise ValueError(
            f"'size' is {size.tolist()}, which is too fine for {axes.dtype} across the span of "
            "'pos': different voxels would share an id"
        )


_voxel_grid = define(
    "voxel_grid(Tensor pos, Tensor? batch, Tensor size, Tensor? start, Tensor? end) -> Tensor",
    _voxel_grid_kernel,
    each_row_fake,
)
