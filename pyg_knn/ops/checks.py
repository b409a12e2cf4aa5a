"""Checks of arguments. Each error names the argument and its value.

The `as_*` functions run in the public functions, on what an operator's schema would refuse with an
obscure message. The rest run inside the operators, so that no call can skip them.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

MOST_POINTS = 2**31 - 1

Ptr = Tensor | Sequence[int]

# The type that distances are computed in, for each type of coordinates.
WORKING_DTYPES = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float32),
    **dict.fromkeys([torch.uint8, torch.int8, torch.uint16, torch.int16], torch.float32),
    **dict.fromkeys([torch.uint32, torch.int32, torch.uint64, torch.int64], torch.float64),
    torch.float64: torch.float64,
}
INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"'{name}' must be a tensor (got {type(value).__name__})")
    return value


def as_batch(name: str, value: Any) -> Tensor | None:
    return None if value is None else as_tensor(name, value)


def as_ptr(name: str, value: Any) -> Tensor | None:
    if isinstance(value, (list, tuple)):
        offsets = [as_count(name, offset) for offset in value]
        return torch.tensor(offsets, dtype=torch.int64, device="cpu")
    return as_batch(name, value)


def as_count(name: str, value: Any) -> int:
    if type(value) is int and 0 <= value < 2**62:
        return value
    if not isinstance(value, (int, torch.SymInt)):
        with suppress(TypeError):
            value = operator.index(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"'{name}' takes integers (got {value!r})")
    if value < 0:
        raise ValueError(f"'{name}' must not be negative (got {value})")
    return value if value < 2**62 else 2**62  # type: ignore[return-value]  # a SymInt when traced


def as_batch_size(value: Any) -> int | None:
    return None if value is None else as_count("batch_size", value)


def as_cap(value: Any) -> int | None:
    return None if value is None else as_count("max_num_neighbors", value)


def as_axis(dim: Any, dims: int) -> int:
    """Counted from the first of `dims` dimensions."""
    if not -dims <= dim < dims:
        raise IndexError(f"'dim' must be in [{-dims}, {dims}) (got {dim})")
    return dim + dims if dim < 0 else dim


def as_real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"'{name}' takes real numbers (got {value!r})")
    return value if isinstance(value, (float, torch.SymFloat)) else float(value)  # type: ignore[return-value]


def as_radius(value: Any) -> tuple[float, Tensor | None]:
    """One radius, or else one for each query."""
    return (0.0, value.detach()) if isinstance(value, Tensor) else (as_real("r", value), None)


def keeps_nearest(keep: str) -> bool:
    if keep not in ("first", "nearest"):
        raise ValueError(f"'keep' must be 'first' or 'nearest' (got '{keep}')")
    return keep == "nearest"


def is_source_to_target(flow: str) -> bool:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"'flow' must be 'source_to_target' or 'target_to_source' (got '{flow}')")
    return flow == "source_to_target"


def check_values(name: str, values: Tensor, dtypes: Container[torch.dtype]) -> None:
    if values.dtype not in dtypes:
        raise TypeError(f"'{name}' must hold floats or integers (got {values.dtype})")
    if values.layout != torch.strided:
        raise TypeError(f"'{name}' must be dense (got {values.layout})")


def check_points(name: str, points: Tensor) -> torch.dtype:
    """Returns the type that their distances are computed in."""
    check_values(name, points, WORKING_DTYPES)
    if points.dim() not in (1, 2):
        raise ValueError(f"'{name}' must have shape [N] or [N, D] (got {list(points.shape)})")
    return WORKING_DTYPES[points.dtype]


def check_radius(r: float) -> None:
    if not r >= 0:
        raise ValueError(f"'r' must not be negative or NaN (got {r})")


def check_order(p: float) -> None:
    if not p >= 0:
        raise ValueError(f"'p' must not be negative or NaN (got {p})")


def check_size(name: str, size: int) -> None:
    if size > MOST_POINTS:
        raise ValueError(f"'{name}' has {size:,} rows, and the limit is {MOST_POINTS:,}")


def check_index(name: str, index: Tensor) -> None:
    if index.dtype not in INDEX_DTYPES:
        raise TypeError(f"'{name}' must hold integers (got {index.dtype})")
    if index.dim() != 1:
        raise ValueError(f"'{name}' must have one dimension (got shape {list(index.shape)})")


def check_batch_values(name: str, batch: Tensor, batch_size: int | None) -> None:
    """Reads the tensor back, as do the next two: for when a kernel has found fault with it."""
    if len(batch) == 0:
        return
    lowest, highest = (int(bound) for bound in batch.aminmax())
    if lowest < 0:
        raise ValueError(f"'{name}' must not be negative (got {lowest})")
    if batch_size is not None and highest >= batch_size:
        raise ValueError(f"'batch_size' is {batch_size}, but '{name}' holds {highest}")


def check_ascending(name: str, values: Tensor) -> None:
    drops = values[1:] < values[:-1]
    if drops.any():
        at = int(drops.nonzero()[0])
        before, after = values[at : at + 2].tolist()
        raise ValueError(f"'{name}' must not decrease (got {before}, then {after} at {at + 1})")


def check_ptr_values(name: str, ptr: Tensor, size: int | None = None) -> None:
    if ptr.numel() == 0 or int(ptr[0]) != 0:
        raise ValueError(f"'{name}' must start with 0 (got {ptr[:1].tolist()})")
    check_ascending(name, ptr)
    if size is not None and int(ptr[-1]) != size:
        raise ValueError(
            f"'{name}' must end with the number of points, {size} (got {int(ptr[-1])})"
        )
