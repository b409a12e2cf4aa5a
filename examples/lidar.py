"""Removes a scan's outliers, estimates its normals, and cuts it into smooth, connected surfaces.

Coordinates stay in float64, and every length follows from the scan's own spacing.
"""

from __future__ import annotations

import math
import time
from itertools import count
from pathlib import Path
from typing import Any

import files
import numpy as np
import scenes
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from tqdm import tqdm

import pyg_knn

K, SMALLEST = 16, 30  # the neighbours of a point, and the fewest points in a segment
OUTLIER, LOOSE = -2, -1  # labels; segments count from 0, by falling size


def made_up(size: int) -> dict[str, Any]:
    pos = scenes.village(size)[0]
    pos[::1000, 2] += 15 + 20 * torch.rand(len(pos[::1000]))  # birds
    return {"pos": pos, "ptr": [0, size]}


def inliers(pos: Tensor, batch: Tensor) -> Tensor:
    """The points with no neighbour whose own neighbours are four times as close as theirs."""
    index, distance = pyg_knn.knn_table(pos, pos, K + 1, batch, batch)
    spacing = distance[:, 1:].nan_to_num(posinf=torch.nan).nanmean(1)
    others = spacing[index].where(index >= 0, 0)
    return spacing <= 4 * others.where(others > 0, torch.inf).amin(1)


def planes(pos: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Each neighbourhood's upward normal, and the share of its variance that lies along that."""
    normals, roughness = [], []
    for rows in tqdm(index.split(16_384), "Normals"):
        patches = pos[rows] - pos[rows].mean(1, keepdim=True)
        values, vectors = torch.linalg.eigh(patches.mT @ patches)
        normals.append(vectors[..., 0] * vectors[:, 2:, 0].sign().add(0.5).sign())
        roughness.append(values[:, 0] / values.sum(1))
    return torch.cat(normals), torch.cat(roughness)


def segment(pos: Tensor, batch: Tensor, angle: float) -> tuple[Tensor, Tensor]:
    """The labels and normals of points without outliers."""
    index = pyg_knn.knn_table(pos, pos, K, batch, batch)[0]
    normals, roughness = planes(pos, index.where(index >= 0, index[:, :1]))
    a, b = pyg_knn.knn_graph(pos, K // 2, batch)
    is_flat, steps = roughness < 0.01, torch.nn.functional.normalize(pos[a] - pos[b])
    is_parallel = (normals[a] * normals[b]).sum(1).abs() > math.cos(angle)
    is_level = (normals[b] * steps).sum(1).abs() < math.sin(angle)
    edges = torch.stack([a, b])[:, is_flat[a] & is_flat[b] & is_parallel & is_level].cpu().numpy()

    graph = coo_array((np.ones(edges.shape[1], bool), edges), shape=(len(pos), len(pos)))
    parts = torch.from_numpy(connected_components(graph, directed=False)[1]).long()
    sizes = parts.bincount()
    ranks = sizes.argsort(descending=True, stable=True).argsort()
    return ranks.where(sizes >= SMALLEST, LOOSE)[parts], normals.float().cpu()


def new_path(options: Any, is_las: bool) -> Path:
    suffixes = (".las", ".laz") if is_las else (".npz",)
    if path := options.output:
        if path.exists() or not path.parent.is_dir() or path.suffix.lower() not in suffixes:
            raise SystemExit(f"--output must be a new {' or '.join(suffixes)} file in a folder")
        return path
    source = options.file or Path("village")
    suffix = source.suffix.lower() if is_las else ".npz"
    paths = (Path(f"{source.stem}_segments{f'_{n}' * (n > 1)}{suffix}") for n in count(1))
    return next(path for path in paths if not path.exists())


def write(path: Path, arrays: dict[str, Any], labels: Tensor, normals: Tensor) -> None:
    """Every point of the input, in its order and with its attributes, segment and normal."""
    columns: dict[str, Any] = {"segment": labels.int().numpy()}
    with path.open("xb") as file:
        if (las := arrays.get("las")) is None:
            np.savez(file, allow_pickle=False, **arrays | columns | {"normal": normals.numpy()})
            return
        import laspy

        columns |= {f"normal_{axis}": normals[:, i].numpy() for i, axis in enumerate("xyz")}
        for name, values in columns.items():
            if name in las.point_format.extra_dimension_names:
                las.remove_extra_dim(name)
            las.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
            las[name] = values
        las.write(file, do_compress=path.suffix.lower() == ".laz")


def draw(pos: Tensor, labels: Tensor, normals: Tensor, title: str) -> Figure:
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    shown = (labels != OUTLIER).nonzero()[:: len(pos) // 300_000 + 1, 0]
    style: dict[str, Any] = {"s": min(3e5 / len(shown), 20), "linewidths": 0}
    left.scatter(*pos[shown, :2].T, c=((normals[shown] + 1) / 2).clamp(0, 1), **style)
    colours = colormaps["tab20"](np.where(labels[shown] > 0, 1 + labels[shown] % 19, 1))
    colours[labels[shown] == LOOSE] = (0.25, 0.25, 0.25, 1)
    right.scatter(*pos[shown, :2].T, c=colours, **style)
    right.scatter(*pos[labels == OUTLIER, :2].T, c="red", marker="x", s=12, linewidths=0.8)
    left.set(title="Normals", aspect="equal")
    right.set(title="Segments; rough points in grey, outliers in red", aspect="equal")
    figure.suptitle(title)
    return figure


def main() -> None:
    parser = files.parser(__doc__, "lidar.png", ".las, .laz, .npy or .npz; default: a village")
    parser.add_argument("--output", type=Path, help="a new file; default: NAME_segments, here")
    parser.add_argument(
        "--angle", type=files.positive, default=10, help="the largest bend, in degrees"
    )
    parser.add_argument("--points", type=files.positive, default=300_000, help="to make up")
    options = parser.parse_args()
    torch.manual_seed(0)
    with files.reading(options):
        arrays = files.read_cloud(options.file, options.key) if options.file else None
        arrays = arrays or made_up(max(options.points, 1000))
        if arrays["pos"].size(1) < 3:
            raise ValueError("it has no z coordinate")
        output, start = new_path(options, "las" in arrays), time.perf_counter()
        pos = arrays["pos"].to(options.device, torch.float64)
        batch = pyg_knn.ptr_to_batch(arrays["ptr"]).to(options.device)
        if not (kept := inliers(pos, batch)).any():
            raise ValueError("none of its points has a neighbour")

    labels, normals = torch.full((len(pos),), OUTLIER), torch.zeros(len(pos), 3)
    found = segment(pos[kept], batch[kept], math.radians(options.angle))
    labels[kept.cpu()], normals[kept.cpu()] = found
    summary = (
        f"{len(pos):,} points: {(~kept).sum():,} outliers, and {max(labels.max() + 1, 0):,} "
        f"segments that hold {(labels >= 0).double().mean():.1%}"
    )
    print(f"{summary}, in {time.perf_counter() - start:.2f} s on {options.device}")
    write(output, arrays, labels, normals)
    draw(pos.cpu(), labels, normals, summary).savefig(options.picture, format="png")
    print(f"Saved {output} and {options.picture}")


if __name__ == "__main__":
    main()
