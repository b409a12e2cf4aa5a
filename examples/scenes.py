"""Made-up aerial scans, for the examples that are given no file."""

from __future__ import annotations

import torch
from torch import Tensor

CLASSES = ["ground", "roof", "tree"]
ORIGIN = (512_000.0, 5_403_000.0, 300.0)  # in metres, as a survey gives them


def village(size: int) -> tuple[Tensor, Tensor]:
    """Float64 points, two to a square metre, and their classes."""
    side, phase = (size / 2) ** 0.5, 6 * torch.rand(2)
    xy, labels = side * torch.rand(size, 2), torch.zeros(size, dtype=torch.int64)

    def ground(xy: Tensor) -> Tensor:
        return 4 * (xy / 23 + phase).sin().prod(-1)

    z, lots = ground(xy), (xy / 25).floor()
    lot, within = lots.unique(dim=0, return_inverse=True)[1], xy - 25 * lots - 12.5
    kind, height, *extent = torch.rand(4, int(lot.max()) + 1)[:, lot]
    half = 4 + 6 * torch.stack(extent, 1)

    is_roof = (kind < 0.5) & (within.abs() < half).all(1)
    roof = ground(25 * lots + 12.5) + 8 + 4 * height - 0.4 * within[:, 0].abs() * (kind < 0.3)
    crown = 1 - (within / half[:, :1]).square().sum(1)
    is_tree = (kind > 0.6) & (crown > 0) & (torch.rand(size) < 0.8)
    leaves = z + 2 + (4 + 8 * height) * crown.clamp_min(0).sqrt() * torch.rand(size) ** 0.3
    z = torch.where(is_roof, roof, leaves.where(is_tree, z)) + 0.03 * torch.randn(size)
    labels[is_roof], labels[is_tree] = 1, 2
    return torch.cat([xy, z[:, None]], 1).double() + torch.tensor(ORIGIN).double(), labels
