"""Small inputs on which scatter libraries go wrong, `out=`, and bad input."""

from functools import partial

import pytest
import torch
from processes import python

import pyg_knn
from pyg_knn import gather_coo, gather_csr, scatter, scatter_max, scatter_mean, segment_csr

inf, nan = torch.inf, torch.nan


@pytest.fixture
def tensor(device):
    return partial(torch.tensor, device=device)


def gradient(function, src):
    return torch.autograd.grad(function(src.requires_grad_()).sum(), src)[0].tolist()


def test_negative_infinity_is_a_value(tensor):
    values, arg = scatter_max(tensor([-inf, -inf]), tensor([0, 0]))
    assert (values.tolist(), arg.tolist()) == ([-inf], [0])
    assert pyg_knn.segment_max_csr(tensor([1, 2, -inf]), tensor([0, 2, 3]))[1].tolist() == [1, 2]


def test_the_lowest_integer_is_a_value(tensor):
    values, arg = scatter_max(tensor([5, -(2**63), -(2**63)]), tensor([2, 1, 1]))
    assert (values.tolist(), arg.tolist()) == ([0, -(2**63), 5], [3, 1, 0])


def test_gradients(tensor):
    pair, triple = tensor([0, 0]), tensor([0, 0, 0])
    assert gradient(lambda x: scatter_max(x, pair)[0], tensor([0.0, -1])) == [1, 0]
    assert gradient(lambda x: scatter_max(x, triple)[0], tensor([1.0, 2, 2])) == [0, 1, 0]
    assert gradient(lambda x: pyg_knn.scatter_mul(x, triple), tensor([0.0, 2, 3])) == [6, 0, 0]
    assert gradient(lambda x: segment_csr(x, tensor([1, 3])), tensor([1.0] * 4)) == [0, 1, 1, 0]
    assert gradient(lambda x: pyg_knn.scatter_std(x, tensor([0])), tensor([3.0])) == [0]


def test_hessian(tensor):
    def square(x):
        return (segment_csr(x, tensor([0, 2])) ** 2).sum()

    assert torch.autograd.functional.hessian(square, tensor([1.0, 2])).tolist() == [[2, 2], [2, 2]]


def test_half_types_accumulate_in_float32(device):
    def ones(size, dtype):
        return torch.ones(size, dtype=dtype, device=device), torch.zeros(size, dtype=torch.long)

    src, index = ones(70_000, torch.float16)
    assert scatter_mean(src, index).item() == scatter_mean(src, index, out=src[:1] * 0).item() == 1
    assert gradient(lambda x: scatter_mean(x, index) * 7000, src)[0] == pytest.approx(0.1, 1e-3)
    assert scatter(*ones(1000, torch.bfloat16)).item() == 1000


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("groups", [2, 20_000])
def test_a_long_unsorted_group_keeps_its_digits(kernel_device, width, groups):
    index = torch.randint(groups, (2_000_000,), device=kernel_device)
    index[::2] = 1
    src = torch.full((len(index), width), 0.1, device=kernel_device)
    sums = 0.1 * index.bincount()[:, None].expand(-1, width)
    torch.testing.assert_close(scatter(src, index, 0), sums, rtol=1e-4, atol=0)
    torch.testing.assert_close(scatter_mean(src, index, 0), src[:groups], rtol=1e-4, atol=0)


def test_many_segments(device):
    src = torch.ones(20_000, 64, device=device)
    assert segment_csr(src, torch.arange(20_001, device=device)).equal(src)


def test_means(tensor):
    assert scatter_mean(tensor([1.0, 2, 3]), tensor([0])).tolist() == [2]
    assert scatter_mean(tensor([-1, -2, 1, 2]), tensor([0, 0, 1, 1])).tolist() == [-2, 1]
    assert scatter_mean(tensor([1j, 1 + 2j]), tensor([0, 0])).tolist() == [0.5 + 1.5j]


def test_logsumexp_of_values_that_are_not_finite(tensor):
    found = pyg_knn.scatter_logsumexp(
        tensor([-inf, inf, nan, inf]), tensor([0, 1, 2, 1]), dim_size=4
    )
    torch.testing.assert_close(found, tensor([-inf, inf, nan, 0]), equal_nan=True)
    found = pyg_knn.composite.scatter_softmax(tensor([-inf, 3, -inf]), tensor([0, 0, 0]))
    assert found.tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "std", "mean"])
def test_autocast_keeps_the_type(device, tensor, name):
    with torch.autocast(device, torch.float16):
        found = getattr(pyg_knn, f"scatter_{name}")(tensor([0, 0]).half(), tensor([0, 0]))
    assert found.dtype == torch.float16 and (name != "softmax" or found.tolist() == [0.5, 0.5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize(
    ("reduce", "expected", "arg"),
    [
        ("sum", [11, 7, 6, 10], None),
        ("mul", [40, 7, 9, 9], None),
        ("mean", [5.5, 7, 6, 10], None),
        ("min", [2, 7, 3, 1], [0, 4, 4, 3]),
        ("max", [5, 7, 3, 9], [4, 4, 4, 4]),
    ],
)
def test_out_joins_in(tensor, reduce, expected, arg, dtype):
    src, index = tensor([2, 4, 3, 1], dtype=dtype), tensor([0, 0, 2, 3])
    for name in [f"scatter_{reduce}", f"segment_{reduce}_coo"][: 1 + (reduce != "mul")]:
        out = tensor([5, 0, 7, 0, 3, 0, 9], dtype=dtype)[::2]
        found = getattr(pyg_knn, name)(src, index, out=out)
        assert (found[0] if arg else found) is out and out.equal(tensor(expected).to(dtype))
        assert arg is None or found[1].tolist() == arg


def test_out_of_composites(tensor):
    src, index = tensor([1.0, 3]), tensor([0, 0])
    found = pyg_knn.scatter_logsumexp(src, index, out=tensor([2.0, -7]))
    torch.testing.assert_close(found, tensor([float(torch.arange(1.0, 4).logsumexp(0)), -7]))
    assert pyg_knn.scatter_std(src, index, out=tensor([7.0, -7])).tolist() == [3, -7]


def test_out_is_overwritten(tensor):
    out = tensor([9, 9, 9])
    assert segment_csr(tensor([1, 2]), tensor([0, 0, 1, 2]), out, "max") is out
    assert out.tolist() == [0, 1, 2]
    assert gather_coo(tensor([4, 5]), tensor([1, 1, 0]), out).tolist() == [5, 5, 4]
    assert gather_csr(tensor([8]), tensor([1, 2]), out).tolist() == [5, 8, 4]


def test_tensors_that_are_not_what_their_memory_says(tensor):
    negated, index = tensor([2j]).conj().imag, tensor([0])
    assert scatter(negated, index).tolist() == [-2]
    # The derivative of `sgn` is a zero tensor without storage.
    assert gradient(lambda x: segment_csr(x, [0, 1]).sgn(), tensor([3.0])) == [0]
    assert scatter(torch.nn.Parameter(tensor([3.0])), index).requires_grad


def test_empty_inputs(device):
    src, index = torch.zeros(0, 3, device=device), torch.zeros(0, dtype=torch.long)
    assert scatter(src, index, 0).shape == pyg_knn.scatter_softmax(src, index, 0).shape == (0, 3)
    assert pyg_knn.scatter_mul(src, index, 0, dim_size=1).tolist() == [[1] * 3]
    assert [t.tolist() for t in scatter_max(src, index, 0, dim_size=1)] == [[[0] * 3]] * 2
    for ptr in index, [0]:
        assert segment_csr(src, ptr).shape == gather_csr(src, ptr).shape == (0, 3)
    assert pyg_knn.scatter_std(src.T, torch.tensor([0, 1, 1]), 0).shape == (2, 0)


ONES, INDEX = torch.ones(3, 2), torch.tensor([0, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: scatter(ONES, -INDEX, 0), IndexError, "'index'.*got -1"),
        (lambda: scatter(ONES, INDEX, 0, dim_size=0), IndexError, "'index'.*got 0"),
        (lambda: scatter(ONES, INDEX, 0, dim_size=-1), ValueError, "'dim_size'.*-1"),
        (lambda: scatter(ONES, INDEX << 40, 0), ValueError, "'dim_size'.*limit"),
        (
            lambda: scatter(ONES.new_ones(1, 2**20), INDEX[:1], 0, None, 2**30),
            torch.OutOfMemoryError,
            "1,125",
        ),
        (lambda: scatter(ONES, INDEX), ValueError, r"'index' of shape \[3\].*\[3, 2\]"),
        (lambda: scatter(ONES, INDEX.float(), 0), TypeError, "'index'.*float32"),
        (lambda: scatter(ONES, [0, 1, 1], 0), TypeError, "'index'.*list"),
        (lambda: scatter(ONES, INDEX, 2), IndexError, "'dim'.*got 2"),
        (lambda: scatter(ONES, INDEX, 0, reduce="median"), ValueError, "'reduce'.*median"),
        (lambda: scatter(ONES, INDEX, 0, torch.ones(2, 3)), ValueError, r"'out'.*\[2, 3\]"),
        (lambda: scatter(ONES, INDEX, 0, ONES.double()), TypeError, "'out'.*float64"),
        (lambda: scatter(ONES.to_sparse(), INDEX, 0), TypeError, "'src'.*sparse"),
        (lambda: scatter_max(ONES * 1j, INDEX, 0), TypeError, "'src'.*complex"),
        (lambda: scatter(ONES, torch.eye(3, 2).long(), 1, None, 1), IndexError, "'index'.*got 1"),
        (lambda: pyg_knn.scatter_softmax(INDEX, INDEX), ValueError, "'src'.*int64"),
        (lambda: segment_csr(ONES, [0, 4]), IndexError, "'indptr'.*got 4"),
        (lambda: segment_csr(ONES, [0, 2, 1]), ValueError, "'indptr' must not decrease"),
        (lambda: segment_csr(ONES, torch.tensor([-1, 2])), IndexError, "'indptr'.*got -1"),
        (lambda: segment_csr(ONES, torch.tensor([[0, 3], [0, 1], [0, 1]])), IndexError, "got 3"),
        (
            lambda: segment_csr(ONES, torch.tensor([[0, 1], [2, 1], [0, 1]])),
            ValueError,
            "2, then 1",
        ),
        (lambda: segment_csr(ONES, [0, 2], ONES), ValueError, r"'out'.*\[1, 2\]"),
        (lambda: segment_csr(INDEX, INDEX[None]), ValueError, "'indptr' must have 1 to 1"),
        (lambda: gather_coo(ONES, INDEX + 2), IndexError, "'index'.*got 3"),
        (lambda: gather_csr(ONES, [0, 1]), ValueError, "'indptr' must have 4"),
        (lambda: gather_csr(ONES, [0, 9, 1, 2]), ValueError, "'indptr' must not decrease"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("bad", [-1, 50, 2**32, -(2**63)])
@pytest.mark.parametrize("place", [0, 777, -1])
def test_one_bad_index_is_found_and_out_is_kept(width, bad, place):
    out = torch.ones(50, width)
    for index in torch.arange(90_000) // 1800, torch.randint(50, (90_000,)):
        index[place] = bad
        with pytest.raises(IndexError, match=f"got {bad}"):
            scatter(torch.ones(90_000, width), index, 0, out)
    assert (out == 1).all()


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [
        "scatter(x, tensor([0, -1, 1]), 0, dim_size=2)",
        "scatter_max(x, tensor([0, 1, 2]), 0, dim_size=2)",
        "segment_csr(x, tensor([0, 4]))",
        "gather_coo(x, tensor([3]))",
        "gather_reduce(x, tensor([[2**32], [0]]))",
        "gather_reduce(x, tensor([[0, 2**32], [1, 0]]), 'max')",
    ],
)
def test_bad_contents_fail_a_device_side_assert(call):
    result = python(
        "-c",
        f"""
        import torch
        from torch import tensor
        from pyg_knn import *
        torch.set_default_device("cuda")
        x = torch.ones(3, 2)
        {call}
        torch.cuda.synchronize()
        """,
    )
    assert result.returncode and "pyg_knn: a" in result.stdout + result.stderr
