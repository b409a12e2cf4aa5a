"""Times pyg_knn beside every installed peer, checks each answer, and prints Markdown tables."""

from __future__ import annotations

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from . import workloads
from .families import FAMILIES
from .measure import Entry, Family, median_ms

DOCS = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def chosen_cases(kind: str, options: argparse.Namespace) -> list[str]:
    is_whole = not options.cases or kind in options.cases

    def is_quick(case: workloads.Case) -> bool:
        most = 10**6 if case.dim <= 4 else 20_000
        return not kind.startswith("knn") or options.device.type == "cuda" or case.size <= most

    return [
        f"{kind}/{name}"
        for name, case in workloads.CASES[kind].items()
        if f"{kind}/{name}" in options.cases or (is_whole and is_quick(case))
    ]


def installed_peers(family: Family, case: workloads.Case, device: torch.device) -> dict[str, Entry]:
    named = {peer.__name__.lstrip("_"): peer for peer in family.peers[device.type]}
    peers = {name: peer for name, peer in named.items() if find_spec(name)}
    if device.type == "cpu":
        # A peer's thread pool can be limited only once it is loaded.
        case = dataclasses.replace(case, examples=1, size=4, k=1, r=0)
        for entry in peers.values():
            entry(family.draw(case, 0, device), case)
    return peers


def figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def row(
    name: str, family: Family, peers: dict[str, Entry], options: argparse.Namespace
) -> list[str]:
    kind, own_name = name.split("/")
    case = workloads.CASES[kind][own_name]
    case = dataclasses.replace(case, size=round(case.size * options.scale))
    points = family.draw(case, options.seed, options.device)
    share_right = family.check(points, case)
    cells, times = [name], {}
    for label, entry in (family.ours | peers).items():
        try:
            contender = entry(points, case)
            if contender is None:
                cells.append("not run")
                continue
            right = share_right(contender.answer(contender.run()))
        except Exception as error:
            if label in family.ours:
                raise
            print(f"{label} failed on {name}: {error!r:.300}", file=sys.stderr)
            cells.append("failed")
            continue
        if right < 1 and label in family.ours:
            raise SystemExit(f"{label} got only {right:.1%} of the sampled rows of {name} right")
        times[label] = median_ms(contender.run, options.device, options.seconds)
        cells.append(figure(times[label]) + (f" ({int(100 * right)}%)" if right < 1 else ""))
    best = min((ms for label, ms in times.items() if label in peers), default=None)
    return [*cells, "" if best is None else f"{best / next(iter(times.values())):.1f}x"]


def table(
    names: list[str], family: Family, peers: dict[str, Entry], options: argparse.Namespace
) -> Iterator[str]:
    header = ["Case", *(f"`{name}`" for name in family.ours), *peers, "Lead"]
    yield f"| {' | '.join(header)} |"
    yield "|---" + "|--:" * (len(header) - 1) + "|"
    for name in names:
        yield f"| {' | '.join(row(name, family, peers, options))} |"


def write_docs(section: str, lines: list[str]) -> None:
    body = "\n".join([f"<!-- {section} -->", *lines, "<!-- end -->"])
    pattern = f"<!-- {section} -->.*?<!-- end -->"
    DOCS.write_text(re.sub(pattern, body, DOCS.read_text(), flags=re.DOTALL))


def main() -> None:
    known = [*FAMILIES, *(f"{kind}/{name}" for kind in FAMILIES for name in workloads.CASES[kind])]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--scale", type=float, default=1, help="a factor on the points of each example"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each figure")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    torch.set_num_threads(options.threads)
    threads = "one thread" if options.threads == 1 else "all threads"
    machine = "cuda" if options.device.type == "cuda" else f"cpu, {threads}"
    for kind, family in FAMILIES.items():
        if not (names := chosen_cases(kind, options)):
            continue
        first = next(iter(workloads.CASES[kind].values()))
        peers = {} if options.no_peers else installed_peers(family, first, options.device)
        lines = []
        with threadpool_limits(options.threads):
            for line in table(names, family, peers, options):
                print(line, flush=True)
                lines.append(line)
        print()
        if options.write:
            write_docs(f"{kind}, {machine}", lines)


if __name__ == "__main__":
    main()
