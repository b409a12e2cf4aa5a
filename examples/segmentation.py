"""Trains PointNet++ to label each point of aerial scans: by default, those of made-up villages."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import files
import scenes
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch_geometric.nn import MLP
from tqdm import tqdm, trange

import pyg_knn
from pyg_knn.nn import PointNetConv, knn_interpolate

CROP, CROPS = 2048, 6  # the points of a crop, and the crops of a batch
RATIOS, RADII, WIDTHS = (0.25, 0.25, 0.25), (0.1, 0.25, 0.6), (32, 64, 128)  # a crop's radius is 1

Tile = tuple[Tensor, Tensor]  # points, and their classes


class PointNet2(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for narrow, wide in pairwise([features, *WIDTHS]):
            network = MLP([narrow + 3, wide, wide], plain_last=False)
            self.down.append(PointNetConv(network, add_self_loops=False))
            self.up.insert(0, MLP([wide + narrow, max(narrow, 32)], plain_last=False))
        self.head = MLP([32, 32, classes])

    def forward(self, x: Tensor, pos: Tensor, batch: Tensor) -> Tensor:
        levels = []
        for conv, ratio, r in zip(self.down, RATIOS, RADII, strict=True):
            levels.append((x, pos, batch))
            kept = pyg_knn.fps(pos, batch, ratio, random_start=self.training)
            edges = pyg_knn.radius(pos, pos[kept], r, batch, batch[kept], 24, keep="nearest")
            x = conv((x, None), (pos, pos[kept]), edges.flip(0))
            pos, batch = pos[kept], batch[kept]
        for network, (skipped, fine_pos, fine_batch) in zip(self.up, levels[::-1], strict=True):
            x = knn_interpolate(x, pos, fine_pos, batch, fine_batch)
            x, pos, batch = network(torch.cat([x, skipped], 1)), fine_pos, fine_batch
        return self.head(x)


def crops(pos: Tensor, centres: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The columns of points around `centres`: features, positions, batch, and rows of `pos`."""
    batch, rows = pyg_knn.knn(pos[:, :2], pos[centres, :2], CROP)
    local = (pos[rows] - pos[centres][batch]).float()
    radii = pyg_knn.scatter(local[:, :2].norm(dim=1), batch, reduce="max")
    local /= radii[batch, None].clamp_min(1e-9)
    z, near = local[:, 2:], pyg_knn.knn_graph(local[:, :2], 12, batch, loop=True)
    levels = [pyg_knn.gather_reduce(z, near, reduce) for reduce in ("min", "mean", "max")]
    levels.append(pyg_knn.scatter(z, batch, dim=0, reduce="mean")[batch])
    return (100 * (z - torch.cat(levels, 1))).asinh(), local, batch, rows


def read(options: Any) -> tuple[list[Tile], list[Any]]:
    arrays = files.read_cloud(options.file, options.key)
    pos = arrays["pos"]
    labels, names = files.read_labels(arrays, len(pos), "points")
    parts = [torch.arange(a, b) for a, b in pairwise(arrays["ptr"]) if b > a]
    if len(parts) == 1:
        parts = list(pos[:, 0].argsort().chunk(8))
    if pos.size(1) < 3 or min(map(len, parts)) < 128:
        raise ValueError("expected x, y and z for 1,024 or more points, or for 128 in each tile")
    return [(pos[rows].double(), labels[rows]) for rows in parts], names


@torch.no_grad()
def predict(model: nn.Module, pos: Tensor) -> Tensor:
    """From overlapping crops. A point that they all miss follows its neighbours."""
    logits, seen = [], []
    for centres in pyg_knn.fps(pos[:, :2], ratio=4 / CROP, random_start=False).split(CROPS):
        *inputs, rows = crops(pos, centres)
        logits.append(model(*inputs))
        seen.append(pos[rows])
    return knn_interpolate(torch.cat(logits), torch.cat(seen), pos, k=4).argmax(1)


def score(guesses: Tensor, labels: Tensor) -> str:
    ious = [
        ((guesses == c) & (labels == c)).sum() / ((guesses == c) | (labels == c)).sum()
        for c in labels.unique()
    ]
    accuracy = (guesses == labels).double().mean()
    return f"mean IoU {torch.stack(ious).mean():.1%}, accuracy {accuracy:.1%}"


def draw(tile: Tile, guesses: Tensor, names: list[Any], title: str) -> Figure:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    pos, labels = (tensor.cpu() for tensor in tile)
    style = {"s": 1e5 / len(pos), "linewidths": 0, "cmap": "tab10", "vmin": -0.5}
    panels = {"Truth": labels, "Prediction": guesses.cpu()}
    for axes, (name, classes) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        dots = axes.scatter(*pos[:, :2].T, c=classes, vmax=max(len(names), 10) - 0.5, **style)
        axes.set(title=name, aspect="equal")
    for c, name in enumerate(names[:10]):
        axes.scatter([], [], color=dots.to_rgba(c), label=name)
    figure.legend(loc="outside right center")
    figure.suptitle(title)
    return figure


def main() -> None:
    file_help = ".las or .laz with classes, or .npz with 'pos', labels 'y' and perhaps tiles' 'ptr'"
    parser = files.parser(__doc__, "segmentation.png", file_help)
    parser.add_argument("--steps", type=files.positive, default=600)
    options = parser.parse_args()
    torch.manual_seed(0)
    with files.reading(options):
        villages = (scenes.village(20_000) for _ in range(8))
        tiles, names = read(options) if options.file else (list(villages), scenes.CLASSES)
    tiles = [(pos.to(options.device), labels.to(options.device)) for pos, labels in tiles]
    held_out, train = tiles[1::4], [tile for i, tile in enumerate(tiles) if i % 4 != 1]

    model = PointNet2(4, len(names)).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.steps)
    losses = torch.zeros(options.steps, device=options.device)
    for step in trange(options.steps, desc="Training"):
        parts = []
        for i, tile in enumerate(torch.randint(len(train), (CROPS,))):
            pos, labels = train[tile]
            x, local, batch, rows = crops(pos, torch.randint(len(pos), (1,)))
            local[:, :2] = local[:, :2] @ torch.linalg.qr(torch.randn(2, 2)).Q.to(local)
            parts.append((x, local, batch + i, labels[rows]))
        *inputs, target = map(torch.cat, zip(*parts, strict=True))
        loss = nn.functional.cross_entropy(model(*inputs), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses[step] = loss.detach()

    guesses = [predict(model.eval(), pos) for pos, _ in tqdm(held_out, "Predicting")]
    truth = torch.cat([labels for _, labels in held_out])
    commonest = torch.cat([labels for _, labels in train]).bincount().argmax()
    summary = f"{len(held_out)} held-out tiles: {score(torch.cat(guesses), truth)}"
    print(f"Loss {losses[:10].mean():.3f} -> {losses[-10:].mean():.3f} on {options.device}")
    print(f"{summary}\nThe commonest class everywhere: {score(commonest.expand_as(truth), truth)}")
    draw(held_out[0], guesses[0], names, summary).savefig(options.picture, format="png")
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
