"""Reads a layer's network as a plain chain of steps, where that can be proven."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as modules

Step = Any  # a module, or a function of one tensor

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_RISING = (nn.ReLU, nn.ReLU6, nn.SELU, nn.Sigmoid, nn.Tanh)


def is_untouched(module: Any) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    return "forward" not in module.__dict__ and not any(
        getattr(module, hooks) or getattr(modules, f"_global{hooks}") for hooks in _HOOKS
    )


def is_plain(step: Any, *types: type) -> bool:
    """Subclasses, lazy modules and parametrized ones are not."""
    return type(step) in types and is_untouched(step)


def is_linear(step: Step) -> bool:
    return is_plain(step, nn.Linear, pyg.Linear)


def is_batch_norm(step: Step) -> bool:
    return is_plain(step, nn.BatchNorm1d)


def never_falls(step: Any) -> bool:
    """Whether it works on each value alone, and commutes with a maximum."""
    if is_plain(step, nn.LeakyReLU):
        return step.negative_slope >= 0
    if is_plain(step, nn.ELU):
        return step.alpha >= 0
    return is_plain(step, *_RISING)


def steps_of(network: Any) -> list[Step]:
    """Calling them in turn equals calling the network. What is not understood stays one step."""
    if network is None or is_plain(network, nn.Identity):
        return []
    if is_plain(network, nn.Dropout) and not (network.training and network.p):
        return []
    if is_plain(network, pyg.BatchNorm) and not network.allow_single_element:
        return [network.module]
    if is_plain(network, nn.Sequential):
        return [step for part in network for step in steps_of(part)]
    if is_plain(network, pyg.MLP) and not network.supports_norm_batch:
        return _steps_of_mlp(network)
    return [network]


def _steps_of_mlp(mlp: pyg.MLP) -> list[Step]:
    steps = []
    for i, linear in enumerate(mlp.lins):
        steps.append(linear)
        if i < len(mlp.norms):
            norm, activation = steps_of(mlp.norms[i]), steps_of(mlp.act)
            steps += activation + norm if mlp.act_first else norm + activation
        if mlp.training and mlp.dropout[i]:
            steps.append(partial(functional.dropout, p=mlp.dropout[i]))
    return steps


def run(steps: list[Step], values: Tensor) -> Tensor:
    for before, step in zip([None, *steps], steps, strict=False):
        # Nothing else holds such an output. Selective checkpointing may hold a product's.
        is_spare = is_batch_norm(before) or (is_linear(before) and not torch.is_grad_enabled())
        values = values.relu_() if is_spare and is_plain(step, nn.ReLU) else step(values)
    return values
