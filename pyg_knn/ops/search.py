"""The host's side of a kNN search: check it, survey it, allocate, and run the kernels."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks, memory
from pyg_knn.ops.cloud import Cloud, address
from pyg_knn.ops.survey import Survey, run_survey

# Tests and benchmarks set this to a Path of csrc/core/backend.h: (tree, shared, screen, stored).
forced_path: tuple[bool, bool, bool, bool] | None = None


class Self(IntEnum):
    """What a query does about the point that has its own index."""

    ORDINARY = 0
    SKIPPED = 1
    FIRST = 2


def edge_rows(edges: Tensor, neighbour_row: int) -> tuple[int, int]:
    """Where the neighbours go, and where the centres do."""
    first = edges.data_ptr()
    second = first + edges.shape[1] * edges.itemsize
    return (second, first) if neighbour_row else (first, second)


def cloud_pair(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
) -> tuple[Cloud, Cloud]:
    """Equal arguments give one cloud twice, so that one tree serves both."""
    dtype = torch.promote_types(checks.check_points("x", x), checks.check_points("y", y))
    if x.device != y.device:
        raise ValueError(f"'x' is on {x.device}, but 'y' is on {y.device}")
    first = Cloud("x", "_x", x, batch_x, ptr_x, dtype)
    if x is y and batch_x is batch_y and ptr_x is ptr_y:
        return first, first
    second = Cloud("y", "_y", y, batch_y, ptr_y, dtype)
    if first.dim != second.dim:
        raise ValueError(f"'x' has {first.dim} coordinates, but 'y' has {second.dim}")
    return first, second


class Search:
    """The `k` nearest of `points` for each of `queries`."""

    radii: Tensor | None = None  # of a radius search, one for each row
    rooted = True  # or else a table holds the sums that were compared

    def __init__(
        self,
        backend: Backend,
        points: Cloud,
        queries: Cloud,
        k: int,
        cosine: bool = False,
        batch_size: int | None = None,
        p: float = 2.0,
        own: Self = Self.ORDINARY,
    ) -> None:
        self.backend, self.points, self.queries = backend, points, queries
        self.k, self.cosine, self.batch_size, self.p, self.own = k, cosine, batch_size, p, own
        self.device, self.dtype = points.points.device, points.points.dtype
        self.stream = backend.stream()
        self.clouds = (points,) if points is queries else (points, queries)
        if k < 0:
            raise ValueError(f"'k' must not be negative (got {k})")
        if p != 2:
            checks.check_order(p)
            if cosine:
                raise ValueError(f"'p' must be 2 with cosine=True (got {p})")
        for cloud in self.clouds:
            cloud.check_batch_size(batch_size)
            if cosine:
                cloud.normalise(backend)

    def fields(self, k: int) -> tuple[Any, ...]:
        x = self.points.fields()
        y = x if self.queries is self.points else self.queries.fields()
        return (
            x,
            y,
            self.points.dim,
            self.dtype == torch.float64,
            self.cosine,
            self.own,
            k,
            address(self.radii),
            self.p,
            self.rooted,
        )

    def upper_bounds(self) -> Survey:
        size, count = self.points.size, self.queries.size
        k = min(self.k, size)
        return Survey(count * k, count * size, k, size)

    def survey(self, wait: bool = True) -> Survey:
        """Unless it is to `wait`, a GPU is not asked, and the figures are upper bounds."""
        backend, k = self.backend, min(self.k, self.points.size)
        mailbox = backend.mailbox() if wait else 0
        survey = run_survey(
            lambda last: backend.kernels.survey_search(self.fields(k), last, mailbox, self.stream),
            self.clouds,
            self.batch_size,
        )
        if survey is not None and self.radii is not None and survey.fault:
            checks.check_radius(float(self.radii[survey.gravest_fault()[1]]))
        return survey or self.upper_bounds()

    def run(self, survey: Survey, output: tuple[int, int, int, int, int]) -> None:
        backend, fields = self.backend, self.fields(survey.widest)
        backend.kernels.knn(
            fields,
            survey.pairs,
            survey.largest,
            forced_path,
            output,
            backend.allocator,
            self.stream,
        )

    def last_keys(self, survey: Survey) -> Tensor:
        """The k-th key of each row, as csrc/core/key.h stores it. Needs a row that long."""
        keys = self.points.points.new_empty(self.queries.size, 2)
        self.run(survey, (0, 0, 0, 0, address(keys)))
        return keys

    def edges(self, neighbour_row: int) -> Tensor:
        """`[2, E]`, with the queries in the row that is not `neighbour_row`."""
        survey = self.survey()
        edges = memory.allocate((2, survey.edges), torch.int64, self.device, survey.edges)
        if survey.edges == 0:
            return edges
        row_ptr = None
        if survey.edges != self.queries.size * survey.widest:
            row_ptr = edges.new_zeros(self.queries.size + 1)
            lengths = address(row_ptr) + row_ptr.itemsize
            self.backend.kernels.row_lengths(self.fields(survey.widest), lengths, self.stream)
            row_ptr.cumsum_(0)
        self.run(survey, (*edge_rows(edges, neighbour_row), 0, address(row_ptr), 0))
        return edges[:, edges[neighbour_row] >= 0] if survey.non_finite else edges

    def table(self, wait: bool = False) -> tuple[Tensor, Tensor]:
        """`[queries, k]` distances and indices."""
        # Only the host can sort an unsorted batch vector.
        survey = self.survey(
            wait or self.points.batch is not None or self.queries.batch is not None
        )
        count, width = self.queries.size, survey.widest
        tables = [
            memory.allocate((count, self.k), dtype, self.device, count * self.k)
            for dtype in (self.dtype, torch.int64)
        ]
        found = tables if width == self.k else [table.new_empty(count, width) for table in tables]
        if count * width > 0:
            self.fill_table(survey, *found)
        if width < self.k:
            for table, part, padding in zip(tables, found, (torch.inf, -1), strict=True):
                table[:, :width] = part
                table[:, width:].fill_(padding)
        return tables[0], tables[1]

    def fill_table(self, survey: Survey, distances: Tensor, index: Tensor) -> None:
        self.run(survey, (address(index), 0, address(distances), 0, 0))
