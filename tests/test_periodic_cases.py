"""Small periodic systems with known answers, and bad input."""

import pytest
import torch

from pyg_knn import edge_vectors, periodic_knn_graph, periodic_radius_graph

EYE = torch.eye(3)


@pytest.fixture
def atoms(path_device):
    return lambda *rows: torch.tensor(rows, device=path_device).float().view(-1, 3)


def test_across_the_boundary(atoms):
    pos = atoms([0.1, 0, 0], [9.9, 0, 0])
    edge_index, shift = periodic_radius_graph(pos, 0.5, 10 * EYE)
    assert edge_index.tolist() == [[1, 0], [0, 1]] and shift.dtype == torch.float32
    assert edge_vectors(pos, edge_index, shift, 10 * EYE)[:, 0].tolist() == pytest.approx(
        [-0.2, 0.2], abs=1e-5
    )


@pytest.mark.parametrize("scale", [0, 1, torch.nan])
def test_open_axes_ignore_their_vectors(atoms, scale):
    pos = atoms([0, 0, 100], [0, 0, 101])
    edge_index, shift = periodic_radius_graph(pos, 1.5, scale * EYE, False)
    assert edge_index.tolist() == [[1, 0], [0, 1]] and not shift.any()
    assert edge_vectors(pos, edge_index, shift, scale * EYE).tolist() == [[0, 0, 1], [0, 0, -1]]


def test_a_wire_along_another_axis(atoms):
    cell = atoms([0, 3, 0], [0, 0, 0], [0, 0, 0])
    _, shift = periodic_radius_graph(atoms([0, 0, 0]), 3.5, cell, [True, False, False])
    assert shift.tolist() == [[-1, 0, 0], [1, 0, 0]]


def test_empty_space_costs_nothing(atoms):
    pos = atoms([7, 0, 0], [8, 0, 0])
    assert periodic_radius_graph(pos, 1.5, 1e5 * EYE)[0].tolist() == [[1, 0], [0, 1]]
    assert periodic_knn_graph(pos, 2, 1e5 * EYE)[1].tolist() == [
        [0, 0, 0],
        [-1, 0, 0],
        [0, 0, 0],
        [1, 0, 0],
    ]


def test_equally_distant_images_rank_by_shift(atoms):
    _, shift = periodic_knn_graph(atoms([0.3, 0.3, 0.3]), 5, EYE, loop=True)
    assert shift.tolist() == [[0, 0, 0], [-1, 0, 0], [0, -1, 0], [0, 0, -1], [0, 0, 1]]


def test_an_atom_far_out_in_the_vacuum(atoms):
    pos = atoms(*[[0.1 * i, 0, 0] for i in range(10)], [0, 0, 50])
    edge_index, shift = periodic_knn_graph(pos, 4, EYE, [True, False, False])
    assert edge_index[0, -4:].tolist() == [10] * 4 and shift[-4:, 0].tolist() == [-1, 1, -2, 2]


def test_a_radius_for_each_atom(atoms):
    edge_index, _ = periodic_radius_graph(
        atoms([0, 0, 0], [0.5, 0, 0]), torch.tensor([1.01, 0.1]), EYE
    )
    assert edge_index[1].tolist() == [0] * 8


def test_nothing_to_find(atoms):
    for edge_index, shift in (
        periodic_radius_graph(atoms(), 1, EYE),
        periodic_radius_graph(atoms([0, 0, 0]), 0, EYE),
        periodic_radius_graph(atoms([torch.nan, 0, 0]), 2, EYE),
        periodic_radius_graph(atoms([0, 0, 0]), 2, EYE, max_num_neighbors=0),
        periodic_knn_graph(atoms(), 1, EYE),
        periodic_knn_graph(atoms([0, 0, 0]), 0, EYE),
        periodic_knn_graph(atoms([0, 0, 0]), 3, EYE, False),
    ):
        assert edge_index.shape == (2, 0) and shift.shape == (0, 3)


def test_every_layout_of_cells_and_flags(atoms):
    pos, cells = atoms([0, 0, 0], [0, 0, 0]), torch.stack([EYE, 2 * EYE])
    flags = torch.tensor([[True, False, False], [False, False, True]])
    expected = [[-2, 0, 0], [-1, 0, 0], [1, 0, 0], [2, 0, 0], [0, 0, -1], [0, 0, 1]]
    for cell, pbc in [
        (cells, flags),
        (cells.view(6, 3).long(), flags.flatten().int()),
        (cells.double(), flags.tolist()),
    ]:
        assert (
            periodic_radius_graph(pos.half(), 2.5, cell, pbc, ptr=[0, 1, 2])[1].tolist() == expected
        )
    shared = periodic_knn_graph(pos, 1, EYE[None], torch.tensor(True), torch.tensor([10**12, 5]))
    assert shared[0].tolist() == [[0, 1], [0, 1]]


def test_edge_vectors_keep_their_digits_under_autocast(device):
    pos, cell = torch.rand(6, 3, device=device), 1.2345 * EYE.to(device)
    graph = periodic_radius_graph(pos, 1.5, cell)
    with torch.autocast(device, torch.bfloat16):
        vectors = edge_vectors(pos, *graph, cell)
    assert vectors.equal(edge_vectors(pos, *graph, cell))
    assert edge_vectors(pos, graph[0].int()).equal(pos[graph[0][0]] - pos[graph[0][1]])


DEPENDENT = torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]])
BAD = [
    ({"cell": DEPENDENT}, ValueError, "'cell'.*independent"),
    ({"cell": 0 * EYE}, ValueError, "'cell'.*independent"),
    ({"cell": torch.ones(3, 3), "pbc": [True, True, False]}, ValueError, "'cell'.*independent"),
    ({"cell": EYE / 0}, ValueError, "'cell'.*finite"),
    (
        {"cell": torch.stack([DEPENDENT, EYE]), "batch": torch.tensor([1, 0])},
        ValueError,
        "example 0",
    ),
    ({"cell": torch.eye(2)}, ValueError, r"'cell'.*\[2, 2\]"),
    ({"cell": EYE.tolist()}, TypeError, "'cell'"),
    ({"cell": EYE.repeat(2, 1, 1)}, ValueError, "'cell' is for 2"),
    ({"cell": EYE.repeat(2, 1, 1), "batch": torch.tensor([0, 2])}, ValueError, "'cell' is for 2"),
    ({"cell": EYE.repeat(2, 1, 1), "ptr": [0, 1, 1, 2]}, ValueError, "'cell' is for 2"),
    ({"cell": 1e-9 * EYE}, ValueError, "images|cells from the origin"),
    ({"pbc": [True, False]}, ValueError, r"'pbc'.*\[2\]"),
    ({"pbc": "yes"}, TypeError, "'pbc'"),
    ({"pbc": torch.ones(2, 3).bool(), "batch": torch.tensor([0, 2])}, ValueError, "'pbc' is for 2"),
    ({"ptr": torch.tensor([0, 5, 2])}, ValueError, "'ptr'"),
    ({"batch": torch.tensor([-1, 0])}, ValueError, "'batch'"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD)
@pytest.mark.parametrize("search", [periodic_radius_graph, periodic_knn_graph])
def test_bad_input(atoms, search, arguments, error, message):
    pos = atoms([0, 0, 0], [0.5, 0, 0])
    moved = {
        name: value.to(pos.device) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    with pytest.raises(error, match=message):
        search(pos, 1, **{"cell": EYE} | moved)


def test_limits(atoms):
    for r in (-1, torch.tensor([torch.nan])):
        with pytest.raises(ValueError, match="'r' must not be negative"):
            periodic_radius_graph(atoms([0, 0, 0]), r, EYE)
    for r in (60, 1e30, torch.inf):
        with pytest.raises(ValueError, match=r"'r'.*1,048,576 images"):
            periodic_radius_graph(atoms([0, 0, 0]), r, EYE)
    with pytest.raises(ValueError, match=r"'k'.*1,048,576 images"):
        periodic_knn_graph(atoms([0, 0, 0]), 10**9, EYE)
    with pytest.raises(ValueError, match=r"row 1 of 'pos'.*4,194,304 cells"):
        periodic_radius_graph(atoms([0, 0, 0], [1e7, 0, 0]), 1, EYE)
    with pytest.raises(ValueError, match="'pos' must have 1, 2 or 3"):
        periodic_radius_graph(torch.rand(2, 4), 1, torch.eye(4))
    with pytest.raises(torch.OutOfMemoryError, match="or more edges"):
        periodic_radius_graph(atoms(*torch.rand(5000, 3).tolist()), 45, EYE)


def test_bad_edge_vectors():
    pos, edge_index, shift = torch.rand(2, 3), torch.tensor([[0], [1]]), torch.ones(1, 3)
    for arguments, name in [
        ((edge_index[0],), "edge_index"),
        ((edge_index, shift), "cell"),
        ((edge_index, shift[:, :2], EYE), "shift"),
        ((edge_index.repeat(1, 2), shift, EYE), "shift"),
        ((edge_index, shift, EYE.repeat(2, 1, 1)), "batch"),
    ]:
        with pytest.raises(ValueError, match=f"'{name}'"):
            edge_vectors(pos, *arguments)
    with pytest.raises(IndexError):
        edge_vectors(pos, edge_index + 1)
