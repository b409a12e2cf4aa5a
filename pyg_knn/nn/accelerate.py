"""Turns a model's stock layers and aggregations into ours, in place."""

from __future__ import annotations

import torch_geometric.nn as pyg
from torch.nn import Module

from pyg_knn.nn import conv
from pyg_knn.nn.aggregation import EQUALS, become_ours

_LAYERS = (conv.EdgeConv, conv.DynamicEdgeConv, conv.PointNetConv, conv.GravNetConv)
_EQUALS: dict[type, type] = EQUALS | {getattr(pyg, ours.__name__): ours for ours in _LAYERS}


def accelerate[Model: Module](model: Model, verbose: bool = False) -> Model:
    """Gives PyG's layers and aggregations in `model` the class of their faster equals.

    Every module and parameter stays the same object under the same name, so checkpoints go both
    ways and an existing optimizer goes on working. `verbose` prints what changed, what did not,
    and why.

    >>> model = accelerate(pyg.SAGEConv(3, 8), verbose=True)
    model: left SAGEConv, which has no faster equal
    model.aggr_module: swapped MeanAggregation
    """
    if not isinstance(model, Module):
        raise TypeError(f"'model' must be a torch.nn.Module (got {type(model).__name__})")
    for path, module in model.named_modules(prefix="model"):
        if not isinstance(module, (pyg.MessagePassing, pyg.Aggregation)):
            continue
        name, obstacle = type(module).__name__, _obstacle(module)
        if obstacle is None and isinstance(module, pyg.Aggregation):
            become_ours(module)
        elif obstacle is None:
            module.__class__ = _EQUALS[type(module)]
        if verbose:
            print(f"{path}: left {name}, {obstacle}" if obstacle else f"{path}: swapped {name}")
    return model


def _obstacle(module: Module) -> str | None:
    kind = type(module)
    if kind in _EQUALS.values():
        return "which is pyg_knn's already"
    if kind not in _EQUALS:
        is_subclass = isinstance(module, tuple(_EQUALS))
        return (
            "a subclass, which may behave otherwise" if is_subclass else "which has no faster equal"
        )
    for method in ("forward", "reduce", "combine"):
        if method in vars(module):
            return f"whose {method} has been replaced"
    return None
