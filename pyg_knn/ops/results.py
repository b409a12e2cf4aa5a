"""The shapes of search results, for tracing, and the gradient of a table's distances."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_knn.ops import checks
from pyg_knn.ops.distance import as_rows, pair_distance
from pyg_knn.ops.library import LIBRARY, define, dynamic_size

# How the schema of each search between two clouds begins. `pair_arguments` has the same order.
PAIR = "Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, Tensor? ptr_x, Tensor? ptr_y"


def pair_arguments(
    x: Any, y: Any, batch_x: Any, batch_y: Any, ptr_x: Any, ptr_y: Any
) -> tuple[Any, ...]:
    return (
        checks.as_tensor("x", x),
        checks.as_tensor("y", y),
        checks.as_batch("batch_x", batch_x),
        checks.as_batch("batch_y", batch_y),
        checks.as_ptr("ptr_x", ptr_x),
        checks.as_ptr("ptr_y", ptr_y),
    )


def edges_fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((2, dynamic_size()), dtype=torch.int64)


def each_row_fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.int64)


def indices_fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(dynamic_size(), dtype=torch.int64)


def table_fake(x: Tensor, y: Tensor, width: int) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(checks.check_points("x", x), checks.check_points("y", y))
    shape = (y.shape[0], width)
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=torch.int64)


def define_table(
    name: str,
    arguments: str,
    kernel: Callable[..., Any],
    metric_of: Callable[..., tuple[bool, float]],
) -> Callable[..., tuple[Tensor, Tensor]]:
    """`arguments` are PAIR, the width and any others. From them, `metric_of` gives (cosine, p)."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(inputs[0], inputs[1], output[1])
        ctx.metric, ctx.others = metric_of(*inputs), len(inputs) - 2

    # The distances come first, as in torch.topk: opcheck cannot differentiate the other order.
    operator = define(
        f"{name}({arguments}) -> (Tensor, Tensor)",
        kernel,
        lambda x, y, *rest: table_fake(x, y, rest[4]),
    )
    torch.library.register_autograd(
        f"pyg_knn::{name}", _table_backward, setup_context=setup, lib=LIBRARY
    )
    return operator


def _table_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, y, index = ctx.saved_tensors

    def distances(x: Tensor, y: Tensor) -> Tensor:
        # Padding gathers an extra row of zeros, and no NaN may meet its zero gradient.
        points = torch.nn.functional.pad(x, (0, 0, 0, 1))[index]
        return pair_distance(points, y.nan_to_num(0, 0, 0)[:, None], *ctx.metric)

    pull_back = torch.func.vjp(distances, as_rows(x), as_rows(y))[1]
    of_x, of_y = pull_back(gradient.where(index >= 0, 0))
    return of_x.reshape(x.shape), of_y.reshape(y.shape), *[None] * ctx.others
