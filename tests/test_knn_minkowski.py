"""kNN for Minkowski orders other than 2."""

from functools import cache

import numpy as np
import pytest
import torch
from oracles import CLOUDS, batch_of, brute_graph
from scipy.spatial import distance

from pyg_knn import cdist, knn, knn_graph, knn_table


@cache
def case(shape, dim, p):
    torch.manual_seed(0)
    x, batch = CLOUDS[shape](500, dim), batch_of([420, 3, 77])
    return x, batch, {k: brute_graph(x, k, batch, p=p) for k in (6, 70)}


@pytest.mark.parametrize("p", [0, 1, torch.inf])
@pytest.mark.parametrize("dim", [3, 19])
@pytest.mark.parametrize("shape", ["gauss", "lattice", "non_finite", "overflow"])
def test_exact_orders(path_device, shape, dim, p):
    x, batch, graphs = case(shape, dim, p)
    for k, expected in graphs.items():
        assert knn_graph(x.to(path_device), k, batch.to(path_device), p=p).cpu().equal(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("p", [0.5, 1, 1.5, 3, 7, torch.inf])
@pytest.mark.parametrize("dim", [2, 12])
def test_scipy_agrees(path_device, dim, p, dtype):
    x, y = torch.randn(400, dim, dtype=dtype), torch.randn(50, dim, dtype=dtype)
    truth = distance.cdist(y, x, "minkowski", p=p)
    index, found = (
        t.cpu().numpy() for t in knn_table(x.to(path_device), y.to(path_device), 9, p=p)
    )
    close = 1e-5 if dtype == torch.float32 else 1e-13
    np.testing.assert_allclose(found, np.sort(truth)[:, :9], close)
    np.testing.assert_allclose(found, np.take_along_axis(truth, index, 1), close)


@pytest.mark.parametrize("p", [0, 1, 2, torch.inf])
def test_the_distances_are_those_of_cdist(device, p):
    x = torch.randint(-9, 9, (300, 21), device=device) * 0.1
    index, found = knn_table(x, x, 8, p=p)
    assert found.equal(cdist(x, x, p).gather(1, index))


def test_the_order_matters(device):
    x, y = torch.tensor([[2.0, 2], [3, 0]], device=device), torch.zeros(1, 2, device=device)
    assert [int(knn(x, y, 1, p=p)[1]) for p in (0, 1, 2, torch.inf)] == [1, 1, 0, 0]
