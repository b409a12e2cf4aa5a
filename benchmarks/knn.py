"""The kNN cases. An answer is `[examples, size, k]` indices, each counted within its example."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pyg_knn
from pyg_knn.ops import search

from .measure import Contender, Entry, Family, collated, ragged, sampled_rows, too_many_pairs
from .workloads import Case


def check(points: Tensor, case: Case) -> Callable[[Tensor], float]:
    """A row is right if its points are distinct and as near as the true ones, to rounding."""
    points, rows = points.double(), sampled_rows(points)
    expected = torch.stack(
        [
            (points[e] - points[e, q]).square().sum(1).topk(case.k, largest=False).values
            for e, q in rows
        ]
    )
    example, query = torch.tensor(rows, device=points.device).T

    def share_right(neighbours: Tensor) -> float:
        index = neighbours.to(points.device)[example, query].long()
        offsets = points[example[:, None], index] - points[example, query, None]
        found = offsets.square().sum(2).sort().values
        as_near = torch.isclose(
            found, expected, rtol=2e-6 * max(1, case.dim / 64) ** 0.5, atol=0
        ).all(1)
        distinct = (index.sort().values.diff() > 0).all(1)
        return float((as_near & distinct).double().mean())

    return share_right


def _local(points: Tensor, index: Tensor) -> Tensor:
    starts = torch.arange(len(points), device=index.device) * points.size(1)
    return index.view(*points.shape[:2], -1) - starts.view(-1, 1, 1)


def _each_example(clouds: Any, search: Callable[[Any], Any]) -> Contender:
    return Contender(
        lambda: [search(cloud) for cloud in clouds],
        lambda tables: torch.from_numpy(np.stack(tables).astype(np.int64)),
    )


def function(points: Tensor, case: Case) -> Contender:
    x, batch, _ = ragged(points)
    examples = len(points)
    return Contender(
        lambda: pyg_knn.knn_graph(x, case.k, batch, loop=True, batch_size=examples),
        lambda edges: _local(points, edges[0]),
    )


def table(points: Tensor, case: Case) -> Contender:
    x, _, ptr = ragged(points)
    return Contender(
        lambda: pyg_knn.knn_table(x, x, case.k, ptr_x=ptr, ptr_y=ptr),
        lambda tables: _local(points, tables[0]),
    )


def transform(points: Tensor, case: Case) -> Contender:
    batch = collated(points)
    knn_graph = pyg_knn.transforms.KNNGraph(case.k, loop=True)
    return Contender(lambda: knn_graph(batch), lambda data: _local(points, data.edge_index[0]))


def pykdtree(points: Tensor, case: Case) -> Contender | None:
    from pykdtree.kdtree import KDTree

    if case.dim > 127:
        return None
    return _each_example(points.numpy(), lambda cloud: KDTree(cloud).query(cloud, case.k)[1])


def scipy(points: Tensor, case: Case) -> Contender:
    from scipy.spatial import KDTree

    threads = torch.get_num_threads()
    return _each_example(
        points.double().numpy(),
        lambda cloud: KDTree(cloud).query(cloud, case.k, workers=threads)[1],
    )


def faiss(points: Tensor, case: Case) -> Contender | None:
    import faiss

    if too_many_pairs(points):
        return None
    return _each_example(points.numpy(), lambda cloud: faiss.knn(cloud, cloud, case.k)[1])


def _torch(points: Tensor, case: Case) -> Contender | None:
    if too_many_pairs(points):
        return None
    blocks = points.split(max(1, 2**28 // (len(points) * case.size)), dim=1)
    return Contender(
        lambda: [torch.cdist(block, points).topk(case.k, largest=False)[1] for block in blocks],
        lambda tables: torch.cat(tables, 1),
    )


def pyg_lib(points: Tensor, case: Case) -> Contender | None:
    from torch_geometric.nn import knn_graph

    if points.is_cuda and (case.k > 100 or too_many_pairs(points)):
        return None
    x, batch, _ = ragged(points)
    return Contender(
        lambda: knn_graph(x, case.k, batch, loop=True, batch_size=len(points)),
        lambda edges: _local(points, edges[0]),
    )


def pykeops(points: Tensor, case: Case) -> Contender | None:
    from pykeops.torch import LazyTensor

    if case.k > 64 or too_many_pairs(points):
        return None
    queries, others = LazyTensor(points[:, :, None]), LazyTensor(points[:, None])
    return Contender(lambda: queries.sqdist(others).argKmin(case.k, dim=2), lambda index: index)


def flashlib(points: Tensor, case: Case) -> Contender | None:
    from flashlib import flash_knn

    if case.k > 64 or too_many_pairs(points):
        return None
    return Contender(
        lambda: flash_knn(points, points, case.k, return_distances=False), lambda index: index
    )


def jztree(points: Tensor, case: Case) -> Contender | None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jztree.config import KNNConfig
    from jztree.knn import knn

    if points.size(1) < 10_000 or points.size(2) > 8:
        return None
    clouds = [jax.device_put(cloud) for cloud in points.cpu().numpy()]
    config = KNNConfig()
    if points.size(2) > 3:  # its default buffers overflow there
        config.alloc_fac_ilist, config.tree.alloc_fac_nodes = 1000.0, 2.0
    contender = _each_example(
        clouds, lambda cloud: knn.jit(cloud, k=case.k, result="globalidx", cfg=config)
    )
    return Contender(lambda: jax.block_until_ready(contender.run()), contender.answer)


def forced(path: str) -> Entry:
    def entry(points: Tensor, case: Case) -> Contender | None:
        if path == "tree" and points.is_cuda and case.dim > 8:
            return None
        is_stored = path.startswith("stored")
        if is_stored and points.is_cpu:
            return None
        contender = function(points, case)

        def run() -> Tensor:
            search.forced_path = (path == "tree", path != "stored", path == "screen", is_stored)
            try:
                return contender.run()
            finally:
                search.forced_path = None

        return Contender(run, contender.answer)

    return entry


FAMILY = Family(
    {"knn_graph": function, "knn_table": table, "KNNGraph": transform},
    {"cpu": [pykdtree, scipy, faiss, pyg_lib], "cuda": [pykeops, flashlib, jztree, pyg_lib]},
    check,
)
WIDE_FAMILY = Family(
    FAMILY.ours,
    {"cpu": [pykdtree, faiss, _torch, pyg_lib], "cuda": [pykeops, flashlib, _torch, pyg_lib]},
    check,
)
PATHS = ("tree", "scan", "stored", "stored_blocks", "screen")
PATHS_FAMILY = Family(
    {"knn_graph": function} | {path: forced(path) for path in PATHS},
    {"cpu": [], "cuda": []},
    check,
)
