"""The functions as torch operators: gradients, compilation, export and their schemas."""

import pytest
import torch
from oracles import batch_of, brute_graph, brute_radius_graph, serial_fps
from torch_geometric.nn import MLP, SAGEConv

import pyg_knn
from pyg_knn import knn_graph, knn_table, nn
from pyg_knn.ops.reduce import (
    ARG_MAX,
    ARG_MIN,
    COUNT,
    MAX,
    MEAN,
    MIN,
    PEAK,
    PRODUCT,
    SUM,
    TOTAL,
    VARIANCE,
)
from pyg_knn.ops.spread import ADD

METRICS = [{"cosine": True}, *({"p": p} for p in (2, 0.5, 1, 3, torch.inf))]


@pytest.mark.parametrize("metric", METRICS, ids=str)
def test_table_derivatives(device, metric):
    x = torch.randn(7, 3, dtype=torch.float64, device=device, requires_grad=True)
    y = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)

    def distances(x, y):
        index, distance = knn_table(x, y, 3, ptr_x=[0, 2, 7], ptr_y=[0, 1, 4], **metric)
        return distance[index >= 0]

    assert torch.autograd.gradcheck(distances, (x, y))
    assert torch.autograd.gradgradcheck(distances, (x, y), nondet_tol=1e-12)


@pytest.mark.parametrize("metric", [{}, {"cosine": True}, {"p": 1.5}], ids=str)
def test_derivatives_stay_finite(device, metric):
    rows = [[0.0, 0], [1, 2], [1, 2], [3, 1], [torch.nan, 0], [torch.inf, 1]]
    x = torch.tensor(rows, device=device, requires_grad=True)
    distance = knn_table(x, x, 8, **metric)[1]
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
        "knn_sums": (x.detach(), y.detach(), 2, 0),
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
        "reduce": (x, batch_x, False, 0, None, SUM | MIN | ARG_MIN | VARIANCE | COUNT),
        "spread": (y[:2], ptr, True, 0, None, ADD, x),
        "softmax": (x, ptr, True, 0, None, 0.0),
        "row_products": (x, batch_y, y, batch_y),
        "topk": (x, 2, 0, True),
        "segment_topk": (x.detach()[:, 0].requires_grad_(), 3, False, batch_x, None),
        "distances": (x, 3.0, y),
        "pull": (
            x,
            2.0,
            [True, True],
            y,
            torch.randn(12, 5, device=device),
            torch.cdist(x, y).detach(),
        ),
    }


def assert_opcheck(name, arguments):
    results = torch.library.opcheck(getattr(torch.ops.pyg_knn, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


OPERATORS = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith("pyg_knn::")]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(op.removeprefix("pyg_knn::") for op in OPERATORS))
def test_opcheck(device, name):
    assert_opcheck(name, operator_samples(device)[name])


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [SUM, MEAN, PRODUCT, MIN, MAX | ARG_MAX, PEAK | TOTAL])
def test_opcheck_of_each_reduction(device, wanted):
    x, weight = (torch.randn(s, device=device, requires_grad=True) for s in [(6, 3), 6])
    index = torch.tensor([3, 0, 3, 3, 1, 0], device=device)
    assert_opcheck("reduce", (x.T, index, False, 1, 5, wanted))
    assert_opcheck("reduce", (x, index.sort().values, True, 0, None, wanted))
    if not wanted & (PRODUCT | TOTAL):
        assert_opcheck("reduce", (x, index, False, 0, 5, wanted, index.flip(0), weight))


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


class Reductions(torch.nn.Module):
    def forward(self, x, batch):
        ptr, columns = pyg_knn.batch_to_ptr(batch, 2), torch.stack([batch, 1 - batch, batch], 1)
        return (
            pyg_knn.scatter_softmax(x, batch, 0)
            * pyg_knn.gather_coo(pyg_knn.scatter_mean(x, batch, 0), batch),
            pyg_knn.gather_reduce(x, knn_graph(x, 3, batch), "max").sum(0)
            + pyg_knn.scatter_std(x, columns, 0, dim_size=2),
            *pyg_knn.scatter_max(x, columns, 0, dim_size=3),
            pyg_knn.scatter_logsumexp(x, batch, 0),
            pyg_knn.scatter_mul(x, batch, 0, x[:2].clone()),
            pyg_knn.gather_csr(pyg_knn.segment_csr(x, ptr, reduce="min"), ptr),
        )


class Selections(torch.nn.Module):
    def forward(self, x, batch):
        return (
            pyg_knn.topk(pyg_knn.cdist(x, x[:6] * 2), 3, largest=False)[0],
            pyg_knn.segment_topk(x[:, 0], 7, batch)[0].sum() + pyg_knn.pdist(x, 1),
            pyg_knn.topk(x, 2, 0, flat_indices=True).indices,
            pyg_knn.topk(x, 2, 0, payload=batch[:, None])[1],
            *pyg_knn.segment_topk(x[:, 1], 2, ptr=pyg_knn.batch_to_ptr(batch, 2)),
            pyg_knn.cdist(x[None], x.expand(2, -1, -1), torch.inf),
            knn_table(x, x, 3, p=1)[1],
        )


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.DynamicEdgeConv(MLP([6, 4], plain_last=False), 3)
        self.point = nn.PointNetConv(MLP([7, 4, 4], norm=None), add_self_loops=False)
        self.grav = nn.GravNetConv(4, 4, 2, 3, 3)
        self.sage = SAGEConv(4, 2, aggr=nn.MultiAggregation(["mean", "std", "softmax"]))

    def forward(self, x, batch):
        edges = knn_graph(x, 3, batch)
        hidden = self.grav(self.point(self.edge(x, batch), x, edges), batch)
        return self.sage(hidden, edges), nn.global_max_pool(hidden, batch, 2)


MODELS = pytest.mark.parametrize("model", [Neighbours, Geometry, Reductions, Selections, Layers])


def sample(size, device):
    return torch.randn(size, 3, device=device), batch_of([5, size - 5]).to(device)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@MODELS
def test_compile_once_for_all_sizes(device, backend, model):
    torch.compiler.reset()
    model = model().to(device)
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
    model = model().to(device)
    size = {0: torch.export.Dim("size", min=8)}
    program = torch.export.export(model, sample(20, device), dynamic_shapes=(size, size))
    inputs = sample(31, device)
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


class Graphs(torch.nn.Module):
    def forward(self, x, batch):
        return (
            knn_graph(x, 3, batch, flow="target_to_source", p=1.0),
            pyg_knn.radius_graph(x, 0.9, batch, True, 3, keep="nearest"),
            pyg_knn.knn(x, x[:4], 2, cosine=True),
            pyg_knn.radius(x, x[:4], 1.0, batch, batch[:4]),
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_script_save_and_load(device, tmp_path):
    torch.jit.script(Graphs()).save(tmp_path / "graphs.pt")
    inputs = sample(20, device)
    torch.testing.assert_close(torch.jit.load(tmp_path / "graphs.pt")(*inputs), Graphs()(*inputs))
    with pytest.raises(torch.jit.Error, match=r"'flow'.*sideways"):
        torch.jit.script(knn_graph)(inputs[0], 1, flow="sideways")


@pytest.mark.cuda
@pytest.mark.slow
def test_a_training_step_replays_from_a_cuda_graph():
    pos, ptr = torch.randn(3000, 3, device="cuda"), torch.tensor([0, 4, 900, 3000], device="cuda")
    first, second = torch.nn.Linear(3, 32).cuda(), torch.nn.Linear(32, 8).cuda()
    parameters = [*first.parameters(), *second.parameters()]

    def step():
        index, distance = pyg_knn.radius_table(pos, pos, 0.5, 8, ptr_x=ptr, ptr_y=ptr)
        x = (first(pos)[index] * (-distance).exp()[..., None]).sum(1)
        index, distance = knn_table(x, x, 6, ptr_x=ptr, ptr_y=ptr)
        x = (second(x)[index] * (-distance).exp()[..., None]).sum(1)
        loss = pyg_knn.segment_csr(x, ptr, reduce="max").square().sum()
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for middle in (100, 2500):
        pos.normal_()
        ptr[2] = middle
        graph.replay()
        torch.testing.assert_close(replayed, step(), rtol=1e-4, atol=1e-3)


def test_modes_change_nothing(device):
    x, inputs = torch.randn(300, 20, device=device), sample(20, device)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode(), torch.device("meta"):
        edges, others = knn_graph(x, 5, ptr=[0, 300]), Geometry()(*inputs)
    assert edges.cpu().equal(brute_graph(x, 5))
    torch.testing.assert_close(others, Geometry()(*inputs))


def test_flushing_denormals_changes_nothing():
    x = torch.nn.functional.pad(torch.randint(4, (200, 2)) * 1e-21, (1, 0), value=1)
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
