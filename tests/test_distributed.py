"""One to four processes against the single-process graph and the float64 reference."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from oracles import brute_graph, brute_radius_graph
from ranks import Ranks

import pyg_knn
from pyg_knn import distributed
from pyg_knn.distributed import ring, shard

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory.mktemp("gloo") / "store", "gloo")
    yield ranks
    ranks.close()


def graph(group, name, x, reach, loop=False, device="cpu", chunk=None):
    """Returns the edges, and the bytes of each message that this rank sent."""
    x, reach = (torch.from_numpy(a).to(device) if type(a) is np.ndarray else a for a in (x, reach))
    limits = dict.fromkeys(shard.CHUNK_VALUES, chunk) if chunk else {}
    with (
        patch.dict(shard.CHUNK_VALUES, limits),
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
    ):
        edges = getattr(distributed, name)(x, reach, loop, group)
    assert edges.device == x.device and edges.dtype == torch.int64
    return edges.cpu().numpy(), [call.args[1].nbytes for call in exchange.call_args_list]


def joined(ranks, name, x, sizes, reach, *rest):
    """The ranks' edges side by side, and their messages."""
    is_tensor = torch.is_tensor(reach)
    reaches = [r.numpy() for r in reach.split(sizes)] if is_tensor else [reach] * len(sizes)
    parts = zip(x.split(sizes), reaches, strict=True)
    results = ranks.run(graph, [(name, part.numpy(), own, *rest) for part, own in parts])
    assert not any(isinstance(result, Exception) for result in results), results
    start = 0
    for size, (edges, _) in zip(sizes, results, strict=True):
        assert ((start <= edges[1]) & (edges[1] < start + size)).all()
        start += size
    edges, messages = zip(*results, strict=True)
    return torch.from_numpy(np.concatenate(edges, 1)), messages


def cloud(kind, size, dim):
    x = torch.rand(size, dim)
    if kind == "lattice":
        return (x * 4).floor() / 4
    if kind == "equal":
        return torch.ones(size, dim)
    if kind == "broken" and dim:
        x[::5, 0], x[1::7, -1] = torch.nan, torch.inf
    if kind == "far":
        x[::9] *= 1e12
    if kind == "close":  # the sums differ where their roots do not
        x = 1 + (x * 16).floor() * 2**-23
        x[::2] -= 1
    return x


KINDS = ["uniform", "lattice", "equal", "broken", "far", "close"]


@pytest.mark.parametrize("sizes", [[90], [40, 50], [30, 0, 60], [1, 2, 80, 7]], ids=str)
@pytest.mark.parametrize("loop", [False, True])
def test_a_lattice_against_brute_force(ranks, device, sizes, loop):
    x = cloud("lattice", 90, 3)
    edges = joined(ranks, "knn_graph", x, sizes, 5, loop, device)[0]
    assert torch.equal(edges, brute_graph(x, 5, loop=loop))
    edges = joined(ranks, "radius_graph", x, sizes, 0.5, loop, device)[0]
    assert torch.equal(edges, brute_radius_graph(x, 0.5, loop=loop))


@pytest.mark.parametrize("seed", range(36))
def test_random_shards_equal_one_process(ranks, device, seed):
    torch.manual_seed(seed)
    pick = np.random.default_rng(seed).choice
    sizes = pick([0, 1, 3, 40, 300], pick([2, 3, 4])).tolist()
    x = cloud(KINDS[seed % 6], sum(sizes), int(pick([0, 1, 2, 3, 3, 20])))
    x = x.to([torch.float32, torch.float64][seed // 6 % 2])
    if seed // 12 == 1 and x.size(1):
        x = x[x[:, 0].argsort()]
    k, loop, chunk = int(pick([0, 1, 4, 20, 1000])), bool(pick(2)), pick([None, 4000])
    edges = joined(ranks, "knn_graph", x, sizes, k, loop, device, chunk and chunk * (1 + k // 40))[
        0
    ]
    assert torch.equal(edges, pyg_knn.knn_graph(x, k, loop=loop))
    for r in (float(pick([0, 0.25, 1.5, np.inf])), torch.rand(len(x))):
        edges = joined(ranks, "radius_graph", x, sizes, r, loop, device, chunk)[0]
        assert torch.equal(edges, pyg_knn.radius_graph(x, r, loop=loop))


def test_sums_whose_roots_are_equal_keep_their_order(ranks, device):
    x = torch.tensor([[0.0, 0], [4096, 1.5], [4096, 0]])
    assert x[1].norm() == x[2].norm()
    assert joined(ranks, "knn_graph", x, [1, 1, 1], 1, False, device)[0][0, 0] == 2


def test_shards_of_different_types(ranks, device):
    parts = [np.array([0, 3], np.int32), np.zeros((0, 7)), np.array([[1.25]], np.float16)]
    results = ranks.run(graph, [("knn_graph", part, 1, False, device) for part in parts])
    assert [edges.tolist() for edges, _ in results] == [[[2, 2], [0, 1]], [[], []], [[0], [2]]]


@pytest.mark.parametrize(("name", "reach"), [("knn_graph", 8), ("radius_graph", 0.05)])
def test_only_what_reaches_a_shard_is_sent(ranks, name, reach):
    x, sizes = torch.rand(4000, 2), [1000] * 4
    apart = x + torch.arange(4).repeat_interleave(1000)[:, None] * 2
    assert not any(joined(ranks, name, apart, sizes, reach)[1])
    slabs = joined(ranks, name, x[x[:, 0].argsort()], sizes, reach)[1]
    mixed = joined(ranks, name, x, sizes, reach)[1]
    assert 0 < 5 * sum(map(sum, slabs)) < sum(map(sum, mixed))
    in_chunks = joined(ranks, name, x, sizes, reach, False, "cpu", 2000)[1]
    assert max(map(max, in_chunks)) <= 4 * 2000 < max(map(max, mixed))


POINTS = np.zeros((3, 2), np.float32)


@pytest.mark.parametrize(
    ("name", "x", "reach", "kind", "words"),
    [
        ("knn_graph", POINTS, -1, ValueError, "'k' must not be negative"),
        ("knn_graph", POINTS, 1.5, TypeError, "'k' takes integers"),
        ("knn_graph", POINTS, 3, ValueError, "'k' is 2 on rank 0, but 3 on rank 1"),
        ("knn_graph", None, 2, TypeError, "'x' must be a tensor"),
        ("knn_graph", POINTS[None], 2, ValueError, "'x' must have shape"),
        ("knn_graph", POINTS.T, 2, ValueError, "coordinates of 'x' is 2 on rank 0, but 3"),
        ("radius_graph", POINTS > 0, 2, TypeError, "'x' must hold floats or integers"),
        ("radius_graph", POINTS, np.nan, ValueError, "'r' must not be negative or NaN"),
        ("radius_graph", POINTS, np.ones(3), ValueError, "'r' is 2.0 on rank 0, but a tensor"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(ranks, device, name, x, reach, kind, words):
    good = (name, POINTS, 2, False, device)
    for error in ranks.run(graph, [good, (name, x, reach, False, device), good]):
        assert type(error) is kind and words in str(error)
    assert [edges.shape[0] for edges, _ in ranks.run(graph, [good] * 3)] == [2] * 3


def test_so_do_bad_radii_and_different_functions(ranks):
    jobs = [("radius_graph", POINTS, np.ones(3)), ("radius_graph", POINTS, -np.ones(3))]
    assert ["got -1.0" in str(error) for error in ranks.run(graph, jobs)] == [True] * 2
    errors = ranks.run(graph, [("knn_graph", POINTS, 1), ("radius_graph", POINTS, 1)])
    assert all(type(error) is ValueError and "function" in str(error) for error in errors)


def graph_without_memory(group, place):
    if place is None:
        return graph(group, "knn_graph", POINTS, 4)
    with patch(f"pyg_knn.distributed.knn.{place}", side_effect=torch.OutOfMemoryError("full")):
        return graph(group, "knn_graph", POINTS, 4)


@pytest.mark.parametrize("place", ["knn_sums", "_answer", "topk", "_edges"])
def test_no_rank_waits_for_one_that_ran_out_of_memory(ranks, place):
    errors = ranks.run(graph_without_memory, [(None,), (None,), (place,)])
    assert [type(error) for error in errors] == [torch.OutOfMemoryError] * 3
    assert str(errors[0]) == "on rank 2, full"


def test_a_process_outside_the_group_is_told(ranks):
    member, outsider = ranks.run(graph, [("knn_graph", POINTS, 1)] * 2, count=1)
    assert member[0].shape == (2, 3) and "'group' does not hold" in str(outsider)


def around(group, device):
    values = torch.arange(5.0, device=device)
    with ring.Ring(group, values) as alone:
        return alone.wire.type, alone.shift(0, values).tolist()


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl(tmp_path, backend):
    """NCCL takes one process for each GPU."""
    size = min(torch.cuda.device_count(), 4)
    ranks, x = Ranks(size, tmp_path / "store", backend), cloud("lattice", 120, 3)
    for device in ("cuda", "cpu"):
        edges = joined(ranks, "knn_graph", x, [120 // size] * size, 5, False, device)[0]
        assert torch.equal(edges, brute_graph(x, 5))
        wire = "cuda" if backend == "nccl" else device
        assert ranks.run(around, [(device,)] * size) == [(wire, [0, 1, 2, 3, 4])] * size
    ranks.close()
