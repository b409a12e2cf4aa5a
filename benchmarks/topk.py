"""The top-k cases. An answer is `[rows, k]` indices."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import pyg_knn

from .measure import SAMPLED_ROWS, Contender, Family, draw_normal
from .workloads import Case


def check(rows: Tensor, case: Case) -> Callable[[Tensor], float]:
    """A row is right if its indices are distinct and lead to the largest values, in order."""
    step = max(1, len(rows) // min(SAMPLED_ROWS, 2**23 // case.size + 1))
    expected = rows[::step].double().topk(case.k).values

    def share_right(indices: Tensor) -> float:
        indices = indices[::step]
        distinct = (indices.sort().values.diff() > 0).all(1)
        return float(
            ((rows[::step].gather(1, indices) == expected).all(1) & distinct).double().mean()
        )

    return share_right


def function(rows: Tensor, case: Case) -> Contender:
    return Contender(lambda: pyg_knn.topk(rows, case.k), lambda found: found[1])


def segments(rows: Tensor, case: Case) -> Contender:
    values, ptr = rows.flatten(), torch.arange(len(rows) + 1, device=rows.device) * case.size
    return Contender(
        lambda: pyg_knn.segment_topk(values, case.k, ptr=ptr),
        lambda found: found[1] - ptr[:-1, None],
    )


def _torch(rows: Tensor, case: Case) -> Contender:
    return Contender(lambda: rows.topk(case.k), lambda found: found[1])


FAMILY = Family(
    {"topk": function, "segment_topk": segments},
    {"cpu": [_torch], "cuda": [_torch]},
    check,
    lambda case, seed, device: draw_normal((case.examples, case.size), seed, device),
)
