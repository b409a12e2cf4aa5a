"""The host's side of csrc/core/edge_norm.h, which only a GPU runs, and only in eager mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from pyg_knn import backends
from pyg_knn.ops.cloud import address
from pyg_knn.ops.library import is_plain_tensor

MOST_NEIGHBOURS = 2**15 - 1


class Running(NamedTuple):
    """BatchNorm's running statistics, and what `projected` leaves out of every message."""

    mean: Tensor
    variance: Tensor
    shift: Tensor
    batches: Tensor  # with this one
    momentum: float | None


class Settings(NamedTuple):
    backend: backends.Backend
    eps: float
    slope: float
    running: Running | None
    # The same in differentiable operators, from `projected`, the table, the weight and the bias.
    reference: Callable[..., Tensor]


def backend_for(x: Tensor) -> backends.Backend | None:
    """If the kernels may run. Their backward pass adds in no fixed order."""
    if (
        torch.compiler.is_compiling()
        or not (x.is_cuda and is_plain_tensor(x) and x.get_device() == torch._C._cuda_getDevice())
        or torch.are_deterministic_algorithms_enabled()
        or forward_ad._current_level >= 0
    ):
        return None
    return backends.cuda(x.get_device())


def _fields(
    settings: Settings, projected: Tensor, table: Tensor, *others: Tensor
) -> tuple[Any, ...]:
    weight, bias, *kept = (tensor.data_ptr() for tensor in others)
    sizes = (table.shape[0], projected.shape[1] // 2, table.shape[1])
    constants = (projected.dtype is torch.float64, settings.eps, settings.slope)
    return projected.data_ptr(), table.data_ptr(), weight, bias, *sizes, *constants, *kept


class EdgeNorm(Function):
    """All tensors are contiguous, on one device and, but for the table, of one type.

    `linear_bias` changes no result. It is here to get its gradient, which is zero.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        table: Tensor,
        weight: Tensor,
        bias: Tensor,
        linear_bias: Tensor | None,
        settings: Settings,
    ) -> Tensor:
        backend, running, channels = settings.backend, settings.running, weight.shape[0]
        output = projected.new_empty(table.shape[0], channels)
        chosen, winners = torch.empty_like(output), torch.empty_like(output, dtype=torch.int16)
        moments = projected.new_empty((3, channels), dtype=torch.float64)
        saved = (projected, table, weight, bias, chosen, winners, moments)
        update: tuple[Any, ...] = (0, 0, 0, 0, 0.0)
        if running is not None:
            batches = running.batches if running.momentum is None else None
            update = (*map(address, (*running[:3], batches)), running.momentum or 0.0)
        backend.kernels.edge_norm(
            _fields(settings, *saved),
            output.data_ptr(),
            *update,
            backend.allocator,
            backend.stream(),
        )
        ctx.save_for_backward(*saved)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, settings = [tensor.contiguous() for tensor in ctx.saved_tensors], ctx.settings
        projected, table, weight, bias = saved[:4]
        if torch.is_grad_enabled() or not is_plain_tensor(gradient):
            for_projected, for_weight, for_bias = gradients_again(
                lambda first, *rest: settings.reference(first, table, *rest),
                (projected, weight, bias),
                gradient,
            )
            zeros = torch.zeros_like(bias)
        else:
            backend, gradient = settings.backend, gradient.contiguous()
            for_projected, small = torch.empty_like(projected), bias.new_empty(3, bias.shape[0])
            arrays = (gradient.data_ptr(), for_projected.data_ptr(), small.data_ptr())
            backend.kernels.edge_norm_backward(
                _fields(settings, *saved), *arrays, backend.allocator, backend.stream()
            )
            for_weight, for_bias, zeros = small.unbind()
        for_linear_bias = zeros if ctx.needs_input_grad[4] else None
        return for_projected, None, for_weight, for_bias, for_linear_bias, None


def gradients_again(
    function: Callable[..., Tensor], inputs: tuple[Tensor, ...], gradient: Tensor
) -> tuple[Tensor, ...]:
    """Through autograd, for a backward pass whose own results need derivatives."""
    goes_on = torch.is_grad_enabled()
    with torch.enable_grad():
        # As views, the inputs are told apart even where one was computed from another.
        leaves = [
            (t if t.requires_grad else t.detach().requires_grad_()).view_as(t) for t in inputs
        ]
        return torch.autograd.grad(function(*leaves), leaves, gradient, create_graph=goes_on)
