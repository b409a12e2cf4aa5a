import pytest
import torch

from pyg_knn import backends
from pyg_knn.ops import search

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
TRAVERSALS = {"scan": False, "tree": True}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(needs_gpu)


def all_paths():
    for name, tree in TRAVERSALS.items():
        for instruction_set in backends.instruction_sets():
            yield pytest.param((instruction_set, (tree, True)), id=f"{instruction_set}-{name}")
        for team, shared in {"lanes": True, "warps": False}.items():
            path = ("cuda", (tree, shared))
            yield pytest.param(path, id=f"cuda-{name}-{team}", marks=pytest.mark.cuda)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each device, with the automatic choice of path."""
    return request.param


@pytest.fixture(params=all_paths())
def path_device(request, monkeypatch):
    """Each device, with each of its paths forced in turn."""
    kernels, path = request.param
    monkeypatch.setattr(search, "forced_path", path)
    if kernels == "cuda":
        return "cuda"
    monkeypatch.setattr(backends, "cpu", backends.load_cpu(kernels))
    return "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
