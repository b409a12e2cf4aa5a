"""The functions as torch operators: gradients, compilation, export and their schemas."""

import pytest
import torch
from oracles import batch_of, brute_graph, brute_radius_graph, serial_fps

import pyg_knn
from pyg_knn import knn_graph, knn_table


@pytest.mark.parametrize("cosine", [False, True])
def test_table_derivatives(device, cosine):
    x = torch.randn(7, 3, dtype=torch.float64, device=device, requires_grad=True)
    y = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)

    def distances(x, y):
        index, distance = knn_table(x, y, 3, cosine=cosine, ptr_x=[0, 2, 7], ptr_y=[0, 1, 4])
        return distance[index >= 0]

    assert torch.autograd.gradcheck(distances, (x, y))
    assert torch.autograd.gradgradcheck(distances, (x, y), nondet_tol=1e-12)


@pytest.mark.parametrize("cosine", [False, True])
def test_derivatives_stay_finite(device, cosine):
    rows = [[0.0, 0], [1, 2], [1, 2], [3, 1], [torch.nan, 0], [torch.inf, 1]]
    x = torch.tensor(rows, device=device, requires_grad=True)
    distance = knn_table(x, x, 8, cosine=cosine)[1]
    (first,) = torch.autograd.grad(distance, x, torch.ones_like(distance), create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    for gradient in (first, second):
        assert gradient.isfinite().all() and gradient[:4].any() and not gradient[4:].any()


def test_radius_table_derivatives(device):
    x, y = (torch.rand(n, 3, dtype=torch.float64, device=device).requires_grad_() for n in (9, 4))

    def distances(x, y):
        index, distance = pyg_knn.radius_table(x, y, 0.6, 4)
        assert (index < 0).any() and (index >= 0).any()
        return distance[index >= 0]

    assert torch.autograd.gradcheck(distances, (x, y))
    assert torch.autograd.gradgradcheck(distances, (x, y), nondet_tol=1e-12)


def test_gradient_of_half_and_flat_points(device):
    x = torch.tensor([0, 3], dtype=torch.float16, device=device, requires_grad=True)
    knn_table(x, torch.tensor([1], device=device), 2)[1].sum().backward()
    assert x.grad.tolist() == [-1, 1] and x.grad.dtype == torch.float16


def operator_samples(device):
    x, y = (torch.randn(n, 3, device=device, requires_grad=True) for n in (12, 5))
    batch_x, batch_y = batch_of([2, 10]).to(device), batch_of([1, 4]).to(device)
    ptr = torch.tensor([0, 2, 12], device=device)
    system = (x.detach(), torch.eye(3, device=device), True, None, batch_x, None, 2, False, True)
    return {
        "knn": (x, y, batch_x, batch_y, None, None, 3, False, 2),
        "knn_graph": (x, 3, None, ptr, None, False, True, True),
        "knn_table": (x, y, None, batch_y, ptr, None, 2, True, None),
        "nearest": (x, y, batch_x, batch_y),
        "radius": (x, y, batch_x, batch_y, None, None, 3, 2.0, None, True, 2),
        "radius_graph": (x, None, ptr, False, True, None, 0.0, torch.rand(12) + 1, False, None),
        "radius_table": (x, x, None, None, ptr, ptr, 2, torch.inf, None, False, None),
        "periodic_radius_graph": (*system, None, 1.5, None, False),
        "periodic_knn_graph": (*system, 4),
        "fps": (x, batch_x, None, None, 0.5, None, None, torch.tensor([7], device=device)),
        "voxel_grid": (x, batch_x, torch.tensor([0.5]), None, None),
        "batch_to_ptr": (batch_x, None),
        "ptr_to_batch": (ptr,),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*pyg_knn.__all__} - {"edge_vectors", "grid_cluster"}))
def test_opcheck(device, name):
    results = torch.library.opcheck(
        getattr(torch.ops.pyg_knn, name), operator_samples(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}


class Neighbours(torch.nn.Module):
    def forward(self, x, batch):
        ptr = pyg_knn.batch_to_ptr(batch, 2)
        source, target = knn_graph(x, 3, batch)
        return (
            torch.zeros_like(x).index_add(0, target, x[source]),
            knn_table(x, x + 1, 2, ptr_x=ptr, ptr_y=ptr)[1],
            pyg_knn.knn(x, x, 2, batch, pyg_knn.ptr_to_batch(pyg_knn.batch_to_ptr(batch))),
            pyg_knn.nearest(x, x[:4]),
        )


class Geometry(torch.nn.Module):
    def forward(self, x, batch):
        cell = torch.eye(3, device=x.device).repeat(2, 1, 1) * 2
        graph = pyg_knn.periodic_radius_graph(x, 1.0, cell, [True, False, True], batch)
        return (
            pyg_knn.edge_vectors(x, *graph, cell, batch).square(),
            pyg_knn.radius_table(x, x + 1, torch.inf, 2, batch, batch, keep="nearest")[1],
            *pyg_knn.periodic_knn_graph(x, 3, cell, batch=batch),
            pyg_knn.radius(x, x[:4], x[:4, 0].abs()),
            pyg_knn.radius_graph(x, 0.9, batch, max_num_neighbors=3),
            x[pyg_knn.fps(x, batch, 0.4, random_start=False)],
            pyg_knn.fps(x, batch, 1.0).sort().values,
            pyg_knn.voxel_grid(x, 0.5, batch),
            pyg_knn.grid_cluster(x, [0.5, 1, 2], start=-9),
        )


MODELS = pytest.mark.parametrize("model", [Neighbours(), Geometry()], ids=["knn", "geometry"])


def sample(size, device):
    return torch.randn(size, 3, device=device), batch_of([5, size - 5]).to(device)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@MODELS
def test_compile_once_for_all_sizes(device, backend, model):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for size, stance in [(20, "default"), (33, "fail_on_recompile")]:
        x, batch = sample(size, device)
        with torch.compiler.set_stance(stance):
            results = [module(x.requires_grad_(), batch) for module in (compiled, model)]
        torch.testing.assert_close(*results)
        gradients = [torch.autograd.grad(r[0].sum() + r[1].sum(), x) for r in results]
        torch.testing.assert_close(*gradients)


@pytest.mark.slow
@MODELS
def test_export(device, model):
    size = {0: torch.export.Dim("size", min=8)}
    program = torch.export.export(model, sample(20, device), dynamic_shapes=(size, size))
    inputs = sample(31, device)
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


def test_modes_change_nothing(device):
    x, inputs = torch.randn(300, 20, device=device), sample(20, device)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode(), torch.device("meta"):
        edges, others = knn_graph(x, 5, ptr=[0, 300]), Geometry()(*inputs)
    assert edges.cpu().equal(brute_graph(x, 5))
    torch.testing.assert_close(others, Geometry()(*inputs))


def test_flushing_denormals_changes_nothing():
    x = torch.randint(4, (200, 2)) * 1e-21
    expected = [brute_graph(x, 20), brute_radius_graph(x, 1.5e-21), serial_fps(x, 100)]
    torch.set_flush_denormal(True)
    try:
        found = [
            knn_graph(x, 20),
            pyg_knn.radius_graph(x, 1.5e-21),
            pyg_knn.fps(x, random_start=False),
        ]
    finally:
        torch.set_flush_denormal(False)
    assert all(map(torch.equal, found, expected))
