"""RadiusGraph and the periodic transforms. What they share with KNNGraph is tested with that."""

import ase
import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list
from collation import assert_commutes_with_collation
from oracles import brute_periodic, brute_radius_graph
from torch_geometric.data import Batch, Data, HeteroData

from pyg_knn.transforms import PeriodicKNNGraph, PeriodicRadiusGraph, RadiusGraph

PERIODIC = [PeriodicRadiusGraph(1.3, distance="length"), PeriodicKNNGraph(7, distance="length")]
FLAGS = [[True, True, True], [False, False, False], [True, False, True]]


def crystal(size, pbc):
    cell = (torch.eye(3) + 0.3 * torch.rand(3, 3)) * any(pbc)
    old = {"edge_index": torch.zeros(2, 5).long(), "edge_shift": torch.ones(5, 3)}
    return Data(pos=3 * torch.randn(size, 3), cell=cell, pbc=torch.tensor(pbc), **old)


def rows_of(data):
    return torch.cat([data.edge_index, data.edge_shift.T.long()]).T.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loop": True, "flow": "target_to_source", "distance": "edge_attr"},
        {"max_num_neighbors": 3, "keep": "nearest"},
    ],
)
def test_radius_graph(device, options):
    old = {"edge_index": torch.zeros(2, 4).long(), "edge_attr": torch.rand(4)}
    examples = [Data(pos=torch.rand(size, 3), **old) for size in (90, 0, 1, 30, 0)]
    first = assert_commutes_with_collation(RadiusGraph(0.6, **options), examples, device)[0]
    cap, keep = options.get("max_num_neighbors"), options.get("keep", "first")
    expected = brute_radius_graph(first.pos, 0.6, None, "loop" in options, cap, keep)
    assert first.edge_index.equal(expected.flip(0) if "flow" in options else expected)
    if "distance" in options:
        torch.testing.assert_close(first.edge_attr, first.pos[expected].diff(dim=0)[0].norm(dim=1))
    else:
        assert "edge_attr" not in first


LAYOUTS = {
    "plain": lambda cell, pbc: (cell, pbc),
    "leading one": lambda cell, pbc: (cell[None], pbc[None]),
    "arrays": lambda cell, pbc: (cell.numpy(), pbc.numpy()),
    "array and list": lambda cell, pbc: (cell[None].numpy(), pbc.tolist()),
}


@pytest.mark.parametrize("transform", PERIODIC, ids=["radius", "knn"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_periodic_batches(device, transform, layout):
    # Three examples, three axes and three atoms invite confusion.
    examples = [crystal(size, pbc) for size, pbc in zip((3, 12, 1), FLAGS, strict=True)]
    k = getattr(transform, "k", None)
    expected = [
        brute_periodic(e.pos, e.cell, e.pbc.tolist(), 30 if k else 1.3, k) for e in examples[1:]
    ]
    for example in examples:
        example.cell, example.pbc = LAYOUTS[layout](example.cell, example.pbc)
    results = assert_commutes_with_collation(transform, examples, device)
    for result, rows in zip(results[1:], expected, strict=True):
        assert rows_of(result) == rows.tolist()


@pytest.mark.parametrize("flag", [bool, torch.tensor, lambda value: torch.tensor([value])])
@pytest.mark.parametrize("count", [2, 3])
def test_one_flag_for_each_example(device, flag, count):
    examples = [
        Data(pos=torch.zeros(1, 3), cell=torch.eye(3), pbc=flag(i != 1)) for i in range(count)
    ]
    batch = PeriodicRadiusGraph(1.1)(Batch.from_data_list(examples).to(device))
    assert [batch[i].num_edges for i in range(count)] == [6, 0, 6][:count]
    assert [PeriodicRadiusGraph(1.1)(e).num_edges for e in examples] == [6, 0, 6][:count]


def test_a_structure_as_ase_gives_it():
    atoms = ase.Atoms("C4", np.random.default_rng(0).normal(size=(4, 3)), cell=[2, 3, 4], pbc=True)
    pos = torch.tensor(atoms.positions, requires_grad=True)
    data = PeriodicRadiusGraph(3.5, distance="length")(
        Data(pos=pos, cell=atoms.cell, pbc=atoms.pbc)
    )
    lengths = np.sort(neighbor_list("d", atoms, 3.5))
    np.testing.assert_allclose(data.length.detach().sort().values, lengths)
    assert data.length.requires_grad and not data.edge_shift.requires_grad


@pytest.mark.parametrize("transform", [*PERIODIC, RadiusGraph(2)], ids=["periodic", "knn", "plain"])
def test_node_types_share_the_cell(device, transform):
    examples = [HeteroData() for _ in range(3)]
    for size, data in enumerate(examples):
        data["atom"].pos, data["site"].pos = torch.rand(size + 2, 3), torch.rand(2, 3)
        data.cell = torch.eye(3) * (1 + size / 4)
    last = assert_commutes_with_collation(transform, examples, device)[-1]
    alone = transform(Data(pos=last["site"].pos, cell=last.cell))
    assert last["site", "near", "site"].edge_index.equal(alone.edge_index)


def test_a_plain_graph_drops_the_shifts():
    assert "edge_shift" not in RadiusGraph(1)(crystal(5, FLAGS[0]))


def test_bad_arguments():
    for arguments in ({"r": -1}, {"keep": "all"}, {"max_num_neighbors": -1}, {"distance": "cell"}):
        with pytest.raises(ValueError, match=f"'{next(iter(arguments))}'"):
            PeriodicRadiusGraph(**{"r": 1} | arguments)
    with pytest.raises(ValueError, match="'cell' is missing"):
        PeriodicKNNGraph(1)(Data(pos=torch.rand(2, 3)))
