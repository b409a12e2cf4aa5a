"""What TorchScript compiles in place of the public functions, whose checks it cannot follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_knn.ops.checks import is_source_to_target, keeps_nearest


def scripted_as[Function: Callable[..., Any]](
    twin: Callable[..., Any],
) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: twin
        return function

    return mark


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    p: float = 2.0,
) -> Tensor:
    return torch.ops.pyg_knn.knn(x, y, batch_x, batch_y, ptr_x, ptr_y, k, cosine, batch_size, p)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr: Tensor | None = None,
    p: float = 2.0,
) -> Tensor:
    forwards = is_source_to_target(flow)
    return torch.ops.pyg_knn.knn_graph(x, k, batch, ptr, batch_size, cosine, loop, forwards, p)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = None,
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    keep: str = "first",
) -> Tensor:
    cap, nearest = max_num_neighbors, keeps_nearest(keep)
    return torch.ops.pyg_knn.radius(
        x, y, batch_x, batch_y, ptr_x, ptr_y, cap, r, None, nearest, batch_size
    )


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    ptr: Tensor | None = None,
    keep: str = "first",
) -> Tensor:
    cap, forwards, nearest = max_num_neighbors, is_source_to_target(flow), keeps_nearest(keep)
    return torch.ops.pyg_knn.radius_graph(
        x, batch, ptr, loop, forwards, cap, r, None, nearest, batch_size
    )
