"""Farthest points, voxels, and the two forms of a batch."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
import torch_geometric.transforms as pyg_transforms
from torch import Tensor

import pyg_knn
from pyg_knn import transforms

from .draws import FLOATS, Draw, Run, Trial


def fps(name: str, draw: Draw) -> Trial:
    is_plain = name == "fps"
    cloud = draw.cloud(most_examples=100_000 if "fps" in name else 2000, may_shuffle=is_plain)
    ratio = 1 / draw.count("one in", 2, 1000)
    counts, dim = (cloud.sizes.float() * ratio).ceil().long(), cloud.points.size(1)
    work = int(counts @ cloud.sizes) * dim
    draw.limit(int(counts.max()), 10**5, 10**5)
    if dim > 4:
        draw.limit(work, 3e9, 1e11)
    if name == "FarthestPointSampling":
        run = partial(transforms.FarthestPointSampling(ratio, random_start=False), cloud.collated())
    else:
        run = partial(pyg_knn.fps if is_plain else pyg.fps, cloud.points, cloud.batch, ratio, False)

    def is_right(result: Any) -> bool:
        """The first example's first picks are each the farthest from those before."""
        picked = cloud.points[result] if isinstance(result, Tensor) else result.pos
        points = cloud.points[cloud.members(0)].double()
        nearest = (points - picked[0]).norm(dim=1)
        for step in range(1, min(int(counts[0]), 6)):
            own = (picked[:step].double() - picked[step]).norm(dim=1).min()
            if own < nearest.max() * (1 - 2e-5):
                return False
            nearest = nearest.minimum((points - picked[step]).norm(dim=1))
        return len(picked) == counts.sum()

    def fpsample() -> Run | None:
        from fpsample import bucket_fps_kdline_sampling, fps_sampling

        def sample(points: Any, count: int) -> Any:
            if dim > 8 or len(points) < 256:
                return fps_sampling(points, count, 0)
            height = max(1, min(round(math.log2(len(points)) * 0.7) - 4, 7))
            return bucket_fps_kdline_sampling(points, count, height, 0)

        jobs = [(x.float().numpy(), int(n)) for x, n in zip(cloud.examples(), counts, strict=True)]
        return lambda: [sample(*job) for job in jobs]

    def torch_cluster() -> Run | None:
        from torch_cluster import fps

        batch = torch.repeat_interleave(cloud.sizes)
        return partial(fps, cloud.in_order(), batch, ratio, False) if work < 1e8 else None

    def torch_fps() -> Run | None:
        from torch_fps import farthest_point_sampling

        slots = torch.arange(int(cloud.sizes.max())) < cloud.sizes[:, None]
        if draw.notes.get("mixed") or work // len(counts) > 2e9:
            return None
        points, valid = cloud.padded(0), slots.to(draw.device)
        return partial(farthest_point_sampling, points, valid, int(counts.min()), validate=False)

    peers = [torch_fps] if draw.device.type == "cuda" else [fpsample, torch_cluster]
    return Trial(run, is_right, {peer.__name__: peer for peer in peers}, [cloud.points])


def voxels(name: str, draw: Draw) -> Trial:
    is_transform = name == "GridSampling"
    most_examples = 1 if name == "grid_cluster" or is_transform else 100_000
    cloud = draw.cloud(draw.choice([2, 3, 3]), FLOATS[4::3], most_examples, may_shuffle=False)
    pos, batch = cloud.points, cloud.batch
    size = float(pos.max() - pos.min()) / draw.count("cells", 2, 1000)
    sizes = pos.new_full(pos.shape[1:], size)

    def by_hand() -> Tensor:
        low, high = pos.aminmax(dim=0)
        spans = ((high - low) / sizes).long() + 1
        ids = (((pos - low) / sizes).long() * (spans.cumprod(0) // spans)).sum(1)
        return ids if batch is None else ids + batch * spans.prod()

    def torch_cluster() -> Run | None:
        from torch_cluster import grid_cluster

        return partial(grid_cluster, pos, sizes) if batch is None and pos.is_cpu else None

    if is_transform:  # PyG's own gets pyg_knn's voxel ids, as it has none without pyg-lib
        data = cloud.collated()
        return Trial(
            partial(transforms.GridSampling(size), data),
            lambda found: found.num_nodes == len(by_hand().unique()),
            {"PyG": lambda: partial(pyg_transforms.GridSampling(size), data)},
        )
    function: Any = pyg.voxel_grid if name.startswith("pyg.") else pyg_knn.voxel_grid
    run = partial(function, pos, size, batch)
    if name == "grid_cluster":
        run = partial(pyg_knn.grid_cluster, pos, sizes)
    peers = {"torch": lambda: by_hand, "torch_cluster": torch_cluster}
    return Trial(run, lambda found: found.equal(by_hand()), peers)


def batches(name: str, draw: Draw) -> Trial:
    size = draw.size()
    examples = draw.count("examples", 1, min(size, 100_000))
    sizes = draw.sizes(size, examples, draw.pick("mixed", [False, True])).to(draw.device)
    batch, ptr = torch.repeat_interleave(sizes), torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    if name == "ptr_to_batch":
        peer = {"torch": lambda: lambda: torch.repeat_interleave(ptr.diff())}
        return Trial(partial(pyg_knn.ptr_to_batch, ptr), batch.equal, peer)
    peer = {"torch": lambda: partial(torch._convert_indices_from_coo_to_csr, batch, examples)}
    return Trial(partial(pyg_knn.batch_to_ptr, batch, examples), ptr.equal, peer)


FAMILIES = {
    "fps": dict.fromkeys(["fps", "FarthestPointSampling", "pyg.fps"], fps),
    "voxels": dict.fromkeys(
        ["voxel_grid", "grid_cluster", "GridSampling", "pyg.voxel_grid"], voxels
    )
    | dict.fromkeys(["batch_to_ptr", "ptr_to_batch"], batches),
}
