"""Random calls on hostile input, each on a random path, against the brute-force answers.

PYG_KNN_CASES=100000 is the long mode. A failure names the seed of its case.
"""

import math
import os
import random
from unittest.mock import patch

import pytest
import torch
from oracles import (
    CLOUDS,
    brute_graph,
    brute_knn,
    brute_periodic,
    brute_radius,
    brute_radius_graph,
    serial_fps_batch,
)
from reductions import assert_near, draw_index, first_places, ptr_of, reduced

import pyg_knn
from pyg_knn import backends
from pyg_knn.ops import search

CASES, PER_TEST = int(os.environ.get("PYG_KNN_CASES", 600)), 100
SIZES = [0, 1, 2, 5, 31, 32, 33, 64, 100, 257, 700]
DIMS = [1, 2, 3, 3, 3, 4, 5, 8, 9, 16, 17, 33, 70]
FLOATS = [torch.float32] * 4 + [torch.float64, torch.float16, torch.bfloat16]


def points(pick, size, dim, dtype):
    x = CLOUDS[pick(sorted(CLOUDS))](size + 1, dim)[:size]
    if dtype == torch.float64:  # on a grid where its sums are exact, as the oracle does not fuse
        x = torch.where(x.isfinite(), (x.clamp(-4096, 4096) * 1024).round() / 1024, x)
    return x.to(dtype)


def clouds(pick, device):
    """The points and queries for pyg_knn, then as the oracles take them, and their batches."""
    dim, dtype, examples = pick(DIMS), pick(FLOATS), pick([1, 1, 2, 7, 40])
    sizes = SIZES if dim < 9 else SIZES[:-1]
    pair = [points(pick, pick(sizes), dim, dtype) for _ in range(2)]
    batches = [(torch.rand(len(x)) ** pick([1, 4]) * examples).long() for x in pair]
    batches = [pick([batch, batch.sort().values]) for batch in batches]
    given = [pick([x, x.T.contiguous().T]).to(device) for x in pair]
    return given, [x.to(torch.promote_types(dtype, torch.float32)) for x in pair], batches


def assert_table(index, edges):
    assert torch.stack([(index >= 0).nonzero()[:, 0], index[index >= 0]]).cpu().equal(edges)


def knn(pick, device):
    given, plain, batches = clouds(pick, device)
    k, p = pick([0, 1, 1, 2, 3, 8, 16, 17, 33, 65, 300]), pick([2, 2, 2, 2, 1, math.inf, 0])
    if pick([False, True]):
        loop = pick([False, True])
        found = pyg_knn.knn_graph(given[0], k, batches[0], loop, p=p)
        assert found.cpu().equal(brute_graph(plain[0], k, batches[0], loop, p))
        return
    expected = brute_knn(*plain, k, *batches, p=p)
    assert pyg_knn.knn(*given, k, *batches, p=p).cpu().equal(expected)
    assert_table(pyg_knn.knn_table(*given, k, *batches, p=p)[0], expected)


def radius(pick, device):
    given, plain, batches = clouds(pick, device)
    is_graph, dim = pick([False, True]), plain[0].size(1)
    r = pick([0, 0.1, 0.2, 1, dim**0.5, 1.4 * dim**0.5, 1e5, math.inf])
    r = pick([r, r, torch.rand(len(plain[not is_graph])) * min(2 * r, 1e9)])
    cap, keep, loop = pick([None, None, 0, 1, 5, 40]), pick(["first", "nearest"]), pick([0, 1])
    if is_graph:
        found = pyg_knn.radius_graph(given[0], r, batches[0], loop, cap, keep=keep)
        assert found.cpu().equal(brute_radius_graph(plain[0], r, batches[0], loop, cap, keep))
        return
    expected = brute_radius(*plain, r, *batches, cap, keep)
    assert pyg_knn.radius(*given, r, *batches, cap, keep=keep).cpu().equal(expected)
    if cap is not None:
        index, distance = pyg_knn.radius_table(*given, r, cap, *batches, keep=keep)
        assert_table(index, expected)
        lengths = (plain[1][expected[0]].double() - plain[0][expected[1]]).norm(dim=1)
        fits = (lengths > 1e-15) & (lengths < 1e15)
        assert distance[index >= 0].cpu()[fits].double().allclose(lengths[fits], 1e-5, 0)


def fps(pick, device):
    given, plain, batches = clouds(pick, device)
    ratio = pick([0, 0.01, 0.1, 0.3 if len(plain[0]) > 100 else 1])
    found = pyg_knn.fps(given[0], batches[0], ratio, random_start=False)
    assert found.cpu().equal(serial_fps_batch(plain[0], batches[0], ratio))


def periodic(pick, device):
    dim = pick([1, 2, 3, 3])
    kind = pick(["gauss", "equal", "lattice", "duplicates", "line", "non_finite"])
    pos, pbc = (
        CLOUDS[kind](pick([1, 2, 9, 40]), dim),
        [pick([True, True, False]) for _ in range(dim)],
    )
    cell = (torch.eye(dim) + pick([0, 0.2]) * torch.rand(dim, dim)) * pick([0.5, 1, 3])
    r, loop = pick([0.1, 0.5, 1]), pick([False, True])
    edges, shift = pyg_knn.periodic_radius_graph(pos.to(device), r, cell, pbc, loop=loop)
    assert (
        torch.cat([edges.T, shift.long()], 1)
        .cpu()
        .equal(brute_periodic(pos, cell, pbc, r, None, loop))
    )


def topk(pick, device):
    length, largest = pick([*SIZES[1:], 5000]), pick([False, True])
    values = points(pick, length, pick([1, 3, 40]), pick(FLOATS)).T
    k = min(length, pick([1, 2, 20, 300, 5000]))
    found = pyg_knn.topk(values.to(device), k, largest=largest)[1]
    assert found.cpu().equal(values.sort(descending=largest, stable=True).indices[:, :k])


def cdist(pick, device):
    dim, p = pick(DIMS), pick([2, 2, 1, math.inf, 3])
    x, y = (points(pick, pick(SIZES[:-1]), dim, torch.float64).nan_to_num(0, 9, -9) for _ in "xy")
    found = pyg_knn.cdist(x.float().to(device), y.float().to(device), p)
    assert found.cpu().double().allclose((x[:, None] - y).norm(p, dim=2), 2e-5, 0)


def scatter(pick, device):
    rows, groups = pick([*SIZES, 5000]), pick([1, 3, 100, 3000])
    spread, order = pick(["even", "skewed", "one", "gaps"]), pick(["sorted", "random", "rolled"])
    index, reduce = draw_index(rows, groups, spread, order), pick(["sum", "mean", "min", "max"])
    src = torch.randint(-4, 5, (rows, pick(DIMS))).to(pick([*FLOATS, torch.int64]))
    src = src.float() if reduce == "mean" and not src.is_floating_point() else src
    expected, given = reduced(src, index, 0, groups, reduce), (src.to(device), index.to(device))
    found = getattr(pyg_knn, f"scatter_{reduce}")(*given, 0, dim_size=groups)
    if reduce in ("min", "max"):
        found, arg = found
        assert arg.cpu().equal(first_places(src, index, 0, expected))
    assert_near(found, expected)
    if order == "sorted":
        assert_near(pyg_knn.segment_csr(given[0], ptr_of(given[1], groups), None, reduce), expected)


KINDS = [knn, knn, knn, radius, radius, fps, periodic, topk, cdist, scatter]


@pytest.mark.parametrize("first", range(0, CASES, PER_TEST))
def test_random_cases(device, first):
    kernels = [backends.load_cpu(name) for name in backends.instruction_sets()]
    for seed in range(first, min(first + PER_TEST, CASES)):
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        name, shared = pick(["any", "scan", "tree", "screen", "stored"]), pick([False, True])
        path = (name == "tree", shared, name == "screen", name == "stored")
        path = None if name == "any" else path
        with (
            patch.object(search, "forced_path", path),
            patch.object(backends, "cpu", pick(kernels)),
        ):
            try:
                KINDS[seed % len(KINDS)](pick, device)
            except Exception as error:
                raise AssertionError(f"seed {seed}, on the path {path}") from error
