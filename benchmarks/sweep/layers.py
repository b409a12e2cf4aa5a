"""Layers beside PyG's, which get pyg_knn's search because they have none without pyg-lib."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

import pyg_knn

from .draws import Draw, Run, Trial, is_close


def _layer(name: str, draw: Draw, library: Any, width: int, k: int) -> Any:
    hidden = [64] * draw.notes["depth"]
    torch.manual_seed(0)
    if name == "GravNetConv":
        return library.GravNetConv(width, 64, 4, 22, k)
    if name == "accelerate":
        stock = pyg.SAGEConv(width, 64, aggr=draw.notes["aggr"])
        return stock if library is pyg else pyg_knn.accelerate(stock)
    network = pyg.MLP([width + (3 if name == "PointNetConv" else width), *hidden], plain_last=False)
    return getattr(library, name)(network, *[k] * (name == "DynamicEdgeConv"))


def layer(name: str, draw: Draw) -> Trial:
    cloud = draw.cloud(3, [torch.float32], may_shuffle=False)
    pos, batch = cloud.points, cloud.batch
    k, width = draw.count("k", 2, 64), draw.count("width", 3, 256)
    draw.limit(len(pos) * k * max(width, 64), 2e7, 3e8)
    x = draw.values((len(pos), width), torch.float32)
    if name == "DynamicEdgeConv":
        draw.limit(int(cloud.sizes @ cloud.sizes) * (width + 30), 3e10, 5e12)
    others: Any
    if name == "knn_interpolate":
        fine = draw.queries(cloud)
        draw.limit(len(fine.points) * 3 * width, 2e7, 3e8)
        draw.notes["k"], others = 3, [pos, fine.points, batch, fine.batch]
        ours, stock = pyg_knn.nn.knn_interpolate, pyg.knn_interpolate
    else:
        draw.pick("depth", [1, 2] if "Edge" in name or "Point" in name else [1])
        draw.pick("aggr", ["sum", "mean", "max"] if name == "accelerate" else [None])
        edges = pyg_knn.knn_graph(pos, k, batch)
        others = {"PointNetConv": [pos, edges], "EdgeConv": [edges], "accelerate": [edges]}.get(
            name, [batch]
        )
        ours, stock = (_layer(name, draw, of, width, k).to(x.device) for of in (pyg_knn.nn, pyg))
    with_backward = draw.with_backward([x])

    def wrap(run: Run) -> Run:
        return with_backward(run) if x.requires_grad else torch.no_grad()(lambda: run())

    def is_right(found: Tensor) -> bool:
        """A float64 search would find other neighbours, so those layers are checked in float32."""
        if name not in ("EdgeConv", "PointNetConv", "accelerate"):
            return is_close(found, stock(x, *others), slack=50)
        wide = [t.double() if t is not None and t.is_floating_point() else t for t in (x, *others)]
        return is_close(found, copy.deepcopy(stock).double()(*wide), slack=50)

    peers = {"PyG": lambda: wrap(partial(stock, x, *others))}
    return Trial(wrap(partial(ours, x, *others)), is_right, peers)


NAMES = ["EdgeConv", "DynamicEdgeConv", "PointNetConv", "GravNetConv", "knn_interpolate"]
FAMILIES = {"layers": dict.fromkeys([*NAMES, "accelerate"], layer)}
