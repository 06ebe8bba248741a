"""Runs the examples of the docstrings and of the manual."""

import doctest
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_opt as ko

pytestmark = pytest.mark.only(path="fused")

ROOT = Path(__file__).parent.parent
PUBLIC = [
    item
    for module in (ko, ko.callbacks, ko.interop, ko.layers)
    for item in (getattr(module, name) for name in module.__all__)
    if callable(item)
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("item", PUBLIC, ids=lambda item: item.__name__)
def test_each_public_name_has_an_example_that_holds(item):
    names = {"keras": keras, "ko": ko, "np": np}
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_of_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = PYTHON_BLOCK.findall(page.read_text()), {}
    assert blocks
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
