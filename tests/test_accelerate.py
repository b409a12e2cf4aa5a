"""Accelerated models against the stock ones."""

import copy
import io

import pytest
import torch
import torch_geometric.nn as pyg
from oracles import batch_of
from torch.nn import BatchNorm1d, LeakyReLU, Linear, Sequential
from torch.utils.checkpoint import checkpoint

import pyg_knn
from pyg_knn import accelerate, nn
from pyg_knn.nn import fusion

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch-scatter"),
    pytest.mark.usefixtures("enabled"),
]


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_FUSED_ON_GPU", 0)
    monkeypatch.setattr(fusion, "CPU_COSTS", (0, 0))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.paper = pyg.DynamicEdgeConv(
            Sequential(Linear(6, 8), BatchNorm1d(8), LeakyReLU(0.2)), 5
        )
        self.deep = pyg.EdgeConv(pyg.MLP([16, 8, 8], act="tanh"))
        self.grav = pyg.GravNetConv(8, 8, 2, 4, 4)
        self.pna = pyg.PNAConv(
            8, 8, ["mean", "max", "std"], ["identity", "attenuation"], torch.tensor([0, 3, 9])
        )
        self.point = pyg.PointNetConv(pyg.MLP([11, 8, 8], act="tanh"), add_self_loops=False)
        self.pool = pyg.SoftmaxAggregation(learn=True)

    def forward(self, pos, batch):
        edges, kept = pyg.radius_graph(pos, 1.0, batch), pyg.fps(pos, batch)
        x = self.pna(self.grav(self.deep(self.paper(pos, batch), edges), batch), edges)
        edges = pyg.knn(pos, pos[kept], 6, batch, batch[kept]).flip(0)
        return self.pool(self.point((x, None), (pos, pos[kept]), edges), batch[kept])


def sample(device):
    return torch.randn(90, 3, dtype=torch.float64, device=device), batch_of([50, 40]).to(device)


def test_training_follows_the_stock_model(device):
    stock, inputs = Model().to(device, torch.float64), sample(device)
    fast, curves = copy.deepcopy(stock), []
    for model in (stock, fast):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
        assert model is stock or accelerate(model) is model
        torch.manual_seed(1)
        curves.append([])
        for _ in range(20):
            optimizer.zero_grad()
            (loss := (model(*inputs) - 1).square().mean()).backward()
            optimizer.step()
            curves[-1].append(loss.item())
    torch.testing.assert_close(*curves, rtol=1e-7, atol=0)
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=1e-6, atol=1e-8)
    assert curves[0][-1] < curves[0][0] / 2


def test_checkpoints_go_both_ways():
    inputs = sample("cpu")
    for saved, loaded in [(accelerate(Model()), Model()), (Model(), accelerate(Model()))]:
        torch.save(saved.double().state_dict(), file := io.BytesIO())
        loaded.double().load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        outputs = [(torch.manual_seed(0), model(*inputs))[1] for model in (saved, loaded)]
        torch.testing.assert_close(*outputs)


def test_everything_stays_the_same_object():
    model = Model()
    before = [*model.named_children(), *model.state_dict(keep_vars=True).items()]
    accelerate(accelerate(model))
    after = [*model.named_children(), *model.state_dict(keep_vars=True).items()]
    assert [(name, id(part)) for name, part in before] == [(name, id(part)) for name, part in after]
    nested = model.pna.aggr_module.aggr
    swapped = [model.paper, model.deep, model.grav, model.point, model.pool, nested, *nested.aggrs]
    assert all(type(module) is getattr(nn, type(module).__name__) for module in swapped)


class Doubled(pyg.EdgeConv):
    def message(self, x_i, x_j):
        return 2 * super().message(x_i, x_j)


class Halved(pyg.SumAggregation):
    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) / 2


def test_what_it_cannot_prove_equal_is_left(capsys):
    patched, hooked = pyg.EdgeConv(Linear(6, 2)), pyg.EdgeConv(Linear(6, 2), aggr="mean")
    patched.forward = lambda x, edges: x
    hooked.register_message_forward_hook(lambda _, inputs, messages: -messages)
    layers = [Doubled(Linear(6, 2), aggr=Halved()), patched, hooked, pyg.SAGEConv(3, 2, "median")]
    x, edges = torch.randn(9, 3), torch.randint(9, (2, 30))
    expected = [layer(x, edges) for layer in layers]
    accelerate(torch.nn.ModuleList(layers), verbose=True)
    torch.testing.assert_close([layer(x, edges) for layer in layers], expected)
    assert capsys.readouterr().out.splitlines() == [
        "model.0: left Doubled, a subclass, which may behave otherwise",
        "model.0.aggr_module: left Halved, a subclass, which may behave otherwise",
        "model.1: left EdgeConv, whose forward has been replaced",
        "model.1.aggr_module: swapped MaxAggregation",
        "model.2: swapped EdgeConv",
        "model.2.aggr_module: swapped MeanAggregation",
        "model.3: left SAGEConv, which has no faster equal",
        "model.3.aggr_module: left MedianAggregation, which has no faster equal",
    ]
    with pytest.raises(TypeError, match=r"'model'.*list"):
        accelerate(layers)


def test_complex_messages(device):
    layer, x = pyg.SimpleConv("sum"), torch.randn(9, 2, dtype=torch.complex64, device=device)
    edges = torch.randint(9, (2, 30), device=device)
    torch.testing.assert_close(layer(x, edges), accelerate(layer)(x, edges))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(device, use_reentrant):
    model, (pos, batch) = accelerate(Model().to(device, torch.float64)), sample(device)

    def whole(pos):
        spread = pyg_knn.topk(pyg_knn.cdist(pos, pos), 2)[0].sum()
        return model(pos, batch).sum() + spread + pyg_knn.knn_table(pos, pos, 3)[1].sum()

    gradients = []
    for run in (whole, lambda pos: checkpoint(whole, pos, use_reentrant=use_reentrant)):
        torch.manual_seed(0)
        model.zero_grad()
        run(leaf := pos.clone().requires_grad_()).backward()
        gradients.append([leaf.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_an_accelerated_model_compiles_and_pickles(device):
    torch.compiler.reset()
    networks = [pyg.MLP([6, 8], plain_last=False), Sequential(torch.nn.Tanh(), Linear(16, 8))]
    model = torch.nn.ModuleList(pyg.DynamicEdgeConv(network, 3) for network in networks)
    accelerate(model).to(device, torch.float64)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def run(layers, x, batch):
        return layers[1](layers[0](x, batch), batch)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    pos, batch = sample(device)
    for size, stance in [(70, "default"), (90, "fail_on_recompile")]:
        inputs = pos[:size].clone(), batch[:size].clone()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(model, *inputs), run(loaded, *inputs))


def test_autocast(device):
    stock, (pos, batch) = Model().to(device), sample(device)
    outputs = []
    for model in (stock, accelerate(copy.deepcopy(stock))):
        torch.manual_seed(0)
        with torch.autocast(device, torch.bfloat16):
            outputs.append(model(pos.float(), batch))
        outputs[-1].sum().backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())
    assert outputs[0].dtype == outputs[1].dtype
    assert (outputs[0] - outputs[1]).abs().mean() < 0.1 * outputs[0].abs().mean()
