"""The radius and the periodic cases. An answer is `[2, E]` edges as `[neighbour, centre]`, with
three more rows for the shifts in a periodic case. No point is its own neighbour."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pyg_knn

from .measure import Contender, Family, collated, ragged, sampled_rows, too_many_pairs
from .workloads import Case


def is_periodic(case: Case) -> bool:
    return case.k == 0


def check(points: Tensor, case: Case) -> Callable[[Tensor], float]:
    """A row is right if, to rounding, it has every point within the radius and no other. Under a
    cap it need only have that many of them, since the peers choose differently or have no cap."""
    size, device = points.size(1), points.device
    steps = list(itertools.product((-1, 0, 1), repeat=3)) if is_periodic(case) else [(0, 0, 0)]
    shifts = torch.tensor(steps, device=device)
    truth = {}
    for example, query in sampled_rows(points):
        offsets = points[example].double() - points[example, query].double()
        near = (
            (offsets - offsets.round() * is_periodic(case)).norm(dim=1) < 1.1 * case.r
        ).nonzero()
        distances = (offsets[near] + shifts).norm(dim=2).flatten().tolist()
        names = itertools.product((near[:, 0] + example * size).tolist(), steps)
        truth[example * size + query] = {
            (point, *step): distance / case.r
            for (point, step), distance in zip(names, distances, strict=True)
            if (point % size, any(step)) != (query, False)
        }
    is_sampled = torch.zeros(len(points) * size, dtype=torch.bool)
    is_sampled[list(truth)] = True

    def share_right(edges: Tensor) -> float:
        rows: dict[int, list[tuple[int, ...]]] = {centre: [] for centre in truth}
        for point, centre, *step in edges[:, is_sampled.to(edges.device)[edges[1]]].T.tolist():
            rows[centre].append((point, *(step or (0, 0, 0))))
        right = 0
        for centre, row in rows.items():
            needed = {name for name, ratio in truth[centre].items() if ratio < 1 - 1e-6}
            allowed = {name for name, ratio in truth[centre].items() if ratio < 1 + 1e-6}
            enough = needed <= set(row) or 0 < case.k <= len(row)
            right += enough and set(row) <= allowed and len(set(row)) == len(row)
        return right / len(rows)

    return share_right


def _with_shifts(edge_index: Tensor, shift: Tensor) -> Tensor:
    return torch.cat([edge_index, shift.T.long()])


def _joined(points: Tensor, parts: list[Tensor]) -> Tensor:
    """Of each example's edges, which count its points from zero."""
    for example, edges in enumerate(parts):
        edges[:2] += example * points.size(1)
    return torch.cat(parts, 1)


def function(points: Tensor, case: Case) -> Contender:
    x, batch, _ = ragged(points)
    return Contender(
        partial(
            pyg_knn.radius_graph, x, case.r, batch, max_num_neighbors=case.k, batch_size=len(points)
        ),
        lambda edges: edges,
    )


def table(points: Tensor, case: Case) -> Contender:
    x, _, ptr = ragged(points)

    def edges(tables: tuple[Tensor, Tensor]) -> Tensor:
        index, centres = tables[0], torch.arange(len(x), device=x.device)[:, None]
        return torch.stack([index, centres.expand_as(index)])[:, (index >= 0) & (index != centres)]

    # A table has no way to leave the point itself out, so it gets one more slot.
    return Contender(
        partial(pyg_knn.radius_table, x, x, case.r, case.k + 1, ptr_x=ptr, ptr_y=ptr), edges
    )


def transform(points: Tensor, case: Case) -> Contender:
    radius_graph = pyg_knn.transforms.RadiusGraph(case.r, max_num_neighbors=case.k)
    return Contender(partial(radius_graph, collated(points)), lambda data: data.edge_index)


def periodic_function(points: Tensor, case: Case) -> Contender:
    x, batch, _ = ragged(points)
    cells = torch.eye(3, device=x.device).repeat(len(points), 1, 1)
    return Contender(
        partial(
            pyg_knn.periodic_radius_graph, x, case.r, cells, batch=batch, batch_size=len(points)
        ),
        lambda graph: _with_shifts(*graph),
    )


def periodic_transform(points: Tensor, case: Case) -> Contender:
    batch = collated(points, cell=torch.eye(3), pbc=torch.ones(3).bool()).to(points.device)
    return Contender(
        partial(pyg_knn.transforms.PeriodicRadiusGraph(case.r), batch),
        lambda data: _with_shifts(data.edge_index, data.edge_shift),
    )


def vesin(points: Tensor, case: Case) -> Contender:
    """It reuses its buffers, and so saves their allocation and the copy out of them."""
    from vesin import NeighborList

    periodic, clouds = is_periodic(case), points.double()
    cell = torch.eye(3).to(clouds) * periodic
    inputs: Any = (clouds, cell) if points.is_cuda else (clouds.numpy(), cell.numpy())
    lists = NeighborList(cutoff=case.r, full_list=True, n_threads=torch.get_num_threads())

    def run(copy: bool = False) -> list[Any]:
        wanted = "PS" if periodic else "P"
        return [lists.compute(cloud, inputs[1], periodic, wanted, copy=copy) for cloud in inputs[0]]

    def edges(_: Any) -> Tensor:
        parts = [[torch.as_tensor(column).long() for column in part] for part in run(copy=True)]
        return _joined(points, [torch.cat([pairs.flip(1), *more], 1).T for pairs, *more in parts])

    return Contender(run, edges)


def scipy(points: Tensor, case: Case) -> Contender | None:
    """It lists each pair once, without shifts, and only the nearest image."""
    from scipy.spatial import KDTree

    periodic, clouds = is_periodic(case), points.double().numpy()
    if periodic and case.r >= 0.5:
        return None

    def edges(found: list[Any]) -> Tensor:
        halves = [torch.from_numpy(pairs).T for pairs in found]
        pairs = _joined(points, [torch.cat([half, half.flip(0)], 1) for half in halves])
        x = points.flatten(0, 1)
        return _with_shifts(pairs, (x[pairs[1]] - x[pairs[0]]).round()) if periodic else pairs

    box = 1 + 1e-9 if periodic else None  # rounding to float32 can put a point at 1
    return Contender(
        lambda: [
            KDTree(cloud, boxsize=box).query_pairs(case.r, output_type="ndarray")
            for cloud in clouds
        ],
        edges,
    )


def torch_cluster(points: Tensor, case: Case) -> Contender:
    from torch_cluster import radius_graph

    x, batch, _ = ragged(points)
    options = {"num_workers": torch.get_num_threads(), "batch_size": len(points)}
    return Contender(
        partial(radius_graph, x, case.r, batch, False, case.k, **options), lambda edges: edges
    )


def pyg_lib(points: Tensor, case: Case) -> Contender | None:
    from torch_geometric.nn import radius_graph

    if points.is_cuda and too_many_pairs(points):
        return None
    x, batch, _ = ragged(points)
    return Contender(
        partial(radius_graph, x, case.r, batch, False, case.k, batch_size=len(points)),
        lambda edges: edges,
    )


FAMILY = Family(
    {"radius_graph": function, "radius_table": table, "RadiusGraph": transform},
    {"cpu": [vesin, scipy, torch_cluster, pyg_lib], "cuda": [vesin, pyg_lib]},
    check,
)
PERIODIC_FAMILY = Family(
    {"periodic_radius_graph": periodic_function, "PeriodicRadiusGraph": periodic_transform},
    {"cpu": [vesin, scipy], "cuda": [vesin]},
    check,
)
