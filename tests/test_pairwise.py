"""cdist and pdist against SciPy, and their gradients against torch's in float64."""

import pytest
import torch
from scipy.spatial import distance

from pyg_knn import cdist, pdist

ORDERS = [0, 0.5, 1, 1.5, 2, 3, torch.inf]
CLOSE = {torch.float32: 1e-5, torch.float64: 1e-12}

# Between them they reach each tile, whole and ragged, and each way to share one out.
SHAPES = [(1, 1, 1), (5, 70, 3), (130, 33, 4), (140, 150, 7), (33, 260, 17), (200, 129, 70)]


def scipy_distances(a, b, p):
    a, b = a.cpu().double(), b.cpu().double()
    found = (
        distance.cdist(a, b, "minkowski", p=p) if p else distance.cdist(a, b, "hamming") * a.size(1)
    )
    return torch.from_numpy(found)


def points(rows, dim, dtype, device):
    """With equal coordinates and equal points among them, where derivatives have kinks."""
    values = torch.randn(rows, dim, dtype=torch.float64).mul(16).round().div(16)
    values[::5] = 0.25
    return values.to(device, dtype).requires_grad_()


def assert_gradients(ours, theirs, inputs):
    weights = torch.randn(ours.shape, dtype=ours.dtype)
    doubles = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    expected = torch.autograd.grad(theirs(*doubles), doubles, weights.double())
    for found, truth in zip(
        torch.autograd.grad(ours, inputs, weights.to(ours.device)), expected, strict=True
    ):
        atol = CLOSE[ours.dtype] * (1 + float(truth.abs().max()))
        torch.testing.assert_close(found.cpu().double(), truth, rtol=0, atol=atol)


def torch_cdist(p):
    return lambda a, b: torch.cdist(a, b, p, compute_mode="donot_use_mm_for_euclid_dist")


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize("p", ORDERS)
def test_cdist(kernel_device, p, dtype):
    for rows, columns, dim in SHAPES:
        a, b = (points(n, dim, dtype, kernel_device) for n in (rows, columns))
        found = cdist(a, b, p)
        expected = scipy_distances(a.detach(), b.detach(), p)
        torch.testing.assert_close(found.cpu().double(), expected, rtol=CLOSE[dtype], atol=0)
        assert_gradients(found, torch_cdist(p), (a, b))


def upper(square):
    return square[tuple(torch.triu_indices(len(square), len(square), 1))]


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize("p", ORDERS)
def test_pdist(kernel_device, p, dtype):
    for rows, dim in [(2, 1), (37, 3), (300, 2), (270, 20)]:
        x = points(rows, dim, dtype, kernel_device)
        found = pdist(x, p)
        expected = upper(scipy_distances(x.detach(), x.detach(), p))
        torch.testing.assert_close(found.cpu().double(), expected, rtol=CLOSE[dtype], atol=0)
        assert_gradients(found, lambda x: upper(torch_cdist(p)(x, x)), (x,))


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize(("p", "dim"), [(2, 3), (2, 37), (1, 5), (3, 3), (torch.inf, 6), (0, 2)])
def test_large_tiles(device, p, dim, dtype):
    a, b = (points(n, dim, dtype, device) for n in (1500, 1301))
    found = cdist(a, b, p)
    torch.testing.assert_close(
        found.cpu().double(), scipy_distances(a.detach(), b.detach(), p), rtol=CLOSE[dtype], atol=0
    )
    assert_gradients(found, torch_cdist(p), (a, b))
    assert pdist(a, p).equal(upper(cdist(a, a, p)))


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize(
    "batches", [((3,), (3,)), ((), (2,)), ((2, 1), (3,)), ((1,), (1, 1))], ids=str
)
@pytest.mark.parametrize("dim", [3, 6])
def test_batches_broadcast(device, batches, p, dim):
    a = torch.randn(*batches[0], dim, 40, device=device).mT.requires_grad_()
    b = torch.randn(*batches[1], 139, dim, device=device, requires_grad=True)
    found = cdist(a, b, p)
    torch.testing.assert_close(found, torch_cdist(p)(a, b))
    assert_gradients(found, torch_cdist(p), (a, b))


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize("offset", [0, 1e4])
def test_gradients_of_near_and_far_pairs(device, offset, dtype):
    a, b = ((torch.randn(n, 100, dtype=dtype) + offset).to(device) for n in (300, 400))
    b[150:160] = a[:10] + 1e-3
    a, b = a.requires_grad_(), b.requires_grad_()
    assert_gradients(cdist(a, b), torch_cdist(2), (a, b))
    for wanted in ([a, b.detach()], [a.detach(), b]):
        own = wanted[wanted[1].requires_grad]
        assert torch.autograd.grad(cdist(*wanted).sum(), own)[0].equal(
            torch.autograd.grad(cdist(a, b).sum(), own)[0]
        )


@pytest.mark.parametrize(("rows", "columns", "dim"), [(150, 20_000, 64), (700, 333, 45)])
def test_gradients_of_far_pairs_do_not_drift(device, rows, columns, dim):
    """All terms of a sum have one sign, so any bias in their rounding adds up."""
    a, b = torch.rand(rows, dim) + 1, -torch.rand(columns, dim)
    weights = torch.rand(rows, columns)
    found, expected = (
        torch.autograd.grad(function(*inputs), inputs, weights.to(inputs[0]))
        for function, inputs in (
            (cdist, [x.to(device).requires_grad_() for x in (a.clone(), b.clone())]),
            (torch.cdist, [x.double().requires_grad_() for x in (a, b)]),
        )
    )
    for own, truth in zip(found, expected, strict=True):
        torch.testing.assert_close(own.cpu().double(), truth, rtol=1e-5, atol=0)


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("dim", [17, 33, 64, 139])
def test_gradients_of_ragged_tiles_in_many_dimensions(device, dim, offset):
    a, b = (torch.randn(2, n, dim, device=device).add(offset).requires_grad_() for n in (161, 95))
    assert_gradients(cdist(a, b), torch_cdist(2), (a, b))
    assert_gradients(pdist(a[0]), lambda a: torch.pdist(a[0]), (a,))
    for distances in (cdist(a, b), pdist(a[1])):
        (of_sum,) = torch.autograd.grad(distances.sum(), a, retain_graph=True)
        assert of_sum.equal(torch.autograd.grad(distances, a, torch.ones_like(distances))[0])


def test_padding_with_the_largest_float_pulls_on_nothing(device):
    a, b = (
        torch.randn(70, 64, device=device, requires_grad=True),
        torch.randn(90, 64, device=device),
    )
    b[80:] = torch.finfo(b.dtype).max
    found, expected = (torch.autograd.grad(cdist(a, own).sum(), a)[0] for own in (b, b[:80]))
    torch.testing.assert_close(found, expected)


def test_a_gradient_of_nan_reaches_only_its_own_pair(device):
    x = torch.randn(400, 64, device=device, requires_grad=True)
    distances = pdist(x)
    assert_gradients(pdist(x), torch.pdist, (x,))
    weights = torch.ones_like(distances)
    weights[298] = torch.nan
    spoilt = torch.autograd.grad(distances, x, weights)[0].isnan()
    assert spoilt[[0, 299]].all() and spoilt.sum() == 2 * 64


@pytest.mark.parametrize(
    ("dim", "dtype"), [(3, torch.float32), (9, torch.float32), (3, torch.float64)]
)
def test_gradients_that_are_views(device, dim, dtype):
    x = points(300, dim, dtype, device)
    for use in (torch.sum, lambda d: d.sum(0).square().sum(), lambda d: d.t().flatten()[::7].sum()):
        for ours, theirs in [(cdist(x, x), torch_cdist(2)(x, x)), (pdist(x), torch.pdist(x))]:
            found, expected = (torch.autograd.grad(use(d), x)[0] for d in (ours, theirs))
            assert (found - expected).abs().max() <= CLOSE[dtype] * expected.abs().max()


@pytest.mark.parametrize("p", ORDERS)
def test_second_derivatives(device, monkeypatch, p):
    monkeypatch.setattr("pyg_knn.ops.pairwise._BLOCK_VALUES", 20)
    a, b = (
        torch.randn(*s, 3, dtype=torch.float64, device=device).requires_grad_()
        for s in [(2, 3), (4,)]
    )
    assert torch.autograd.gradgradcheck(lambda a, b: cdist(a, b, p), (a, b))
    assert torch.autograd.gradgradcheck(lambda b: pdist(b, p), b)


@pytest.mark.parametrize("p", ORDERS)
def test_the_diagonal_is_zero_with_finite_derivatives(device, p):
    x = (torch.randn(40, 5, device=device) + 1000).requires_grad_()
    found = cdist(x, x, p)
    (first,) = torch.autograd.grad(found.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    assert not found.diagonal().any() and first.isfinite().all() and second.isfinite().all()


@pytest.mark.parametrize("scale", [1e-42, 1e-29, 1e36])
def test_the_least_difference_has_a_sign(device, scale):
    a, b = (
        (points(n, 64, torch.float32, device).detach() * scale).requires_grad_() for n in (40, 128)
    )
    assert_gradients(cdist(a, b, 1), torch_cdist(1), (a, b))


@pytest.mark.parametrize("rows", [25, 26])
def test_nearby_points_do_not_cancel(device, rows):
    a = torch.full((rows, 1), 10000.0, device=device)
    assert (cdist(a, a + 1) == 1).all()


def test_small_cases(device):
    x = torch.tensor([[0], [1], [3], [7]], device=device)
    assert pdist(x.float()).tolist() == [1, 3, 7, 2, 6, 4]
    assert pdist(x).dtype == cdist(x.float(), x.double()).dtype == torch.float64
    assert pdist(x[:1]).shape == pdist(x[:0]).shape == (0,) and cdist(x[:0], x).shape == (0, 4)
    assert cdist(x[:, :0], x[:2, :0]).tolist() == [[0, 0]] * 4
    y = x.float().requires_grad_()
    assert not torch.autograd.grad(cdist(y, y[:0]).sum() + pdist(y[:1]).sum(), y)[0].any()


@pytest.mark.parametrize("p", ORDERS)
def test_nan_and_infinity_stay_in_their_rows(kernel_device, p):
    a = torch.tensor([[torch.nan, 1], [torch.inf, 1], [1, 0]], device=kernel_device)
    found = cdist(a, a.new_zeros(1, 2), p)[:, 0].cpu()
    torch.testing.assert_close(
        found, torch.tensor([torch.nan, torch.inf if p else 2, 1]), equal_nan=True
    )


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
def test_powers_of_all_sizes(kernel_device, dtype):
    exponent = 38 if dtype == torch.float32 else 308
    x = torch.logspace(-exponent - 2, exponent, 999, dtype=dtype, device=kernel_device)[:, None]
    torch.testing.assert_close(cdist(x, x[:1] * 0, 0.75), x, rtol=5 * CLOSE[dtype], atol=0)


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize("p", [0.5, 2.5, 3, 8, 9])
def test_a_power_is_the_same_among_few_pairs_as_among_many(device, p, dtype):
    a, b = (torch.randn(2, n, 75, dtype=dtype, device=device) for n in (300, 200))
    few = cdist(a[:, :7], b[:, :9], p)
    assert few.equal(cdist(a, b, p)[:, :7, :9])
    torch.testing.assert_close(
        few[1].cpu().double(), scipy_distances(a[1, :7], b[1, :9], p), rtol=CLOSE[dtype], atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(device, dtype):
    x = torch.tensor([[0.0], [300]], dtype=dtype, device=device).repeat(1, 4).requires_grad_()
    assert pdist(x).dtype == cdist(x, x).dtype == dtype and pdist(x).tolist() == [600]
    assert torch.autograd.grad(pdist(x), x)[0][1].tolist() == [0.5] * 4
    with torch.autocast(device, dtype):
        assert cdist(x, x).dtype == cdist(x.float(), x.float()).dtype == torch.float32


@pytest.mark.cuda
@pytest.mark.parametrize("p", [0, 1, 2, torch.inf])
def test_devices_agree_bit_for_bit(p):
    x = torch.randn(1500, 45)
    assert cdist(x.cuda(), x.cuda(), p).cpu().equal(cdist(x, x, p))


@pytest.mark.cuda
def test_backward_takes_no_more_memory_than_the_result():
    x = torch.randn(4096, 64, device="cuda", requires_grad=True)
    found = cdist(x, x, 1)
    weights = torch.randn_like(found)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found.backward(weights)
    assert torch.cuda.max_memory_allocated() - before < found.nbytes / 4


@pytest.mark.cuda
@pytest.mark.slow
def test_more_than_two_billion_pairs():
    x = torch.arange(70_000.0, device="cuda")[:, None].requires_grad_()
    found = pdist(x)
    assert found[-3:].tolist() == [1, 2, 1]
    assert torch.autograd.grad(found.sum(), x)[0].equal(2 * x - 69_999)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: cdist(x, x, -1), ValueError, "'p'.*-1"),
        (lambda x: pdist(x, torch.nan), ValueError, "'p'.*nan"),
        (lambda x: cdist(x, x, "fro"), TypeError, "'p'.*fro"),
        (lambda x: cdist(x, x[:, :2]), ValueError, r"'x1'.*\[4, 3\] and \[4, 2\]"),
        (lambda x: cdist(x[0], x), ValueError, r"'x1'.*\[3\]"),
        (lambda x: cdist(x.expand(2, 4, 3), x.expand(3, 4, 3)), ValueError, "broadcast"),
        (lambda x: cdist(x, None), TypeError, "'x2'.*NoneType"),
        (lambda x: cdist(x, x.cfloat()), TypeError, "'x2'.*complex"),
        (lambda x: pdist(x[None]), ValueError, r"'x'.*\[1, 4, 3\]"),
        (lambda x: pdist(x[:1].expand(10**7, 3)), torch.OutOfMemoryError, "49,999,995,000,000"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 3, device=device))
