from __future__ import annotations

import torch
from torch import Tensor

import pyg_knn
from pyg_knn.ops.distance import as_rows
from pyg_knn.ops.voxel import PerAxis, as_per_axis, check_voxel_size, per_axis

from .point_transform import Points
from .sampling_transform import Sample, SamplingTransform

COLOURS = (torch.uint8, torch.uint16)


class Voxels(Sample):
    def __init__(self, ids: Tensor) -> None:
        size = ids.numel()
        if ids.is_cpu and size > 0 and int(ids.max()) < 4 * size:  # a tally beats a sort
            ranks = ids.bincount().clamp_(max=1).cumsum_(0)
            count, self.of_point = int(ranks[-1]), ranks.sub_(1).index_select(0, ids)
        else:
            used, self.of_point = ids.unique(return_inverse=True)
            count = used.numel()
        places = torch.arange(size, device=ids.device)
        self.sources = ids.new_full((count,), size).scatter_reduce_(
            0, self.of_point, places, "amin"
        )

    def renumbered(self, count: int) -> Tensor:
        return self.of_point

    def carry(self, key: str, rows: Tensor) -> Tensor:
        if key == "batch" or key.endswith("_batch") or (len(rows) == 0 and key != "pos"):
            return super().carry(key, rows)
        device, rows = rows.device, rows.to(self.of_point.device)
        if rows.is_floating_point() or rows.is_complex():
            carried = self._mean(rows).to(rows.dtype)
        elif key == "pos":
            carried = self._mean(rows).to(as_rows(rows).dtype)
        elif rows.dtype in COLOURS and rows.dim() > 1 and key != "y":
            carried = self._mean(rows).round().to(rows.dtype)
        else:
            columns = [self._commonest(column) for column in rows.reshape(len(rows), -1).long().T]
            carried = torch.stack(columns, 1).view(-1, *rows.shape[1:]).to(rows.dtype)
        return carried.to(device)

    def _mean(self, rows: Tensor) -> Tensor:
        if rows.is_complex():
            return torch.view_as_complex(self._mean(torch.view_as_real(rows.resolve_conj())))
        # Wide sums keep survey coordinates, and make the order of a GPU's additions immaterial.
        rows = rows.to(torch.float32 if rows.is_mps else torch.float64)
        return pyg_knn.scatter_mean(rows, self.of_point, 0, dim_size=self.sources.numel())

    def _commonest(self, column: Tensor) -> Tensor:
        """The lowest value wins a tie."""
        values, ranks = column.unique(return_inverse=True)
        base = len(values)
        pairs, votes = (self.of_point * base + ranks).unique(return_counts=True)
        scores = votes * base + (base - 1 - pairs % base)
        best = torch.zeros_like(self.sources).scatter_reduce_(0, pairs // base, scores, "amax")
        return values[base - 1 - best % base]


class GridSampling(SamplingTransform):
    """Merges the nodes in each voxel of `pyg_knn.voxel_grid` into one.

    Floating attributes and colours are averaged, and other integers take their commonest value.
    Without `start`, each example's grid starts at its own lowest corner.

    >>> from torch_geometric.data import Data
    >>> data = Data(pos=torch.tensor([[0.0], [0.5], [1.0], [9.0]]), y=torch.tensor([7, 8, 8, 9]))
    >>> sampled = GridSampling(2)(data)
    >>> sampled.pos.tolist(), sampled.y.tolist()
    ([[0.5], [9.0]], [8, 9])
    """

    shown = ("size", "start", "end")
    keeps_edges = False

    def __init__(
        self, size: PerAxis, start: PerAxis | None = None, end: PerAxis | None = None
    ) -> None:
        # Plain numbers, since a tensor's repr drops digits.
        self.size, self.start, self.end = (
            None if value is None else as_per_axis(name, value).squeeze().tolist()
            for name, value in [("size", size), ("start", start), ("end", end)]
        )
        check_voxel_size(as_per_axis("size", size).flatten().tolist())

    def sample(self, points: Points) -> Sample:
        rows, batch = as_rows(points.values.detach()), points.batch_vector()
        size = as_per_axis("size", self.size)
        if batch is None and self.end is None:
            return Voxels(pyg_knn.voxel_grid(rows, size, None, self.start))
        if self.start is not None or len(rows) == 0 or not rows.isfinite().all():
            return Voxels(pyg_knn.voxel_grid(rows, size, batch, self.start, self.end))
        if self.end is not None:
            end = per_axis("end", as_per_axis("end", self.end), rows.size(1), rows.dtype)
            if (rows > rows.new_tensor(end)).any():
                raise ValueError(
                    f"'end' is {self.end}, but 'pos' goes up to {rows.amax(0).tolist()}"
                )
        if batch is None:
            return Voxels(pyg_knn.voxel_grid(rows, size))
        return Voxels(pyg_knn.voxel_grid(rows - _lowest_corners(rows, batch), size, batch, 0))


def _lowest_corners(rows: Tensor, batch: Tensor) -> Tensor:
    """For each point, that of its example."""
    examples, dim = int(batch.max()) + 1, rows.size(1)
    # On a GPU, many points would queue up for one example's minimum.
    spread = min(len(rows) // examples + 1, 1024)
    slots = batch * spread + torch.arange(len(rows), device=rows.device) % spread
    lows = rows.new_full((examples * spread, dim), torch.inf)
    lows.scatter_reduce_(0, slots[:, None].expand_as(rows), rows, "amin")
    return lows.view(examples, spread, dim).amin(1).index_select(0, batch)
