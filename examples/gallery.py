"""Draws the kNN, radius and periodic graphs of a few points with networkx, seen from above."""

from __future__ import annotations

from typing import Any

import files
import networkx as nx
import torch
from ase.build import graphene
from matplotlib.figure import Figure
from torch import Tensor

import pyg_knn

MOST_POINTS = 300


def clusters() -> Tensor:
    centres, spreads = torch.tensor([[0.0, 0], [4, 1], [1, 4]]), torch.tensor([0.4, 1.0, 0.7])
    return (centres + spreads[:, None] * torch.randn(30, 3, 2)).flatten(0, 1)


def read(options: Any) -> tuple[Tensor, Any]:
    """The points, and the structure that they are the atoms of, if any."""
    if options.file.suffix.lower() not in files.CLOUD_SUFFIXES:
        atoms = files.read_structures(options.file)[0]
        if not 2 <= len(atoms := atoms.repeat(1 + atoms.pbc * (len(atoms) < 4))) <= MOST_POINTS:
            raise ValueError(f"expected 2 to {MOST_POINTS} atoms, not {len(atoms):,}")
        return torch.tensor(atoms.positions), atoms
    arrays = files.read_cloud(options.file, options.key)
    pos = arrays["pos"][: next(end for end in arrays["ptr"] if end)]
    pos = pos[pos.isfinite().all(1)]
    if len(pos) > MOST_POINTS:
        print(f"Using the {MOST_POINTS} points nearest to the middle of {len(pos):,}")
        pos = pos[pyg_knn.knn(pos, pos.median(0, keepdim=True).values, MOST_POINTS)[1]]
    return pos, None


def usual_radius(pos: Tensor, k: int) -> float:
    """A little past the distance at which most points have `k` neighbours."""
    return 1.05 * float(pyg_knn.knn_table(pos, pos, min(k + 1, len(pos)))[1][:, -1].median())


def draw(
    axes: Any, title: str, pos: Tensor, edges: Tensor, ends: Tensor, images: list[Any]
) -> None:
    """`ends` is where each edge's neighbour lies. One in another cell is a pale node of its own."""
    graph = nx.Graph()
    places: dict[Any, Any] = dict(enumerate(pos[:, :2].tolist()))
    graph.add_nodes_from(places)
    for (neighbour, centre), end, image in zip(edges.T.tolist(), ends, images, strict=True):
        node = (neighbour, *image) if any(image) else neighbour
        places[node] = end[:2].tolist()
        graph.add_edge(node, centre)
    colours = ["tab:blue" if isinstance(node, int) else "lightgrey" for node in graph]
    nx.draw(graph, places, axes, node_size=25, node_color=colours, width=0.6, edge_color="grey")
    summary = f"{title}: {edges.size(1):,} edges, {nx.number_connected_components(graph)} connected"
    axes.set(title=f"{summary} part(s)", aspect="equal")
    print(f"{summary} part(s)")


def main() -> None:
    file_help = "points in a .las, .laz, .npy or .npz, or a structure that ASE reads"
    parser = files.parser(__doc__, "gallery.png", file_help)
    parser.add_argument("-k", type=files.positive, default=3)
    parser.add_argument("-r", type=float, help="default: where most points have k neighbours")
    options = parser.parse_args()
    if options.r is not None and not options.r > 0:
        parser.error("-r must be positive")
    torch.manual_seed(0)
    with files.reading(options):
        pos, atoms = read(options) if options.file else (clusters(), None)
        atoms = atoms or graphene(size=(4, 4, 1))
        pos, k = pos.to(options.device), options.k
        r = options.r or usual_radius(pos, k)
        site, cell = (torch.tensor(a, device=pos.device) for a in (atoms.positions, atoms.cell[:]))
        pbc, cutoff = atoms.pbc.tolist(), options.r or usual_radius(site, k)
        plain = {
            f"kNN, k = {k}": pyg_knn.knn_graph(pos, k),
            f"Radius {r:.3g}": pyg_knn.radius_graph(pos, r),
        }
        periodic = {
            f"Periodic kNN, k = {3 * k}": pyg_knn.periodic_knn_graph(site, 3 * k, cell, pbc),
            f"Periodic radius {cutoff:.3g}": pyg_knn.periodic_radius_graph(site, cutoff, cell, pbc),
        }

    figure = Figure(figsize=(12, 10), layout="constrained")
    top, bottom = figure.subplots(2, 2)
    for axes, (title, edges) in zip(top, plain.items(), strict=True):
        draw(axes, title, pos, edges, pos[edges[0]], [()] * edges.size(1))
    corners = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]).double() @ cell[:2, :2].cpu()
    for axes, (title, (edges, shift)) in zip(bottom, periodic.items(), strict=True):
        ends = site[edges[1]] + pyg_knn.edge_vectors(site, edges, shift, cell)
        axes.plot(*corners.T, "--", color="tab:orange")
        draw(axes, title, site, edges, ends, shift.tolist())
    figure.savefig(options.picture, format="png")
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
