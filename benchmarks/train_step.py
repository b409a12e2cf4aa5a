"""A training step of models that are written with PyG's own classes. An answer is the logits.

The peer is the same model without `accelerate`. Both need `enable`, unless pyg-lib is installed.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import pyg_knn

from .measure import Contender, Family, ragged

CLASSES = 10


class Classifier(nn.Module):
    """A global max pool of what `embed` gives, and then a network."""

    def __init__(self, pyg: Any) -> None:
        super().__init__()
        self.pool, self.head = pyg.global_max_pool, pyg.MLP([1024, 512, 256, CLASSES], norm=None)

    def embed(self, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def forward(self, pos: Tensor, batch: Tensor) -> Tensor:
        return self.head(self.pool(*self.embed(pos, batch)))


class EdgeNet(Classifier):
    def __init__(self, pyg: Any, networks: list[nn.Module], width: int, k: int) -> None:
        super().__init__(pyg)
        self.convs = nn.ModuleList(pyg.DynamicEdgeConv(network, k) for network in networks)
        self.mix = nn.Linear(width, 1024)

    def embed(self, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        features = [pos]
        for conv in self.convs:
            features.append(conv(features[-1], batch))
        return self.mix(torch.cat(features[1:], 1)), batch


class PointNet2(Classifier):
    def __init__(self, pyg: Any) -> None:
        super().__init__(pyg)
        networks = (pyg.MLP([3, 64, 64, 128]), pyg.MLP([131, 128, 128, 256]))
        self.convs = nn.ModuleList(pyg.PointNetConv(net, add_self_loops=False) for net in networks)
        self.mix, self.fps, self.radius = pyg.MLP([259, 256, 512, 1024]), pyg.fps, pyg.radius

    def embed(self, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        x: Any = None
        for conv, ratio, r in zip(self.convs, (0.5, 0.25), (0.2, 0.4), strict=True):
            kept = self.fps(pos, batch, ratio, random_start=False)
            edges = self.radius(pos, pos[kept], r, batch, batch[kept], max_num_neighbors=64)
            x = conv((x, None if x is None else x[kept]), (pos, pos[kept]), edges.flip(0))
            pos, batch = pos[kept], batch[kept]
        return self.mix(torch.cat([x, pos], 1)), batch


def build(name: str, k: int) -> Classifier:
    """With the same weights each time."""
    import torch_geometric.nn as pyg

    pyg_knn.enable()
    torch.manual_seed(0)
    if name == "DGCNN":
        return EdgeNet(pyg, [pyg.MLP([6, 64, 64, 64]), pyg.MLP([128, 128])], 192, k)
    if name == "PointNet2":
        return PointNet2(pyg)
    networks: list[nn.Module] = [
        nn.Sequential(nn.Linear(2 * a, b), nn.BatchNorm1d(b), nn.LeakyReLU(0.2))
        for a, b in pairwise([3, 64, 64, 128, 256])
    ]
    return EdgeNet(pyg, networks, 512, k)


def check(points: Tensor, case: Any) -> Callable[[Tensor], float]:
    """Rounding may change a few neighbours in feature space, so the tolerance is wide."""
    pos, batch, _ = ragged(points)
    with torch.no_grad():
        truth = build(case.layer, case.k).to(points.device).double()(pos.double(), batch)
    tolerance = 0.01 * truth.abs().max()
    return lambda found: float(((found - truth).abs() <= tolerance).all(1).double().mean())


def _contender(model: nn.Module, points: Tensor) -> Contender:
    pos, batch, _ = ragged(points)
    labels = torch.arange(len(points), device=points.device) % CLASSES
    # The rate is zero, so that every step does the same work.
    optimizer = torch.optim.Adam(model.to(points.device).parameters(), lr=0, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        logits = model(pos, batch)
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return logits.detach()

    return Contender(step, lambda logits: logits)


def accelerated(points: Tensor, case: Any) -> Contender:
    return _contender(pyg_knn.accelerate(build(case.layer, case.k)), points)


def torch_geometric(points: Tensor, case: Any) -> Contender:
    return _contender(build(case.layer, case.k), points)


FAMILY = Family(
    {"accelerate": accelerated}, {"cpu": [torch_geometric], "cuda": [torch_geometric]}, check
)
