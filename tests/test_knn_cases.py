"""Small inputs on which neighbour searches are known to go wrong, on every path."""

import pytest
import torch

from pyg_knn import knn, knn_graph, knn_table, nearest

NAN, INF = torch.nan, torch.inf


@pytest.fixture
def line(knn_device):
    return lambda *at, dtype=torch.float32: torch.tensor(at, dtype=dtype, device=knn_device)[
        :, None
    ]


@pytest.fixture
def tensor(knn_device):
    return lambda values: torch.tensor(values, device=knn_device)


def test_edge_order(line):
    edges = knn_graph(line(0, 1, 3), 1)
    assert edges.tolist() == [[1, 0, 1], [0, 1, 2]]
    assert type(edges) is torch.Tensor and edges.dtype == torch.int64 and edges.is_contiguous()
    assert knn_graph(line(0, 1, 3), 1, flow="target_to_source").tolist() == [[0, 1, 2], [1, 0, 1]]


def test_duplicates_never_give_an_extra_neighbour(line):
    assert knn_graph(line(0, 0, 0, 0), 1).tolist() == [[1, 0, 0, 0], [0, 1, 2, 3]]


def test_a_loop_comes_first_among_duplicates(line):
    assert knn_graph(line(0, 0, 0), 2, loop=True)[0].tolist() == [0, 1, 1, 0, 2, 0]
    assert knn_graph(line(0, 0, 0), 1, loop=True)[0].tolist() == [0, 1, 2]


def test_no_distance_stands_in_for_infinity(line):
    assert knn(line(0, 2e5), line(0), 2).tolist() == [[0, 0], [0, 1]]
    assert knn(line(3e38, 0), line(-3e38), 2).size(1) == 2


def test_ties_go_to_the_lowest_index(line):
    assert knn(line(*range(12)), line(5.5), 1).tolist() == [[0], [5]]


def test_column_slice(tensor):
    p = tensor([[0.0, 50], [1, 90], [10, 51], [11, 91]])
    assert knn_graph(p[:, :1], 1)[0].tolist() == [1, 0, 3, 2]
    assert knn_graph(p[:, 0], 1)[0].tolist() == [1, 0, 3, 2]


def test_examples_without_queries_or_points(line, tensor):
    x, batch = line(0, 1, 5, 6), tensor([0, 0, 1, 1])
    assert knn(x, line(0), 1, batch, tensor([0])).tolist() == [[0], [0]]
    assert knn(x, line(0, 0), 1, batch, tensor([1, 7])).tolist() == [[0], [2]]
    assert knn(x, line(9, 9), 1, ptr_x=[0, 2, 4], ptr_y=[0, 1, 1, 2]).tolist() == [[0], [1]]
    assert knn(x, line(9), 1, batch).tolist() == [[0], [1]]


def test_unsorted_and_sparse_batch(line, tensor):
    edges = knn_graph(line(0, 1, 10, 11), 1, tensor([10**15, 1, 10**15, 1]))
    assert edges.tolist() == [[2, 3, 0, 1], [0, 1, 2, 3]]


def test_empty_results(line, knn_device):
    none = torch.empty(0, 3, device=knn_device)
    some = torch.ones(2, 3, device=knn_device)
    assert knn_graph(none, 1).shape == (2, 0)
    assert knn_graph(none, 1, none[:, 0].long()).shape == (2, 0)
    assert knn_graph(none, 1, ptr=[0]).shape == (2, 0)
    assert knn_graph(line(0, 1), 0).shape == knn_graph(line(0, 1), 0, loop=True).shape == (2, 0)
    assert knn_graph(line(0), 3).shape == (2, 0)
    assert knn(none, some, 1).shape == knn(some, none, 1).shape == (2, 0)
    assert knn_table(none, some, 1)[0].tolist() == [[-1], [-1]]
    assert knn_table(some, none, 3)[1].shape == (0, 3)
    assert knn_table(some, some, 0)[1].shape == (2, 0)
    assert nearest(none, some).shape == (0,)


def test_points_without_coordinates_are_all_equal(knn_device):
    assert knn_graph(torch.empty(3, 0, device=knn_device), 1)[0].tolist() == [1, 0, 0]


def test_k_past_the_size(line):
    assert knn_graph(line(0, 1, 3), 10**30)[0].tolist() == [1, 2, 0, 2, 1, 0]
    index, distance = knn_table(line(0, 3), line(2), 4)
    assert index.tolist() == [[1, 0, -1, -1]] and distance.tolist() == [[1, 2, INF, INF]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(line, dtype):
    x, y = line(0, 400, 300, dtype=dtype), line(0, dtype=dtype)
    assert knn(x, y, 3).tolist() == [[0, 0, 0], [0, 2, 1]]
    assert knn_table(x, y, 3)[1].dtype == torch.float32


@pytest.mark.parametrize(
    ("dtype", "far", "near", "query"),
    [
        (torch.uint8, 16, 3, 0),
        (torch.int8, -128, 0, 127),
        (torch.int16, 256, 3, 0),
        (torch.int32, 50000, 3, 0),
        (torch.int32, 2**30 + 2, 2**30 + 1, 2**30),
        (torch.int64, 2**50 + 2, 2**50 + 1, 2**50),
    ],
)
def test_integers_do_not_wrap(line, dtype, far, near, query):
    assert knn(line(far, near, dtype=dtype), line(query, dtype=dtype), 1).tolist() == [[0], [1]]


def test_mixed_types_take_the_wider(line):
    assert knn(line(0, 1), line(0.5 + 1e-12, dtype=torch.float64), 1).tolist() == [[0], [1]]


def test_cosine(tensor):
    assert knn(tensor([[1, 0], [0, 1]]), tensor([[0, 5]]), 1, cosine=True).tolist() == [[0], [1]]


def test_a_zero_vector_is_at_cosine_distance_one(tensor):
    x = tensor([[-1.0, 0], [0, 0], [1e-30, 0], [0, 0], [NAN, 0], [1e30, 1e30]])
    index, distance = knn_table(x, tensor([[2.0, 0], [0, 0]]), 6, cosine=True)
    assert index.tolist() == [[2, 5, 1, 3, 0, -1], [0, 1, 2, 3, 5, -1]]
    assert distance[0].tolist() == [0, pytest.approx(1 - 0.5**0.5), 1, 1, 2, INF]
    assert distance[1].tolist() == [1, 1, 1, 1, 1, INF]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_non_finite_point_has_no_edges(line, bad):
    x = line(0, bad, 1, bad)
    assert knn_graph(x, 3).tolist() == [[2, 0], [0, 2]]
    assert knn_graph(x, 3, loop=True).tolist() == [[0, 2, 2, 0], [0, 0, 2, 2]]
    assert knn_graph(line(bad, bad), 1).shape == (2, 0)
    assert knn_table(x, x, 1)[0].tolist() == [[0], [-1], [2], [-1]]


def test_nearest(line, tensor):
    x, y = line(0, 9, 4), line(10, 1, 5)
    assert nearest(x, y).tolist() == [1, 0, 2]
    assert nearest(x, y, tensor([1, 0, 1]), tensor([1, 0, 0])).tolist() == [0, 2, 0]
    with pytest.raises(ValueError, match="point 1 of 'x'"):
        nearest(x, y, tensor([0, 1, 2]), tensor([0, 2, 2]))
    with pytest.raises(ValueError, match="point 2 of 'x'"):
        nearest(line(0, 1, NAN), y)
    with pytest.raises(ValueError, match="point 0 of 'x'"):
        nearest(x, y[:0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": -1}, ValueError, "'k'.*-1"),
        ({"k": 1.5}, TypeError, "'k'.*1.5"),
        ({"k": torch.tensor(1.5)}, TypeError, "'k'.*1.5"),
        ({"x": torch.eye(4).to_sparse()}, TypeError, "'x'.*sparse"),
        ({"k": True}, TypeError, "'k'.*True"),
        ({"x": [[0.0]]}, TypeError, "'x'.*list"),
        ({"x": torch.zeros(4, 2, 2)}, ValueError, r"'x'.*\[4, 2, 2\]"),
        ({"x": torch.zeros(4, dtype=torch.complex64)}, TypeError, "'x'.*complex64"),
        ({"flow": "up"}, ValueError, "'flow'.*up"),
        ({"p": -1}, ValueError, "'p'.*-1"),
        ({"p": float("nan")}, ValueError, "'p'.*nan"),
        ({"p": "2"}, TypeError, "'p'.*2"),
        ({"p": 1, "cosine": True}, ValueError, "'p'.*cosine.*1"),
        ({"batch": torch.tensor([0, 0, 1])}, ValueError, "'batch' has 3.*4"),
        ({"batch": torch.zeros(4)}, TypeError, "'batch'.*float32"),
        ({"batch": torch.zeros(4, 1).long()}, ValueError, r"'batch'.*\[4, 1\]"),
        ({"batch": torch.tensor([-2, 0, 0, 0])}, ValueError, "'batch'.*-2"),
        ({"batch": torch.tensor([0, 0, 1, 2]), "batch_size": 2}, ValueError, "'batch_size' is 2"),
        ({"batch": torch.tensor([2, 0, 1, 0]), "batch_size": 2}, ValueError, "'batch_size' is 2"),
        ({"batch": torch.zeros(4).long(), "ptr": [0, 4]}, ValueError, "'batch' or 'ptr'"),
        ({"ptr": [0, 2, 4], "batch_size": 1}, ValueError, "'batch_size' is 1"),
        ({"ptr": [0, 3, 2, 4]}, ValueError, "'ptr'.*3, then 2"),
        ({"ptr": torch.tensor([0, 3, 2, 4])}, ValueError, "'ptr'.*3, then 2"),
        ({"ptr": torch.tensor([0, 2**40, 4])}, ValueError, "'ptr' must not decrease"),
        ({"ptr": torch.tensor([1, 4])}, ValueError, "'ptr'.*start"),
        ({"ptr": torch.tensor([0, 5])}, ValueError, "'ptr'.*4.*5"),
        ({"ptr": [0, 1.5, 4]}, TypeError, "'ptr'.*1.5"),
        ({"ptr": []}, ValueError, "'ptr'.*start"),
    ],
)
def test_bad_graph_arguments(knn_device, arguments, error, message):
    arguments = {"x": torch.rand(4, 2), "k": 1} | arguments
    moved = {name: v.to(knn_device) if torch.is_tensor(v) else v for name, v in arguments.items()}
    with pytest.raises(error, match=message):
        knn_graph(**moved)


@pytest.mark.parametrize("search", [knn, knn_table])
def test_bad_pairs(knn_device, tensor, search):
    x = torch.rand(4, 2, device=knn_device)
    with pytest.raises(ValueError, match="'x' has 2 coordinates, but 'y' has 3"):
        search(x, x.new_ones(4, 3), 1)
    with pytest.raises(ValueError, match="'k'"):
        search(x, x, -1)
    with pytest.raises(ValueError, match="'batch_y' has 1"):
        search(x, x, 1, tensor([0, 0, 0, 0]), tensor([0]))
    with pytest.raises(ValueError, match="'batch_size' is 1, but 'batch_x' holds 1"):
        search(x, x[:1], 1, tensor([0, 0, 1, 1]), tensor([0]), batch_size=1)
    with pytest.raises(ValueError, match="'ptr_y' must not decrease"):
        search(x, x, 1, ptr_x=[0, 4], ptr_y=[0, 3, 2, 4])
