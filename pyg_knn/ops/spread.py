"""The kernel calls that give each row a result of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops.cloud import address, dense
from pyg_knn.ops.groups import (
    SMALL_INTEGERS,
    TYPE_CODES,
    allocate,
    as_index,
    as_values,
    check_range,
    explain_fault,
    outer_and_width,
    resized,
    with_zero_row,
)
from pyg_knn.ops.library import dynamic_size
from pyg_knn.ops.reduce import PEAK, TOTAL, reduce_kernel

# In the order of Rule in csrc/core/reduction.h. The operator takes the first three.
COPY, TO_WINNER, ADD, _SOFTMAX, _LOG_SOFTMAX = range(5)
_LEAST_UNWIDENED = 2**17  # results


def _run(
    backend: Backend,
    rule: int,
    first: Tensor,
    second: Tensor | None,
    own: Tensor | None,
    source: Tensor | None,
    groups: Tensor,
    is_ptr: bool,
    dim: int,
    rows: int,
) -> Tensor:
    """For tensors that suit the rule, and each other."""
    like, height = (first, rows) if own is None else (own, own.size(dim))
    dtype, shape = like.dtype, [*first.shape]
    count, shape[dim] = shape[dim], height
    outer, width = outer_and_width(shape, dim, rows, count)
    shape[dim], results = rows, outer * rows * width
    output = allocate(like, shape, dtype, results)
    if not (results and height and (count or is_ptr)) or not backend.kernels.spread(
        (TYPE_CODES[dtype], outer, width, groups.data_ptr(), is_ptr, rows, count),
        (address(own), address(source), 0, height),
        rule,
        first.data_ptr(),
        address(second),
        output.data_ptr(),
        backend.allocator,
        backend.stream(),
    ):
        explain_fault(groups, is_ptr, rows, count, source, height)
    return output


def spread_kernel(
    backend: Backend,
    src: Tensor,
    groups: Tensor,
    is_ptr: bool,
    dim: int,
    rows: int | None,
    rule: int,
    operand: Tensor | None = None,
    source: Tensor | None = None,
) -> Tensor:
    """`operand` is the arg of TO_WINNER, or the rows that ADD takes, through `source` if given."""
    device, count = src.device, src.size(dim)
    if is_ptr:
        groups = groups if groups.numel() or count else groups.new_zeros(1)
        groups = as_index("indptr", groups, device, count + 1)
        if rows is None:
            rows = max(int(groups[-1]), 0)
    else:
        groups = as_index("index", groups, device, rows)
        rows = groups.numel()
    # This spares widening them, but with a ptr it takes more launches.
    if (
        rule == COPY
        and src.dtype in SMALL_INTEGERS
        and count
        and (not is_ptr or src.numel() // count * rows >= _LEAST_UNWIDENED)
    ):
        if is_ptr:  # counted from the zero row, since rows of no group get 0
            places = torch.arange(-count, 0, device=device)
            groups = _run(backend, COPY, places, None, None, None, groups, True, 0, rows).add_(
                count
            )
            src = with_zero_row(src, dim)
        elif groups.is_cpu:
            check_range("index", groups, count)
        return src.index_select(dim, groups).contiguous()
    first, second, own = as_values("src", src), None, None
    if source is not None:
        source = as_index("edge_index", source, device, rows)
    if rule != COPY:
        if rule not in (TO_WINNER, ADD) or operand is None or not src.is_floating_point():
            raise ValueError(f"rule {rule} is unknown, or lacks its operand or floats")
        height = count if rule == TO_WINNER else rows if source is None else operand.size(dim)
        if list(operand.shape) != resized(src.shape, dim, height):
            raise ValueError(f"'operand' does not suit 'src' (got {list(operand.shape)})")
        if rule == TO_WINNER:
            second = dense(operand, torch.int64, device)
        else:
            own = dense(operand, src.dtype, device)
    output = _run(backend, rule, first, second, own, source, groups, is_ptr, dim, rows)
    return output if output.dtype is src.dtype else output.to(src.dtype)


def spread_fake(
    src: Tensor, groups: Tensor, is_ptr: bool, dim: int, rows: int | None, *_: object
) -> Tensor:
    if rows is None:
        rows = dynamic_size() if is_ptr else groups.size(0)
    return src.new_empty(resized(src.shape, dim, rows))


def softmax_kernel(
    backend: Backend,
    src: Tensor,
    groups: Tensor,
    is_ptr: bool,
    dim: int,
    size: int | None,
    log_eps: float | None,
) -> Tensor:
    """With `log_eps`, the logarithm, and that much is added to each total."""
    src = as_values("src", src)
    groups = as_index("indptr" if is_ptr else "index", groups, src.device)
    peak, total = reduce_kernel(backend, src, groups, is_ptr, dim, size, PEAK | TOTAL)
    if groups.numel() == 0:
        return torch.zeros_like(src)
    if log_eps is not None:
        total.add_(log_eps).log_()
    rule = _SOFTMAX if log_eps is None else _LOG_SOFTMAX
    return _run(backend, rule, peak, total, src, None, groups, is_ptr, dim, src.size(dim))


def row_products_kernel(
    backend: Backend, left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor
) -> Tensor:
    """The dot products of `left[left_rows]` and `right[right_rows]`."""
    if not left.is_floating_point() or left.shape[1:] != right.shape[1:]:
        raise ValueError(f"rows of floats must match (got {left.shape} and {right.shape})")
    left, rows = as_values("left", left), left_rows.numel()
    sides = [
        (dense(values, left.dtype, left.device), as_index("edge_index", index, left.device, rows))
        for values, index in ((left, left_rows), (right, right_rows))
    ]
    width = outer_and_width([*left.shape], 0, rows, len(right))[1]
    is_empty = not (rows and left.numel() and right.numel())
    output = left.new_zeros(rows) if is_empty else left.new_empty(rows)
    if is_empty or not backend.kernels.row_products(
        TYPE_CODES[left.dtype],
        width,
        rows,
        *((values.data_ptr(), index.data_ptr(), 0, len(values)) for values, index in sides),
        output.data_ptr(),
        backend.stream(),
    ):
        for values, index in sides:
            check_range("edge_index", index, len(values))
    return output
