"""Distances between chosen pairs, in torch's operators, which supply every order of derivative."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.ops.checks import WORKING_DTYPES


def as_rows(points: Tensor) -> Tensor:
    """`[N, D]`, in the type that distances are computed in."""
    return (points if points.dim() == 2 else points[:, None]).to(WORKING_DTYPES[points.dtype])


def norm(vectors: Tensor, p: float) -> Tensor:
    """Along the last dimension. Where a derivative does not exist, it is zero and never NaN."""
    if p == 2:
        return _power(vectors.square().sum(-1), 0.5)
    if p == torch.inf:
        return vectors.abs().amax(-1)
    if p == 0:
        return vectors.abs().sign().sum(-1)
    return _power(_power(vectors.abs(), p).sum(-1), 1 / p)


def slopes(vectors: Tensor, p: float) -> Tensor:
    """The gradient of each norm, as csrc/core/minkowski.h has it."""
    if p in (0, 1):
        return vectors.sign() * p
    length = norm(vectors, p)[..., None]
    if p == torch.inf:
        return vectors.sign() * (vectors.abs() == length)
    shares = vectors / length.where(length > 0, torch.inf)
    return shares if p == 2 else shares.sign() * _power(shares.abs(), p - 1)


def _power(base: Tensor, exponent: float) -> Tensor:
    positive = base > 0
    return base.where(positive, 1).pow(exponent).where(positive, 0)


def pair_distance(a: Tensor, b: Tensor, cosine: bool, p: float = 2.0) -> Tensor:
    """Along the last dimension. Equal points, and zero vectors under `cosine`, get no gradient."""
    if not cosine:
        return norm(a - b, p)
    (a, a_has_direction), (b, b_has_direction) = _direction(a), _direction(b)
    return ((a - b).square().sum(-1) / 2).where(a_has_direction & b_has_direction, 1)


def _direction(vectors: Tensor) -> tuple[Tensor, Tensor]:
    # Scaling first keeps the squares in range, and changes no direction.
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    scaled = torch.where(largest > 0, vectors / largest.where(largest > 0, 1), 1)
    return scaled / scaled.square().sum(-1, keepdim=True).sqrt(), largest[..., 0] > 0
