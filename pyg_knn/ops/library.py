"""Registers the operators as `torch.ops.pyg_knn.*`, and sends each call to its device's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pyg_knn import backends

# `Library` costs a fraction of what `torch.library.custom_op` does for each call.
LIBRARY = torch.library.Library("pyg_knn", "DEF")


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
    return getattr(torch.ops.pyg_knn, name).default


def dynamic_size() -> Any:
    """For fake kernels: a size that depends on the tensors' contents."""
    return torch.library.get_ctx().new_dynamic_size()
