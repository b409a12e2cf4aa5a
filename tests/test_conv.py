"""The layers, against PyG's: where they fuse, and where they must not."""

import copy

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from oracles import batch_of
from stock import assert_same, brute_knn
from torch.nn import BatchNorm1d, LeakyReLU, Linear, Sequential
from torch_geometric.utils import to_torch_csr_tensor

from pyg_knn import nn
from pyg_knn.nn import fusion

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch-scatter|Sparse|sparse)")

ONE_LAYER = {
    "linear": lambda n: Linear(n, 8),
    "paper": lambda n: Sequential(Linear(n, 8, bias=False), BatchNorm1d(8), LeakyReLU(0.2)),
    "mlp": lambda n: pyg.MLP([n, 8], plain_last=False),
    "average": lambda n: Sequential(Linear(n, 8), BatchNorm1d(8, momentum=None, affine=False)),
    "untracked": lambda n: Sequential(Linear(n, 8), BatchNorm1d(8, track_running_stats=False)),
    "rising": lambda n: Sequential(Sequential(Linear(n, 8), torch.nn.ELU()), torch.nn.Tanh()),
}
NETWORKS = ONE_LAYER | {
    "deep": lambda n: pyg.MLP([n, 8, 8, 5]),
    "dropout": lambda n: pyg.MLP([n, 8, 8], dropout=0.3, act="tanh"),
    "act_first": lambda n: pyg.MLP([n, 8], act="tanh", act_first=True, plain_last=False),
    "layer_norm": lambda n: pyg.MLP([n, 8, 8], norm="layer_norm", act="tanh"),
    "falling": lambda n: Sequential(Linear(n, 8), LeakyReLU(-0.5)),
    "gelu": lambda n: Sequential(Linear(n, 8), BatchNorm1d(8), torch.nn.GELU()),
    "norm_first": lambda n: Sequential(BatchNorm1d(n), Linear(n, 8)),
}


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_FUSED_ON_GPU", 0)
    monkeypatch.setattr(fusion, "CPU_COSTS", (0, 0))


@pytest.fixture
def with_pyg_lib(monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_KNN", True)
    monkeypatch.setattr(torch.ops.pyg, "knn", brute_knn, raising=False)


def pair(name, network, device, *arguments, dtype=torch.float64, **options):
    """Ours and PyG's, with BatchNorm scales of both signs."""
    layers = [getattr(m, name)(*copy.deepcopy((network, *arguments)), **options) for m in (nn, pyg)]
    for module in layers[1].modules():
        if isinstance(module, BatchNorm1d) and module.affine:
            module.weight.data.normal_()
            module.bias.data.normal_()
    layers[0].load_state_dict(layers[1].state_dict())
    return [layer.to(device, dtype) for layer in layers]


def graph(device, nodes=30, edges=150):
    """Some nodes have no edges."""
    return torch.randint(nodes - 3, (2, edges), device=device).unique(dim=1)


def randn(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize("aggr", ["max", "min", "sum", "mean", ["std", "max"]], ids=str)
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("name", ["EdgeConv", "PointNetConv"])
def test_training_then_evaluation(device, name, network, aggr):
    layers = pair(name, NETWORKS[network](6), device, aggr=aggr)
    inputs = [randn(30, 3, device=device) for _ in range(1 + (name == "PointNetConv"))]
    assert_same(*layers, *inputs, graph(device), steps=3)
    assert_same(*(layer.eval() for layer in layers), *inputs, graph(device))
    assert repr(layers[0]) == repr(layers[1])


@pytest.mark.parametrize("network", ["paper", "deep", "norm_first"])
def test_bipartite_graphs_and_other_options(device, network):
    a, b, edges = randn(30, 3, device=device), randn(35, 3, device=device), graph(device)
    for flow in "source_to_target", "target_to_source":
        for x in a, (a, b):
            assert_same(*pair("EdgeConv", NETWORKS[network](6), device, flow=flow), x, edges)
    for loops in True, False:
        layers = pair(
            "PointNetConv",
            NETWORKS[network](3),
            device,
            Linear(5 if network == "deep" else 8, 2),
            loops,
        )
        assert_same(*layers, None, (a, b), edges)
        layers = pair("PointNetConv", NETWORKS[network](5), device, None, loops)
        assert_same(*layers, (randn(30, 2, device=device), None), (a, b), edges)
    layers = pair("EdgeConv", NETWORKS[network](6), device)
    assert_same(*layers, a, to_torch_csr_tensor(edges, size=30))
    assert_same(*layers, a, edges.int())


@pytest.mark.parametrize("network", ["paper", "deep", "norm_first"])
def test_dynamic_edge_conv(device, with_pyg_lib, network):
    layers = pair("DynamicEdgeConv", NETWORKS[network](20), device, 4)
    a, b = randn(40, 10, device=device), randn(15, 10, device=device)
    batch_a, batch_b = batch_of([3, 37]).to(device), batch_of([5, 10]).to(device)
    assert_same(*layers, a, batch_a, steps=3)
    assert_same(*layers, (a, b), (batch_a, batch_b))
    assert_same(*layers, a)


PAPER_LAYERS = {
    **{name: ONE_LAYER[name] for name in ("paper", "mlp", "untracked")},
    "cumulative": lambda n: Sequential(Linear(n, 70), BatchNorm1d(70, momentum=None)),
}


@pytest.mark.parametrize("network", PAPER_LAYERS)
def test_the_paper_layer(device, with_pyg_lib, network):
    layers = pair("DynamicEdgeConv", PAPER_LAYERS[network](10), device, 6)
    x, batch = randn(900, 5, device=device) + 30, batch_of([3, 1, 500, 396]).to(device)
    assert_same(*layers, x, batch, steps=3, tolerance=1e-8)
    assert_same(*[layer.eval() for layer in layers], x, batch, tolerance=1e-8)
    expected = layers[1].train()(x.float().double())
    found = layers[0].train().float()(x.float())
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)


def test_the_paper_layer_equals_the_general_one(device):
    ours = nn.DynamicEdgeConv(PAPER_LAYERS["paper"](6), 4).to(device, torch.float64)
    ours.nn[1].weight.data[:3], ours.nn[1].bias.data[:] = 0, 0.1
    general, x = copy.deepcopy(ours), randn(40, 3, device=device)
    general.register_message_forward_hook(lambda *_: None)
    assert_same(ours, general, x, torch.randint(3, (40,), device=device))
    assert torch.autograd.gradgradcheck(ours, x[:8].detach().requires_grad_(), nondet_tol=1e-10)
    x = x.detach().index_fill(0, torch.tensor(7, device=device), torch.nan)
    torch.testing.assert_close(ours(x), general(x))
    with torch.autocast(device, torch.bfloat16):
        found, expected = (layer.float()(x.float()) for layer in (ours, general))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("hooked", [False, True])
def test_grav_net_conv(device, with_pyg_lib, hooked):
    layers = [module.GravNetConv(6, 5, 3, 8, k=4).to(device, torch.float64) for module in (nn, pyg)]
    for layer in layers if hooked else ():
        layer.register_message_forward_hook(lambda _, inputs, output: output.sin())
    a, b = randn(40, 6, device=device), randn(15, 6, device=device)
    batch_a, batch_b = batch_of([3, 37]).to(device), batch_of([5, 10]).to(device)
    assert_same(*layers, a, batch_a, steps=3)
    assert_same(*layers, (a, b), (batch_a, batch_b))


@pytest.mark.parametrize("network", ONE_LAYER)
@pytest.mark.parametrize("name", ["EdgeConv", "PointNetConv"])
def test_one_layer_stores_nothing_for_an_edge(device, largest_tensor, name, network):
    layer, edges = pair(name, NETWORKS[network](6), device)[0], graph(device, 50, 4000)
    inputs = [randn(50, 3, device=device).requires_grad_() for _ in range(1 + (name != "EdgeConv"))]
    with largest_tensor:
        layer(*inputs, edges).sum().backward()
    assert largest_tensor.size <= edges.numel() + 100


@pytest.mark.parametrize("name", ["EdgeConv", "PointNetConv"])
@pytest.mark.parametrize("network", ["paper", "deep"])
def test_an_offset_does_not_cancel(device, name, network):
    ours, theirs = pair(name, NETWORKS[network](6 if name == "EdgeConv" else 3), device)
    pos, edges = torch.rand(30, 3, device=device) + 1e4, graph(device)
    if name == "EdgeConv":
        for layer in ours, theirs:
            next(layer.parameters()).data[:, :3] = 0
    else:
        pos[15:] -= 5e4
        edges = edges[:, (edges[0] < 15) == (edges[1] < 15)]
    features = [] if name == "EdgeConv" else [None]
    found, expected = ours.float()(*features, pos, edges), theirs(*features, pos.double(), edges)
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)


def test_a_scale_of_zero_still_learns(device):
    ours = pair("EdgeConv", Sequential(Linear(6, 8), BatchNorm1d(8)), device)[0]
    general, inputs = copy.deepcopy(ours), (randn(30, 3, device=device), graph(device))
    general.register_message_forward_hook(lambda *_: None)
    ours.nn[1].weight.data[:4] = general.nn[1].weight.data[:4] = 0
    assert_same(ours, general, *inputs)
    assert ours.nn[1].weight.all()


@pytest.mark.parametrize("place", ["layer", "network", "linear", "activation", "aggregation"])
def test_hooks_run(place):
    layers = pair("EdgeConv", NETWORKS["paper"](6), "cpu")
    for layer in layers:
        register = {
            "layer": layer.register_message_forward_hook,
            "network": layer.nn.register_forward_hook,
            "linear": layer.nn[0].register_forward_hook,
            "activation": layer.nn[2].register_forward_hook,
            "aggregation": layer.aggr_module.register_forward_hook,
        }[place]
        register(lambda _, inputs, output: output.sin())
    assert_same(*layers, randn(30, 3, device="cpu"), graph("cpu"))


def test_subclasses_lazy_layers_and_plain_functions():
    class Negated(nn.EdgeConv):
        def message(self, x_i, x_j):
            return -super().message(x_i, x_j)

    x, edges = torch.randn(30, 3), graph("cpu")
    ours, theirs = Negated(pyg.Linear(-1, 4)), pyg.EdgeConv(Linear(6, 4), "min")
    ours(x, edges)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x, edges), -theirs(x, edges))
    assert nn.EdgeConv(pyg.Linear(-1, 4))(x, edges).shape == (30, 4)
    assert nn.EdgeConv(torch.sin)(x, edges).equal(pyg.EdgeConv(torch.sin)(x, edges))
    assert nn.PointNetConv()(x, x, edges).equal(pyg.PointNetConv()(x, x, edges))


@pytest.mark.parametrize("edges", [0, 1, 2])
def test_few_edges(device, edges):
    layers = [layer.eval() for layer in pair("EdgeConv", NETWORKS["paper"](6), device)]
    assert_same(*layers, randn(30, 3, device=device), graph(device)[:, :edges])


def test_a_node_that_is_not_finite_spoils_no_other(device):
    layers, x = pair("EdgeConv", NETWORKS["paper"](6), device), randn(30, 3, device=device)
    x[-1], x[-2], edges = torch.nan, 1e30, graph(device)
    torch.testing.assert_close(*(layer(x, edges) for layer in layers))


@pytest.mark.parametrize("network", ["linear", "paper", "deep"])
@pytest.mark.parametrize("name", ["EdgeConv", "PointNetConv"])
def test_autocast(device, name, network):
    layers = pair(name, NETWORKS[network](6), device, dtype=torch.float32)
    inputs = [torch.randn(30, 3, device=device) for _ in range(1 + (name == "PointNetConv"))]
    inputs.append(graph(device))
    with torch.autocast(device, torch.bfloat16):
        found, expected = (layer(*inputs) for layer in layers)
    found.sum().backward()
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in layers[0].parameters())


def test_second_derivatives(device):
    layer, edges = pair("EdgeConv", NETWORKS["paper"](4), device)[0], graph(device, 8, 20)
    x = randn(8, 2, device=device).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: layer(x, edges), x, nondet_tol=1e-10)


def test_bad_input():
    layer = nn.EdgeConv(Linear(6, 4))
    with pytest.raises(IndexError, match=r"'edge_index'.*got 9"):
        layer(torch.ones(3, 3), torch.tensor([[0, 9], [1, 1]]))
    with pytest.raises(ValueError, match=r"'x' must have shape \[N, F\]"):
        nn.DynamicEdgeConv(layer.nn, 2)(torch.ones(2, 3, 3))
