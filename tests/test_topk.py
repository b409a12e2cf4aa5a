"""Selection against a stable sort."""

import random

import numpy as np
import pytest
import torch
from oracles import batch_of
from processes import python

from pyg_knn import segment_topk, topk


def stable_order(values, largest):
    """By NumPy, along the last dimension. It sorts NaN last."""
    array = (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
    if not largest:
        return torch.from_numpy(np.argsort(array, kind="stable"))
    return torch.from_numpy(array.shape[-1] - 1 - np.argsort(array[..., ::-1], kind="stable")).flip(
        -1
    )


def bits(values):
    return (
        values.cpu()
        .contiguous()
        .view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize])
    )


def assert_sorts(values, k, largest):
    found, indices = topk(values, k, largest=largest)
    expected = stable_order(values, largest)[..., :k]
    assert indices.cpu().equal(expected)
    assert found.dtype == values.dtype and bits(found).equal(bits(values).gather(-1, expected))


def specials(shape):
    pool = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 1])
    return pool[torch.randint(len(pool), shape)]


ROWS = {
    "gauss": torch.randn,
    "ascending": lambda shape: torch.randn(shape).sort().values,
    "descending": lambda shape: torch.randn(shape).sort(descending=True).values,
    "constant": torch.ones,
    "nan": lambda shape: torch.full(shape, torch.nan),
    "two_values": lambda shape: (torch.rand(shape) < 0.001).float(),
    "specials": specials,
    "periodic": lambda shape: (torch.arange(shape[1]) % 128 + torch.rand(shape)).float(),
}

# Between them they reach each kernel and each size of list.
SHAPES = [
    (40, 7, 3),
    (4100, 9, 4),
    (9, 1024, 20),
    (9, 3001, 33),
    (5, 2500, 256),
    (3, 900, 900),
    (3, 9000, 5),
    (2, 70_001, 1),
    (2, 70_001, 700),
    (1, 200_000, 5000),
    (2, 9000, 6000),
    (2, 40_001, 40_001),
]


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(("rows", "size", "k"), SHAPES)
def test_hard_rows(kernel_device, kind, rows, size, k):
    values = ROWS[kind]((rows, size)).to(kernel_device)
    for largest in (True, False):
        assert_sorts(values, k, largest)


FLOATS = [torch.float16, torch.bfloat16, torch.float64]
INTEGERS = [
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_every_type(kernel_device, dtype):
    for rows, size, k in [
        (5, 700, 9),
        (3, 1500, 200),
        (2, 40_000, 300),
        (1, 30_000, 4200),
        (1, 5000, 5000),
    ]:
        if dtype in FLOATS:
            values = (
                torch.randn(rows, size).where(torch.rand(size) < 0.99, specials((size,))).to(dtype)
            )
        elif dtype == torch.bool:
            values = torch.rand(rows, size) < 0.5
        else:
            values = torch.randint(256, (rows, size * dtype.itemsize), dtype=torch.uint8)
            values[:, : 4 * dtype.itemsize] = torch.tensor([0, 255, 127, 128]).repeat_interleave(
                dtype.itemsize
            )
            values = values.view(dtype)
        for largest in (True, False):
            assert_sorts(values.to(kernel_device), k, largest)


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_dimensions(device, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 5, 33]) for _ in range(draw.randint(1, 4))]
    dim = draw.randrange(-len(shape), len(shape))
    k, largest = draw.randint(0, shape[dim]), draw.random() < 0.5
    values = torch.randint(9, shape[::-1], device=device).float().permute(*range(len(shape))[::-1])
    expected = values.cpu().sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    found = topk(values, k, dim, largest)
    assert found.indices.cpu().equal(expected) and found.values.equal(
        values.gather(dim, found.indices)
    )
    places = torch.arange(values.numel(), device=device).view(shape)
    flat = topk(values, k, dim, largest, flat_indices=True)[1]
    assert flat.equal(places.gather(dim, found.indices))
    assert topk(values, k, dim, largest, payload=places / 2)[1].equal(flat / 2)


def test_unsorted_results_have_the_same_members(device):
    values = torch.randint(999, (2, 6000), device=device)
    found, indices = topk(values, 50, sorted=False)
    assert indices.sort().values.cpu().equal(stable_order(values, True)[:, :50].sort().values)
    assert found.equal(values.gather(1, indices))


def test_many_long_rows(device):
    values = torch.randn(1500, 5000, device=device).round(decimals=2)
    expected = values.sort(descending=True, stable=True).indices
    for k in (1, 100):
        assert topk(values, k)[1].equal(expected[:, :k])


def test_rows_that_mislead_a_sample(device):
    """The largest values stand just where the GPU takes its sample."""
    size = 2**17
    sample = np.arange(4096, dtype=np.uint64)
    mixed = (sample + 1) * 0x9E3779B1 % 2**32
    places = sample * 32 + ((mixed ^ mixed >> 15) * 0x85EBCA6B % 2**32 * 32 >> 32)
    values = torch.randn(1, size)
    values[0, places.astype(np.int64)] += 100
    for largest in (True, False):
        for k in (1000, 5000):
            assert_sorts(values.to(device), k, largest)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_row_past_two_billion():
    values = torch.zeros(2**31 + 9, dtype=torch.float16, device="cuda")
    values[-2], values[5] = 2, 1
    assert topk(values, 3)[1].tolist() == [2**31 + 7, 5, 0]


def test_small_cases(device):
    assert topk(torch.zeros(10, device=device), 3)[1].tolist() == [0, 1, 2]
    assert [part.tolist() for part in topk(torch.tensor(4.0, device=device), 1)] == [4, 0]
    assert topk(torch.ones(0, 5, device=device), 2)[0].shape == (0, 2)
    assert topk(torch.ones(5, 0, device=device), 0)[1].shape == (5, 0)
    labels = torch.tensor([7, 8, 9], device=device)
    assert topk(torch.eye(3, device=device), 1, payload=labels)[1].tolist() == [[7], [8], [9]]


def expected_segments(src, k, index, groups, largest):
    indices = torch.full((groups, k), -1)
    for group in index.unique().tolist():
        members = (index == group).nonzero()[:, 0]
        best = members[stable_order(src[members], largest)[:k]]
        indices[group, : len(best)] = best
    return src[indices].where(indices >= 0, 0), indices


@pytest.mark.parametrize("k", [1, 40, 300, 4500])
@pytest.mark.parametrize(
    "sizes",
    [[3, 0, 50, 1, 2000], [5] * 9 + [30_000, 0, 4097, 9000, 2], [300_000, 10, 0, 50_000]],
    ids=len,
)
def test_segments(kernel_device, sizes, k):
    index = batch_of(sizes)
    src, largest = torch.randn(len(index)).round(decimals=2), k % 3 > 0
    src[::97] = torch.nan
    ptr = torch.tensor([0, *sizes]).cumsum(0)
    shuffled = index[torch.randperm(len(index))].int()
    for groups, option in [
        (index, {"ptr": ptr}),
        (index, {"index": index}),
        (shuffled, {"index": shuffled}),
    ]:
        moved = {name: tensor.to(kernel_device) for name, tensor in option.items()}
        found = segment_topk(src.to(kernel_device), k, largest=largest, **moved)
        expected = expected_segments(src, k, groups, len(sizes), largest)
        torch.testing.assert_close(
            tuple(found), expected, rtol=0, atol=0, equal_nan=True, check_device=False
        )


@pytest.mark.parametrize("k", [1, 7])
def test_many_tiny_segments_among_longer_ones(device, k):
    sizes = torch.randint(12, (5000,))
    sizes[:6] = torch.tensor([36, 37, 256, 257, 258, 9000])
    index = batch_of(sizes.tolist())
    src, ptr = (
        torch.randn(len(index)).round(decimals=1),
        torch.nn.functional.pad(sizes.cumsum(0), (1, 0)),
    )
    found = segment_topk(src.to(device), k, ptr=ptr.to(device))
    assert found.indices.cpu().equal(expected_segments(src, k, index, len(sizes), True)[1])


def test_small_segment_cases(device):
    src = torch.tensor([4, 9, 2, 7], dtype=torch.uint8, device=device)
    assert segment_topk(src, 2).indices.tolist() == [[1, 3]]
    assert segment_topk(src, 3, ptr=[1, 3]).values.tolist() == [[9, 2, 0]]
    assert segment_topk(src[:0], 2, ptr=[0, 0]).indices.tolist() == [[-1, -1]]
    assert segment_topk(src[:0], 2, index=src[:0]).indices.shape == (0, 2)
    assert segment_topk(src, 0, ptr=[0, 4]).indices.shape == (1, 0)


def test_derivatives(device):
    x = torch.randn(5, 6, dtype=torch.float64, device=device, requires_grad=True)
    index = torch.tensor([3, 0, 3, 3, 0, 1], device=device)
    for function in (
        lambda x: topk(x, 2, 0)[0] ** 2,
        lambda x: segment_topk(x[0], 2, index)[0] ** 2,
    ):
        assert torch.autograd.gradcheck(function, x) and torch.autograd.gradgradcheck(function, x)
    weights = torch.randn(5, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x, 3)[0], x, weights) for f in (topk, torch.topk))
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: topk(x, 5), ValueError, "'k' is 5.* 4 values"),
        (lambda x: topk(x, -1), ValueError, "'k'.*-1"),
        (lambda x: topk(x, 1.5), TypeError, "'k'.*1.5"),
        (lambda x: topk(x, 1, 1), IndexError, "'dim'.*1"),
        (lambda x: topk(x, 1, None), TypeError, "'dim'.*None"),
        (lambda x: topk([1], 1), TypeError, "'input'.*list"),
        (lambda x: topk(x.cfloat(), 1), TypeError, "'input'.*complex"),
        (lambda x: topk(x, 1, payload=x[:3]), ValueError, r"'payload'.*\[3\]"),
        (lambda x: topk(x, 1, payload=x, flat_indices=True), ValueError, "not both"),
        (lambda x: segment_topk(x[None], 1), ValueError, r"'src'.*\[1, 4\]"),
        (lambda x: segment_topk(x, 1, x.long(), [0, 4]), ValueError, "not both"),
        (lambda x: segment_topk(x, 1, -x.long()), IndexError, "'index'.*-1"),
        (lambda x: segment_topk(x, 1, x.long()[:3]), ValueError, "'index'.*3"),
        (lambda x: segment_topk(x, 1, x), TypeError, "'index'.*float"),
        (lambda x: segment_topk(x, 1, ptr=[]), ValueError, "'ptr'"),
        (lambda x: segment_topk(x, 1, ptr=[0, 3, 2]), ValueError, "'ptr'.*3, then 2"),
        (lambda x: segment_topk(x, 1, ptr=[0, 5]), IndexError, "'ptr'.*5"),
        (lambda x: segment_topk(x, 2**31, ptr=[0] * 999), torch.OutOfMemoryError, "results"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, device=device))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 300])
def test_a_bad_ptr_on_the_gpu_fails_an_assert(k):
    done = python(
        "-c",
        f"""
        import torch, pyg_knn
        pyg_knn.segment_topk(torch.ones(4).cuda(), {k}, ptr=torch.tensor([0, 5]).cuda())
        torch.cuda.synchronize()
        """,
    )
    assert done.returncode != 0 and "pyg_knn: 'ptr'" in done.stdout + done.stderr
