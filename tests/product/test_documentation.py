import doctest
import importlib
import math
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import fastrbm

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_docstring_examples_print_what_they_show():
    names = {"torch": torch, "math": math, "fastrbm": fastrbm, **vars(fastrbm.ops)}
    results = [
        doctest.testmod(importlib.import_module(module.name), extraglobs=names)
        for module in pkgutil.walk_packages(fastrbm.__path__, "fastrbm.")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.filterwarnings("error::fastrbm.AISWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), names)
    assert "fastrbm" in names or "ops" in names


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
