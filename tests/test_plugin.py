"""Unmodified PyG after `enable`, with no pyg-lib."""

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
import torch_geometric.transforms as T
from oracles import (
    CLOUDS,
    batch_of,
    brute_graph,
    brute_knn,
    brute_radius,
    brute_radius_graph,
    serial_fps,
)
from processes import python
from torch_geometric.data import Data
from torch_geometric.nn import knn_graph, voxel_grid  # before `enable`
from torch_geometric.nn.models import SchNet, ViSNet

import pyg_knn

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(torch-scatter|torch.jit)"),
    pytest.mark.usefixtures("enabled"),
]


def cloud(device, shape="gauss", sizes=(40, 0, 25, 31)):
    batch = batch_of(sizes)
    return CLOUDS[shape](len(batch), 3).to(device), batch.to(device)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("shape", ["gauss", "duplicates", "equal", "non_finite"])
def test_searches(device, shape, is_sorted):
    x, batch = cloud(device, shape, (60, 0, 3, 31))
    batch = batch if is_sorted else batch[torch.randperm(len(batch))].int()
    x, y, batch_y = x[:, ::2], torch.randn(9, 2, device=device), batch_of([4, 2, 3]).to(device)
    for loop in (False, True):
        assert knn_graph(x, 5, batch, loop).cpu().equal(brute_graph(x, 5, batch, loop))
        expected = brute_radius_graph(x, 1.5, batch, loop, cap=32)
        assert pyg.radius_graph(x, 1.5, batch, loop).cpu().equal(expected)
    assert pyg.knn(x, y, 4, batch, batch_y).cpu().equal(brute_knn(x, y, 4, batch, batch_y))
    expected = brute_radius(x, y, 1.5, batch, batch_y, cap=3)
    assert pyg.radius(x, y, 1.5, batch, batch_y, 3, batch_size=4).cpu().equal(expected)
    assert pyg.knn(x, y, 2).cpu().equal(brute_knn(x, y, 2))


def test_sampling_and_nearest(device):
    x, batch = cloud(device, sizes=(40, 30))
    expected = torch.cat([serial_fps(x[:40].cpu(), 20), 40 + serial_fps(x[40:].cpu(), 15)])
    assert pyg.fps(x, batch, random_start=False).cpu().equal(expected)
    assert pyg.fps(x[:40], random_start=False).cpu().equal(expected[:20])
    starts = [(torch.manual_seed(seed), pyg.fps(x, batch))[1] for seed in (1, 1, 2)]
    assert starts[0].equal(starts[1]) and not starts[0].equal(starts[2])
    found = pyg.nearest(x, x[::5], batch, batch[::5])
    assert found.cpu().equal(brute_knn(x[::5], x, 1, batch[::5], batch)[1])


def test_voxels_keep_their_size_and_their_example(device):
    assert voxel_grid(torch.tensor([0, 3], device=device), 1.5).tolist() == [0, 2]
    x = torch.rand(50, 3, device=device)
    for size in ([0.5, 0.2], x.new_tensor([0.5, 0.2, 0.2, 9])):
        assert voxel_grid(x, size, start=x.new_zeros(())).equal(
            pyg_knn.voxel_grid(x, [0.5, 0.2, 0.2], start=0)
        )
    pos, batch = torch.zeros(2, 1, dtype=torch.bfloat16), torch.tensor([256, 257])
    assert len(voxel_grid(pos.to(device), 1.0, batch.to(device)).unique()) == 2


def test_the_operators_take_true_ptrs(device):
    x, batch = cloud(device)
    y, batch_y = x[:50] + 0.01, batch_of([20, 0, 30]).to(device)
    ptrs = pyg_knn.batch_to_ptr(batch).int(), pyg_knn.batch_to_ptr(batch_y)
    ops = torch.ops.pyg
    assert ops.knn(x, y, *ptrs, 3).cpu().equal(brute_knn(x, y, 3, batch, batch_y))
    assert ops.nearest(y, x, *ptrs[::-1]).cpu().equal(brute_knn(x, y, 1, batch, batch_y)[1])
    expected = brute_radius(x, y, 1.0, batch, batch_y, cap=2, skip_self=True)
    assert ops.radius(x, y, *ptrs, 1.0, 2, 1, True).cpu().equal(expected)
    assert ops.grid_cluster(x, x.new_ones(3)).equal(pyg_knn.grid_cluster(x, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, b: pyg.knn_graph(x, 2, b, batch_size=2), ValueError, "'batch_size' is 2"),
        (
            lambda x, b: pyg.knn(x, x[:3], 2, b, b[:3], batch_size=0),
            ValueError,
            "'batch_size' is 0",
        ),
        (lambda x, b: pyg.fps(x, b, batch_size=-1), ValueError, "'batch_size'.*-1"),
        (lambda x, b: pyg.knn_graph(x, 2, b[:5]), ValueError, "'batch' has 5"),
        (lambda x, b: pyg.knn_graph(x, 2, b[:, None]), ValueError, "'batch'.*one dimension"),
        (lambda x, b: pyg.radius_graph(x, 1, -b), ValueError, "'batch'.*negative"),
        (lambda x, b: pyg.radius_graph(x, -1), ValueError, "'r'.*-1"),
        (lambda x, b: pyg.knn(x, x[:, :2], 1), ValueError, "3 coordinates"),
        (lambda x, b: pyg.knn_graph(x, 1, b.float()), TypeError, "'batch'.*float"),
        (lambda x, b: pyg.fps(x, b, 1.5), ValueError, "'ratio'"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(*cloud(device))


def assert_learns(module, output):
    output.square().sum().backward()
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    assert all(g.isfinite().all() for g in gradients) and any(g.any() for g in gradients)


def edges_seen(layer):
    seen = []
    layer.register_propagate_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu()))
    return seen


@pytest.mark.parametrize("is_sorted", [True, False])
def test_layers_that_search(device, is_sorted):
    x, batch = cloud(device)
    batch = batch if is_sorted else batch[torch.randperm(len(batch))]
    edge, grav = pyg.DynamicEdgeConv(pyg.MLP([6, 8]), 4), pyg.GravNetConv(3, 8, 2, 5, 4)
    for layer, space in [(edge.to(device), x), (grav.to(device), grav.lin_s(x).detach())]:
        seen = edges_seen(layer)
        assert_learns(layer, layer(x, batch))
        assert seen[0].equal(brute_graph(space, 4, batch, loop=True))

    layer, offsets = pyg.XConv(3, 8, dim=3, kernel_size=4, hidden_channels=2).to(device), []
    layer.mlp1.register_forward_pre_hook(lambda _, inputs: offsets.append(inputs[0]))
    assert_learns(layer, layer(x, x, batch))
    source, target = brute_graph(x, 4, batch, loop=True)
    assert offsets[0].equal(x[source] - x[target])


def test_layers_on_sampled_graphs(device):
    pos, batch = cloud(device)
    kept = pyg.fps(pos, batch)
    edges = pyg.radius(pos, pos[kept], 0.9, batch, batch[kept], max_num_neighbors=8)
    assert edges.cpu().equal(brute_radius(pos, pos[kept], 0.9, batch, batch[kept], cap=8))
    layer = pyg.PointNetConv(pyg.MLP([3, 8]), add_self_loops=False).to(device)
    features = layer(None, (pos, pos[kept]), edges.flip(0))

    spread = pyg.knn_interpolate(features, pos[kept], pos, batch[kept], batch, k=1)
    torch.testing.assert_close(
        spread, features[brute_knn(pos[kept], pos, 1, batch[kept], batch)[1]]
    )
    attention = pyg.PointTransformerConv(8, 4).to(device)
    seen = edges_seen(attention)
    assert_learns(
        torch.nn.ModuleList([layer, attention]), attention(spread, pos, knn_graph(pos, 5, batch))
    )
    assert seen[0][:, : 5 * len(pos)].equal(brute_graph(pos, 5, batch))


def test_molecule_models(device):
    pos, batch = cloud(device, sizes=(9, 14))
    atoms = torch.randint(1, 9, batch.shape, device=device)
    schnet = SchNet(16, 16, 2, 8, cutoff=1.5).to(device)
    visnet = ViSNet(num_layers=1, hidden_channels=16, num_rbf=8, cutoff=1.5).to(device)
    graphs = []
    for search in (schnet.interaction_graph, visnet.representation_model.distance):
        search.register_forward_hook(lambda _, inputs, outputs: graphs.append(outputs[0].cpu()))
    assert_learns(schnet, schnet(atoms, pos, batch))
    assert_learns(visnet, visnet(atoms, pos, batch)[0])
    for graph, loop in zip(graphs, (False, True), strict=True):
        assert graph.equal(brute_radius_graph(pos, 1.5, batch, loop, cap=32))


def test_transforms(device):
    pos = torch.rand(80, 3, device=device)
    assert T.KNNGraph(4)(Data(pos=pos)).edge_index.cpu().equal(brute_graph(pos, 4))
    expected = brute_radius_graph(pos, 0.6, cap=32)
    assert T.RadiusGraph(0.6)(Data(pos=pos)).edge_index.cpu().equal(expected)
    upper = pos[:, 0] >= 0.5
    sampled = T.GridSampling([0.5, 2, 2], start=0)(Data(pos=pos)).pos
    torch.testing.assert_close(sampled, torch.stack([pos[~upper].mean(0), pos[upper].mean(0)]))


class Stock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = pyg.DynamicEdgeConv(torch.nn.Linear(6, 4), 3)
        self.grav = pyg.GravNetConv(4, 4, 2, 3, 3)
        self.x_conv = pyg.XConv(4, 4, dim=3, kernel_size=3).eval()

    def forward(self, x, batch):
        hidden = self.grav(self.edge(x, batch), batch)
        return (
            hidden,
            x[pyg.radius(x, x[:4], 1.0, batch, batch[:4])[1]],
            pyg.knn_graph(x, 3, batch, loop=True),
            pyg.radius_graph(x, 1.0, batch, batch_size=4),
            pyg.nearest(x, x + 1, batch, batch),
        )


class WithSampling(Stock):
    """TorchScript takes neither of these functions, with pyg-lib or without."""

    def forward(self, x, batch):
        kept = pyg.fps(x, batch, random_start=False)
        return *super().forward(x, batch), x[kept], voxel_grid(x, 0.5, batch)


def test_stock_layers_can_be_scripted(device):
    model, (x, batch) = Stock().to(device), cloud(device)
    scripted = torch.jit.script(model)
    torch.testing.assert_close(scripted(x, batch), model(x, batch))
    torch.testing.assert_close(
        scripted.x_conv(x[:, [0, 1, 2, 0]], x, batch), model.x_conv(x[:, [0, 1, 2, 0]], x, batch)
    )
    with pytest.raises(RuntimeError, match="'batch' must not decrease"):
        scripted(x, batch.flip(0))


@pytest.mark.slow
def test_stock_layers_compile_and_export(device):
    torch.compiler.reset()
    model = WithSampling().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    size = {0: torch.export.Dim("size", min=8)}
    exported = torch.export.export(model, cloud(device), dynamic_shapes=(size, size)).module()
    for sizes, stance in [((20, 9), "default"), ((7, 0, 30), "fail_on_recompile")]:
        inputs = cloud(device, sizes=sizes)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), model(*inputs))
        torch.testing.assert_close(exported(*inputs), model(*inputs))


def test_twice_and_back_again():
    x = torch.rand(5, 2)
    pyg_knn.enable()
    assert not torch_geometric.typing.WITH_PYG_LIB
    pyg_knn.disable()
    pyg_knn.disable()
    for call in (lambda: knn_graph(x, 1), lambda: voxel_grid(x, 1), Stock):
        with pytest.raises(ImportError, match="pyg-lib"):
            call()
    pyg_knn.enable()
    assert knn_graph(x, 1).equal(brute_graph(x, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(torch_geometric.typing, "WITH_NEAREST"),
        lambda patch: patch.setattr(pyg, "radius", lambda *_: None),
        lambda patch: patch.setattr(pyg.XConv, "forward", lambda *_: None),
    ],
)
def test_an_unknown_release_is_left_alone(change):
    pyg_knn.disable()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        with pytest.warns(
            UserWarning, match=f"changed nothing in PyG {torch_geometric.__version__}"
        ):
            pyg_knn.enable()
    assert not torch_geometric.typing.WITH_KNN
    assert pyg.pool._batch_to_ptr(torch.tensor([0, 0])).tolist() == [0, 2]


@pytest.mark.slow
def test_with_pyg_lib_installed(tmp_path):
    """Its stand-in answers with a marker, and shows what it was given as a ptr."""
    (tmp_path / "pyg_lib.py").write_text(
        """
import types, torch
library = torch.library.Library("pyg", "FRAGMENT")
library.define("knn(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None, int k=1, "
               "bool cosine=False, int num_workers=1) -> Tensor")
library.impl("knn", lambda x, y, ptr, *_: -ptr, "CPU")
ops = types.SimpleNamespace(knn=None)
sampler = types.SimpleNamespace(neighbor_sample=lambda: None)
"""
    )
    done = python(
        "-W",
        "error::UserWarning",
        "-c",
        f"""
        import sys, torch, pyg_knn
        sys.path.insert(0, {str(tmp_path)!r})
        assert "torch_geometric" not in sys.modules
        pyg_knn.enable()
        from torch_geometric import nn, typing
        x, batch = torch.tensor([[0.0], [1], [3]]), torch.zeros(3, dtype=torch.long)
        for switch in (pyg_knn.enable, pyg_knn.disable, pyg_knn.enable, pyg_knn.disable):
            switch()
            print(nn.knn(x, x[2:], 2, batch, batch[2:]).tolist(), typing.WITH_KNN, typing.WITH_FPS)
        """,
    )
    assert done.stdout.splitlines() == ["[[0, 0], [2, 1]] True True", "[0, -3] True False"] * 2
    assert "Overriding" not in done.stderr


SCRIPT = """
import sys, torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import DynamicEdgeConv
from torch_geometric.transforms import KNNGraph
import beside

LAYER = DynamicEdgeConv(torch.nn.Linear(2, 1), 2)

class Clouds(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return KNNGraph(1)(Data(pos=torch.tensor([[0.0], [1], [3]])))

if __name__ == "__main__":
    print(sys.argv[1:])
    for method in ("fork", "spawn", "forkserver"):
        (batch,) = DataLoader(Clouds(), num_workers=1, multiprocessing_context=method)
        print(batch.edge_index[0].tolist())
    sys.exit(7)
"""


@pytest.mark.slow
def test_run_with_every_kind_of_worker(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python("-m", "pyg_knn", "run", str(tmp_path / "train.py"), "--help", "--", "-k")
    assert done.stdout.splitlines() == ["['--help', '--', '-k']", *["[1, 0, 1]"] * 3], done.stderr
    assert done.returncode == 7
    missing = python("-m", "pyg_knn", "run", "nowhere.py")
    assert missing.returncode == 2 and "no such file: nowhere.py" in missing.stderr
