"""kNN and radius searches through each interface."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

import pyg_knn
from pyg_knn import transforms

from .draws import DTYPES, FLOATS, Cloud, Draw, Run, TooLarge, Trial

FAR = 1e9  # where the peers' padding lies


def _clouds(draw: Draw, name: str) -> tuple[Cloud, Cloud, int]:
    is_transform, is_stock = name.endswith("Graph"), name.startswith("pyg.")
    x = draw.cloud(
        dtypes=FLOATS if is_stock else DTYPES,
        most_examples=2000 if is_transform else 100_000,
        may_shuffle=not is_transform and not is_stock,
    )
    y = x if "graph" in name.lower() else draw.queries(x)
    k = 1 if "nearest" in name else draw.count("k", 1, min(2048, int(x.sizes.max()) - 1))
    draw.limit(len(y.points) * k, 2e7, 4e8)
    if (dim := x.points.size(1)) > 6:
        draw.limit(int(x.sizes @ y.sizes) * (dim + 30), 3e10, 5e12)
    return x, y, k


def _rows(draw: Draw, x: Cloud, y: Cloud) -> list[tuple[int, Tensor, Tensor]]:
    """Some queries, each with the points of its example and their float64 distances."""
    rows = []
    for query in draw.sample(range(len(y.points)), min(8, len(y.points))):
        members = x.members(y.example_of(query))
        rows.append((query, members, (x.points[members].double() - y.points[query]).norm(dim=1)))
    return rows


def _row_of(name: str, result: Any, query: int) -> Tensor:
    if "nearest" in name:
        return result[query, None]
    if "table" in name:
        return result[0][query][result[0][query] >= 0]
    edges = result.edge_index if name.endswith("Graph") else result
    centres, neighbours = edges.flip(0) if "graph" in name.lower() else edges
    return neighbours[centres == query]


def _each_example(draw: Draw, x: Cloud, y: Cloud, search: Callable[..., Any]) -> Run | None:
    if not draw.fits(len(x.sizes), 20_000, 500):
        return None
    pairs: list[Any] = list(zip(x.examples(), y.examples(), strict=True))
    if draw.device.type == "cpu":
        pairs = [(points.numpy(), queries.numpy()) for points, queries in pairs]
    return lambda: [search(*pair) for pair in pairs]


def _brute_force(draw: Draw, x: Cloud, y: Cloud, select: Callable[[Tensor], Any]) -> dict[str, Any]:
    """torch on one padded batch, and on each example."""
    padded_pairs = len(x.sizes) * int(x.sizes.max()) * int(y.sizes.max())

    def search(points: Any, queries: Any) -> list[Any]:
        points, queries = torch.as_tensor(points), torch.as_tensor(queries)
        blocks = queries.split(max(1, 2**27 // points[..., 0].numel()), dim=-2)
        return [select(torch.cdist(block, points)) for block in blocks]

    def padded() -> Run | None:
        values = len(x.sizes) * int(max(x.sizes.max(), y.sizes.max())) * x.points.size(1)
        if not draw.fits(padded_pairs, 2e8, 1e10) or not draw.fits(values, 5e7, 1e9):
            return None
        return partial(search, x.padded(FAR), y.padded(-FAR))

    def each() -> Run | None:
        is_worth_it = padded_pairs > 2 * (pairs := int(x.sizes @ y.sizes))
        return (
            _each_example(draw, x, y, search)
            if is_worth_it and draw.fits(pairs, 2e8, 1e10)
            else None
        )

    return {"torch": padded, "torch, each example": each}


def _knn_peers(draw: Draw, x: Cloud, y: Cloud, k: int) -> dict[str, Any]:
    dim, pairs = x.points.size(1), int(x.sizes @ y.sizes)
    peers = _brute_force(draw, x, y, lambda d: d.topk(min(k, d.size(-1)), largest=False))

    def pykdtree() -> Run | None:
        from pykdtree.kdtree import KDTree

        if dim > 6 and (dim > 127 or pairs * dim > 1e9):
            return None
        return _each_example(draw, x, y, lambda a, b: KDTree(a).query(b, min(k, len(a))))

    def faiss() -> Run | None:
        from faiss import knn

        if pairs > 1e9 or x.floats().dtype != torch.float32:
            return None
        return _each_example(draw, x, y, lambda a, b: knn(b, a, min(k, len(a))))

    def torch_cluster() -> Run | None:
        from torch_cluster import knn

        if pairs * dim > 1e9 and dim > 6:
            return None
        batches = [torch.repeat_interleave(cloud.sizes) for cloud in (x, y)]
        return partial(knn, x.in_order(), y.in_order(), k, *batches, batch_size=len(x.sizes))

    def flashlib() -> Run | None:
        from flashlib import flash_knn

        if k > 64 or draw.notes.get("mixed") or not 1e6 < pairs < 1e11:
            return None
        points, queries = x.padded(0).float(), y.padded(0).float()
        return partial(flash_knn, queries, points, k, return_distances=False)

    others = [flashlib] if draw.device.type == "cuda" else [pykdtree, faiss, torch_cluster]
    return peers | {peer.__name__: peer for peer in others}


def knn(name: str, draw: Draw) -> Trial:
    x, y, k = _clouds(draw, name)
    module: Any = pyg if name.startswith("pyg.") else pyg_knn
    function = name.removeprefix("pyg.")
    if name == "KNNGraph":
        run = partial(transforms.KNNGraph(k, loop=True), x.collated())
    elif function == "knn_graph":
        run = partial(module.knn_graph, x.points, k, x.batch, loop=True)
    elif function == "nearest":
        run = partial(module.nearest, y.points, x.points, y.batch, x.batch)
    else:
        run = partial(getattr(module, function), x.points, y.points, k, x.batch, y.batch)

    def is_right(result: Any) -> bool:
        for query, members, distances in _rows(draw, x, y):
            found = distances[torch.isin(members, _row_of(name, result, query))].sort().values
            best = distances.topk(min(k, len(members)), largest=False).values
            if found.shape != best.shape or not torch.allclose(found, best, rtol=2e-5, atol=0):
                return False
        return True

    return Trial(run, is_right, _knn_peers(draw, x, y, k), [x.points])


def _radius_peers(draw: Draw, x: Cloud, y: Cloud, r: float, cap: int) -> dict[str, Any]:
    dim, pairs = x.points.size(1), int(x.sizes @ y.sizes)
    has_tree = dim <= 6 or pairs * dim < 1e9

    def scipy() -> Run | None:
        from scipy.spatial import KDTree

        def search(a: Any, b: Any) -> Any:
            if x is y:
                return KDTree(a).query_pairs(r, output_type="ndarray")
            return KDTree(a).sparse_distance_matrix(KDTree(b), r, output_type="ndarray")

        return _each_example(draw, x, y, search) if has_tree else None

    def torch_cluster() -> Run | None:
        from torch_cluster import radius

        batches = [torch.repeat_interleave(cloud.sizes) for cloud in (x, y)]
        run = partial(radius, x.in_order(), y.in_order(), r, *batches, cap, batch_size=len(x.sizes))
        return run if has_tree else None

    def vesin() -> Run | None:
        from vesin import NeighborList

        if x is not y or dim != 3 or draw.notes["shape"] not in ("uniform", "gauss", "surface"):
            return None  # its one grid takes minutes on uneven clouds
        lists, wide = (
            NeighborList(cutoff=r, full_list=True),
            Cloud(x.points.double(), x.sizes, x.batch),
        )
        box: Any = wide.points.new_zeros(3, 3)
        box = box if box.is_cuda else box.numpy()
        return _each_example(
            draw, wide, wide, lambda a, _: lists.compute(a, box, False, "P", copy=False)
        )

    others = [] if draw.device.type == "cuda" else [scipy, torch_cluster, vesin]
    peers = _brute_force(draw, x, y, lambda distances: (distances < r).nonzero())
    return peers | {peer.__name__: peer for peer in others}


def radius(name: str, draw: Draw) -> Trial:
    x, y, k = _clouds(draw, name)
    rows = _rows(draw, x, y)
    r = (
        1.001
        * sorted(float(d.kthvalue(min(k + 1, len(d))).values) for *_, d in rows)[len(rows) // 4]
    )
    probes = torch.randint(len(y.points), (256,), device=draw.device)
    batch = None if y.batch is None else y.batch[probes]
    mean = pyg_knn.radius(x.points, y.points[probes], r, x.batch, batch).size(1) / 256
    draw.limit(mean * len(y.points), 2e7, 3e8)
    if r == 0:
        raise TooLarge
    draw.notes["row"] = round(mean, 1)

    module: Any = pyg if name.startswith("pyg.") else pyg_knn
    function = name.removeprefix("pyg.")
    cap = k if "table" in name else draw.pick("cap", [k, len(x.points), len(x.points)])
    options: dict[str, Any] = {"max_num_neighbors": cap}
    if name == "RadiusGraph":
        run = partial(transforms.RadiusGraph(r, loop=True, **options), x.collated())
    elif function == "radius_graph":
        run = partial(module.radius_graph, x.points, r, x.batch, loop=True, **options)
    else:
        options |= {"batch_x": x.batch, "batch_y": y.batch}
        run = partial(getattr(module, function), x.points, y.points, r, **options)

    def is_right(result: Any) -> bool:
        for query, members, distances in rows:
            is_clear = ((distances - r).abs() > 2e-5 * r).all()
            if is_clear and not _row_of(name, result, query).equal(members[distances < r][:cap]):
                return False
        return True

    return Trial(run, is_right, _radius_peers(draw, x, y, r, cap), [x.points])


KNN = ["knn", "knn_graph", "knn_table", "nearest", "KNNGraph", "pyg.knn", "pyg.knn_graph"]
KNN.append("pyg.nearest")
RADIUS = ["radius", "radius_graph", "radius_table", "RadiusGraph", "pyg.radius", "pyg.radius_graph"]
FAMILIES = {"knn": dict.fromkeys(KNN, knn), "radius": dict.fromkeys(RADIUS, radius)}
