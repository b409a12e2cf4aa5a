"""The examples in docstrings and in the manual run, and print what they show."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest
from processes import torchrun

import pyg_knn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = sorted(
    {
        getattr(package, name).__module__
        for package in (pyg_knn, pyg_knn.nn, pyg_knn.transforms)
        for name in package.__all__
    }
)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    result = doctest.testmod(import_module(name))
    assert result.attempted and not result.failed


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```pycon" in p.read_text()], ids=lambda p: p.name
)
def test_pages(page):
    result = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert result.attempted and not result.failed


@pytest.mark.slow
def test_the_script_for_several_processes(tmp_path):
    (script,) = (
        s for page in PAGES for s in re.findall("```python\n(.*?)```", page.read_text(), re.S)
    )
    (tmp_path / "graph.py").write_text(script)
    result = torchrun(2, str(tmp_path / "graph.py"))
    assert re.findall(r"print.*# (.*)", script)[0] in result.stdout, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall("^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        assert anchor in ["", *slugs], (file, anchor)


def test_the_headline_figures_are_those_of_the_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    lines = (ROOT / "docs" / "benchmarks.md").read_text().splitlines()
    rows = [{*map(float, re.findall(r"\| (\d[\d.]*) ", line))} for line in lines]
    for name, figures in import_module("benchmarks.chart").headline().items():
        assert figures and all(
            any(row >= {*pair} for row in rows) for pair in (figures[:2], figures[2:])
        ), name
