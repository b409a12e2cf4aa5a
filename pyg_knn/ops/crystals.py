"""A batch of periodic systems, and the cloud of images that stands in for it in a search.
See csrc/core/cell.h."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_knn.backends import Backend
from pyg_knn.ops import cells, checks, memory
from pyg_knn.ops.batch import ptr_to_batch
from pyg_knn.ops.cloud import Cloud, address, dense
from pyg_knn.ops.survey import Fault, Survey, run_survey

# What an image takes, with its share of the search's index.
BYTES_PER_IMAGE = 100


class Tiling(NamedTuple):
    """Images that have been counted."""

    fields: tuple[Any, ...]
    survey: Survey
    tensors: tuple[Tensor | None, ...]  # that the fields point to


class Images(NamedTuple):
    cloud: Cloud
    records: Tensor  # int32: an Image for each, and then each atom's home
    addresses: tuple[int, int]  # of those two parts
    pairs: int
    largest: int


class Examples(NamedTuple):
    """Those that have atoms."""

    of_position: Tensor
    sizes: Tensor
    pbc: Tensor
    vectors: Tensor  # float64, and zero on the open axes


class Crystals:
    """Everything is padded to three dimensions, the further ones open."""

    def __init__(
        self,
        backend: Backend,
        pos: Tensor,
        cell: Tensor,
        periodic: bool,
        pbc: Tensor | None,
        batch: Tensor | None,
        ptr: Tensor | None,
        batch_size: int | None,
    ) -> None:
        self.backend, self.device, self.batch_size = backend, pos.device, batch_size
        self.dtype = cells.working_dtype(pos, cell)
        self.atoms = atoms = Cloud("pos", "", pos, batch, ptr, self.dtype)
        self.dim = dim = atoms.dim
        if not 1 <= dim <= 3:
            raise ValueError(f"'pos' must have 1, 2 or 3 coordinates (got {dim})")
        atoms.check_batch_size(batch_size)
        cell = cells.stacked_cells(cell, dim)
        pbc = None if pbc is None else cells.stacked_pbc(pbc, dim)
        atoms.limit_examples("cell", cell)
        atoms.limit_examples("pbc", pbc)
        if dim < 3:
            atoms.points, atoms.dim = pad(atoms.points.view(-1, dim), (0, 3 - dim)), 3
            cell = pad(cell, (0, 3 - dim, 0, 3 - dim))
            pbc = None if pbc is None else pad(pbc, (0, 3 - dim))
        self.given = atoms.points  # sorting a batch replaces the cloud's
        self.cell = dense(cell, self.dtype, self.device)
        self.pbc = None if pbc is None else dense(pbc, torch.bool, self.device)
        self.axes = periodic * (2**dim - 1)
        pbc_varies = pbc is not None and pbc.shape[0] > 1
        self.cells = (
            address(self.cell),
            address(self.pbc),
            self.axes,
            cell.shape[0] > 1,
            pbc_varies,
        )

    def tiling(self, cause: str, halo: float, halos: Tensor | None = None) -> Tiling:
        """Checks the input. `halos` has one for each position; errors blame them on `cause`."""
        atoms, backend = self.atoms, self.backend
        offsets = memory.scratch(12 * (atoms.size + 1), self.device)
        rest = (self.dtype == torch.float64, self.cells, halo, address(halos), address(offsets))
        survey = run_survey(
            lambda last: backend.kernels.survey_tiling(
                (atoms.fields(), *rest), last, backend.mailbox(), backend.stream()
            ),
            [atoms],
            self.batch_size,
        )
        assert survey is not None
        if survey.fault:
            raise ValueError(self._explain(*survey.gravest_fault(), cause))
        return Tiling((atoms.fields(), *rest), survey, (offsets, halos))

    def images(self, tiling: Tiling) -> Images:
        survey, device, noun = tiling.survey, self.device, "periodic images"
        count = survey.edges
        if count > min(checks.MOST_POINTS, memory.capacity(device) // BYTES_PER_IMAGE):
            raise memory.too_many(count, device, noun)
        points = memory.allocate((count, 3), self.dtype, device, count, noun)
        records = memory.allocate((4 * count + self.atoms.size,), torch.int32, device, count, noun)
        addresses = (address(records), address(records) + 16 * count)
        batch = None
        if survey.largest < self.atoms.size or self.cells[3] or self.cells[4]:
            batch = memory.allocate((count,), torch.int64, device, count, noun)
        self.backend.kernels.write_images(
            tiling.fields,
            address(points),
            *addresses,
            address(batch),
            count,
            survey.widest,
            self.backend.stream(),
        )
        pairs = min(survey.pairs * count // max(self.atoms.size, 1), 2**63)
        largest = min(survey.largest * survey.widest, count)
        return Images(
            Cloud("pos", "", points, batch, None, self.dtype), records, addresses, pairs, largest
        )

    def examples(self) -> Examples:
        """For an input that `tiling` has passed."""
        numbers, of_position, sizes = self._batch().unique_consecutive(
            return_inverse=True, return_counts=True
        )
        pbc = self.pbc
        if pbc is None:
            pbc = (
                torch.tensor([[self.axes >> axis & 1 for axis in range(3)]], device=self.device) > 0
            )
        pbc, cell = (values[numbers.clamp_max(len(values) - 1)] for values in (pbc, self.cell))
        return Examples(of_position, sizes, pbc, cell.double().where(pbc[:, :, None], 0))

    def _batch(self) -> Tensor:
        if self.atoms.ptr is not None:
            return ptr_to_batch(self.atoms.ptr)
        if self.atoms.batch is not None:
            return self.atoms.batch
        return torch.zeros(self.atoms.size, dtype=torch.int64, device=self.device)

    def _explain(self, fault: Fault, atom: int, cause: str) -> str:
        kernels, ids = self.backend.kernels, self.atoms.ids
        example = int(self._batch()[atom if ids is None else ids == atom])
        vectors = self.cell[min(example, len(self.cell) - 1), : self.dim, : self.dim].tolist()
        if fault == Fault.FLAT_CELL:
            return (
                "'cell' must have finite, linearly independent vectors on its periodic axes "
                f"(got {vectors} for example {example}); turn the other axes off in 'pbc'"
            )
        if fault == Fault.FAR_ATOM:
            return (
                f"row {atom} of 'pos' is more than {kernels.MOST_WRAPS:,} cells from the origin "
                f"(got {self.given[atom, : self.dim].tolist()} and the cell {vectors})"
            )
        return (
            f"{cause} spans more than the limit of {kernels.MOST_IMAGES:,} images "
            f"of example {example}'s cell, {vectors}"
        )
