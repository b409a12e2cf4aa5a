"""Times pyg_knn beside every installed peer, checks each answer, and prints a Markdown table."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from . import knn, workloads
from .measure import Reference, median_ms

DOCS = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def default_cases(device: torch.device) -> list[str]:
    most = 10**7 if device.type == "cuda" else 10**6
    cases = workloads.CASES["knn"].items()
    return [f"knn/{name}" for name, case in cases if case.dim <= 4 and case.size <= most]


def figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def row(name: str, peers: dict[str, knn.Entry], options: argparse.Namespace) -> list[str]:
    case = workloads.CASES["knn"][name.removeprefix("knn/")]
    points = torch.from_numpy(workloads.points(case, options.seed)).to(options.device)
    reference = Reference(points, case.k)
    cells, times = [name], {}
    for label, entry in (knn.OURS | peers).items():
        try:
            contender = entry(points, case.k)
            if contender is None:
                cells.append("not run")
                continue
            right = reference.share_right(contender.neighbours(contender.run()))
        except Exception as error:
            if label in knn.OURS:
                raise
            print(f"{label} failed on {name}: {error!r:.300}", file=sys.stderr)
            cells.append("failed")
            continue
        if right < 1 and label in knn.OURS:
            raise SystemExit(f"{label} got only {right:.1%} of the sampled rows of {name} right")
        times[label] = median_ms(contender.run, options.device, options.seconds)
        cells.append(figure(times[label]) + (f" ({int(100 * right)}%)" if right < 1 else ""))
    best = min((ms for label, ms in times.items() if label in peers), default=None)
    return [*cells, "" if best is None else f"{best / times['knn_graph']:.1f}x"]


def table(peers: dict[str, knn.Entry], options: argparse.Namespace) -> Iterator[str]:
    header = ["Case", *(f"`{name}`" for name in knn.OURS), *peers, "Lead"]
    yield f"| {' | '.join(header)} |"
    yield "|---" + "|--:" * (len(header) - 1) + "|"
    for name in options.cases or default_cases(options.device):
        yield f"| {' | '.join(row(name, peers, options))} |"


def write_docs(section: str, lines: list[str]) -> None:
    body = "\n".join([f"<!-- {section} -->", *lines, "<!-- end -->"])
    pattern = f"<!-- {section} -->.*?<!-- end -->"
    DOCS.write_text(re.sub(pattern, body, DOCS.read_text(), flags=re.DOTALL))


def main() -> None:
    known = [f"knn/{name}" for name in workloads.CASES["knn"]]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each figure")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    peers = {} if options.no_peers else knn.installed_peers(options.device)
    if options.device.type == "cpu":
        # A peer's thread pool can be limited only once it is loaded.
        for entry in peers.values():
            entry(torch.rand(1, 4, 3), 1)
    torch.set_num_threads(options.threads)
    lines = []
    with threadpool_limits(options.threads):
        for line in table(peers, options):
            print(line, flush=True)
            lines.append(line)
    if options.write:
        threads = "one thread" if options.threads == 1 else "all threads"
        write_docs("cuda" if options.device.type == "cuda" else f"cpu, {threads}", lines)


if __name__ == "__main__":
    main()
