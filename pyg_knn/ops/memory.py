"""Allocates results, and refuses those that cannot fit."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def capacity(device: torch.device) -> int:
    """In bytes. The kernel may grant more than this, and kill the process that then uses it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [Path(path).read_text().strip() for path in CGROUP_LIMITS if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def too_many(count: int, device: torch.device, noun: str = "edges") -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(f"{count:,} {noun} do not fit in memory on {device}")


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    count: int,
    noun: str = "edges",
) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        # The CPU's allocator, and a size past 2^63, raise a plain RuntimeError.
        if isinstance(error, torch.AcceleratorError):
            raise
        raise too_many(count, device, noun) from error


def scratch(size: int, device: torch.device) -> Tensor | None:
    return torch.empty(size, dtype=torch.uint8, device=device) if size else None
