"""The cost of a call, beside the one line of torch that gives the same graph."""

from __future__ import annotations

from functools import partial

from torch import Tensor, cdist

import pyg_knn

from .measure import Contender, Family
from .radius import check
from .workloads import Case


def function(points: Tensor, case: Case) -> Contender:
    return Contender(partial(pyg_knn.radius_graph, points[0], case.r), lambda edges: edges)


def transform(points: Tensor, case: Case) -> Contender:
    from torch_geometric.data import Data

    radius_graph = pyg_knn.transforms.RadiusGraph(case.r)
    return Contender(partial(radius_graph, Data(pos=points[0])), lambda data: data.edge_index)


def torch(points: Tensor, case: Case) -> Contender:
    x = points[0]
    return Contender(
        lambda: (cdist(x, x) < case.r).nonzero(), lambda pairs: pairs[pairs[:, 0] != pairs[:, 1]].T
    )


FAMILY = Family(
    {"radius_graph": function, "RadiusGraph": transform}, {"cpu": [torch], "cuda": [torch]}, check
)
