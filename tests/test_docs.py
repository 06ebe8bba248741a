"""The examples of the docstrings and of the manual run, and the reference is whole and fresh."""

import doctest
import functools
import inspect
import re

import keras
import numpy as np
import pytest

import keras_opt as ko
from docs import make_reference
from docs.make_reference import PUBLIC, entries, paragraphs, parameters, public_bases
from keras_opt import _rules
from keras_opt._base.base_rule import BaseRule
from tests.support import ROOT

pytestmark = pytest.mark.only(path="fused")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMPUTE_NOTHING = (ko.SparseRows, ko.Slot, ko.callbacks.UseAverage)

each_public_name = pytest.mark.parametrize("item", PUBLIC.values(), ids=lambda item: item.__name__)


def documented(item, title="Args"):
    sections = [part.text for part in paragraphs(item.__doc__) if part.kind == title]
    return {name for section in sections for name in entries(section)} - {"**kwargs"}


def named(function):
    return {p.name for p in parameters(function) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_public_name
def test_each_public_name_has_an_example_that_holds(item):
    names = {"keras": keras, "ko": ko, "np": np}
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0


@pytest.mark.once
@each_public_name
def test_each_public_name_documents_its_arguments_formula_and_state(item):
    inherited = {name for base in public_bases(item) for name in documented(base)}
    assert documented(item) - inherited == named(item) - inherited
    if hasattr(item, "call"):
        assert documented(item, "Call arguments") == named(item.call)
    if inspect.isclass(item) and item not in COMPUTE_NOTHING:
        assert {"formula", "State"} <= {part.kind for part in paragraphs(item.__doc__)}


@pytest.mark.once
def test_the_arguments_that_all_rules_share_are_documented():
    assert documented(_rules) == set(BaseRule._arguments) - {"learning_rate", "weight_decay"}


@pytest.mark.once
def test_the_reference_is_fresh():
    assert make_reference.PAGE.read_text() == make_reference.page(), "Run `make docs`."


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_of_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = PYTHON_BLOCK.findall(page.read_text()), {}
    assert blocks
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.only("jax")
def test_the_manuals_jax_step_updates_in_place():
    import jax

    weights, optimizer = keras.Variable(np.ones(4096, "float32")), ko.FusedAdam(0.25)
    optimizer.build([weights])
    names = {"functools": functools, "jax": jax, "optimizer": optimizer}
    names["loss"] = lambda weights, batch: (weights[0] * batch).sum()
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)[1], names)
    state, old = [v.value.copy() for v in optimizer.variables], weights.value.copy()
    address = old.unsafe_buffer_pointer()
    (new,), _ = names["step"]([old], state, 1.0)
    assert new.unsafe_buffer_pointer() == address
    np.testing.assert_allclose(new, 0.75, rtol=1e-6)


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
