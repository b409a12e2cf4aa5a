"""The reductions. An answer is the result, or for a case with a backward pass the gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch as pytorch
from torch import Tensor

import pyg_knn

from .measure import SAMPLED_ROWS, Contender, Family
from .workloads import Case, Reduction

Step = Callable[[Tensor, Tensor, Reduction], Tensor]


def draw(case: Case, seed: int, device: pytorch.device) -> Tensor:
    """Also seeds the index, which each contender draws for itself."""
    assert isinstance(case, Reduction)
    pytorch.manual_seed(seed)
    rows = case.groups if case.gathers else case.size
    return pytorch.randn(rows, case.dim, device=device).to(getattr(pytorch, case.dtype))


def index_of(values: Tensor, case: Reduction) -> Tensor:
    """The group of each row, or for `gather_reduce` the edges."""
    generator = pytorch.Generator(values.device).manual_seed(pytorch.initial_seed() + 1)
    uniform = pytorch.rand(
        2, case.size, dtype=pytorch.float64, device=values.device, generator=generator
    )
    source, target = (
        (uniform[0] * case.groups).long(),
        (uniform[1] ** case.skew * case.groups).long(),
    )
    target = target.sort().values if case.is_sorted else target
    return pytorch.stack([source, target]) if case.gathers else target


def upstream(values: Tensor, case: Reduction) -> Tensor:
    """The gradient of the result."""
    rows = case.size if case.reduce == "softmax" else case.groups
    return pytorch.arange(rows * case.dim, device=values.device).cos().view(rows, -1).to(values)


def entry(step: Step) -> Callable[[Tensor, Case], Contender]:
    def contender(values: Tensor, case: Case) -> Contender:
        assert isinstance(case, Reduction)
        index = index_of(values, case)
        if not case.backward:
            return Contender(lambda: step(values, index, case), lambda result: result)
        leaf, gradient = values.detach().requires_grad_(), upstream(values, case)
        return Contender(
            lambda: pytorch.autograd.grad(step(leaf, index, case), leaf, gradient),
            lambda gradients: gradients[0],
        )

    contender.__name__ = step.__name__
    return contender


def check(values: Tensor, case: Case) -> Callable[[Tensor], float]:
    """Against float64 on a few columns, in sampled rows and the first, which skew makes huge."""
    assert isinstance(case, Reduction)
    columns = sorted({0, case.dim - 1})
    leaf, index = values[:, columns].double().requires_grad_(), index_of(values, case)
    rows, index = (leaf[index[0]], index[1]) if case.gathers else (leaf, index)
    index, zeros = index[:, None].expand_as(rows), rows.new_zeros(case.groups, len(columns))
    if case.reduce == "softmax":
        truth = rows.exp() / zeros.scatter_add(0, index, rows.exp()).gather(0, index)
    else:
        reduce = {"max": "amax"}.get(case.reduce, case.reduce)
        truth = zeros.scatter_reduce(0, index, rows, reduce, include_self=False)
    if case.backward:
        (truth,) = pytorch.autograd.grad(truth, leaf, upstream(values, case)[:, columns].double())
    generator = pytorch.Generator().manual_seed(0)
    sample = [0, *pytorch.randint(len(truth), (SAMPLED_ROWS - 1,), generator=generator).tolist()]
    truth, tolerance = truth.detach()[sample], max(1e-4, pytorch.finfo(values.dtype).eps)

    def share_right(answer: Tensor) -> float:
        found = answer.detach()[sample][:, columns].double()
        return float(found.isclose(truth, tolerance, tolerance / 10).all(1).double().mean())

    return share_right


def _function(module: Any, src: Tensor, index: Tensor, case: Reduction) -> Tensor:
    if case.reduce == "softmax":
        return module.scatter_softmax(src, index, 0, case.groups)
    return module.scatter(src, index, 0, None, case.groups, case.reduce)


def _messages(values: Tensor, index: Tensor, case: Reduction) -> tuple[Tensor, Tensor]:
    return (values.index_select(0, index[0]), index[1]) if case.gathers else (values, index)


def function(values: Tensor, index: Tensor, case: Reduction) -> Tensor:
    if case.gathers:
        return pyg_knn.gather_reduce(values, index, case.reduce)
    return _function(pyg_knn, values, index, case)


def aggregation() -> Callable[[Tensor, Case], Contender]:
    modules = {}

    def step(values: Tensor, index: Tensor, case: Reduction) -> Tensor:
        if case.reduce not in modules:
            modules[case.reduce] = getattr(pyg_knn.nn, f"{case.reduce.title()}Aggregation")()
        return modules[case.reduce](values, index, dim_size=case.groups)

    return entry(step)


def torch_scatter(values: Tensor, index: Tensor, case: Reduction) -> Tensor:
    import torch_scatter

    return _function(torch_scatter, *_messages(values, index, case), case)


def torch_geometric(values: Tensor, index: Tensor, case: Reduction) -> Tensor:
    """Its `scatter` is torch's `scatter_add_` and `scatter_reduce_`."""
    from torch_geometric import utils

    if case.reduce == "softmax":
        return utils.softmax(values, index, None, case.groups)
    return utils.scatter(*_messages(values, index, case), 0, case.groups, case.reduce)


def torch(values: Tensor, index: Tensor, case: Reduction) -> Tensor:
    zeros = values.new_zeros(case.groups, case.dim)
    src, index = _messages(values, index, case)
    if case.reduce == "sum":
        return zeros.index_add_(0, index, src)
    reduce = {"max": "amax"}.get(case.reduce, case.reduce)
    return zeros.index_reduce_(0, index, src, reduce, include_self=False)


def _family(ours: dict[str, Any], *peers: Step) -> Family:
    return Family(ours, {key: [*map(entry, peers)] for key in ("cpu", "cuda")}, check, draw)


FAMILY = _family(
    {"scatter": entry(function), "Aggregation": aggregation()},
    torch,
    torch_geometric,
    torch_scatter,
)
SOFTMAX_FAMILY = _family({"scatter_softmax": entry(function)}, torch_geometric, torch_scatter)
GATHER_FAMILY = _family({"gather_reduce": entry(function)}, torch, torch_geometric, torch_scatter)
