"""The host's side of the periodic searches. Both are radius searches among images."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyg_knn.ops import checks, memory
from pyg_knn.ops.cloud import Cloud, address
from pyg_knn.ops.crystals import Crystals, Examples, Images
from pyg_knn.ops.radius_search import Rows, checked_radii
from pyg_knn.ops.search import Search, Self, edge_rows

# From here on, making the images takes long enough to ask first whether their edges could fit.
MANY_IMAGES = 2**22


class PeriodicSearch:
    def __init__(self, crystals: Crystals, loop: bool, source_to_target: bool) -> None:
        self.crystals, self.loop, self.source_to_target = crystals, loop, source_to_target
        self.device, self.dtype = crystals.device, crystals.dtype
        self.bytes_per_edge = 16 + 3 * self.dtype.itemsize

    def within(
        self, cap: int | None, r: float, radii: Tensor | None, keeps_nearest: bool
    ) -> tuple[Tensor, Tensor]:
        crystals = self.crystals
        radii = checked_radii(r, radii, crystals.atoms)
        if radii is not None and len(radii):
            least, r = torch.stack(radii.aminmax()).tolist()
            checks.check_radius(least)
        tiling = crystals.tiling(f"'r' = {r}", r)
        if tiling.survey.edges == 0 or cap == 0:
            return self._allocate(0)
        if tiling.survey.edges > MANY_IMAGES and cap is None and radii is None:
            self._refuse_if_hopeless(r)
        images = crystals.images(tiling)
        del tiling  # frees its offsets
        if keeps_nearest and cap is not None:
            index, shift, sums = self._candidates(images, cap, r, radii)
            return self._edges_of(index, shift, sums.argsort(stable=True)[:, :cap].sort().values)

        rows = self._rows(images, cap, r, radii)
        edges, shift = self._allocate(rows.count(self.bytes_per_edge)[0])
        output = (*edge_rows(edges, 0 if self.source_to_target else 1), 0, 0, 0)
        rows.kernels.write(output, address(shift), not self.source_to_target, None)
        return edges, shift

    def nearest(self, k: int) -> tuple[Tensor, Tensor]:
        """Widens each example's halo until it takes in the k-th neighbour of every atom."""
        crystals, cause = self.crystals, f"'k' = {k}"
        if crystals.tiling(cause, 0).survey.edges == 0 or k == 0:
            return self._allocate(0)
        examples, ids = crystals.examples(), crystals.atoms.ids
        halos = _likely_reach(examples, k)
        shortest = examples.vectors.norm(dim=2).where(examples.pbc, torch.inf).amin(1)
        waits = crystals.atoms.points.isfinite().all(1) & examples.pbc.any(1)[examples.of_position]
        while True:
            images = crystals.images(crystals.tiling(cause, 0, halos[examples.of_position]))
            index, shift, sums = self._candidates(images, k, math.inf, None)
            if self.loop:
                own = torch.arange(len(index), device=self.device)[:, None]
                sums.masked_fill_((index == own) & ~shift.any(2), -1)
            sums, order = sums.sort(stable=True)
            last = sums[:, k - 1] if k <= sums.size(1) else sums.new_full([len(sums)], torch.inf)
            reach = (
                (last if ids is None else last[ids]).double().where(waits, 0).clamp_min(0).sqrt()
            )
            needed = halos.scatter_reduce(0, examples.of_position, reach, "amax")
            if needed.equal(halos):
                return self._edges_of(index, shift, order[:, :k])
            # Among too few images the k-th is far off, so it is approached in steps.
            halos = needed.minimum(shortest.maximum(2 * halos))

    def _rows(self, images: Images, cap: int | None, r: float, radii: Tensor | None) -> Rows:
        crystals, cloud = self.crystals, images.cloud
        own = Self.ORDINARY if self.loop else Self.SKIPPED
        search = Search(crystals.backend, cloud, cloud, cloud.size if cap is None else cap, own=own)
        search.radii = radii
        atoms = address(crystals.given)
        reach = (r, atoms, atoms, crystals.atoms.size, *images.addresses, crystals.cells)
        return Rows(search, reach, images.pairs, images.largest)

    def _candidates(
        self, images: Images, k: int, r: float, radii: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Padded tables of atoms, shifts and exact sums, with each atom's k nearest among them."""
        cloud, size = images.cloud, self.crystals.atoms.size
        wrapped = images.records[-size:]
        batch = None if cloud.batch is None else cloud.batch[wrapped]
        queries = Cloud("pos", "", cloud.points[wrapped], batch, None, self.dtype)
        queries.ids = self.crystals.atoms.ids
        search = Search(self.crystals.backend, cloud, queries, k + (not self.loop))
        survey = search.survey()
        rows = self._rows(images, None, r, radii)
        if survey.widest == search.k:
            rows.shrink(search.last_keys(survey))

        bytes_per_slot = 2 * self.bytes_per_edge  # with the sort
        width = max(rows.count(bytes_per_slot)[1], 1)
        if size * width * bytes_per_slot > memory.capacity(self.device):
            raise memory.too_many(size * width, self.device, "candidate edges")
        index, shift, sums = (
            memory.allocate((size, width, *more), dtype, self.device, size * width)
            for more, dtype in [((), torch.int64), ((3,), self.dtype), ((), self.dtype)]
        )
        output = (address(index), 0, address(sums), 0, 0)
        rows.kernels.write(output, address(shift), not self.source_to_target, width)
        return index, shift, sums

    def _edges_of(self, index: Tensor, shift: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        centres, ranks = (index.gather(1, columns) >= 0).nonzero(as_tuple=True)
        slots = centres * index.size(1) + columns[centres, ranks]
        ends = [index.take(slots), centres]
        edges = torch.stack(ends if self.source_to_target else ends[::-1])
        return edges, shift.view(-1, 3).index_select(0, slots)

    def _allocate(self, count: int) -> tuple[Tensor, Tensor]:
        return (
            memory.allocate((2, count), torch.int64, self.device, count),
            memory.allocate((count, 3), self.dtype, self.device, count),
        )

    def _refuse_if_hopeless(self, r: float) -> None:
        """Going less than r / 3 along each lattice vector stays within r."""
        examples = self.crystals.examples()
        steps = (2 * r / 3 / examples.vectors.norm(dim=2)).floor() - 1
        images = steps.clamp_min(0).where(examples.pbc, 1).prod(1)
        finite = self.crystals.atoms.points.isfinite().all(1)
        sizes = examples.of_position[finite].bincount(minlength=len(images))
        # Along an open axis, two atoms may be any distance apart.
        least = int((sizes * (sizes.where(examples.pbc.all(1), 1) * images - 1)).sum())
        if least * self.bytes_per_edge > memory.capacity(self.device):
            raise memory.too_many(least, self.device, "or more edges")


def _likely_reach(examples: Examples, k: int) -> Tensor:
    """Somewhat past the k-th neighbour, were the atoms spread evenly through their cells."""
    axes = examples.pbc.sum(1)
    gram = examples.vectors @ examples.vectors.mT + (~examples.pbc).diag_embed()
    volume = (gram[:, 0] * gram[:, 1].cross(gram[:, 2], dim=1)).sum(1).abs().sqrt()
    unit_ball = volume.new_tensor([1, 2, math.pi, 4 * math.pi / 3])[axes]
    return 1.6 * ((k + 1.0) * volume / (examples.sizes * unit_ball)) ** (1 / axes.clamp_min(1))
