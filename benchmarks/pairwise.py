"""The cdist and pdist cases. An answer is the distances, or with a backward pass the gradient of
the first set of points. The timed pass gives the gradients of both.
A case is a `workloads.Pairs`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pyg_knn

from .measure import Contender, Family, draw_normal

CHECKED_ROWS = 32


def weights(sets: Tensor) -> Tensor:
    """The gradient of the distances. `sets` is `[2, size, dim]` for cdist, `[1, ...]` for pdist."""
    size = sets.size(1)
    shape = (size, size) if len(sets) == 2 else (size * (size - 1) // 2,)
    return draw_normal(shape, 1, sets.device)


def first_rows(values: Tensor, size: int) -> Tensor:
    """Of the square matrix that `values` is, or is the upper triangle of."""
    if values.dim() == 2:
        return values[:CHECKED_ROWS]
    upper = torch.ones(CHECKED_ROWS, size, dtype=torch.bool, device=values.device).triu(1)
    rows = values.new_zeros(upper.shape).masked_scatter(upper, values)
    rows[:, :CHECKED_ROWS] += rows[:, :CHECKED_ROWS].T.clone()
    return rows


def check(sets: Tensor, case: Any) -> Callable[[Tensor], float]:
    """A row is right if it is within a part in 10,000 of its largest value in float64."""
    own = sets[0, :CHECKED_ROWS].double().requires_grad_()
    expected = torch.linalg.vector_norm(own[:, None] - sets[-1].double(), case.p, dim=-1)
    if case.backward:
        (expected,) = torch.autograd.grad(expected, own, first_rows(weights(sets), case.size))

    def share_right(answer: Tensor) -> float:
        errors = (first_rows(answer, case.size) - expected).abs()
        return float((errors.amax(1) <= 1e-4 * expected.abs().amax(1)).double().mean())

    return share_right


def _contender(module: Any, sets: Tensor, case: Any) -> Contender:
    inputs = [points.clone().requires_grad_(case.backward) for points in sets]
    forward = partial(module.cdist if len(sets) == 2 else module.pdist, *inputs, case.p)
    if not case.backward:
        return Contender(forward, lambda distances: distances)
    gradient = weights(sets)
    return Contender(lambda: torch.autograd.grad(forward(), inputs, gradient), lambda both: both[0])


def _torch(sets: Tensor, case: Any) -> Contender:
    return _contender(torch, sets, case)


def _family(name: str, sets: int) -> Family:
    return Family(
        {name: partial(_contender, pyg_knn)},
        {"cpu": [_torch], "cuda": [_torch]},
        check,
        lambda case, seed, device: draw_normal((sets, case.size, case.dim), seed, device),
    )


CDIST_FAMILY, PDIST_FAMILY = _family("cdist", 2), _family("pdist", 1)
