from __future__ import annotations

import pyg_knn
from pyg_knn.ops import checks
from pyg_knn.ops.fps import check_quota

from .point_transform import Points
from .sampling_transform import Sample, SamplingTransform, Selection


class FarthestPointSampling(SamplingTransform):
    """Keeps the nodes that `pyg_knn.fps` picks from `data.pos`, in the order of their picking.

    Give `ratio` or `num_samples`. Every per-node attribute comes along, and so do the edges and
    faces among the kept nodes.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> data = Data(pos=torch.tensor([[0.0], [1.0], [9.0]]), y=torch.tensor([7, 8, 9]))
    >>> FarthestPointSampling(num_samples=2, random_start=False)(data).y
    tensor([7, 9])
    """

    shown = ("ratio", "num_samples", "random_start")

    def __init__(
        self, ratio: float | None = None, num_samples: int | None = None, random_start: bool = True
    ) -> None:
        if (ratio is None) == (num_samples is None):
            raise ValueError(
                f"give one of 'ratio' and 'num_samples' (got {ratio} and {num_samples})"
            )
        self.ratio = None if ratio is None else checks.as_real("ratio", ratio)
        self.num_samples = (
            None if num_samples is None else checks.as_count("num_samples", num_samples)
        )
        self.random_start = random_start
        check_quota(self.ratio or 0, self.num_samples)

    def sample(self, points: Points) -> Sample:
        return Selection(
            pyg_knn.fps(
                points.values,
                points.batch,
                self.ratio,
                self.random_start,
                ptr=points.ptr,
                num_samples=self.num_samples,
            )
        )
