"""Registers the operators as `torch.ops.pyg_knn.*`, and sends each call to its device's kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from pyg_knn import backends

# `Library` costs a fraction of what `torch.library.custom_op` does for each call.
LIBRARY = torch.library.Library("pyg_knn", "DEF")

# Each operator waits for the GPU on some inputs, so Inductor must not capture it unasked.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)

Kernel = Callable[..., Any]

# Subclasses, negated views, tracers, modes and other devices each set a dispatch key past these.
_USUAL_KEYS = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
_UNUSUAL_KEYS = ~reduce(
    or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, key)).raw_repr() for key in _USUAL_KEYS)
)
_keys_of, _included_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_has_modes = torch._C._is_torch_function_mode_enabled  # such as a default device


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether a kernel may take its address, with nothing in torch wanting to see the call."""
    return type(tensor) is Tensor and not (
        (_keys_of(tensor).raw_repr() | _included_keys().raw_repr()) & _UNUSUAL_KEYS
    )


def _on_backend(kernel: Kernel) -> Kernel:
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

    return dispatch


def register(schema: str, kernel: Kernel, fake: Kernel) -> Any:
    """`kernel` gets the backend for the first argument's device, then the schema's arguments."""
    name = LIBRARY.define(schema, tags=TAGS)
    LIBRARY.impl(name, _on_backend(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyg_knn::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.pyg_knn, name).default


def define(schema: str, kernel: Kernel, fake: Kernel) -> Kernel:
    """Registers the operator, and returns a function that skips torch's dispatcher when it can."""
    operator, direct = register(schema, kernel, fake), _on_backend(kernel)
    places = [
        i for i, entry in enumerate(operator._schema.arguments) if "Tensor" in str(entry.type)
    ]

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling() or _has_modes() or _included_keys().raw_repr() & _UNUSUAL_KEYS:
            return operator(*arguments)
        for place in places:
            if (tensor := arguments[place]) is not None and (
                type(tensor) is not Tensor
                or _keys_of(tensor).raw_repr() & _UNUSUAL_KEYS
                or _is_recorded(tensor.requires_grad)
            ):
                return operator(*arguments)
        return direct(*arguments)

    return call


def define_differentiable(schema: str, kernel: Kernel, fake: Kernel, apply: Kernel) -> Kernel:
    """`apply` gets the operator without its derivative, then the schema's arguments.

    Unlike `torch.library.register_autograd`, that lets a derivative ask the forward pass for more
    than the caller did. The function that is returned skips torch's dispatcher when that has
    nothing to do, since going through it takes as long as a small reduction.

    The schema starts with the values and perhaps an index, and has any other tensors at its end.
    """
    operator, direct = register(schema, kernel, fake), _on_backend(kernel)
    is_tensor = ["Tensor" in str(argument.type) for argument in operator._schema.arguments]
    index = int(is_tensor[1])  # the values stand in where there is none
    first_other = 1 + index + is_tensor.count(False)

    def redispatch(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def with_derivative(keys: Any, *arguments: Any) -> Any:
        if _is_recorded(torch._C._any_requires_grad(*arguments)):
            return apply(partial(redispatch, keys), *arguments)
        return redispatch(keys, *arguments)

    def call(*arguments: Any) -> Any:
        first = arguments[0]
        if (
            is_dynamo_compiling()
            or type(arguments[index]) is not Tensor
            or not is_plain_tensor(first)
        ):
            return operator(*arguments)
        requires_grad = first.requires_grad
        for other in arguments[first_other:]:
            if other is not None:
                if type(other) is not Tensor or _keys_of(other).raw_repr() & _UNUSUAL_KEYS:
                    return operator(*arguments)
                requires_grad |= other.requires_grad
        return apply(direct, *arguments) if _is_recorded(requires_grad) else direct(*arguments)

    LIBRARY.impl(operator, with_derivative, "Autograd", with_keyset=True)
    return call


def _is_recorded(requires_grad: bool) -> bool:
    """A tangent counts too, so that it is refused and not dropped."""
    return (requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def dynamic_size() -> Any:
    """For fake kernels: a size that depends on the tensors' contents."""
    return torch.library.get_ctx().new_dynamic_size()
