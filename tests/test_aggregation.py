"""The aggregations and pools, against PyG's."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from oracles import batch_of
from reductions import draw_index, ptr_of
from stock import assert_same, brute_knn
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csr_tensor

from pyg_knn import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch-scatter|Sparse|sparse)")

ALL = ["sum", "mean", "min", "max", "mul", "var", "std", "softmax", "powermean"]
SIZES = {"in_channels": 4, "out_channels": 4}
AGGREGATIONS = [
    *((name, {}) for name in ["Sum", "Mean", "Max", "Min", "Mul", "Var", "Std", "Softmax"]),
    ("Var", {"semi_grad": True}),
    ("Std", {"semi_grad": True}),
    ("Softmax", {"t": 0.3, "semi_grad": True}),
    ("Softmax", {"learn": True}),
    ("PowerMean", {"p": 2.5, "learn": True}),
    ("Multi", {"aggrs": ALL}),
    ("Multi", {"aggrs": ["min", "max"], "mode": "proj", "mode_kwargs": SIZES}),
    ("Multi", {"aggrs": ["std", "var"], "aggrs_kwargs": [{}, {"semi_grad": True}], "mode": "sum"}),
]
EACH = pytest.mark.parametrize(("name", "options"), AGGREGATIONS)


def both(name, device, *arguments, **options):
    return [getattr(m, name)(*arguments, **options).to(device, torch.float64) for m in (nn, pyg)]


def randn(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device)


@EACH
@pytest.mark.parametrize(("shape", "dim"), [((60, 4), 0), ((3, 60, 4), -2), ((2, 3, 60, 4), 2)])
def test_with_an_index_or_a_ptr(device, name, options, shape, dim):
    ours, theirs = both(f"{name}Aggregation", device, **options)
    x, index = randn(*shape, device=device), draw_index(60, 14, "even", "random").to(device)
    assert_same(ours, theirs, x, index, None, 16, dim)
    index = index.sort().values
    torch.testing.assert_close(
        ours(x, ptr=ptr_of(index, 16), dim=dim), theirs(x, index, None, 16, dim)
    )
    torch.testing.assert_close(ours(x, dim=dim), theirs(x, dim=dim))
    assert repr(pickle.loads(pickle.dumps(ours))) == repr(copy.deepcopy(ours)) == repr(theirs)


@pytest.mark.parametrize("name", ["Softmax", "PowerMean"])
def test_a_parameter_for_each_channel(device, name):
    modules = both(f"{name}Aggregation", device, 1.5, learn=True, channels=4)
    assert_same(*modules, randn(60, 4, device=device), draw_index(60, 9).to(device), steps=2)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Var", "Softmax"])
def test_integers(device, name):
    x, index = torch.randint(9, (30, 2), device=device), draw_index(30, 5).to(device)
    ours, theirs = both(f"{name}Aggregation", device)
    torch.testing.assert_close(ours(x, index), theirs(x, index))


@pytest.mark.parametrize("width", [1, 4, 70])
def test_one_pass_on_large_groups_far_from_zero(kernel_device, width):
    x, index = torch.randn(5000, width) + 1000, draw_index(5000, 50, "skewed", "random")
    names = ["mean", "min", "max", "std"]
    found = nn.MultiAggregation(names)(x.to(kernel_device), index.to(kernel_device))
    expected = pyg.MultiAggregation(names)(x.double(), index)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=3e-4, atol=0)


def test_multi_reads_the_messages_once(device, largest_tensor):
    x, index = torch.rand(900, 4, device=device), draw_index(900, 9).to(device)
    with largest_tensor:
        nn.MultiAggregation(ALL[:7])(x, index, dim_size=9)
    assert largest_tensor.size < len(x)
    assert largest_tensor.operators.count(torch.ops.pyg_knn.reduce.default) == 1


def test_second_derivatives(device):
    x, index = randn(12, 2, device=device).requires_grad_(), draw_index(12, 3).to(device)
    aggregation = nn.MultiAggregation(ALL)
    assert torch.autograd.gradgradcheck(lambda x: aggregation(x, index), x, nondet_tol=1e-12)


LAYERS = {
    "GCN": lambda aggr: pyg.GCNConv(4, 4, aggr=aggr),
    "SAGE": lambda aggr: pyg.SAGEConv(4, 5, aggr=aggr),
    "GIN": lambda aggr: pyg.GINConv(pyg.MLP([4, 6, 5]), aggr=aggr),
    "GAT": lambda aggr: pyg.GATConv(4, 4, heads=2, aggr=aggr),
    "GEN": lambda aggr: pyg.GENConv(4, 4, aggr=aggr),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Std", "Softmax", "PowerMean", "Multi"])
def test_in_stock_layers(device, layer, name):
    options = {"aggrs": ["max", "mean", "std"], "mode": "mean"} if name == "Multi" else {}
    layers = [LAYERS[layer](aggr) for aggr in both(f"{name}Aggregation", device, **options)]
    layers = [layer.to(device, torch.float64) for layer in layers]
    x, edges = randn(30, 4, device=device), torch.randint(30, (2, 120), device=device).unique(dim=1)
    # GENConv's messages have been through a ReLU, so ties have no gradient to share.
    assert_same(*layers, x, edges, steps=2)
    assert_same(*layers, x, EdgeIndex(edges.contiguous(), sparse_size=(30, 30)).sort_by("col")[0])
    if layer != "GCN":
        assert_same(*layers, (x, randn(33, 4, device=device)), edges)
    if layer in ("GCN", "SAGE") and name != "Multi":
        assert_same(*layers, randn(2, 30, 4, device=device), edges)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Std", "Softmax"])
def test_autocast(device, name):
    ours, theirs = (
        pyg.GCNConv(4, 4, aggr=aggr).to(device) for aggr in both(f"{name}Aggregation", device)
    )
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(30, 4, device=device), torch.randint(30, (2, 120), device=device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = ours(*inputs), theirs(*inputs)
    found.sum().backward()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    assert ours.lin.weight.grad.any()


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
def test_sparse_inputs_stay_fused(name):
    # PyG compiles `propagate` once for a class, with or without fusion as its first layer has it.
    class Fresh(pyg.SAGEConv):
        pass

    ours, theirs = (
        Fresh(4, 4, aggr=a) for a in (getattr(nn, f"{name.title()}Aggregation")(), name)
    )
    ours.register_message_forward_hook(lambda *_: pytest.fail("messages were built"))
    adjacency = to_torch_csr_tensor(torch.randint(30, (2, 120)), size=30)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(30, 4)
    torch.testing.assert_close(ours(x, adjacency), theirs(x, adjacency))


def test_a_subclass_is_not_taken_for_its_parent():
    class Doubled(nn.SumAggregation):
        def forward(self, *arguments, **options):
            return 2 * super().forward(*arguments, **options)

    assert not pyg.SAGEConv(4, 4, aggr=Doubled()).fuse
    assert nn.MultiAggregation([Doubled(), "sum"])(torch.ones(3, 1)).tolist() == [[6, 3]]


def test_bad_input():
    with pytest.raises(ValueError, match="'dim_size'"):
        nn.MaxAggregation()(torch.ones(2, 1), torch.tensor([0, 5]), dim_size=2)
    with pytest.raises(ValueError, match="'index' must have 2 entries"):
        nn.SumAggregation()(torch.ones(2, 1), torch.tensor([0]))
    with pytest.raises(ValueError, match=r"'batch' must have shape \[2\]"):
        nn.global_add_pool(torch.ones(2, 1), torch.tensor([0]))


@pytest.mark.parametrize("name", ["add", "mean", "max"])
@pytest.mark.parametrize("shape", [(40,), (40, 3), (2, 40, 3)])
def test_global_pools(device, name, shape):
    x, batch = randn(*shape, device=device), batch_of([10, 0, 30]).to(device)
    for arguments in (batch,), (batch, 5), (None,):
        results = (getattr(m, f"global_{name}_pool")(x, *arguments) for m in (nn, pyg))
        torch.testing.assert_close(*results)


def test_knn_interpolate(device, monkeypatch):
    def knn(x, y, k, batch_x, batch_y, num_workers):
        return brute_knn(x, y, ptr_of(batch_x, 2), ptr_of(batch_y, 2), k)

    monkeypatch.setitem(pyg.knn_interpolate.__globals__, "knn", knn)
    x, pos_x, pos_y = (randn(*shape, device=device) for shape in [(22, 5), (22, 3), (50, 3)])
    pos_y[0] = pos_x[0]
    arguments = (
        x.requires_grad_(),
        pos_x,
        pos_y,
        *(batch_of(n).to(device) for n in ([2, 20], [9, 41])),
    )
    results = [module.knn_interpolate(*arguments) for module in (nn, pyg)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), x) for r in results))
    half = nn.knn_interpolate(x.half(), pos_x.half(), pos_y.half(), *arguments[3:])
    torch.testing.assert_close(half[0], x[0].half())
