"""Farthest point sampling. docs/sampling.md has the rules in full."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_knn.backends import Backend
from pyg_knn.ops import checks, search
from pyg_knn.ops.checks import Ptr
from pyg_knn.ops.cloud import Cloud, address, dense
from pyg_knn.ops.library import define
from pyg_knn.ops.results import indices_fake
from pyg_knn.ops.survey import run_survey


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float | Sequence[float] | Tensor | None = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Ptr | None = None,
    num_samples: int | Sequence[int] | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The indices of points that are each the farthest from those before, example by example.

    An example gives the ceiling of `ratio` times its size, or else `num_samples`, but never more
    than it has. Either may have one value for each example. The start is drawn from `generator` or
    torch's own, or is the first finite point. Ties go to the lowest index.

    >>> fps(torch.tensor([0.0, 1.0, 9.0, 5.0]), num_samples=3, random_start=False)
    tensor([0, 2, 3])
    """
    checks.as_tensor("x", x)
    seed = None
    if random_start:
        if not isinstance(generator, (torch.Generator, type(None))):
            raise TypeError(f"'generator' must be a torch.Generator (got {generator!r})")
        # Drawn out here, so that the operator is a pure function.
        if generator is None:
            seed = torch.randint(2**62, (1,), device=x.device)
        else:
            seed = torch.randint(2**62, (1,), device=generator.device, generator=generator)
    return _fps(
        x.flatten(1) if x.dim() > 2 else x,
        checks.as_batch("batch", batch),
        checks.as_ptr("ptr", ptr),
        checks.as_batch_size(batch_size),
        *as_quota(ratio, num_samples),
        seed,
    )


def as_quota(ratio: Any, num_samples: Any) -> tuple[float, int | None, Tensor | None]:
    """A ratio; a count, unless the ratio holds; and a value for each example, if they differ."""
    if num_samples is not None:
        if isinstance(num_samples, (Tensor, list, tuple)):
            return 0.0, 0, checks.as_ptr("num_samples", num_samples)
        return 0.0, checks.as_count("num_samples", num_samples), None
    if isinstance(ratio, (list, tuple)):
        values = [checks.as_real("ratio", value) for value in ratio]
        return 0.0, None, torch.tensor(values, dtype=torch.float64, device="cpu")
    if isinstance(ratio, Tensor):
        return 0.0, None, ratio
    return 0.5 if ratio is None else checks.as_real("ratio", ratio), None, None


def check_quota(ratio: float, count: int | None) -> None:
    if count is not None:
        checks.as_count("num_samples", count)
    elif not 0 <= ratio <= 1:
        raise ValueError(f"'ratio' must be from 0 to 1 (got {ratio})")


def _fps_kernel(
    backend: Backend,
    x: Tensor,
    batch: Tensor | None,
    ptr: Tensor | None,
    batch_size: int | None,
    ratio: float,
    count: int | None,
    each: Tensor | None,
    seed: Tensor | None,
) -> Tensor:
    kernels, stream, device = backend.kernels, backend.stream(), x.device
    cloud = Cloud("x", "", x, batch, ptr, checks.check_points("x", x))
    cloud.check_batch_size(batch_size)
    if each is not None:
        name = "ratio" if count is None else "num_samples"
        if each.dim() > 1 or each.is_complex():
            raise ValueError(f"'{name}' must be a number or a list of them (got {each!r})")
        if count is not None:
            checks.check_index(name, each.reshape(-1))
        if each.numel() == 1:
            ratio, count, each = (
                (float(each), None, None) if count is None else (0, int(each), None)
            )
        else:
            cloud.limit_examples(name, each)
            each = dense(each, torch.float32 if count is None else torch.int64, device)
    check_quota(ratio, count)
    seed = None if seed is None else dense(seed, torch.int64, device)
    quota = (0, address(each), -1, ratio) if count is None else (address(each), 0, count, 0.0)
    rest = (cloud.dim, cloud.points.dtype == torch.float64, *quota, address(seed))

    def survey_sampling(last: int) -> Any:
        return kernels.survey_sampling((cloud.fields(), *rest), last, backend.mailbox(), stream)

    survey = run_survey(survey_sampling, [cloud], batch_size)
    assert survey is not None
    if each is not None and survey.fault:
        bad: Any = each[survey.gravest_fault()[1]].item()
        check_quota(bad, None if count is None else bad)
    picks = torch.empty(survey.edges, dtype=torch.int64, device=device)
    if survey.edges == 0:
        return picks

    examples, offsets = survey.examples, None
    if examples > cloud.size and cloud.batch is not None and each is None:
        # The kernels take a step for every number up to the last.
        numbers, cloud.batch = cloud.batch.unique_consecutive(return_inverse=True)
        examples = len(numbers)
    fields = (cloud.fields(), *rest)
    if survey.edges != examples * survey.widest:
        offsets = picks.new_zeros(examples + 1)
        kernels.fps_quotas(fields, address(offsets) + offsets.itemsize, examples, stream)
        offsets.cumsum_(0)
    tree = search.forced_path and search.forced_path[0]
    output = (address(picks), address(offsets), examples, survey.widest, survey.largest)
    kernels.fps(fields, output, tree, backend.allocator, backend.mailbox(), stream)
    return picks if cloud.ids is None else cloud.ids[picks].long()


_fps = define(
    "fps(Tensor x, Tensor? batch, Tensor? ptr, SymInt? batch_size, float ratio, SymInt? count, "
    "Tensor? each, Tensor? seed) -> Tensor",
    _fps_kernel,
    indices_fake,
)
