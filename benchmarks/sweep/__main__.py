"""Times every public name on seeded random workloads, and lists where it does worst."""

from __future__ import annotations

import argparse
import warnings
from contextlib import nullcontext
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import pyg_knn

from .trials import FAMILIES, Result, drawn, keys, measure

# A loss within either of these is not told from noise.
NOISE_SHARE, NOISE_MS = 0.1, 0.005


def line(result: Result) -> str:
    return (
        f"{result.ratio:6.2f}x {result.key:15} {result.ms:8.4g} ms, "
        f"{result.peer} {result.peer_ms:.4g}: {result.workload}"
    ) + ("" if result.is_right else " WRONG")


def is_behind(result: Result) -> bool:
    return result.ms - result.peer_ms > max(NOISE_SHARE * result.peer_ms, NOISE_MS)


def summary(name: str, results: list[Result]) -> str:
    raced = [result for result in results if result.peer != "floor"]
    ratios = [result.ratio for result in raced] or [float("nan")]
    return (
        f"| {name} | {len(results)} | {len(raced)} | {geometric_mean(ratios):.1f}x "
        f"| {min(ratios):.2f}x | {sum(map(is_behind, raced))} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(FAMILIES)}; or as in knn/7")
    parser.add_argument("--each", type=int, default=40, help="workloads for each family")
    parser.add_argument("--seed", type=int, default=0)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--sizes",
        type=int,
        nargs=2,
        default=(10, 10**7),
        help="the fewest and the most points or rows",
    )
    parser.add_argument("--seconds", type=float, default=0.03, help="to spend on each figure")
    parser.add_argument(
        "--real", type=Path, nargs="*", default=[], help=".npz files with 3-D 'pos'"
    )
    parser.add_argument("--skip", nargs="*", default=[], help="peers to leave out")
    options = parser.parse_args()
    if unknown := {name.split("/")[0] for name in options.names} - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")

    pyg_knn.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    real = [torch.from_numpy(np.load(path)["pos"]).float() for path in options.real]
    families = [name for name in options.names or FAMILIES if name in FAMILIES]
    results = []
    for key in [*keys(families, options.each), *(name for name in options.names if "/" in name)]:
        with threadpool_limits(options.threads) if options.device.type == "cpu" else nullcontext():
            trial = drawn(key, options.seed, options.device, real, options.sizes)
            results.append(measure(key, *trial, options.device, options.seconds, options.skip))
        print(line(results[-1]), flush=True)

    raced = sorted((r for r in results if r.peer != "floor"), key=lambda result: result.ratio)
    print("", "The worst:", *map(line, list(filter(is_behind, raced))[:40] or raced[:5]), sep="\n")
    print("\n| Family | Workloads | With a peer | Mean lead | Least lead | Behind |")
    print("|---|--:|--:|--:|--:|--:|")
    for family in families:
        print(summary(family, [r for r in results if r.key.startswith(f"{family}/")]))
    print(summary("All", results))
    if wrong := [result.key for result in results if not result.is_right]:
        raise SystemExit(f"pyg_knn's answer is wrong on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
