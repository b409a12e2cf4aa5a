"""The pass that checks a call's input and sizes its result. See csrc/core/survey.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from pyg_knn.ops.cloud import Cloud


class Fault(IntEnum):
    NONE = 0
    BAD_VALUE = 1
    MANY_IMAGES = 2
    FAR_ATOM = 3
    FLAT_CELL = 4
    OUT_OF_RANGE = 5


class Survey(NamedTuple):
    edges: int
    pairs: int
    widest: int
    largest: int
    examples: int = 0
    fault: int = 0
    irregular: bool = False
    non_finite: bool = False

    def gravest_fault(self) -> tuple[Fault, int]:
        """The gravest fault, and the index of an item that has it."""
        return Fault(self.fault >> 32), self.fault % 2**32


def run_survey(
    ask: Callable[[int], tuple[Any, ...] | None], clouds: Sequence[Cloud], batch_size: int | None
) -> Survey | None:
    """`ask(last_example)` calls the kernel, and again once unsorted clouds have been sorted."""
    examples = 2**63 if batch_size is None else batch_size
    if (limit := clouds[0].limit) is not None:
        examples = min(examples, limit[0])
    is_sorted = False
    while found := ask(examples - 1):
        survey = Survey(*found)
        if not survey.irregular:
            if survey.fault and survey.gravest_fault()[0] == Fault.OUT_OF_RANGE:
                raise _out_of_range(clouds[0], survey.gravest_fault()[1])
            return survey
        for cloud in clouds:
            if is_sorted:
                cloud.check_layout(batch_size)
            else:
                cloud.sort()
        is_sorted = True
    return None


def _out_of_range(cloud: Cloud, position: int) -> ValueError:
    row = position if cloud.ids is None else int(cloud.ids[position])
    size = float(cloud.points[position : position + 8].abs().nan_to_num(0, 0).max())
    cure = "rescale them" if cloud.points.itemsize == 8 else "rescale them, or pass float64"
    return ValueError(
        f"the points of '{cloud.name}' from row {row} on are of size {size:.1e}, where squared "
        f"distances overflow or vanish in {cloud.points.dtype}: {cure}"
    )
