"""By what factor time and scratch memory grow with ten times the points, on hostile clouds."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import pyg_knn

from .measure import median_ms, watch_memory

CLOUDS: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda x: x,
    "equal": torch.ones_like,
    "line": lambda x: x[:, :1].repeat(1, 3),
    "lattice": lambda x: (x * round(len(x) ** (1 / 3))).floor() / round(len(x) ** (1 / 3)),
    "outlier": lambda x: torch.cat([x[1:], x[:1] + 1e12]),
}
CALLS: dict[str, Callable[[Tensor], Tensor]] = {
    "knn_graph": lambda x: pyg_knn.knn_graph(x, 16),
    "radius_graph": lambda x: pyg_knn.radius_graph(
        x, 1.6 / len(x) ** (1 / 3), max_num_neighbors=16
    ),
    "fps": lambda x: pyg_knn.fps(x, ratio=0.01),
}


def figures(call: Callable[[Tensor], Tensor], x: Tensor, seconds: float) -> tuple[float, int]:
    peak = watch_memory(x.device)
    kept = call(x).nbytes
    scratch = peak() - kept
    return median_ms(partial(call, x), x.device, seconds), max(scratch, 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--points", type=int, default=200_000, help="the smaller size")
    parser.add_argument("--seconds", type=float, default=0.1, help="to spend on each figure")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"| Time, scratch | {' | '.join(f'`{name}`' for name in CALLS)} |")
    print("|---" + "|--:" * len(CALLS) + "|")
    for name, cloud in CLOUDS.items():
        pair = [cloud(torch.rand(n * options.points, 3, device=options.device)) for n in (1, 10)]
        cells = [name]
        for call in CALLS.values():
            small, large = (figures(call, x, options.seconds) for x in pair)
            cells.append(f"{large[0] / small[0]:.1f}x, {large[1] / small[1]:.1f}x")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
