"""Each rank's time, peak memory and bytes sent, for a uniform cloud in slabs and shuffled.

torchrun --standalone --nproc-per-node 4 -m benchmarks.distributed
"""

from __future__ import annotations

import argparse
import math
import os
import time
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from pyg_knn import distributed
from pyg_knn.distributed.ring import Ring

from .measure import watch_memory

K, SAMPLED = 16, 8  # the radius gives K neighbours too, on average


def gathered(own: Any) -> list[Any]:
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def check(x: Tensor, edges: Tensor, r: float | None) -> None:
    """Some rows of each rank, against float64 distances to every shard."""
    start, own = dist.get_rank() * len(x), []
    for row in torch.randint(len(x), (SAMPLED,)).tolist():
        first, last = torch.searchsorted(edges[1], edges.new_tensor([row, row + 1]) + start)
        own.append((x[row].tolist(), {start + row, *edges[0, first:last].tolist()}))
    for query, found in (sample for samples in gathered(own) for sample in samples):
        distance = x.double().sub_(x.new_tensor(query)).norm(dim=1)
        values, index = distance.topk(min(10 * K, len(x)), largest=False)
        pairs = list(zip(values.tolist(), (index + start).tolist(), strict=True))
        best = sorted(pair for shard in gathered(pairs) for pair in shard)
        expected = {i for d, i in best if d < r} if r else {i for _, i in best[: K + 1]}
        if found != expected:
            raise SystemExit(f"the row of {query} is {found}, and not {expected}")


def measure(x: Tensor, r: float | None) -> list[float]:
    wait, shift = torch.get_device_module(x.device).synchronize, Ring.shift
    sent, exchanging = 0, 0.0

    def counted(ring: Ring, step: int, tensor: Tensor) -> Tensor:
        nonlocal sent, exchanging
        wait()
        start, received = time.perf_counter(), shift(ring, step, tensor)
        wait()
        sent, exchanging = sent + tensor.nbytes, exchanging + time.perf_counter() - start
        return received

    peak = watch_memory(x.device)
    gathered(wait())
    start = time.perf_counter()
    with patch.object(Ring, "shift", counted):
        edges = distributed.radius_graph(x, r) if r else distributed.knn_graph(x, K)
    wait()
    figures = [time.perf_counter() - start, exchanging, peak() / len(x), sent / len(x)]
    check(x, edges, r)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10**6, help="on each rank")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device, gpus = torch.device(options.device), torch.cuda.device_count()
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    has_own_gpu = device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus
    dist.init_process_group("nccl" if has_own_gpu else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    radius = (3 * K / (4 * math.pi * size * options.points)) ** (1 / 3)

    lines = [
        "| Graph | Shards | Seconds | In exchanges | Peak, bytes a point | Sent, bytes a point |"
    ]
    lines.append("|---|---|--:|--:|--:|--:|")
    for name, r in {"kNN": None, "radius": radius}.items():
        for layout in ("slabs", "shuffled")[:size]:
            x = torch.rand(options.points, 3, device=device)
            if layout == "slabs":
                x[:, 0].add_(rank).div_(size)
            measure(x[: 10**5], r)  # loads the kernels
            columns = zip(*gathered(measure(x, r)), strict=True)
            cells = (", ".join(f"{value:.3g}" for value in column) for column in columns)
            lines.append(f"| {name} | {layout} | {' | '.join(cells)} |")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
