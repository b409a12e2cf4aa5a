"""Builds the kNN graph of a point cloud with a PyG transform, times it, and draws it."""

from __future__ import annotations

import time
from pathlib import Path

import files
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from torch import Tensor
from torch_geometric.data import Data

import pyg_knn
from pyg_knn.transforms import KNNGraph


def terrain(size: int = 200_000) -> Data:
    """Hills as a scanner on the ground sees them: dense nearby and sparse far away."""
    generator = torch.Generator().manual_seed(0)
    reach, angle = torch.rand(2, size, generator=generator)
    x, y = 100 * reach * torch.stack([(2 * torch.pi * angle).cos(), (2 * torch.pi * angle).sin()])
    return Data(pos=torch.stack([x, y, 6 * (x / 15).sin() * (y / 20).cos()], 1))


def read(path: Path, key: str | None) -> Data:
    arrays = files.read_cloud(path, key)
    batch = pyg_knn.ptr_to_batch(arrays["ptr"]) if len(arrays["ptr"]) > 2 else None
    return Data(pos=arrays["pos"], batch=batch)


def draw(pos: Tensor, edge_index: Tensor, path: Path, title: str) -> None:
    """The cloud from above, coloured by its last coordinate, and a close-up of the graph."""
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    whole, close = figure.subplots(1, 2)
    shown = pos[:: len(pos) // 200_000 + 1]
    whole.scatter(*shown[:, :2].T, c=shown[:, -1], s=min(2e5 / len(shown), 20), linewidths=0)

    centre = pos[edge_index[1, edge_index.size(1) // 2], None]
    patch = pyg_knn.knn(pos, centre, 200)[1]
    edges = edge_index[:, torch.isin(edge_index, patch).all(0)]
    close.add_collection(LineCollection(pos[edges.T, :2].tolist(), linewidths=0.4, alpha=0.5))
    close.scatter(*pos[patch, :2].T, c="black", s=8, zorder=2)
    whole.scatter(*centre[:, :2].T, s=200, facecolors="none", edgecolors="red", linewidths=2)
    whole.set(title=title, aspect="equal")
    close.set(title="The graph at the red ring", aspect="equal")
    figure.savefig(path, format="png", dpi=110)


def main() -> None:
    parser = files.parser(__doc__, "knn_graph.png", ".las, .laz, .npy or .npz; default: hills")
    parser.add_argument("-k", type=files.positive, default=16)
    options = parser.parse_args()
    device, transform = options.device, KNNGraph(options.k)
    with files.reading(options):
        data = (read(options.file, options.key) if options.file else terrain()).to(device)
        if transform(data).num_edges == 0:  # this call also loads the kernels
            raise ValueError("it has no two finite points in one cloud")

    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    graph = transform(data)
    wait()
    milliseconds = 1e3 * (time.perf_counter() - start)

    summary = f"{graph.num_nodes:,} points, k = {options.k}: {graph.num_edges:,} edges"
    print(f"{summary} in {milliseconds:.2f} ms on {device}")
    draw(graph.pos.cpu(), graph.edge_index.cpu(), options.picture, summary)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
