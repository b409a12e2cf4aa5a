"""Registers the operators as `torch.ops.pyg_knn.*`, and sends each call to its device's kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from pyg_knn import backends

# `Library` costs a fraction of what `torch.library.custom_op` does for each call.
LIBRARY = torch.library.Library("pyg_knn", "DEF")
_DISPATCHERS: dict[Any, Callable[..., Any]] = {}


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` gets the backend for the first argument's device, then the schema's arguments."""

    def dispatch(first: Tensor, *rest: Any) -> Any:
        if first.is_cpu:
            return kernel(backends.cpu, first, *rest)
        if first.is_cuda and (backend := backends.cuda(first.get_device())):
            if backend.index == torch._C._cuda_getDevice():
                return kernel(backend, first, *rest)
            with torch.cuda.device(backend.index):
                return kernel(backend, first, *rest)
        result = kernel(backends.cpu, *tree_map_only(Tensor, Tensor.cpu, (first, *rest)))
        return tree_map_only(Tensor, lambda tensor: tensor.to(first.device), result)

    # Each operator waits for the GPU on some inputs, so Inductor must not capture it unasked.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, dispatch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyg_knn::{name}", fake, lib=LIBRARY)
    operator = getattr(torch.ops.pyg_knn, name).default
    _DISPATCHERS[operator] = dispatch
    return operator


def differentiate(operator: Any, apply: Callable[..., Any]) -> None:
    """`apply` gets the operator without its derivative, then the schema's arguments.

    Unlike `torch.library.register_autograd`, it lets a derivative ask the forward pass for more
    than the caller did, and spares plain tensors a second trip through the dispatcher.
    """
    direct, is_plain = _DISPATCHERS[operator], {}

    def redispatch(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if (code := keys.raw_repr()) not in is_plain:
            is_plain[code] = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in (
                torch.DispatchKey.CPU,
                torch.DispatchKey.CUDA,
            )
        below = direct if is_plain[code] else partial(redispatch, keys)
        # A tangent must reach `apply` too, to be refused there and not dropped.
        if forward_ad._current_level >= 0 or (
            torch._C._any_requires_grad(*arguments) and torch.is_grad_enabled()
        ):
            return apply(below, *arguments)
        return below(*arguments)

    LIBRARY.impl(operator, kernel, "Autograd", with_keyset=True)


def dynamic_size() -> Any:
    """For fake kernels: a size that depends on the tensors' contents."""
    return torch.library.get_ctx().new_dynamic_size()
