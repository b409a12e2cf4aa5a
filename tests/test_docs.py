"""The examples in docstrings and in the manual run, and print what they show."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

import pyg_knn

ROOT = Path(__file__).parents[1]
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
    "page",
    [
        "README.md",
        "docs/reference.md",
        "docs/periodic.md",
        "docs/sampling.md",
        "docs/transforms.md",
        "docs/scatter.md",
        "docs/selection.md",
        "docs/nn.md",
        "docs/pyg.md",
    ],
)
def test_pages(page):
    result = doctest.testfile(str(ROOT / page), module_relative=False, encoding="utf-8")
    assert result.attempted and not result.failed
