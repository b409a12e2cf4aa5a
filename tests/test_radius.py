"""The radius searches on every path, against independent oracles."""

import random
from functools import cache

import networkx as nx
import pytest
import torch
from oracles import CLOUDS, batch_of, brute_radius, brute_radius_graph
from scipy.spatial import KDTree

from pyg_knn import batch_to_ptr, radius, radius_graph, radius_table

CAPS = [(None, "first"), (7, "first"), (7, "nearest")]


@cache
def hard_case(shape):
    torch.manual_seed(0)
    x = CLOUDS[shape](700, 3)
    return x, [brute_radius_graph(x, 0.3, cap=cap, keep=keep) for cap, keep in CAPS]


@pytest.mark.parametrize("shape", CLOUDS)
def test_hard_clouds(path_device, shape):
    x, answers = hard_case(shape)
    for (cap, keep), expected in zip(CAPS, answers, strict=True):
        edges = radius_graph(x.to(path_device), 0.3, max_num_neighbors=cap, keep=keep)
        assert edges.cpu().equal(expected)


@pytest.mark.parametrize(
    "cap", [1, 7, 8, 32, 33, 64, 95, 96, 128, 129, 255, 256, 512, 513, 1100, None]
)
def test_every_list_size(path_device, cap):
    x, y = CLOUDS["lattice"](2500, 2), CLOUDS["lattice"](45, 2) * 7
    r = torch.linspace(0, 7, len(y))
    for keep in ("first", "nearest"):
        edges = radius(x.to(path_device), y.to(path_device), r, max_num_neighbors=cap, keep=keep)
        assert edges.cpu().equal(brute_radius(x, y, r, cap=cap, keep=keep))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 5, 8, 9, 17, 70])
def test_every_dimension(path_device, dim, dtype):
    x, y = torch.randn(200, dim, dtype=dtype), torch.randn(70, dim, dtype=dtype)
    r = float(torch.cdist(y, x).quantile(0.2)) * 1.001
    for cap, keep in [(50, "first"), (30, "nearest"), (300, "first")]:
        index, distance = radius_table(x.to(path_device), y.to(path_device), r, cap, keep=keep)
        index, distance, found = index.cpu(), distance.cpu(), index.cpu() >= 0
        expected = brute_radius(x, y, r, cap=cap, keep=keep)
        assert found.equal(torch.arange(cap) < expected[0].bincount(minlength=70)[:, None])
        assert index[found].equal(expected[1]) and (index[~found] == -1).all()
        true = (x[index] - y[:, None]).norm(dim=2).where(found, torch.inf)
        torch.testing.assert_close(distance, true)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [[1500], [4200, 1, 0, 700, 33, 900], [7] * 500], ids=len)
def test_wide_examples_of_many_tiles(device, sizes, dtype):
    x, batch = torch.randint(3, (sum(sizes), 10)).to(dtype), batch_of(sizes)
    for r, cap, keep in [(2.1, None, "first"), (4, 9, "first"), (3, 9, "nearest")]:
        found = radius_graph(x.to(device), r, batch, max_num_neighbors=cap, keep=keep)
        members = (batch == batch[-1]).nonzero()[:, 0]
        expected = brute_radius_graph(x[members], r, cap=cap, keep=keep) + members[0]
        assert found[:, found[1] >= int(members[0])].cpu().equal(expected)
        assert found.cpu().equal(radius_graph(x, r, batch, max_num_neighbors=cap, keep=keep))


@pytest.mark.cuda
def test_a_wide_cloud_that_takes_several_rounds():
    x = torch.randint(4, (90_000, 9), device="cuda").float()
    edges, some = radius_graph(x, 1.5, loop=True), torch.arange(0, len(x), 997, device="cuda")
    found = edges[:, torch.isin(edges[1], some)].cpu()
    assert torch.stack([found[1] // 997, found[0]]).equal(brute_radius(x, x[some], 1.5))


@cache
def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dim, shape = draw.choice([1, 2, 3, 3, 3, 4, 6, 11]), draw.choice(list(CLOUDS))
    examples, shuffled = draw.choice([1, 2, 5, 40]), draw.random() < 0.3

    def cloud():
        batch = batch_of([draw.choice([0, 1, 3, 31, 33, 800 // examples]) for _ in range(examples)])
        return CLOUDS[shape](len(batch), dim), batch[
            torch.randperm(len(batch))
        ] if shuffled else batch

    (x, batch_x), (y, batch_y) = cloud(), cloud()
    r = draw.choice([0.1, 0.2, 1, 2, torch.inf])
    radii = r * torch.randint(1, 3, (len(y),)) if draw.random() < 0.4 else r
    cap, keep = draw.choice([None, 1, 5, 40, 150]), draw.choice(["first", "nearest"])
    loop = draw.random() < 0.5
    answers = (
        brute_radius(x, y, radii, batch_x, batch_y, cap, keep),
        brute_radius_graph(y, radii, batch_y, loop, cap, keep),
    )
    return (x, y, batch_x, batch_y), shuffled, radii, cap, keep, loop, answers


@pytest.mark.parametrize("seed", range(40))
def test_random_searches(path_device, seed):
    tensors, shuffled, r, cap, keep, loop, (between, graph) = random_case(seed)
    x, y, batch_x, batch_y = (tensor.to(path_device) for tensor in tensors)
    assert radius(x, y, r, batch_x, batch_y, cap, keep=keep).cpu().equal(between)
    flipped = radius_graph(y, r, batch_y, loop, cap, "target_to_source", keep=keep)
    assert flipped.cpu().flip(0).equal(graph)
    if cap is not None:
        layout = {"batch_x": batch_x, "batch_y": batch_y}
        if not shuffled:
            layout = {"ptr_x": batch_to_ptr(batch_x), "ptr_y": batch_to_ptr(batch_y)}
        index, distance = radius_table(x, y, r, cap, keep=keep, **layout)
        found = index >= 0
        assert torch.stack([found.nonzero()[:, 0], index[found]]).cpu().equal(between)
        assert distance[~found].isinf().all()


def test_networkx_agrees(path_device):
    x, graph = torch.rand(400, 3, dtype=torch.float64), nx.Graph()
    graph.add_nodes_from((i, {"pos": point}) for i, point in enumerate(x.tolist()))
    pairs = nx.geometric_edges(graph, 0.2)
    expected = sorted([*pairs, *((b, a) for a, b in pairs)])
    edges = radius_graph(x.to(path_device), 0.2, flow="target_to_source")
    assert list(map(tuple, edges.T.tolist())) == expected


@pytest.mark.parametrize("sizes", [[70_000], [20] * 1000, [30_000, 0, 5, 9000]])
def test_scipy_agrees_on_large_inputs(device, sizes):
    x, batch = torch.randn(sum(sizes), 3, dtype=torch.float64), batch_of(sizes)
    r = 0.15 if len(sizes) < 10 else 1.5
    apart = torch.column_stack([x, 10 * batch]).numpy()
    pairs = torch.from_numpy(KDTree(apart).query_pairs(r, output_type="ndarray"))
    codes = torch.cat([pairs[:, 0] * len(x) + pairs[:, 1], pairs[:, 1] * len(x) + pairs[:, 0]])
    neighbour, centre = radius_graph(x.to(device), r, batch.to(device)).cpu()
    assert (centre * len(x) + neighbour).equal(codes.sort().values)


def test_a_cap_prunes_an_endless_radius(device):
    x = torch.rand(200_000, 3, device=device)
    index = radius_graph(x, torch.inf, loop=True, max_num_neighbors=2)[0]
    assert index.equal(torch.arange(2, device=device).repeat(len(x)))


@pytest.mark.parametrize("size", [3000, 200_000])
def test_wide_rows_whose_trail_is_kept_or_too_long(size):
    x, y = torch.rand(size, 9), torch.rand(32, 9)
    assert radius(x, y, 1.1).equal(brute_radius(x, y, 1.1))
