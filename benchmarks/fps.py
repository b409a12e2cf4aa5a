"""The sampling cases. An answer is the picked points' coordinates, `[examples, k, dim]`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import pyg_knn

from .measure import Contender, Family, collated, ragged, sampled_rows, too_many_pairs
from .workloads import Case

SAMPLED_PICKS = 16


def check(points: Tensor, case: Case) -> Callable[[Tensor], float]:
    """A pick is right if, to rounding, no point is farther from the picks before it."""
    from scipy.spatial import KDTree

    clouds = points.cpu().double().numpy()

    def share_right(picked: Tensor) -> float:
        right, picks = 0, picked.cpu().double().numpy().reshape(len(points), case.k, -1)
        for example, row in sampled_rows(points)[:SAMPLED_PICKS]:
            step = 1 + row % (case.k - 1)
            earlier = KDTree(picks[example, :step])
            farthest = earlier.query(clouds[example])[0].max()
            right += earlier.query(picks[example, step])[0] >= farthest * (1 - 1e-6)
        return right / SAMPLED_PICKS

    return share_right


def _gathered(points: Tensor, index: Tensor) -> Tensor:
    return points.take_along_dim(index.to(points.device).long()[:, :, None], 1)


def function(points: Tensor, case: Case) -> Contender:
    x, batch, _ = ragged(points)
    return Contender(
        partial(pyg_knn.fps, x, batch, batch_size=len(points), num_samples=case.k),
        lambda index: x[index],
    )


def transform(points: Tensor, case: Case) -> Contender:
    sampling = pyg_knn.transforms.FarthestPointSampling(num_samples=case.k)
    return Contender(partial(sampling, collated(points)), lambda data: data.pos)


def fpsample(points: Tensor, case: Case) -> Contender:
    from fpsample import bucket_fps_kdline_sampling

    # The height that is fastest for each case.
    height, clouds = max(1, min(round(math.log2(case.size) * 0.7) - 4, 7)), points.numpy()
    return Contender(
        lambda: [bucket_fps_kdline_sampling(cloud, case.k, height, 0) for cloud in clouds],
        lambda picks: _gathered(points, torch.from_numpy(np.stack(picks).astype(np.int64))),
    )


def torch_cluster(points: Tensor, case: Case) -> Contender | None:
    from torch_cluster import fps

    if too_many_pairs(points):
        return None
    x, batch, _ = ragged(points)
    return Contender(
        partial(fps, x, batch, case.k / case.size, batch_size=len(points)), lambda index: x[index]
    )


def torch_fps(points: Tensor, case: Case) -> Contender:
    from torch_fps import farthest_point_sampling

    valid = torch.ones(points.shape[:2], dtype=torch.bool, device=points.device)
    return Contender(
        partial(farthest_point_sampling, points, valid, case.k, validate=False, assume_finite=True),
        partial(_gathered, points),
    )


FAMILY = Family(
    {"fps": function, "FarthestPointSampling": transform},
    {"cpu": [fpsample, torch_cluster], "cuda": [torch_fps]},
    check,
)
