"""A layer's forward and backward pass, on a kNN graph. An answer is its output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, LeakyReLU, Linear, Sequential

import pyg_knn

from .measure import Contender, Family, ragged
from .workloads import Case, Layer


def build(points: Tensor, case: Case, ours: bool) -> tuple[torch.nn.Module, list[Tensor]]:
    """The layer, with the same weights each time, and its inputs."""
    import torch_geometric.nn as pyg

    assert isinstance(case, Layer)
    nn, width = pyg_knn.nn if ours else pyg, case.features

    def aggr(name: str) -> Any:
        return getattr(nn, f"{name.title()}Aggregation")() if ours else name

    multi = ["mean", "min", "max", "std"]
    torch.manual_seed(0)
    layer = {
        "edge_one": lambda: nn.EdgeConv(
            Sequential(Linear(2 * width, 128), BatchNorm1d(128), LeakyReLU(0.2))
        ),
        "edge_deep": lambda: nn.EdgeConv(pyg.MLP([2 * width, 64, 64, 64])),
        "point_one": lambda: nn.PointNetConv(
            pyg.MLP([width + 3, 128], plain_last=False), None, False
        ),
        "point_deep": lambda: nn.PointNetConv(pyg.MLP([width + 3, 64, 64, 128]), None, False),
        "gcn": lambda: pyg.GCNConv(width, 64, aggr=aggr("sum")),
        "sage_mean": lambda: pyg.SAGEConv(width, 64, aggr=aggr("mean")),
        "sage_max": lambda: pyg.SAGEConv(width, 64, aggr=aggr("max")),
        "sage_multi": lambda: pyg.SAGEConv(width, 64, aggr=nn.MultiAggregation(multi)),
        "gen": lambda: pyg.GENConv(width, width, aggr=aggr("softmax")),
    }[case.layer]()
    pos, batch, _ = ragged(points)
    x = torch.randn(len(pos), width).to(pos.device).requires_grad_()
    edges = pyg_knn.knn_graph(pos, case.k, batch)
    return layer.to(pos.device), [x, pos, edges] if "point" in case.layer else [x, edges]


def check(points: Tensor, case: Case) -> Callable[[Tensor], float]:
    layer, inputs = build(points, case, ours=False)
    with torch.no_grad():
        truth = layer.double()(*(t.double() if t.is_floating_point() else t for t in inputs))
    return lambda found: float(found.double().isclose(truth, 1e-3, 1e-3).all(1).double().mean())


def _contender(layer: torch.nn.Module, inputs: list[Tensor]) -> Contender:
    def step() -> Tensor:
        output = layer(*inputs)
        torch.autograd.grad(output, [inputs[0], *layer.parameters()], output.detach())
        return output

    return Contender(step, Tensor.detach)


def ours(points: Tensor, case: Case) -> Contender:
    return _contender(*build(points, case, ours=True))


def torch_geometric(points: Tensor, case: Case) -> Contender:
    return _contender(*build(points, case, ours=False))


FAMILY = Family({"pyg_knn.nn": ours}, {"cpu": [torch_geometric], "cuda": [torch_geometric]}, check)
