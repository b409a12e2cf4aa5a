"""The contenders for the kNN cases. Each takes `[examples, size, dim]` points and gets its own
native layout ready outside the timer; building an index is inside it."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pyg_knn

from .measure import Contender

# None where the case is out of the contender's range.
Entry = Callable[[Tensor, int], Contender | None]

# Brute force is left out past this many pairs, where one call takes many seconds.
MOST_PAIRS = {"cpu": 3e9, "cuda": 2e10}


def _ragged(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    examples, size, _ = points.shape
    ptr = torch.arange(examples + 1, device=points.device) * size
    return points.flatten(0, 1), pyg_knn.ptr_to_batch(ptr), ptr


def _local(points: Tensor, index: Tensor) -> Tensor:
    starts = torch.arange(len(points), device=index.device) * points.size(1)
    return index.view(*points.shape[:2], -1) - starts.view(-1, 1, 1)


def _too_many_pairs(points: Tensor) -> bool:
    return len(points) * points.size(1) ** 2 > MOST_PAIRS[points.device.type]


def _each_example(clouds: Any, search: Callable[[Any], Any]) -> Contender:
    return Contender(
        lambda: [search(cloud) for cloud in clouds],
        lambda tables: torch.from_numpy(np.stack(tables).astype(np.int64)),
    )


def function(points: Tensor, k: int) -> Contender:
    x, batch, _ = _ragged(points)
    examples = len(points)
    return Contender(
        lambda: pyg_knn.knn_graph(x, k, batch, loop=True, batch_size=examples),
        lambda edges: _local(points, edges[0]),
    )


def table(points: Tensor, k: int) -> Contender:
    x, _, ptr = _ragged(points)
    return Contender(
        lambda: pyg_knn.knn_table(x, x, k, ptr_x=ptr, ptr_y=ptr),
        lambda tables: _local(points, tables[0]),
    )


def transform(points: Tensor, k: int) -> Contender:
    from torch_geometric.data import Batch, Data

    batch = Batch.from_data_list([Data(pos=cloud) for cloud in points])
    knn_graph = pyg_knn.transforms.KNNGraph(k, loop=True)
    return Contender(lambda: knn_graph(batch), lambda data: _local(points, data.edge_index[0]))


def pykdtree(points: Tensor, k: int) -> Contender:
    from pykdtree.kdtree import KDTree

    return _each_example(points.numpy(), lambda cloud: KDTree(cloud).query(cloud, k)[1])


def scipy(points: Tensor, k: int) -> Contender:
    from scipy.spatial import KDTree

    threads = torch.get_num_threads()
    return _each_example(
        points.double().numpy(), lambda cloud: KDTree(cloud).query(cloud, k, workers=threads)[1]
    )


def faiss(points: Tensor, k: int) -> Contender | None:
    import faiss

    if _too_many_pairs(points):
        return None
    return _each_example(points.numpy(), lambda cloud: faiss.knn(cloud, cloud, k)[1])


def pyg_lib(points: Tensor, k: int) -> Contender | None:
    from torch_geometric.nn import knn_graph

    if points.is_cuda and (k > 100 or _too_many_pairs(points)):
        return None
    x, batch, _ = _ragged(points)
    return Contender(
        lambda: knn_graph(x, k, batch, loop=True, batch_size=len(points)),
        lambda edges: _local(points, edges[0]),
    )


def pykeops(points: Tensor, k: int) -> Contender | None:
    from pykeops.torch import LazyTensor

    if k > 64 or _too_many_pairs(points):
        return None
    queries, others = LazyTensor(points[:, :, None]), LazyTensor(points[:, None])
    return Contender(lambda: queries.sqdist(others).argKmin(k, dim=2), lambda index: index)


def flashlib(points: Tensor, k: int) -> Contender | None:
    from flashlib import flash_knn

    if k > 64 or _too_many_pairs(points):
        return None
    return Contender(
        lambda: flash_knn(points, points, k, return_distances=False), lambda index: index
    )


def jztree(points: Tensor, k: int) -> Contender | None:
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
        clouds, lambda cloud: knn.jit(cloud, k=k, result="globalidx", cfg=config)
    )
    return Contender(lambda: jax.block_until_ready(contender.run()), contender.neighbours)


OURS: dict[str, Entry] = {"knn_graph": function, "knn_table": table, "KNNGraph": transform}
PEERS: dict[str, list[Entry]] = {
    "cpu": [pykdtree, scipy, faiss, pyg_lib],
    "cuda": [pykeops, flashlib, jztree, pyg_lib],
}


def installed_peers(device: torch.device) -> dict[str, Entry]:
    return {peer.__name__: peer for peer in PEERS[device.type] if find_spec(peer.__name__)}
