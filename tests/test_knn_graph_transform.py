import copy

import pytest
import torch
from collation import assert_commutes_with_collation, assert_same
from oracles import brute_graph, cosine_distances
from torch_geometric.data import Batch, Data, HeteroData

from pyg_knn.transforms import KNNGraph


@pytest.fixture
def old_graph(path_device):
    return Data(
        pos=torch.tensor([[0.0], [1], [3]]),
        edge_index=torch.tensor([[0, 1, 2], [2, 2, 0]]),
        edge_attr=torch.rand(3, 2),
        edge_weight=torch.rand(3),
        y=torch.tensor([7, 8, 9]),
    ).to(path_device)


def test_the_old_graph_goes_and_the_input_stays(old_graph):
    before = copy.deepcopy(old_graph)
    result = KNNGraph(1)(old_graph)
    assert result.edge_index.tolist() == [[1, 0, 1], [0, 1, 2]]
    assert set(result.keys()) == {"pos", "edge_index", "y"}
    assert_same(old_graph, before)


def test_force_undirected(old_graph):
    result = KNNGraph(1, force_undirected=True)(old_graph)
    assert result.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    assert result.y.tolist() == [7, 8, 9]


def test_missing_points(path_device):
    with pytest.raises(ValueError, match="'pos'"):
        KNNGraph(1)(Data(x=torch.rand(3, 2, device=path_device)))
    with pytest.raises(ValueError, match="'pos'"):
        KNNGraph(1)(HeteroData(a={"x": torch.rand(3, 2, device=path_device)}))


def test_bad_arguments():
    for arguments in ({"k": -1}, {"flow": "up"}, {"distance": "pos"}):
        with pytest.raises(ValueError, match=f"'{next(iter(arguments))}'"):
            KNNGraph(**arguments)
    with pytest.raises(ValueError, match=r"'pos'.*\[2, 2, 2\]"):
        KNNGraph()(Data(pos=torch.rand(2, 2, 2)))
    with pytest.raises(TypeError, match="'data'"):
        KNNGraph()(torch.rand(3, 2))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("edges", [1, 3, 5])
def test_only_per_edge_attributes_go(edges, batched):
    data = Data(
        pos=torch.rand(5, 3),
        edge_index=torch.randint(5, (2, edges)),
        edge_colour=torch.rand(edges),
        bond=torch.rand(edges, 2),
        charge=torch.rand(5),
        energy=torch.rand(1),
        cell=torch.eye(3),
        face=torch.randint(5, (3, edges)),
        edge_label_index=torch.randint(5, (2, edges)),
        edge_label=torch.rand(edges),
        name="ring",
    )
    if batched:
        data = Batch.from_data_list([data, data], follow_batch=["edge_colour"])
    # `bond` is ambiguous where it fits the example or its nodes as well, and is then kept.
    gone = {key for key in data.keys() if "colour" in key} | ({"bond"} if edges == 3 else set())  # noqa: SIM118
    assert set(data.keys()) - set(KNNGraph(2)(data).keys()) == gone


@pytest.mark.parametrize("cosine", [False, True])
def test_attr_and_distance(device, cosine):
    x = torch.randn(30, 12, device=device, requires_grad=True)
    result = KNNGraph(4, loop=True, cosine=cosine, attr="x", distance="edge_weight")(Data(x=x))
    truth = cosine_distances(x, x) if cosine else torch.cdist(x.double(), x.double()).cpu()
    expected = truth.sort().values[:, :4].flatten().float()
    torch.testing.assert_close(result.edge_weight.cpu(), expected)
    assert torch.autograd.grad(result.edge_weight.sum(), x)[0].isfinite().all()


def examples(sizes, bad_point=False):
    clouds = [torch.rand(size, 3) for size in sizes]
    if bad_point:
        clouds[0][1] = torch.nan
    return [
        Data(pos=pos, y=torch.rand(1), edge_index=torch.zeros(2, 4).long(), edge_attr=torch.rand(4))
        for pos in clouds
    ]


OPTIONS = [
    {},
    {"loop": True, "distance": "edge_attr"},
    {"flow": "target_to_source"},
    {"force_undirected": True, "distance": "length"},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("bad_point", [False, True])
@pytest.mark.parametrize("sizes", [[9, 9], [20, 0, 1, 3, 50, 0]])
def test_a_batch_equals_its_collated_examples(device, sizes, bad_point, options):
    assert_commutes_with_collation(KNNGraph(5, **options), examples(sizes, bad_point), device)


def test_examples_stay_apart_without_a_ptr():
    x, batch = torch.rand(10, 2), torch.arange(10) % 2
    assert KNNGraph(2)(Data(pos=x, batch=batch)).edge_index.equal(brute_graph(x, 2, batch))
    collated = Batch.from_data_list([Data(code=x[:5]), Data(code=x[5:])])
    assert KNNGraph(2, attr="code")(collated).edge_index.equal(brute_graph(x, 2, batch.sort()[0]))


@pytest.mark.parametrize("known", ["pos", "label"])
def test_points_set_after_collation(device, known):
    old = torch.zeros(2, 1).long()
    data = [Data(num_nodes=n, edge_index=old, **{known: torch.rand(n, 2)}) for n in (4, 7)]
    batch = Batch.from_data_list(data).to(device)
    batch.code = torch.rand(11, 5, device=device)
    second = KNNGraph(2, attr="code")(batch)[1]
    assert second.edge_index.cpu().equal(brute_graph(batch.code[4:], 2))


def hetero(size):
    data = HeteroData()
    data["atom"].pos, data["site"].pos = torch.rand(size, 3), torch.rand(3, 2)
    data["word"].x = torch.rand(2, 4)
    for kind in [("atom", "in", "site"), ("atom", "near", "atom")]:
        data[kind].edge_index, data[kind].order = torch.randint(3, (2, 6)), torch.rand(6)
    return data


@pytest.mark.parametrize("options", OPTIONS)
def test_hetero_data_and_its_batches(device, options):
    transform, data = KNNGraph(4, **options), [hetero(9), hetero(4), hetero(6)]
    expected = assert_commutes_with_collation(transform, data, device)
    for kind in ("atom", "site"):
        alone = transform(Data(pos=data[0][kind].pos))
        del alone.pos
        assert_same(expected[0][kind, "near", kind], alone)
    assert_same(expected[0]["in"], data[0]["in"])
    assert len(expected[0].edge_types) == 3 and len(data[0].edge_types) == 2
