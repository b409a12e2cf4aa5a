"""Every path against independent oracles."""

import random
from functools import cache

import networkx as nx
import numpy as np
import pytest
import torch
from oracles import CLOUDS, batch_of, brute_graph, brute_knn, cosine_distances
from scipy.spatial import KDTree

from pyg_knn import batch_to_ptr, knn, knn_graph, knn_table


@cache
def hard_case(shape):
    torch.manual_seed(0)
    x = CLOUDS[shape](1200, 3)
    return x, brute_graph(x, 10)


@pytest.mark.parametrize("shape", CLOUDS)
def test_hard_clouds(knn_device, shape):
    x, expected = hard_case(shape)
    assert knn_graph(x.to(knn_device), 10).cpu().equal(expected)


@pytest.mark.parametrize("k", [1, 8, 9, 16, 17, 24, 25, 32, 33, 48, 49, 64, 65, 129, 256, 257, 599])
def test_every_list_size(knn_device, k):
    x, _ = hard_case("lattice")
    loop = k % 2 == 0
    expected = all_neighbours(loop)[:, :k].flatten()
    assert knn_graph(x[:600].to(knn_device), k, loop=loop)[0].cpu().equal(expected)


@cache
def all_neighbours(loop):
    return brute_graph(hard_case("lattice")[0][:600], 600, loop=loop)[0].view(600, -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 5, 8, 9, 16, 17, 70])
def test_every_dimension(knn_device, dim, dtype):
    x, y = torch.randn(200, dim, dtype=dtype), torch.randn(70, dim, dtype=dtype)
    expected = brute_knn(x, y, 200)[1].view(70, -1)
    for k in (5, 30, 60, 100):
        index, distance = knn_table(x.to(knn_device), y.to(knn_device), k)
        assert index.cpu().equal(expected[:, :k])
        torch.testing.assert_close(distance.cpu(), (x[expected[:, :k]] - y[:, None]).norm(dim=-1))


def test_examples_that_end_inside_a_warp(knn_device):
    batch = batch_of([300, 5, 290, 1, 0, 260, 7])
    x = torch.randn(len(batch), 3)
    edges = knn_graph(x.to(knn_device), 6, batch.to(knn_device))
    assert edges.cpu().equal(brute_graph(x, 6, batch))


@cache
def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dim, shape = draw.choice([1, 2, 3, 3, 3, 4, 6, 11]), draw.choice(list(CLOUDS))
    examples = draw.choice([1, 2, 5, 40])
    # In float64 the oracle does not fuse, so it gets coordinates whose sums are exact.
    exact = shape in ("equal", "duplicates") and draw.random() < 0.5

    def cloud():
        sizes = [draw.choice([0, 1, 3, 31, 33, 1200 // examples]) for _ in range(examples)]
        batch = batch_of(sizes)
        if draw.random() < 0.3:
            batch = batch[torch.randperm(len(batch))]
        points = CLOUDS[shape](len(batch), dim)
        return points.double() if exact else points, batch

    (x, batch_x), (y, batch_y) = cloud(), cloud()
    k, loop = draw.choice([1, 2, 7, 16, 20, 40, 70, 300]), draw.random() < 0.5
    expected = brute_knn(x, y, k, batch_x, batch_y), brute_graph(x, k, batch_x, loop)
    return (x, y, batch_x, batch_y), k, loop, *expected


@pytest.mark.parametrize("seed", range(40))
def test_random_ragged_batches(knn_device, seed):
    tensors, k, loop, edges, graph = random_case(seed)
    x, y, batch_x, batch_y = (tensor.to(knn_device) for tensor in tensors)
    assert knn(x, y, k, batch_x, batch_y.int()).cpu().equal(edges)
    assert knn_graph(x, k, batch_x, loop).cpu().equal(graph)

    layouts = {}
    for name, batch in {"x": batch_x, "y": batch_y}.items():
        is_sorted = bool((batch.diff() >= 0).all())
        layouts |= {f"ptr_{name}": batch_to_ptr(batch)} if is_sorted else {f"batch_{name}": batch}
    index, distance = (table.cpu() for table in knn_table(x, y, k, **layouts))
    found = index >= 0
    assert torch.stack([found.nonzero()[:, 0], index[found]]).equal(edges)
    assert distance[~found].isposinf().all() and (found[:, 1:] <= found[:, :-1]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [2, 3, 8, 40])
def test_cosine(knn_device, dim, dtype):
    x = torch.randn(300, dim, dtype=dtype) * 10 ** (torch.rand(300, 1) * 40 - 20)
    x[::17] = 0
    truth = cosine_distances(x, x)
    for k in (7, 200):
        moved = x.to(knn_device)
        index, distance = (table.cpu() for table in knn_table(moved, moved, k, cosine=True))
        close = {"rtol": 0, "atol": 1e-6 if dtype == torch.float32 else 1e-14}
        torch.testing.assert_close(distance.double(), truth.sort().values[:, :k], **close)
        torch.testing.assert_close(distance.double(), truth.gather(1, index), **close)
        assert (index.sort().values.diff() > 0).all()
        assert (index[::17] == torch.arange(k)).all()


def test_cosine_resolves_small_angles(knn_device):
    angle = torch.tensor([3e-6, 1e-6, 2e-6], device=knn_device)
    x = torch.stack([angle.cos(), angle.sin()], 1)
    assert knn(x, x.new_tensor([[1, 0]]), 3, cosine=True)[1].tolist() == [1, 2, 0]


def assert_scipy_distances(x, y, index):
    x, y = x.cpu().double(), y.cpu().double()
    expected = KDTree(x).query(y, index.size(1), workers=-1)[0]
    np.testing.assert_allclose((x[index.cpu()] - y[:, None]).norm(dim=-1), expected, rtol=1e-6)


@pytest.mark.parametrize("shape", ["gauss", "lattice", "outlier", "far_clusters", "line"])
def test_large_clouds(device, shape):
    x = CLOUDS[shape](70_000, 3).to(device)
    assert_scipy_distances(x, x, knn_graph(x, 12, loop=True)[0].view(-1, 12))
    for count in (10, 20_000):
        y = torch.randn(count, 3, device=device)
        assert_scipy_distances(x, y, knn_table(x, y, 3)[0])


def test_a_million_equal_points(device):
    neighbours = knn_graph(torch.ones(1_000_000, 3, device=device), 3)[0].view(-1, 3)
    assert neighbours[:3].tolist() == [[1, 2, 3], [0, 2, 3], [0, 1, 3]]
    assert (neighbours[3:] == torch.arange(3, device=device)).all()


def test_survey_coordinates_in_float64(device):
    x = torch.rand(20_000, 3, dtype=torch.float64) + torch.tensor([6e5, 4e6, 100])
    assert_scipy_distances(x, x, knn_graph(x.to(device), 8, loop=True)[0].view(-1, 8))


def test_tiny_examples_around_a_huge_one(device):
    sizes = [10] * 500 + [200_000] + [10] * 500
    x, batch = torch.rand(sum(sizes), 3), batch_of(sizes)
    edges = knn_graph(x.to(device), 16, batch.to(device), loop=True).cpu()
    first, huge, last = edges.split([50_000, 3_200_000, 50_000], dim=1)
    assert_scipy_distances(x[5000:-5000], x[5000:-5000], huge[0].view(-1, 16) - 5000)
    assert first[:, :5000].equal(brute_graph(x[:500], 16, batch[:500], loop=True))
    assert (last[:, -5000:] - 209_500).equal(brute_graph(x[-500:], 16, batch[-500:], loop=True))


def test_networkx_sees_the_same_graph(device):
    x = torch.rand(60, 2, dtype=torch.float64)
    complete = nx.complete_graph(60)
    for a, b, attributes in complete.edges(data=True):
        attributes["weight"] = float(x[a].dist(x[b]))
    expected = {
        (other, node)
        for node in complete
        for other in sorted(complete[node], key=lambda o: complete[node][o]["weight"])[:4]
    }
    graph = nx.DiGraph(knn_graph(x.to(device), 4).T.tolist())
    assert set(graph.edges) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("size", "dim"), [(40_000, 3), (9000, 4), (5000, 6), (4500, 33)])
def test_devices_agree_bit_for_bit(size, dim, dtype, cosine):
    x = (torch.randint(-20, 20, (size, dim)) * 0.1).to(dtype)
    for k in (16, 70):
        on_gpu = knn_table(x.cuda(), x.cuda(), k, cosine=cosine)
        for theirs, ours in zip(knn_table(x, x, k, cosine=cosine), on_gpu, strict=True):
            assert ours.cpu().equal(theirs)
