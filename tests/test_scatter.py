"""Every kernel of the reductions, against torch's operators in 64 bits."""

import math
import os
import random

import pytest
import torch
from reductions import (
    REDUCTIONS,
    assert_near,
    draw_index,
    expanded,
    first_places,
    per_group,
    ptr_of,
    reduced,
)

import pyg_knn
from pyg_knn import gather_coo, gather_csr, scatter, scatter_softmax, segment_csr

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def draw_values(shape, reduce, dtype=torch.float32):
    """With ties, and with products that stay in range."""
    if reduce == "mul":
        signs = torch.randint(2, shape) * 2 - 1
        return torch.where(torch.rand(shape) < 8 / max(*shape, 1), 2, signs).to(dtype)
    values = torch.randn(shape) * 20
    return (values if reduce in ("sum", "mean") else values.round()).to(dtype)


def check(device, src, index, dim, groups, reduce, ptr=None):
    expected, on_device = reduced(src, index, dim, groups, reduce), src.to(device)
    if reduce in ("min", "max"):
        if ptr is None:
            function = getattr(pyg_knn, f"scatter_{reduce}")
            found, arg = function(on_device, index.to(device), dim, dim_size=groups)
        else:
            found, arg = getattr(pyg_knn, f"segment_{reduce}_csr")(on_device, ptr.to(device))
        assert arg.cpu().equal(first_places(src, index, dim, expected))
    elif ptr is None:
        found = scatter(on_device, index.to(device), dim, dim_size=groups, reduce=reduce)
    else:
        found = segment_csr(on_device, ptr.to(device), reduce=reduce)
    assert found.is_contiguous() and found.device == on_device.device
    assert_near(found, expected, src.dtype)


@pytest.mark.parametrize("width", [1, 3, 8, 17, 64, 130])
@pytest.mark.parametrize("spread", ["even", "skewed", "one", "gaps"])
def test_degrees_and_widths(kernel_device, spread, width):
    for order, reduce in zip(
        ["sorted", "random", "rolled"] * 3, [*REDUCTIONS, "sum", "max"], strict=False
    ):
        index, src = draw_index(6000, 700, spread, order), draw_values((6000, width), reduce)
        check(kernel_device, src, index, 0, 700, reduce)
        if order == "sorted":
            check(kernel_device, src, index, 0, 700, reduce, ptr_of(index, 700))


@pytest.mark.parametrize(("groups", "width"), [(30_011, 37), (9_001, 131), (600_001, 1)])
@pytest.mark.parametrize("spread", ["even", "skewed"])
def test_degrees_of_about_one(kernel_device, spread, groups, width):
    for order, reduce in [("sorted", "max"), ("random", "mean")]:
        index = draw_index(groups + 99, groups, spread, order)
        check(kernel_device, draw_values((len(index), width), reduce), index, 0, groups, reduce)
    check(kernel_device, draw_values((2, len(index), width), "sum"), index, 1, groups, "sum")


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_types(kernel_device, reduce, dtype):
    for width, order in [(1, "random"), (2, "random"), (5, "sorted"), (40, "random")]:
        index = draw_index(2500, 40, "skewed", order).int()
        check(kernel_device, draw_values((2500, width), reduce).to(dtype), index, 0, 43, reduce)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_and_its_rounding(kernel_device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    pairs = torch.stack([values, values[torch.randperm(2**16)]])
    for src in pairs, torch.stack([values, values.roll(1)]), values[None]:
        found = scatter(src.to(kernel_device), torch.tensor([0]), 0, reduce="mean")
        expected = src.float().mean(0, keepdim=True).to(dtype)
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("groups", [2, 512, 513, 300_000])
def test_sorts_of_each_depth(kernel_device, groups):
    index = draw_index(70_000, groups, "even", "random")
    check(kernel_device, draw_values((70_000, 6), "max"), index, 0, groups, "max")


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_broadcasts(device, seed):
    rng = random.Random(seed)
    shape = [rng.choice([0, 1, 2, 3, 4, 7, 8]) for _ in range(rng.randint(1, 4))]
    dim = rng.randrange(-len(shape), len(shape))
    shape[dim], groups = rng.choice([0, 1, 9, 300, 1500]), rng.choice([1, 3, 50])
    own = [rng.choice([1, size]) for size in shape][: rng.randint(1, len(shape))]
    index = torch.randint(groups, [shape[dim]] if len(own) == 1 else own)
    reduce = rng.choice(REDUCTIONS)
    src = draw_values(shape[::-1], reduce).permute(*reversed(range(len(shape))))
    check(device, src, index, dim, groups, reduce)
    check(device, src, expanded(index, src, dim), dim, groups, reduce)

    full = expanded(index, src, dim)
    scores = (src / 20).double().exp()
    shares = scores / reduced(scores, index, dim, groups, "sum").gather(dim, full)
    assert_near(scatter_softmax(src.to(device) / 20, index, dim), shares, torch.float32)


@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (0,)])
@pytest.mark.parametrize("shared", [False, True])
def test_segments_with_leading_dimensions(device, lead, shared):
    dim, own = len(lead), [1] * len(lead) if shared else lead
    index = torch.randint(6, (*own, 40)).sort().values
    ptr = (index[..., None, :] < torch.arange(7)[:, None]).sum(-1)
    src, small = torch.randn(*lead, 40, 5), torch.randn(*lead, 6, 5)
    for reduce in "sum", "mean", "min", "max":
        check(device, src, index, dim, 6, reduce, ptr)
        found = getattr(pyg_knn, f"segment_{reduce}_coo")(src.to(device), index, dim_size=6)
        expected = reduced(src, index, dim, 6, reduce)
        assert_near(found[0] if isinstance(found, tuple) else found, expected, src.dtype)
        found = pyg_knn.segment_coo(src.to(device), index, None, 6, reduce)
        assert_near(found, expected, src.dtype)
    expected = small.gather(dim, expanded(index, src, dim))
    assert gather_coo(small.to(device), index.to(device)).cpu().equal(expected)
    assert gather_csr(small.to(device), ptr, src.to(device)).cpu().equal(expected)
    assert not expected.numel() or gather_csr(small.to(device), ptr).cpu().equal(expected)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int16, torch.int32, torch.int64, torch.bool])
@pytest.mark.parametrize("width", [1, 3, 12, 17, 300])
def test_gathers(kernel_device, width, dtype):
    src, index = (torch.randn(90, width) * 9).to(dtype), draw_index(3000, 90, "skewed")
    on_device = src.to(kernel_device)
    assert gather_coo(on_device, index.flip(0)).cpu().equal(src[index.flip(0)])
    expected = torch.cat([src.new_zeros(5, width), src[index]])
    assert gather_csr(on_device, ptr_of(index, 90) + 5).cpu().equal(expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 8, 37])
@pytest.mark.parametrize("order", ["sorted", "random"])
def test_composites(kernel_device, order, width, dtype):
    index = draw_index(4000, 30, "skewed", order)
    src = (torch.randn(4000, width) * 5 + 300).to(dtype)
    arguments = src.to(kernel_device), index.to(kernel_device), 0
    total = torch.stack(per_group(lambda rows: rows.logsumexp(0), src, index, 30))
    assert_near(pyg_knn.scatter_logsumexp(*arguments), total, dtype)
    assert_near(scatter_softmax(*arguments), (src - total[index]).exp(), dtype)
    assert_near(pyg_knn.scatter_log_softmax(*arguments), src - total[index], dtype)
    for unbiased in True, False:
        deviations = per_group(lambda rows, u=unbiased: rows.std(0, unbiased=u), src, index, 30)
        found = pyg_knn.scatter_std(*arguments, unbiased=unbiased)
        assert_near(found, torch.stack(deviations), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_small_shares_keep_their_digits(kernel_device, dtype):
    info = torch.finfo(dtype)
    gaps = torch.linspace(0, 1.2 * math.log(info.tiny), 5000, dtype=dtype)
    src = torch.stack([gaps * 0, gaps])
    found = scatter_softmax(src.to(kernel_device), torch.tensor([0]), 0).cpu()
    expected = src.double().softmax(0).to(dtype)
    torch.testing.assert_close(found, expected, rtol=4 * info.eps, atol=info.tiny * info.eps * 2)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [1, 20])
def test_values_that_are_not_finite(kernel_device, width, reduce):
    for order in "sorted", "random":
        index, src = draw_index(5000, 900, "skewed", order), draw_values((5000, width), reduce)
        for value in torch.nan, torch.inf, -torch.inf:
            src[torch.rand(src.shape) < 0.02] = value
        src[index == 1], src[index == 2] = -torch.inf, torch.inf
        check(kernel_device, src, index, 0, 900, reduce)


def test_memory_that_is_not_aligned(device):
    src, index = torch.randn(801, device=device)[1:].view(100, 8), draw_index(100, 9)
    assert_near(scatter(src, index, 0, dim_size=9), reduced(src, index, 0, 9, "sum"))
    assert gather_coo(src, index).equal(src[index])


@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("order", ["sorted", "random"])
def test_same_bits_in_each_run_and_with_any_threads(device, order, width):
    src = torch.randn(100_000, width, device=device)
    index = draw_index(100_000, 500, "skewed", order).to(device)
    before, results = torch.get_num_threads(), []
    torch.use_deterministic_algorithms(order == "random")
    try:
        for threads in 1, 2, 5, 5:
            torch.set_num_threads(threads)
            results.append(torch.cat([scatter(src, index, 0), scatter_softmax(src, index, 0)]))
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(before)
    assert all(result.equal(results[0]) for result in results)
    assert_near(results[0][:500], reduced(src, index, 0, 500, "sum"))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [1, 3, 9])
def test_several_threads_on_an_unsorted_index(width, reduce):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for order in "random", "rolled":
            index = draw_index(150_000, 2000, "even", order)
            check("cpu", draw_values((150_000, width), reduce), index, 0, 2001, reduce)
    finally:
        torch.set_num_threads(before)


@pytest.mark.cuda
@pytest.mark.skipif(
    "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="capture needs the cache"
)
@pytest.mark.parametrize(("reduce", "width"), [("sum", 3), ("max", 40)])
def test_a_captured_call_replays_on_an_index_in_any_order(reduce, width):
    src, index = torch.randn(9000, width, device="cuda"), draw_index(9000, 99).cuda()
    scatter(src, index, 0, None, 99, reduce)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = scatter(src, index, 0, None, 99, reduce)
    for order in "random", "sorted":
        index.copy_(draw_index(9000, 99, "skewed", order))
        graph.replay()
        assert_near(found, reduced(src, index, 0, 99, reduce))


@pytest.mark.parametrize("order", ["sorted", "random"])
def test_more_rows_than_one_round_of_the_grid(device, order):
    index = draw_index(1_500_000, 400_000, "even", order)
    check(device, draw_values((1_500_000, 1), "max"), index, 0, 400_000, "max")


@pytest.mark.slow
@pytest.mark.cuda
def test_more_than_two_billion_values():
    src = torch.zeros(2**23 + 9, 256, dtype=torch.float16, device="cuda")
    src[-1] = 3
    index = torch.arange(len(src), device="cuda") // 1000
    for order in index, index.flip(0):
        values, arg = pyg_knn.scatter_max(src, order, 0)
        assert values.sum() == 3 * 256 and (arg[order[-1]] == len(src) - 1).all()
        assert (gather_coo(values, order)[-1] == 3).all()
