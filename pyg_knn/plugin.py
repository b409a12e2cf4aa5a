"""Runs unmodified PyG on these kernels. No other module knows how PyG reaches pyg-lib.

PyG calls the operators `torch.ops.pyg.*`, behind flags in `torch_geometric.typing`. Its layers call
them directly, and users import its functions by name, so the operators are what must be replaced.
"""

from __future__ import annotations

import multiprocessing.forkserver
import multiprocessing.spawn
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_knn.ops.batch import ptr_to_batch
from pyg_knn.ops.checks import as_count
from pyg_knn.ops.fps import fps
from pyg_knn.ops.knn import knn, knn_graph, nearest
from pyg_knn.ops.library import TAGS
from pyg_knn.ops.radius import radius, radius_graph
from pyg_knn.ops.results import each_row_fake, edges_fake, indices_fake
from pyg_knn.ops.voxel import grid_cluster


def _in_place_of_ptr(batch: Tensor | None, batch_size: int | None = None) -> Tensor | None:
    """What PyG passes on as a ptr. Its own would hide an unsorted batch, and cost a read-back.

    This is the batch vector itself, as rows of a view: one, or else `batch_size` and two more.
    A program that may be saved gets a true ptr, because it may one day meet pyg-lib's kernels.
    """
    if batch is None:
        return None
    if torch.jit.is_scripting():
        return torch.ops.pyg_knn.batch_to_ptr(batch, None)
    else:  # TorchScript skips only a branch
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            return torch.ops.pyg_knn.batch_to_ptr(batch, None)
        rows = 1 if batch_size is None else as_count("batch_size", batch_size) + 2
        return batch.expand(rows, *batch.shape)


def _voxel_grid(pos: Any, size: Any, batch: Any = None, start: Any = None, end: Any = None) -> Any:
    """The body for PyG's, which would round `size` and `batch` to the type of `pos`."""
    # It keeps the globals of PyG's module, and not these.
    from torch_geometric.utils.repeat import repeat

    import pyg_knn

    dim = 1 if pos.dim() == 1 else pos.size(1)
    return pyg_knn.voxel_grid(pos, repeat(size, dim), batch, repeat(start, dim), repeat(end, dim))


def _layout(ptr: Tensor | None, suffix: str = "") -> dict[str, Any]:
    """Our keywords for what PyG gave as a ptr."""
    if ptr is None or ptr.dim() < 2:
        return {"ptr" + suffix: ptr}
    rows = ptr.shape[0]
    return {"batch" + suffix: ptr[0], "batch_size": None if rows == 1 else rows - 2}


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is b or a is None or b is None:
        return a is b
    first, second = ((t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in (a, b))
    return first == second


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    # PyG's graph asks for one more and drops the loops, so a point must precede its duplicates.
    if _is_same(x, y) and _is_same(ptr_x, ptr_y):
        return knn_graph(x, k, loop=True, flow="target_to_source", cosine=cosine, **_layout(ptr_x))
    return knn(x, y, k, cosine=cosine, **_layout(ptr_x, "_x") | _layout(ptr_y, "_y"))


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    cap = as_count("max_num_neighbors", max_num_neighbors)
    if _is_same(x, y) and _is_same(ptr_x, ptr_y):
        options = {"loop": not ignore_same_index, "flow": "target_to_source", **_layout(ptr_x)}
        return radius_graph(x, r, max_num_neighbors=cap, **options)
    layouts = _layout(ptr_x, "_x") | _layout(ptr_y, "_y")
    edges = radius(x, y, r, max_num_neighbors=cap + ignore_same_index, **layouts)
    if not ignore_same_index:
        return edges
    edges = edges[:, edges[0] != edges[1]].contiguous()
    places = torch.arange(edges.shape[1], device=edges.device)
    return edges[:, places - torch.searchsorted(edges[0], edges[0]) < cap].contiguous()


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return fps(src, ratio=ratio, random_start=random_start, **_layout(ptr))


def _nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    batches = (p if p is None else ptr_to_batch(p) if p.dim() < 2 else p[0] for p in (ptr_x, ptr_y))
    return nearest(x, y, *batches)


class _Operator(NamedTuple):
    arguments: str  # as in pyg-lib's schema
    kernel: Callable[..., Tensor]
    fake: Callable[..., Tensor]
    callers: tuple[str, ...]  # in torch_geometric.nn


_PAIR = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"
_LAYERS = ("DynamicEdgeConv", "GravNetConv", "XConv")
_OPERATORS = {
    "knn": _Operator(
        f"{_PAIR}, int k=1, bool cosine=False, int num_workers=1",
        _knn,
        edges_fake,
        ("knn", "knn_graph", *_LAYERS),
    ),
    "radius": _Operator(
        f"{_PAIR}, float r=1.0, int max_num_neighbors=32, int num_workers=1, "
        "bool ignore_same_index=False",
        _radius,
        edges_fake,
        ("radius", "radius_graph"),
    ),
    "fps": _Operator(
        "Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True",
        _fps,
        indices_fake,
        ("fps",),
    ),
    "nearest": _Operator(_PAIR, _nearest, each_row_fake, ("nearest",)),
    "grid_cluster": _Operator(
        "Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None",
        grid_cluster,
        each_row_fake,
        ("voxel_grid",),
    ),
}

# A schema stays for good, because torch caches its operator. Only the kernels come and go.
_schemas: list[torch.library.Library] = []
_undo: ExitStack | None = None
_lock = threading.RLock()


def enable() -> None:
    """Makes PyG's own neighbour search and sampling run on these kernels, in workers too.

    On a PyG whose hooks it does not recognise, it warns and changes nothing.

    >>> from torch_geometric.nn import knn_graph
    >>> enable()
    >>> knn_graph(torch.tensor([[0.0], [1.0], [3.0]]), 1)
    tensor([[1, 0, 1],
            [0, 1, 2]])
    >>> disable()
    """
    global _undo
    # This loads pyg-lib, if there is one. It would abort if it found its schemas taken.
    pyg = import_module("torch_geometric")
    with _lock, ExitStack() as undo:
        if _undo is not None:
            return
        if problem := _unrecognised(pyg):
            message = f"pyg_knn.enable() changed nothing in PyG {pyg.__version__}: {problem}"
            warnings.warn(message, stacklevel=2)
            return

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        kernels = torch.library.Library("pyg", "FRAGMENT")
        undo.callback(kernels._destroy)
        for name, operator in _OPERATORS.items():
            _register(name, operator, kernels)
            replace(pyg.typing, f"WITH_{name.upper()}", True)
        replace(pyg.nn.pool, "_batch_to_ptr", _in_place_of_ptr)
        for layer in _LAYERS:
            replace(sys.modules[getattr(pyg.nn, layer).__module__], "index2ptr", _in_place_of_ptr)
        replace(pyg.nn.voxel_grid, "__code__", _voxel_grid.__code__)
        spawn = multiprocessing.spawn
        replace(spawn, "get_preparation_data", partial(_prepare_child, spawn.get_preparation_data))
        # A fork server would import the main script with nothing enabled, so its children do that.
        server = vars(multiprocessing.forkserver)["_forkserver"]
        modules = [name for name in server._preload_modules if name != "__main__"]
        replace(server, "_preload_modules", [*modules, "torch_geometric"])
        _undo = undo.pop_all()


def disable() -> None:
    """Undoes `enable`. PyG then uses pyg-lib again, if that is installed.

    >>> disable()
    """
    global _undo
    with _lock:
        if _undo is not None:
            _undo.close()
        _undo = None


def _unrecognised(pyg: Any) -> str | None:
    """What is not as `enable` expects, if anything."""
    for name, operator in _OPERATORS.items():
        flag = f"WITH_{name.upper()}"
        if not hasattr(pyg.typing, flag):
            return f"it has no {flag}"
        for caller in operator.callers:
            found = getattr(pyg.nn, caller, None)
            code = getattr(getattr(found, "forward", found), "__code__", None)
            hook = "index2ptr" if caller in _LAYERS else "_batch_to_ptr"
            names = {"pyg", name} if caller == "voxel_grid" else {"pyg", name, hook}
            if code is None or not names <= {*code.co_names}:
                return f"its {caller} does not call torch.ops.pyg.{name} in the known way"
        if hasattr(torch.ops.pyg, name):
            theirs = getattr(torch.ops.pyg, name).default._schema
            ours = torch._C.parse_schema(f"{name}({operator.arguments}) -> Tensor")
            if [a.type for a in theirs.arguments] != [a.type for a in ours.arguments]:
                return f"its operator is {theirs}"
    if [*signature(pyg.nn.voxel_grid).parameters] != [*signature(_voxel_grid).parameters]:
        return "its voxel_grid takes other arguments"
    return None


def _register(name: str, operator: _Operator, kernels: torch.library.Library) -> None:
    if not hasattr(torch.ops.pyg, name):
        tags = (*TAGS, torch.Tag.nondeterministic_seeded) if name == "fps" else TAGS
        _schemas.append(torch.library.Library("pyg", "FRAGMENT"))
        _schemas[-1].define(f"{name}({operator.arguments}) -> Tensor", tags=tags)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        # A kernel for a device, as pyg-lib has them, would win over the general one.
        for key in ("CPU", "CUDA", "CompositeExplicitAutograd"):
            kernels.impl(name, operator.kernel, key, allow_override=True)
        torch.library.register_fake(f"pyg::{name}", operator.fake, lib=kernels, allow_override=True)


class _EnablesWhenLoaded:
    def __reduce__(self) -> tuple[Any, ...]:
        # A child has not yet been given its parent's path.
        source = "import sys; sys.path[:] = path; import pyg_knn; pyg_knn.enable()"
        return exec, (source, {"path": [*sys.path]})


def _prepare_child(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A spawned process unpickles this before it imports the main script."""
    return {**original(name), "pyg_knn": _EnablesWhenLoaded()}
