"""Small radius searches with known answers, and bad input."""

import pytest
import torch
from oracles import brute_radius_graph

from pyg_knn import radius, radius_graph, radius_table

NAN, INF = torch.nan, torch.inf


@pytest.fixture
def line(path_device):
    return lambda *values: torch.tensor(values, device=path_device).float().view(-1, 1)


def test_an_unsorted_batch_keeps_examples_apart(line):
    assert radius_graph(line(0, 1, 10, 11), 2, torch.tensor([0, 1, 0, 1])).shape == (2, 0)


def test_the_point_itself_does_not_use_up_the_cap(line):
    edges = radius_graph(line(0, 1, 2, 3), 10, max_num_neighbors=1)
    assert edges.tolist() == [[1, 0, 0, 0], [0, 1, 2, 3]]


def test_keep(line):
    x, y = line(3, 2, 0.1), line(0)
    assert radius(x, y, 5, max_num_neighbors=1).tolist() == [[0], [0]]
    assert radius(x, y, 5, max_num_neighbors=1, keep="nearest").tolist() == [[0], [2]]
    assert radius(x, y, 5, max_num_neighbors=2**70, keep="nearest")[1].tolist() == [0, 1, 2]


def test_non_finite_points_have_no_edges(line):
    assert radius(line(NAN, *range(1, 12)), line(9), 0.5).tolist() == [[0], [9]]
    assert radius_graph(line(INF, 0, INF, 1), INF, loop=True)[0].tolist() == [1, 3, 1, 3]
    assert radius_table(line(0), line(NAN), INF, 1)[0].tolist() == [[-1]]


def test_there_is_no_cap_by_default(line):
    assert radius_graph(line(*[0] * 100), 1).size(1) == 9900


def test_the_test_is_strict(line):
    assert radius(line(0, 2, 1.9999), line(0), 2)[1].tolist() == [0, 2]
    assert radius_graph(line(0, 0), 0, loop=True).shape == (2, 0)
    assert radius_graph(line(0, 0, 1), 1e-30).tolist() == [[1, 0], [0, 1]]
    assert radius_graph(line(-3e38, 3e38), INF).size(1) == 2
    assert radius_graph(line(-3e38, 3e38), 1e30).size(1) == 0


def test_a_radius_for_each_query(line):
    x = line(0, 1, 3)
    assert radius_graph(x, torch.tensor([0, 2, 4])).tolist() == [[0, 0, 1], [1, 2, 2]]
    assert radius_graph(x, torch.tensor(1.5, requires_grad=True)).size(1) == 2


def test_nothing_to_find(line):
    none, some = line(), line(0, 1)
    for edges in (
        radius_graph(none, 1),
        radius(none, some, 1),
        radius(some, none, 1),
        radius_graph(some, 5, max_num_neighbors=0),
    ):
        assert edges.shape == (2, 0) and edges.dtype == torch.int64
    index, distance = radius_table(none, some, 1, 3)
    assert index.tolist() == [[-1] * 3] * 2 and distance.isinf().all()
    assert radius_table(some, some, 1, 0)[0].shape == (2, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int32])
def test_types_and_strides(path_device, dtype):
    wide = torch.randint(200, (60, 4)).to(path_device, dtype)
    assert radius_graph(wide[:, ::2], 90).cpu().equal(brute_radius_graph(wide[:, ::2].float(), 90))
    assert radius_graph(wide[:, 1], 9).cpu().equal(brute_radius_graph(wide[:, 1:2].float(), 9))


BAD = [
    ({"r": -1}, ValueError, "'r'.*-1"),
    ({"r": NAN}, ValueError, "'r'.*nan"),
    ({"r": "1"}, TypeError, "'r'"),
    ({"r": torch.tensor([1.0, -2, 1])}, ValueError, "'r'.*-2"),
    ({"r": torch.tensor([1.0, NAN, 1])}, ValueError, "'r'.*nan"),
    ({"r": torch.ones(2)}, ValueError, r"'r'.*\[2\]"),
    ({"max_num_neighbors": -1}, ValueError, "'max_num_neighbors'.*-1"),
    ({"max_num_neighbors": 1.5}, TypeError, "'max_num_neighbors'"),
    ({"keep": "last"}, ValueError, "'keep'.*last"),
    ({"flow": "up"}, ValueError, "'flow'"),
    ({"batch": torch.tensor([0, 0])}, ValueError, "'batch'"),
    ({"batch": torch.tensor([0, 0, -1])}, ValueError, "'batch'.*-1"),
    ({"batch": torch.tensor([0, 0, 1]), "batch_size": 1}, ValueError, "'batch_size'"),
    ({"ptr": [0, 2, 1, 3]}, ValueError, "'ptr'"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD)
def test_bad_input(line, arguments, error, message):
    with pytest.raises(error, match=message):
        radius_graph(line(0, 1, 2), **{"r": 1} | arguments)


def test_bad_pairs_and_tables(line):
    with pytest.raises(ValueError, match="'y' has 3"):
        radius(line(0, 1).view(1, 2), line(0, 1, 2).view(1, 3), 1)
    with pytest.raises(TypeError, match="'max_num_neighbors'"):
        radius_table(line(0), line(0), 1, None)
