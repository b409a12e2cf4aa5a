"""Builds the kNN graph of a point cloud with a PyG transform, times it, and draws it."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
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
    """Rows of x, y and perhaps z. A `ptr` beside them in an .npz divides them into clouds."""
    stored = np.load(path)
    arrays = {key or "pos": stored} if isinstance(stored, np.ndarray) else stored
    key = key or (next(iter(arrays)) if len(arrays) == 1 else "pos")
    if key not in arrays:
        raise ValueError(f"it has no array '{key}': choose one of {list(arrays)} with --key")
    rows = arrays[key]
    if rows.ndim != 2 or rows.shape[1] < 2 or len(rows) < 4 or rows.dtype.kind not in "fiu":
        raise ValueError(f"expected four or more rows of x, y, z, not {rows.dtype} {rows.shape}")
    if rows.shape[1] > 3:
        print(f"Using the first 3 of {rows.shape[1]} columns")
    wide_enough = np.promote_types(rows.dtype, np.float32)
    data = Data(pos=torch.from_numpy(np.ascontiguousarray(rows[:, :3], dtype=wide_enough)))
    if "ptr" in arrays:
        data.batch = pyg_knn.ptr_to_batch(arrays["ptr"].tolist())
    return data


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help=".npy or .npz; default: made-up hills")
    parser.add_argument("--key", help="the array of an .npz; default: its only one, or 'pos'")
    parser.add_argument("-k", type=int, default=16)
    parser.add_argument("--picture", type=Path, default=Path("knn_graph.png"))
    options = parser.parse_args()
    if options.picture.suffix.lower() != ".png" or not options.picture.parent.is_dir():
        parser.error("--picture must name a .png file in a folder that exists")
    if options.k < 1:
        parser.error("-k must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    transform = KNNGraph(options.k)
    try:
        data = (read(options.file, options.key) if options.file else terrain()).to(device)
        if transform(data).num_edges == 0:  # this call also loads the kernels
            raise ValueError("it has no two finite points")
    except Exception as error:  # a damaged file can raise almost anything
        raise SystemExit(f"Cannot use {options.file or 'the made-up cloud'}: {error}") from None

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
