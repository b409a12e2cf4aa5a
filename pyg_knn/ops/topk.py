"""The k best values of rows or of ragged groups. docs/selection.md has the rules in full."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

from pyg_knn.backends import Backend
from pyg_knn.ops import checks
from pyg_knn.ops.checks import Ptr, as_count, as_tensor
from pyg_knn.ops.groups import along, as_index, group_count, resized
from pyg_knn.ops.library import define_differentiable, dynamic_size
from pyg_knn.ops.selection import DTYPES, as_offsets, select


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    payload: Tensor | None = None,
    flat_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `torch.topk`, with ties going to the lowest index. Returns `(values, indices)`.

    With `payload`, which broadcasts to `input`, the chosen values' payloads come in place of their
    indices. With `flat_indices`, indices into `input.flatten()` do. `sorted` changes nothing.

    >>> values, indices = topk(torch.tensor([1.0, 3.0, 2.0, 3.0]), 3)
    >>> values, indices
    (tensor([3., 3., 2.]), tensor([1, 3, 2]))
    """
    dims = as_tensor("input", input).dim() or 1
    dim = checks.as_axis(dim if type(dim) is int else _as_dim(dim), dims)
    if payload is not None:
        payload = _as_payload(payload, input, flat_indices)
    values, indices = _topk(input, as_count("k", k), dim, bool(largest))
    if payload is not None:
        indices = payload.gather(dim, indices)
    elif flat_indices and input.dim() > 1:
        indices = _flattened(indices, input.shape, dim)
    return torch.return_types.topk((values, indices))


def segment_topk(
    src: Tensor,
    k: int,
    index: Tensor | None = None,
    ptr: Ptr | None = None,
    largest: bool = True,
) -> tuple[Tensor, Tensor]:
    """The `k` best of a 1-D `src` in each group, best first, as `[groups, k]` values and indices.

    Groups come from an `index` in any order, or from a `ptr`; with neither, there is one. Indices
    are into `src`, and ties go to the lowest. Short groups are padded with value 0 and index -1.

    >>> values, indices = segment_topk(torch.tensor([1, 5, 3, 7]), 2, ptr=[0, 3, 4])
    >>> values.tolist(), indices.tolist()
    ([[5, 3], [7, 0]], [[1, 2], [3, -1]])
    """
    groups = checks.as_batch("index", index), checks.as_ptr("ptr", ptr)
    found = _segment_topk(as_tensor("src", src), as_count("k", k), bool(largest), *groups)
    return torch.return_types.topk(found)


def _as_dim(dim: Any) -> int:
    try:
        return operator.index(dim)
    except TypeError:
        raise TypeError(f"'dim' takes integers (got {dim!r})") from None


def _as_payload(payload: Any, input: Tensor, flat_indices: bool) -> Tensor:
    if flat_indices:
        raise ValueError("give 'payload' or 'flat_indices', not both")
    if as_tensor("payload", payload).device != input.device:
        raise ValueError(f"'input' is on {input.device}, but 'payload' is on {payload.device}")
    sizes = zip(payload.shape[::-1], input.shape[::-1], strict=False)
    if payload.dim() > input.dim() or any(a != 1 and a != b for a, b in sizes):
        raise ValueError(
            f"'payload' of shape {list(payload.shape)} does not suit the shape {list(input.shape)}"
        )
    return payload.expand(input.shape)


def _flattened(indices: Tensor, shape: torch.Size, dim: int) -> Tensor:
    starts, stride = indices.new_zeros(()), 1
    for axis in reversed(range(len(shape))):
        if axis == dim:
            own_stride = stride
        else:
            steps = torch.arange(shape[axis], device=indices.device) * stride
            starts = starts + along(steps, axis, len(shape))
        stride *= shape[axis]
    return starts + indices * own_stride


def _check_topk(input: Tensor, k: int, dim: int) -> None:
    checks.check_values("input", input, DTYPES)
    size = input.shape[dim] if input.dim() else 1
    if k > size or (k == 0 and not input.dim()):
        raise ValueError(f"'k' is {k}, but dimension {dim} of 'input' has {size} values")


def _topk_kernel(
    backend: Backend, input: Tensor, k: int, dim: int, largest: bool
) -> tuple[Tensor, Tensor]:
    _check_topk(input, k, dim)
    if not input.dim():
        return input.clone(), input.new_zeros((), dtype=torch.int64)
    is_last = dim == input.dim() - 1
    rows = input if is_last else input.movedim(dim, -1)
    if not is_last and rows.is_cpu and rows.dim() == 2 and 1 < len(rows) < 16:
        rows = rows[None].contiguous()[0]  # torch's copy for 2-D transposes is slow for so few
    values, indices = select(backend, rows, None, k, largest)
    if is_last:
        return values, indices
    return values.movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()


def _topk_fake(input: Tensor, k: int, dim: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = resized(input.shape, dim, k) if input.dim() else []
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)


def _segment_kernel(
    backend: Backend, src: Tensor, k: int, largest: bool, index: Tensor | None, ptr: Tensor | None
) -> tuple[Tensor, Tensor]:
    checks.check_values("src", src, DTYPES)
    if src.dim() != 1:
        raise ValueError(f"'src' must have one dimension (got shape {list(src.shape)})")
    if index is None:
        ptr = torch.tensor([0, len(src)], device="cpu") if ptr is None else ptr
        return select(backend, src, as_offsets(ptr, src), k, largest)
    if ptr is not None:
        raise ValueError("give 'index' or 'ptr', not both")
    index = as_index("index", index, src.device, len(src))
    groups, order = group_count(index), None
    checks.check_size("index", groups)
    if (index[1:] < index[:-1]).any():
        index, order = index.sort(stable=True)
        src = src[order]
    ptr = torch.searchsorted(index, torch.arange(groups + 1, device=src.device))
    values, indices = select(backend, src, ptr, k, largest)
    return values, indices if order is None else order[indices].masked_fill_(indices < 0, -1)


def _segment_fake(
    src: Tensor, k: int, _: bool, index: Tensor | None, ptr: Tensor | None
) -> tuple[Tensor, Tensor]:
    groups = dynamic_size() if index is not None else 1 if ptr is None else ptr.shape[0] - 1
    return src.new_empty(groups, k), src.new_empty((groups, k), dtype=torch.int64)


class _Chosen(Function):
    """Values that a selection found. Without a `dim`, the indices are flat, and -1 is padding."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, found: tuple[Tensor, Tensor], dim: int | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(found[1])
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.dim = input.shape, dim
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (indices,) = ctx.saved_tensors
        if gradient is None:
            return None, None, None
        zeros = gradient.new_zeros(ctx.shape)
        if ctx.dim is not None:
            return zeros.scatter_(ctx.dim, indices, gradient), None, None
        return pad(zeros, (0, 1)).index_put_((indices,), gradient)[:-1], None, None


_topk = define_differentiable(
    "topk(Tensor input, SymInt k, int dim, bool largest) -> (Tensor, Tensor)",
    _topk_kernel,
    _topk_fake,
    lambda below, input, *rest: _Chosen.apply(input, below(input, *rest), rest[1]),
)
_segment_topk = define_differentiable(
    "segment_topk(Tensor src, SymInt k, bool largest, Tensor? index, Tensor? ptr) "
    "-> (Tensor, Tensor)",
    _segment_kernel,
    _segment_fake,
    lambda below, src, *rest: _Chosen.apply(src, below(src, *rest), None),
)
