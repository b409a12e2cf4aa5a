"""The host's side of a radius search: count the rows, allocate, and write them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks, memory, search
from pyg_knn.ops.cloud import Cloud, address, dense
from pyg_knn.ops.search import Search, Self, edge_rows
from pyg_knn.ops.survey import Survey

# Within this factor of 1, a radius sorts points rightly even if their squares overflow or vanish.
USUAL_SCALE = 2.0**56
NO_IMAGES = (0, 0, (0, 0, 0, False, False))


def checked_radii(r: float, radii: Tensor | None, queries: Cloud) -> Tensor | None:
    """The tensor's contents are left to the survey."""
    checks.check_radius(r)
    if radii is None:
        return None
    if radii.is_complex() or radii.dtype == torch.bool:
        raise TypeError(f"'r' must hold real numbers (got {radii.dtype})")
    if radii.shape not in ((), (1,), (queries.size,)):
        raise ValueError(
            f"'r' must have one value for each of {queries.size} queries "
            f"(got shape {list(radii.shape)})"
        )
    return dense(radii.expand(queries.size), torch.float64, queries.points.device)


class Rows:
    """A RadiusSearch of csrc/core/backend.h, with the tensors that it reads."""

    def __init__(self, of: Search, reach: tuple[Any, ...], pairs: int, largest: int) -> None:
        self.of = of
        fields = of.fields(min(of.k, of.points.size))
        self.kernels, size = of.backend.kernels.radius_search(
            fields, reach, pairs, largest, search.forced_path, of.stream
        )
        self.scratch = memory.scratch(size, of.device)
        if size:
            self.kernels.prepare(address(self.scratch))

    def shrink(self, farthest: Tensor) -> None:
        self.farthest = farthest
        self.kernels.shrink(address(farthest))

    def count(self, bytes_per_edge: int) -> tuple[int, int]:
        """The number of edges, and the longest row."""
        most = memory.capacity(self.of.device) // bytes_per_edge
        edges, widest = self.kernels.count(most, self.of.backend.mailbox())
        if edges > most:
            raise memory.too_many(edges, self.of.device, "or more edges")
        return edges, widest


class RadiusSearch(Search):
    """The `points` within `r` or `radii` of each of `queries`, and at most `cap` of them."""

    def __init__(
        self,
        backend: Backend,
        points: Cloud,
        queries: Cloud,
        cap: int | None,
        r: float,
        radii: Tensor | None,
        keeps_nearest: bool,
        batch_size: int | None,
        *,
        own: Self = Self.ORDINARY,
    ) -> None:
        k = points.size if cap is None else cap
        super().__init__(backend, points, queries, k, False, batch_size, own=own)
        self.radii = checked_radii(r, radii, queries)
        self.keeps_nearest = keeps_nearest and k < points.size
        # Sorting a batch replaces a cloud's points, and the kernels need these too.
        self.given = (points.points, queries.points)
        self.reach = (r, address(points.points), address(queries.points), queries.size, *NO_IMAGES)

    def edges(self, neighbour_row: int) -> Tensor:
        is_plain = self.radii is None and not self.points.is_ragged and not self.queries.is_ragged
        is_plain &= 1 / USUAL_SCALE < self.reach[0] < USUAL_SCALE and not self.keeps_nearest
        survey = self.upper_bounds() if is_plain else self.survey()
        count = widest = 0
        if survey.edges > 0:
            rows = Rows(self, self.reach, survey.pairs, survey.largest)
            count, widest = rows.count(bytes_per_edge=16)
        edges = memory.allocate((2, count), torch.int64, self.device, count)
        if count > 0:
            if self.keeps_nearest and widest == self.k:
                rows.shrink(self.last_keys(survey))
            rows.kernels.write((*edge_rows(edges, neighbour_row), 0, 0, 0), 0, False, None)
        return edges

    def fill_table(self, survey: Survey, distances: Tensor, index: Tensor) -> None:
        rows = Rows(self, self.reach, survey.pairs, survey.largest)
        if self.keeps_nearest and survey.widest == self.k:
            rows.shrink(self.last_keys(survey))
        rows.kernels.write((address(index), 0, address(distances), 0, 0), 0, False, survey.widest)
