import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pyg_knn
from pyg_knn import backends
from pyg_knn.ops import search

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(needs_gpu)


def use_kernels(kernels, monkeypatch):
    if kernels == "cuda":
        return "cuda"
    monkeypatch.setattr(backends, "cpu", backends.load_cpu(kernels))
    return "cpu"


def all_paths(traversals):
    for name in traversals:
        tree, screen = name == "tree", name == "screen"
        for instruction_set in backends.instruction_sets():
            path = (instruction_set, (tree, True, screen, False))
            yield pytest.param(path, id=f"{instruction_set}-{name}")
        for team, shared in {"lanes": True, "warps": False}.items():
            path = ("cuda", (tree, shared, screen, False))
            yield pytest.param(path, id=f"cuda-{name}-{team}", marks=pytest.mark.cuda)


def use_path(request, monkeypatch):
    kernels, path = request.param
    monkeypatch.setattr(search, "forced_path", path)
    return use_kernels(kernels, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each device, with the automatic choice of path."""
    return request.param


@pytest.fixture(params=all_paths(["scan", "tree"]))
def path_device(request, monkeypatch):
    """Each device, with each of its traversals forced in turn."""
    return use_path(request, monkeypatch)


STORED = [
    pytest.param(
        ("cuda", (False, shared, False, True)), id=f"cuda-stored-{team}", marks=pytest.mark.cuda
    )
    for team, shared in {"blocks": True, "warps": False}.items()
]


@pytest.fixture(params=[*all_paths(["scan", "tree", "screen"]), *STORED])
def knn_device(request, monkeypatch):
    """The same with the screen and the stored scan, which only kNN has."""
    return use_path(request, monkeypatch)


@pytest.fixture(params=all_paths(["screen"]))
def screen_device(request, monkeypatch):
    return use_path(request, monkeypatch)


@pytest.fixture(params=[*backends.instruction_sets(), pytest.param("cuda", marks=pytest.mark.cuda)])
def kernel_device(request, monkeypatch):
    """Each device, with each of the CPU's instruction sets in turn."""
    return use_kernels(request.param, monkeypatch)


@pytest.fixture
def enabled():
    pyg_knn.enable()
    yield
    pyg_knn.disable()


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Runs a script of examples/ in an empty folder, checks its picture, and returns its output."""
    folder = Path(__file__).parents[1] / "examples"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        import_module(name).main()
        output = capsys.readouterr().out
        assert imread(output.split()[-1])[..., :3].std() > 0.03
        return output

    return run


class LargestTensor(TorchDispatchMode):
    size = 0
    operators = ()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.size = max([self.size, *sizes])
        self.operators += (operator,)
        return result


@pytest.fixture
def largest_tensor():
    """Within `with`, it notes each operator, and the size of the largest result."""
    return LargestTensor()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
