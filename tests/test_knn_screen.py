"""Searches in many dimensions, on what defeats low precision."""

from functools import cache

import pytest
import torch
from oracles import CLOUDS, batch_of, brute_graph, brute_knn, in_range, lattice

from pyg_knn import knn, knn_graph, knn_table
from pyg_knn.ops import search


def one_huge_coordinate(n, dim):
    points = torch.randn(n, dim)
    points[:, dim // 2] *= 1e4
    return points


def near_ties(n, dim):
    """On a sphere around the first point, and a rounding error apart from each other."""
    points = torch.nn.functional.normalize(torch.randn(n // 4, dim)).repeat(4, 1)
    return (points * (1 + 2e-7 * torch.randint(4, (n, dim)))).index_fill(0, torch.tensor(0), 0)


def halfway_values(n, dim):
    """Float16 rounds them by nearly all that it can, and one way for a whole point."""
    nudges = torch.randint(2, (n, 1)) * 2 - 1.0
    return (torch.randint(2, (n, 1)) * 2 - 1) * (
        1 + (torch.randint(9, (n, dim)) + nudges * 0.499) / 1024
    )


FEATURES = CLOUDS | {
    "tight_clusters": lambda n, dim: (
        1e-3 * torch.randn(n, dim) + 1e3 * torch.randn(5, dim).repeat(n // 5, 1)
    ),
    "loose_clusters": lambda n, dim: (
        torch.randn(n, dim) + 30 * torch.randn(5, dim).repeat(n // 5, 1)
    ),
    "offset": lambda n, dim: torch.randn(n, dim) + 1e6,
    "huge_coordinate": one_huge_coordinate,
    "past_float16": lambda n, dim: torch.randn(n, dim) * 1e7,
    "near_overflow": lambda n, dim: in_range(torch.randn(n, dim) * 3e18),
    "small": lambda n, dim: torch.randn(n, dim) * 1e-15,
    "squares_denormal": lambda n, dim: in_range(torch.randn(n, dim) * 1e-22),
    "denormal": lambda n, dim: in_range(torch.randn(n, dim) * 1e-41),
    "all_scales": lambda n, dim: torch.randn(n, dim) * 10 ** (16 * torch.rand(n, 1) - 8),
    "near_ties": near_ties,
    "halfway": halfway_values,
    "half_duplicates": lambda n, dim: torch.randn(n, dim) * torch.randint(2, (n, 1)),
    "surface": lambda n, dim: (torch.randn(n, 2) @ torch.randn(2, dim)).relu(),
    "sorted": lambda n, dim: torch.randn(n, dim) + torch.arange(n)[:, None] / 8,
}


@cache
def hard_case(shape):
    torch.manual_seed(0)
    x = FEATURES[shape](700, 20)
    return x, brute_graph(x, 10)


@pytest.mark.parametrize("shape", FEATURES)
def test_hard_features(screen_device, shape):
    x, expected = hard_case(shape)
    assert knn_graph(x.to(screen_device), 10).cpu().equal(expected)


def scanned(function, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "forced_path", (False, True, False, False))
        return function(*arguments, **options)


@pytest.mark.parametrize("shape", FEATURES)
def test_large_clouds_equal_the_scan(device, shape):
    x = FEATURES[shape](20_000 if device == "cuda" else 2400, 70).to(device)
    for options in ({}, {"cosine": True, "loop": True}):
        assert knn_graph(x, 6, **options).equal(scanned(knn_graph, x, 6, **options))


@pytest.mark.parametrize("dim", [63, 64, 65, 128, 130, 192, 200, 257, 1000])
def test_every_slab_count(screen_device, dim):
    x, y = torch.randn(400, dim), torch.randn(30, dim)
    assert knn(x.to(screen_device), y.to(screen_device), 7).cpu().equal(brute_knn(x, y, 7))


@pytest.mark.parametrize("k", [1, 32, 33, 64, 65, 256, 257, 300, 512, 513])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_k(device, k, dtype):
    x = torch.randn(9000 if device == "cuda" else 2000, 24, dtype=dtype, device=device)
    x[::700] *= 1e6
    torch.testing.assert_close(knn_table(x, x, k), scanned(knn_table, x, x, k), rtol=0, atol=0)


@cache
def long_case(shape, k):
    torch.manual_seed(0)
    x = FEATURES[shape](6000, 12)
    x[::900] *= 1e6
    x[5::700, 1] = torch.nan
    batch = batch_of([4700, 1100, 200])
    arguments = (x, x[::130] * 1.0001, k, batch, batch[::130])
    return arguments, brute_knn(*arguments)


@pytest.mark.parametrize("k", [300, 1023, 1025, 2048, 2049])
@pytest.mark.parametrize("shape", ["gauss", "loose_clusters", "half_duplicates"])
def test_long_rows(knn_device, shape, k):
    arguments, expected = long_case(shape, k)
    given = (value.to(knn_device) if torch.is_tensor(value) else value for value in arguments)
    assert knn(*given).cpu().equal(expected)


def test_a_long_row_with_too_few_points_in_the_frame(screen_device):
    x = torch.randn(2000, 12)
    x[torch.randperm(2000)[:100]] *= 1e8
    found = knn(x.to(screen_device), x[:40].to(screen_device), 1950)
    assert found.cpu().equal(brute_knn(x, x[:40], 1950))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("size, queries", [(40_000, 9000), (6_000_000, 50)])
def test_a_stored_scan_of_several_rounds(size, queries):
    x, y = torch.randn(size, 9, device="cuda"), torch.randn(queries, 9, device="cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "forced_path", (False, True, False, True))
        found = knn(x, y, 70, p=1)
    assert found.equal(scanned(knn, x, y, 70, p=1))


@pytest.mark.parametrize("is_sorted", [True, False])
def test_ragged_examples_with_their_own_offsets_and_scales(device, is_sorted):
    sizes = [3000, 1, 0, 129, 40, 5, 700, 128, 9000 if device == "cuda" else 9, 11, 12, 500]
    batch = batch_of(sizes)
    batch = (batch if is_sorted else batch[torch.randperm(len(batch))]).to(device)
    x = (torch.randn(len(batch), 40, device=device) + 99 * batch[:, None]) * 7.0 ** batch[:, None]
    x[::501, 3] = torch.nan
    assert knn_graph(x, 11, batch).equal(scanned(knn_graph, x, 11, batch))
    pair = (x, x[::3] * 1.0001, 5, batch, batch[::3].clamp(max=7))
    torch.testing.assert_close(knn_table(*pair), scanned(knn_table, *pair), rtol=0, atol=0)


def test_few_queries_of_many_points(device):
    x = torch.randn(60_000, 48, device=device)
    for count in (1, 50):
        y = torch.randn(count, 48, device=device)
        assert knn(x, y, 9).equal(scanned(knn, x, y, 9))


def test_points_that_start_anywhere(screen_device):
    x = torch.randn(1 + 300 * 32, device=screen_device)[1:].view(300, 32)
    assert knn_graph(x, 4).cpu().equal(brute_graph(x, 4))


@pytest.mark.cuda
@pytest.mark.slow
def test_a_cuda_graph_replays_on_points_that_defeat_the_screen():
    x = torch.randn(6000, 80, device="cuda")
    ptr, graph = torch.tensor([0, 1000, 6000], device="cuda"), torch.cuda.CUDAGraph()
    knn_table(x, x, 5, ptr_x=ptr, ptr_y=ptr)
    with torch.cuda.graph(graph):
        index, _ = knn_table(x, x, 5, ptr_x=ptr, ptr_y=ptr)
    for shape in ("tight_clusters", "outlier", "gauss"):
        x.copy_(FEATURES[shape](6000, 80))
        graph.replay()
        assert index.equal(scanned(knn_table, x, x, 5, ptr_x=ptr, ptr_y=ptr)[0])


@pytest.mark.cuda
@pytest.mark.slow
def test_several_rounds_of_queries():
    x, y = torch.randn(3000, 16, device="cuda"), torch.randn(600_001, 16, device="cuda")
    y[300_000:320_000] *= 1e30
    assert knn(x, y, 3).equal(scanned(knn, x, y, 3))


@pytest.mark.cuda
@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("shape", ["gauss", "surface", "near_ties", "halfway"])
def test_devices_agree_whatever_the_precision_settings(shape, cosine):
    x = torch.cat([FEATURES[shape](3000, 96), lattice(500, 96)])
    expected = knn_graph(x, 20, cosine=cosine)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"), torch.autocast("cpu"):
            assert knn_graph(x.cuda(), 20, cosine=cosine).cpu().equal(expected)
            assert knn_graph(x, 20, cosine=cosine).equal(expected)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [16, 64, 1024])
def test_tensor_cores_add_as_closely_as_the_margin_assumes(dim):
    """One large term makes the hardware drop the low bits of all the others."""
    a, b = (torch.rand(512, dim, device="cuda") + 1 for _ in range(2))
    a[:, 1:] *= 2.0 ** -torch.randint(15, (512, 1), device="cuda")
    b[:, 1:] *= 2.0 ** -torch.randint(25, (512, 1), device="cuda")
    a, b = a.half(), b.half()
    exact = a.double() @ b.double().T
    errors = (torch.mm(a, b.T, out_dtype=torch.float32) - exact).abs() / exact
    assert errors.max() <= (dim + 16) * 2**-23
