from functools import partial

import pytest
import torch
from reductions import REDUCTIONS, assert_near, draw_index, ptr_of, reduced

import pyg_knn
from pyg_knn import scatter, segment_csr


def check(function, *shapes, device):
    inputs = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    assert torch.autograd.gradcheck(function, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)


INDICES = {
    "shared": torch.tensor([3, 0, 3, 3, 1, 0]),
    "full": torch.tensor([[3, 0, 3, 3, 1, 0], [0, 0, 0, 0, 2, 2]]),
}
COMPOSITES = ["softmax", "log_softmax", "logsumexp", "std"]


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("name", REDUCTIONS + COMPOSITES)
def test_derivatives_of_scatters(device, name, index):
    def function(src, out=None):
        others = {"dim_size": 5} if out is None else {"out": out.exp().clone()}
        result = getattr(pyg_knn, f"scatter_{name}")(src, INDICES[index], 1, **others)
        return result[0] if isinstance(result, tuple) else result

    check(function, (2, 6, 2), device=device)
    if "softmax" not in name:
        check(function, (2, 6), (2, 5), device=device)


@pytest.mark.parametrize("ptr", [[1, 1, 4, 5], [[0, 2, 2, 6], [1, 4, 5, 5]]])
def test_derivatives_of_segments_and_gathers(device, ptr):
    ptr = torch.tensor(ptr)
    lead = ptr.shape[:-1]
    for reduce in REDUCTIONS:
        check(partial(segment_csr, indptr=ptr, reduce=reduce), (*lead, 6, 2), device=device)
    check(partial(pyg_knn.gather_csr, indptr=ptr), (*lead, 3, 2), device=device)
    check(partial(pyg_knn.gather_coo, index=ptr), (*lead, 7, 2), device=device)


def test_derivatives_of_products_with_zeros(device):
    rows = [0, 2, 3, 0, 0, 5, 0, 0, 0, 7, 4, 0]
    src = torch.tensor(rows, dtype=torch.float64, device=device, requires_grad=True)
    function = partial(segment_csr, indptr=[0, 3, 6, 10, 11, 12], reduce="mul")
    assert torch.autograd.gradcheck(function, src)
    assert torch.autograd.gradgradcheck(function, src)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 8, 70])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_large_inputs(kernel_device, reduce, width, dtype):
    index, upstream = draw_index(3000, 200, "skewed"), torch.randn(200, width).to(dtype)
    src = torch.randn(3000, width).to(kernel_device, dtype).requires_grad_()
    # A ramp breaks ties toward the first.
    wide = (src.detach().cpu().double() - 1e-13 * torch.arange(3000)[:, None]).requires_grad_()
    (expected,) = torch.autograd.grad(reduced(wide, index, 0, 200, reduce), wide, upstream)
    for found in (
        scatter(src, index, 0, dim_size=200, reduce=reduce),
        segment_csr(src, ptr_of(index, 200), reduce=reduce),
    ):
        assert_near(torch.autograd.grad(found, src, upstream.to(found))[0], expected, dtype)


def test_results_may_be_changed_in_place(device):
    src = torch.tensor([1.0, 3, -2], device=device, requires_grad=True)
    for reduce in "sum", "mean", "max":
        scatter(src, torch.tensor([0, 0, 1]), reduce=reduce).relu_().sum().backward()
    assert src.grad.tolist() == [1.5, 2.5, 0]


def test_forward_mode_is_refused_and_not_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        scatter(
            torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.tensor([0])
        )
