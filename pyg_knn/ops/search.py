"""The host's side of a kNN search: check it, survey it, allocate, and run the kernels."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.cloud import Cloud, address

# Tests and benchmarks set this to a Path of csrc/core/backend.h: (tree, shared).
forced_path: tuple[bool, bool] | None = None


class Self(IntEnum):
    """What a query does about the point that has its own index."""

    ORDINARY = 0
    SKIPPED = 1
    FIRST = 2


class Survey(NamedTuple):
    """See csrc/core/survey.h."""

    edges: int
    pairs: int
    widest: int
    largest: int
    irregular: bool = False
    non_finite: bool = False


def allocate(
    shape: tuple[int, int], dtype: torch.dtype, device: torch.device, edges: int
) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        # The CPU's allocator, and a size past 2^63, raise a plain RuntimeError.
        if isinstance(error, torch.AcceleratorError):
            raise
        raise torch.OutOfMemoryError(f"{edges:,} edges do not fit in memory on {device}") from error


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

    def __init__(
        self,
        backend: Backend,
        points: Cloud,
        queries: Cloud,
        k: int,
        cosine: bool = False,
        batch_size: int | None = None,
        own: Self = Self.ORDINARY,
    ) -> None:
        self.backend, self.points, self.queries = backend, points, queries
        self.k, self.cosine, self.batch_size, self.own = k, cosine, batch_size, own
        self.device, self.dtype = points.points.device, points.points.dtype
        self.stream = backend.stream()
        self.clouds = (points,) if points is queries else (points, queries)
        if k < 0:
            raise ValueError(f"'k' must not be negative (got {k})")
        for cloud in self.clouds:
            if cloud.ptr is not None and batch_size is not None and len(cloud.ptr) - 1 > batch_size:
                raise ValueError(
                    f"'batch_size' is {batch_size}, "
                    f"but 'ptr{cloud.suffix}' has {len(cloud.ptr) - 1} examples"
                )
            if cloud.dim == 0:
                cloud.points, cloud.dim = cloud.points.new_zeros(cloud.size), 1
            if cosine:
                cloud.normalise(backend)

    def fields(self, k: int) -> tuple[Any, ...]:
        x = self.points.fields()
        y = x if self.queries is self.points else self.queries.fields()
        return x, y, self.points.dim, self.dtype == torch.float64, self.cosine, self.own, k

    def survey(self, wait: bool = True) -> Survey:
        """Unless it is to `wait`, a GPU is not asked, and the figures are upper bounds."""
        size, count = self.points.size, self.queries.size
        k = min(self.k, size)
        last_example = 2**63 - 1 if self.batch_size is None else self.batch_size - 1
        mailbox = self.backend.mailbox() if wait else 0
        found = None
        if wait or self.points.ptr is not None or self.queries.ptr is not None:
            found = self.backend.kernels.survey(self.fields(k), last_example, mailbox, self.stream)
        if found is None:
            return Survey(count * k, count * size, k, size)
        survey = Survey(*found)
        if not survey.irregular:
            return survey
        for cloud in self.clouds:
            cloud.sort_or_raise(self.batch_size)
        return self.survey()

    def run(self, survey: Survey, output: tuple[int, int, int, int]) -> None:
        kernels, fields = self.backend.kernels, self.fields(survey.widest)
        path = forced_path or kernels.choose_path(fields, survey.pairs, survey.largest)
        size = kernels.knn_scratch_bytes(fields, path)
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device) if size else None
        kernels.knn(fields, path, output, address(scratch), self.stream)

    def edges(self, neighbour_row: int) -> Tensor:
        """`[2, E]`, with the queries in the row that is not `neighbour_row`."""
        survey = self.survey()
        edges = allocate((2, survey.edges), torch.int64, self.device, survey.edges)
        if survey.edges == 0:
            return edges
        row_ptr = None
        if survey.edges != self.queries.size * survey.widest:
            row_ptr = edges.new_zeros(self.queries.size + 1)
            lengths = address(row_ptr) + row_ptr.itemsize
            self.backend.kernels.row_lengths(self.fields(survey.widest), lengths, self.stream)
            row_ptr.cumsum_(0)
        rows = (address(edges), address(edges) + survey.edges * edges.itemsize)
        self.run(survey, (rows[neighbour_row], rows[1 - neighbour_row], 0, address(row_ptr)))
        return edges[:, edges[neighbour_row] >= 0] if survey.non_finite else edges

    def table(self) -> tuple[Tensor, Tensor]:
        """`[queries, k]` distances and indices."""
        # Only the host can sort an unsorted batch vector.
        survey = self.survey(wait=self.points.batch is not None or self.queries.batch is not None)
        count, width = self.queries.size, survey.widest
        tables = [
            allocate((count, self.k), dtype, self.device, count * self.k)
            for dtype in (self.dtype, torch.int64)
        ]
        found = tables if width == self.k else [table.new_empty(count, width) for table in tables]
        if count * width > 0:
            self.run(survey, (address(found[1]), 0, address(found[0]), 0))
        if width < self.k:
            for table, part, padding in zip(tables, found, (torch.inf, -1), strict=True):
                table[:, :width] = part
                table[:, width:].fill_(padding)
        return tables[0], tables[1]
