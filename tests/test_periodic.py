"""The periodic graphs on every path, against ASE and brute force."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.neighborlist import neighbor_list
from oracles import CLOUDS, batch_of, brute_periodic
from scipy.spatial import KDTree

from pyg_knn import edge_vectors, knn_graph, periodic_knn_graph, periodic_radius_graph, radius_graph


def as_rows(edge_index, shift):
    return torch.column_stack([edge_index.T, shift.long()]).cpu()


def by_index(rows):
    """In order of centre, neighbour and shift."""
    return rows[np.lexsort(rows[:, [1, 0, *range(2, rows.size(1))]].numpy().T[::-1])]


@cache
def ase_case():
    draw = np.random.default_rng(0)
    systems = [bulk("Cu"), bulk("Si") * (2, 1, 3), bulk("Mg"), molecule("C6H6")]
    systems += [fcc111("Pt", (2, 2, 3)), fcc111("Al", (1, 1, 4), vacuum=5)]
    for size, pbc in [(7, True), (150, True), (12, [False, True, False])]:
        cell = (np.eye(3) + draw.uniform(-0.4, 0.4, (3, 3))) * 2.3 * size ** (1 / 3)
        systems.append(Atoms(positions=draw.uniform(-2, 3, (size, 3)) @ cell, cell=cell, pbc=pbc))
    rows, first = [], 0
    for atoms in systems:
        centre, neighbour, shift = neighbor_list("ijS", atoms, 5.0)
        rows.append(np.column_stack([neighbour + first, centre + first, shift]))
        first += len(atoms)
    return (
        torch.from_numpy(np.concatenate([atoms.positions for atoms in systems])),
        torch.from_numpy(np.stack([atoms.cell.array for atoms in systems])),
        torch.from_numpy(np.stack([atoms.pbc for atoms in systems])),
        batch_of([len(atoms) for atoms in systems]),
        by_index(torch.from_numpy(np.concatenate(rows))),
    )


def test_ase_agrees_on_crystals_slabs_and_molecules_in_one_batch(path_device):
    *tensors, expected = ase_case()
    pos, cell, pbc, batch = (tensor.to(path_device) for tensor in tensors)
    edge_index, shift = periodic_radius_graph(pos, 5, cell, pbc, batch)
    assert as_rows(edge_index, shift).equal(expected)
    assert edge_vectors(pos, edge_index, shift, cell, batch).norm(dim=1).max() < 5


@cache
def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dim, examples = draw.choice([1, 2, 3, 3, 3]), draw.choice([1, 2, 6])
    dtype = draw.choice([torch.float32, torch.float64])
    batch = batch_of([draw.choice([0, 1, 2, 9, 70 // examples]) for _ in range(examples)])
    if draw.random() < 0.3:
        batch = batch[torch.randperm(len(batch))]
    cell = torch.eye(dim) * (1 + 2 * torch.rand(examples, 1, dim)) + 0.3 * torch.rand(
        examples, dim, dim
    )
    pos = torch.randn(len(batch), dim) * draw.choice([1, 1, 300])
    pbc = torch.rand(examples, dim) < 0.8
    pos = pos.where(pbc[batch].all(1, keepdim=True), pos.remainder(2))
    if draw.random() < 0.5:  # ties everywhere, and sums that are exact in float64 too
        pos, cell = (2 * pos).round() / 2, (4 * cell).round() / 4
    if draw.random() < 0.3:
        pos[torch.rand(len(pos)) < 0.2, 0] = draw.choice([torch.nan, torch.inf])
    pos, cell = pos.to(dtype), cell.to(dtype)
    r, k, loop = draw.choice([0.5, 1, 2.5]), draw.choice([1, 4, 11]), draw.random() < 0.4

    def answer(r, k, loop):
        parts = []
        for example in range(examples):
            members = (batch == example).nonzero()[:, 0]
            rows = brute_periodic(
                pos[members], cell[example], pbc[example].tolist(), r(example), k, loop
            )
            parts.append(torch.column_stack([members[rows[:, :2]], rows[:, 2:]]))
        rows = torch.cat(parts)
        return rows[rows[:, 1].argsort(stable=True)]

    within, nearest = answer(lambda _: r, None, loop), by_index(answer(lambda _: r, k, False))
    knn = answer(lambda example: 7 if pbc[example].sum() == 3 else 24, k, loop)
    return (pos, cell, pbc, batch), r, k, loop, within, nearest, knn


@pytest.mark.parametrize("seed", range(30))
def test_random_searches(path_device, seed):
    tensors, r, k, loop, within, nearest, knn = random_case(seed)
    pos, *system = (tensor.to(path_device) for tensor in tensors)
    assert as_rows(*periodic_radius_graph(pos, r, *system, loop)).equal(within)
    ranks = torch.arange(len(within)) - torch.searchsorted(*[within[:, 1].contiguous()] * 2)
    edge_index, shift = periodic_radius_graph(pos, r, *system, loop, k, "target_to_source")
    assert as_rows(edge_index.flip(0), -shift).equal(within[ranks < k])
    capped = periodic_radius_graph(pos, r, *system, max_num_neighbors=k, keep="nearest")
    assert as_rows(*capped).equal(nearest)
    assert as_rows(*periodic_knn_graph(pos, k, *system, loop)).equal(knn)
    edge_index, shift = periodic_knn_graph(pos, k, *system, loop, "target_to_source")
    assert as_rows(edge_index.flip(0), -shift).equal(knn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 777])
def test_symmetric_with_the_cutoff_on_a_shell(path_device, dtype, offset):
    cell = torch.tensor([[0.5, 0, 0], [0.1, 0.5, 0], [0, 0, 0.5]], dtype=dtype)
    pos = (
        CLOUDS["lattice"](125, 3).to(dtype)
        + offset * torch.randint(-1, 2, (125, 3)).to(dtype) @ cell
    )
    rows = as_rows(*periodic_radius_graph(pos.to(path_device), 0.2, cell))
    assert by_index(torch.column_stack([rows[:, [1, 0]], -rows[:, 2:]])).equal(rows)
    assert 26 * 125 <= len(rows) <= 32 * 125
    if dtype == torch.float32:
        assert rows.equal(brute_periodic(pos, cell, [True] * 3, 0.2))


@pytest.mark.parametrize("shape", ["lattice", "far_clusters", "non_finite", "duplicates"])
def test_hard_clouds_without_periodic_axes_give_the_plain_graphs(path_device, shape):
    pos, cell = CLOUDS[shape](300, 3).to(path_device), torch.full((3, 3), torch.nan)
    assert periodic_radius_graph(pos, 0.3, cell, False)[0].equal(radius_graph(pos, 0.3))
    assert periodic_knn_graph(pos, 5, cell, False, loop=True)[0].equal(knn_graph(pos, 5, loop=True))


def test_long_rows_of_a_thin_cell(path_device):
    pos, cell = torch.rand(3, 3), torch.tensor([[0.3, 0, 0], [0.2, 0.4, 0], [0.1, 0, 2]])
    for r in (1.5, 2.7, 4):
        rows = as_rows(*periodic_radius_graph(pos.to(path_device), r, cell))
        assert rows.equal(brute_periodic(pos, cell, [True] * 3, r))


def test_scipy_agrees_on_a_large_box(device):
    pos, cell = torch.rand(70_000, 3, dtype=torch.float64), torch.eye(3, dtype=torch.float64)
    tree = KDTree(pos.numpy(), boxsize=1)
    pairs = torch.from_numpy(tree.query_pairs(0.06, output_type="ndarray"))
    edge_index, shift = (
        result.cpu() for result in periodic_radius_graph(pos.to(device), 0.06, cell)
    )
    source, target = edge_index
    assert len(source) == 2 * len(pairs) and shift.equal((pos[target] - pos[source]).round())
    assert edge_index.T.flip(1)[target < source].equal(
        pairs[(pairs[:, 0] * len(pos) + pairs[:, 1]).argsort()]
    )
    nearest = torch.from_numpy(tree.query(pos.numpy(), 13)[1][:, 1:])
    assert periodic_knn_graph(pos.to(device), 12, cell)[0][0].cpu().equal(nearest.flatten())


def test_forces_and_stress_have_second_derivatives(device):
    pos = torch.rand(5, 3, dtype=torch.float64, device=device, requires_grad=True)
    cell = (torch.eye(3) + 0.2 * torch.rand(2, 3, 3)).to(pos).requires_grad_()
    batch = batch_of([2, 3]).to(device)
    edge_index, shift = periodic_radius_graph(pos, 1.1, cell, batch=batch)
    assert not shift.requires_grad and shift.any()

    def energy(pos, cell):
        return edge_vectors(pos, edge_index, shift, cell, batch).norm(dim=1).neg().exp().sum()

    source, target = edge_index
    expected = pos[source] - pos[target] + (shift[:, None] @ cell[batch[source]])[:, 0]
    torch.testing.assert_close(edge_vectors(pos, edge_index, shift, cell, batch), expected)
    assert torch.autograd.gradcheck(energy, (pos, cell), nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(energy, (pos, cell), nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(
        lambda pos, cell: energy(pos, cell[0]), (pos, cell), nondet_tol=1e-10
    )
