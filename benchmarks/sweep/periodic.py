"""Periodic graphs of atoms at unit density, in sheared cells."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pyg_knn
from pyg_knn import transforms

from .draws import Cloud, Draw, Run, Trial, is_close


def _crystals(draw: Draw, name: str) -> tuple[Cloud, Tensor, int, float]:
    size = draw.size()
    most_examples = min(size // 2, 2000 if name.endswith("Graph") else 100_000)
    examples = draw.count("examples", 1, most_examples * (draw.random() < 0.7))
    sizes = draw.sizes(size, examples, examples > 1 and draw.pick("mixed", [False, True]))
    k = draw.count("k", 2, 512)
    draw.limit(size * k, 5e6, 1e8)
    cells = (torch.eye(3) + 0.1 * torch.randn(examples, 3, 3)) * sizes[:, None, None] ** (1 / 3)
    cells = cells.to(draw.device, draw.pick("dtype", [torch.float32, torch.float64]))
    cloud = draw.grouped(torch.rand(size, 3).to(cells), sizes)
    own_cells = cells[0] if cloud.batch is None else cells[cloud.batch]
    cloud.points = (cloud.points[:, :, None] * own_cells).sum(1)
    return cloud, cells, k, (3 * k / (4 * math.pi)) ** (1 / 3)


def _lengths(cloud: Cloud, cells: Tensor, atom: int, reach: float) -> Tensor:
    """The float64 distances from an atom to all images that `reach` may hold, ascending."""
    cell, points = cells[cloud.example_of(atom)].double(), cloud.points.double()
    spans = (reach * cell.inverse().norm(dim=0)).ceil().long().tolist()
    shifts = torch.cartesian_prod(*(torch.arange(-n, n + 1) for n in spans)).to(cell) @ cell
    offsets = points[cloud.members(cloud.example_of(atom))] - points[atom]
    blocks = shifts.split(max(1, 10**6 // len(offsets)))
    lengths = torch.cat([(offsets + block[:, None]).norm(dim=2).flatten() for block in blocks])
    return lengths[lengths <= reach].sort().values[1:]


def graph(name: str, draw: Draw) -> Trial:
    cloud, cells, k, r = _crystals(draw, name)
    is_knn = "knn" in name.lower()
    if name.endswith("Graph"):
        data = cloud.collated(cell=cells[0])
        data.cell = cells
        run = partial(getattr(transforms, name)(k if is_knn else r), data)
    else:
        run = partial(
            getattr(pyg_knn, name), cloud.points, k if is_knn else r, cells, True, cloud.batch
        )

    def is_right(result: Any) -> bool:
        edges, shift = (
            result if isinstance(result, tuple) else (result.edge_index, result.edge_shift)
        )
        for atom in draw.sample(range(len(cloud.points)), 3):
            own, cell = edges[1] == atom, cells[cloud.example_of(atom)].double()
            vectors = cloud.points[edges[0, own]].double() - cloud.points[atom]
            found = (vectors + shift[own].double() @ cell).norm(dim=1).sort().values
            truth = _lengths(cloud, cells, atom, max([r, *found[-1:].tolist()]) * 1.001)
            count = (k, k) if is_knn else [int((truth < r * s).sum()) for s in (0.99999, 1.00001)]
            if not count[0] <= len(found) <= count[1] or not found.allclose(truth[: len(found)]):
                return False
        return True

    def vesin() -> Run | None:
        from vesin import NeighborList

        if is_knn or not draw.fits(len(cells), 20_000, 500):
            return None
        systems = [(x.double(), c.double()) for x, c in zip(cloud.examples(), cells, strict=True)]
        inputs: Any = systems if cells.is_cuda else [(x.numpy(), c.numpy()) for x, c in systems]
        lists = NeighborList(cutoff=r, full_list=True, n_threads=torch.get_num_threads())
        return lambda: [lists.compute(x, cell, True, "PS", copy=False) for x, cell in inputs]

    return Trial(run, is_right, {"vesin": vesin}, [cloud.points])


def edge_vectors(name: str, draw: Draw) -> Trial:
    cloud, cells, _, r = _crystals(draw, name)
    pos, batch = cloud.points, cloud.batch
    edges, shift = pyg_knn.periodic_radius_graph(pos, r, cells, batch=batch)
    wrap = draw.with_backward([pos, cells])

    def by_hand(pos: Tensor, cells: Tensor) -> Tensor:
        rows = shift.to(pos.dtype)
        moves = rows @ cells[0] if batch is None else (rows[:, None] @ cells[batch[edges[0]]])[:, 0]
        return pos[edges[0]] - pos[edges[1]] + moves

    return Trial(
        wrap(partial(pyg_knn.edge_vectors, pos, edges, shift, cells, batch)),
        lambda found: is_close(found, by_hand(pos.double(), cells.double())),
        {"torch": lambda: wrap(partial(by_hand, pos, cells))},
    )


GRAPHS = ["periodic_radius_graph", "periodic_knn_graph", "PeriodicRadiusGraph", "PeriodicKNNGraph"]
FAMILIES = {"periodic": dict.fromkeys(GRAPHS, graph) | {"edge_vectors": edge_vectors}}
