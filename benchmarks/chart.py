"""Draws the leads in the README's table as docs/leads.svg."""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent


def headline() -> dict[str, list[float]]:
    """For each input: our time and the best peer's on the GPU, and perhaps on the CPU."""
    section = (ROOT / "README.md").read_text().split("## Speed")[1].split("##")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| ")][1:]
    return {
        name.strip(): [float(found[0]) for cell in cells if (found := re.search(r"[\d.]+", cell))]
        for name, *cells in rows
    }


def main() -> None:
    rows = headline()
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    for first, label in [(0, "H100"), (2, "One CPU thread")]:
        leads = {i: ms[first + 1] / ms[first] for i, ms in enumerate(rows.values()) if ms[first:]}
        places = [i - 0.2 + 0.2 * first for i in leads]
        bars = axes.barh(places, [lead - 1 for lead in leads.values()], 0.4, left=1, label=label)
        axes.bar_label(bars, [f"{lead:.1f}x" for lead in leads.values()], padding=2, fontsize=8)
    axes.set(xscale="log", xlim=(1, 300), xlabel="Times as fast as the best peer")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_yticks(range(len(rows)), [name.replace("`", "") for name in rows], fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "leads"}):
        figure.savefig(ROOT / "docs" / "leads.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
