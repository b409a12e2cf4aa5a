"""The examples in docstrings and in the manual run, and print what they show."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["ops.knn", "ops.batch", "transforms.knn_graph"])
def test_docstrings(name):
    result = doctest.testmod(import_module(f"pyg_knn.{name}"))
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_pages(page):
    result = doctest.testfile(str(ROOT / page), module_relative=False, encoding="utf-8")
    assert result.attempted and not result.failed
