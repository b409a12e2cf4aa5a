"""Distances between chosen pairs, in torch's operators, which supply every order of derivative."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.ops.checks import WORKING_DTYPES


def as_rows(points: Tensor) -> Tensor:
    """`[N, D]`, in the type that distances are computed in."""
    return (points if points.dim() == 2 else points[:, None]).to(WORKING_DTYPES[points.dtype])


def pair_distance(a: Tensor, b: Tensor, cosine: bool) -> Tensor:
    """Along the last dimension. Equal points, and zero vectors under `cosine`, get no gradient."""
    if not cosine:
        squared = (a - b).square().sum(-1)
        apart = squared > 0
        return squared.where(apart, 1).sqrt().where(apart, 0)
    (a, a_has_direction), (b, b_has_direction) = _direction(a), _direction(b)
    return ((a - b).square().sum(-1) / 2).where(a_has_direction & b_has_direction, 1)


def _direction(vectors: Tensor) -> tuple[Tensor, Tensor]:
    # Scaling first keeps the squares in range, and changes no direction.
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    scaled = torch.where(largest > 0, vectors / largest.where(largest > 0, 1), 1)
    return scaled / scaled.square().sum(-1, keepdim=True).sqrt(), largest[..., 0] > 0
