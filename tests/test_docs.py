"""The code in the docstrings and in the manual runs, and the reference is complete."""

import doctest
import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._optimizer.base_rule import BaseRule
from tests.support import ROOT

pytestmark = pytest.mark.only(path="fused")

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "notebooks/README.md"]
REFERENCE = ROOT / "docs/reference.md"
BLOCK = re.compile(r"^(?:<!-- only: ([a-z ]+) -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ko, ko.layers, ko.callbacks, ko.interop, ko.presets, ko.schedules)
    for name in module.__all__
    if callable(getattr(module, name))
}

each_public_name = pytest.mark.parametrize("item", PUBLIC.values(), ids=lambda item: item.__name__)


def each_page_with(language):
    pages = [page for page in PAGES if f"```{language}\n" in page.read_text()]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    """The blocks of a page that can run on this backend."""
    return [
        code
        for backends, found, code in BLOCK.findall(page.read_text())
        if found == language and (not backends or keras.backend.backend() in backends.split())
    ]


def paragraphs(item):
    return inspect.cleandoc(item.__doc__).split("\n\n")


def documented(item, title="Args"):
    sections = [
        text.partition("\n")[2] for text in paragraphs(item) if text.startswith(f"{title}:")
    ]
    return set(re.findall(r"^(\w+): ", textwrap.dedent("\n".join(sections)), re.MULTILINE))


def named(function):
    is_constructed = inspect.isclass(function) and not issubclass(function, tuple)
    found = inspect.signature(function.__init__ if is_constructed else function).parameters.values()
    return {p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}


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
    bases = [base for base in getattr(item, "__mro__", ())[1:] if base in PUBLIC.values()]
    inherited = {name for base in bases for name in documented(base)}
    assert documented(item) - inherited == named(item) - inherited
    if hasattr(item, "call"):
        assert documented(item, "Call arguments") == named(item.call)
    if inspect.isclass(item) and issubclass(item, keras.Optimizer | keras.Layer | ko.TargetNetwork):
        assert any(text.startswith(" ") for text in paragraphs(item)), "It has no formula."
        assert any(text.startswith("State:") for text in paragraphs(item))


@pytest.mark.once
def test_the_arguments_that_all_rules_share_are_documented():
    table = REFERENCE.read_text().split("### Arguments of every rule")[1].split("\n## ")[0]
    names = set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    assert names == set(BaseRule._arguments) - {"learning_rate", "weight_decay"}


@pytest.mark.once
def test_the_reference_lists_every_public_name():
    assert set(PUBLIC) <= set(re.findall(r"^::: (\S+)", REFERENCE.read_text(), re.MULTILINE))


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_of_a_kind_that_some_test_runs(page):
    # tests/devices and tests/on_keras_hub.py run the `py` blocks, and `text` is no code.
    kinds = {"python", "sh", "text", *["py"] * (page.name in ("devices.md", "keras-hub.md"))}
    assert {language for _, language, _ in BLOCK.findall(page.read_text())} <= kinds


@pytest.mark.unsampled  # some blocks are for one backend
@each_page_with("python")
def test_the_python_of_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, names = blocks(page, "python"), {"__name__": "manual"}
    if not found:
        pytest.skip("Its code is for another backend.")
    for block in found:
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.once
@pytest.mark.slow
@each_page_with("sh")
def test_the_commands_of_each_page_hold(page):
    """`python` runs. The others install or take hours, so `make` does a dry run and `pip` none."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "MAKEFLAGS": ""}
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True) or ["export"]
        if program == "pip":
            assert set(re.findall(r'"\.\[(\w+)\]"', line)) <= set(extras)
        elif program != "export":
            dry = ["--dry-run", "MAKE=true"] * (program == "make")
            command = [program, *arguments, *dry]
            done = subprocess.run(
                command, cwd=ROOT, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{line}\n{done.stderr}"


@pytest.mark.only("jax")
def test_the_manuals_jax_step_updates_in_place():
    page = ROOT / "docs/recipes.md"
    set_up, *others = blocks(page, "python")
    model_and_loss, loop = (next(b for b in others if x in b) for x in ("MeanSquared", "donate_"))
    names = {}
    exec(set_up + model_and_loss + loop, names)
    weights, state = ([value.copy() for value in names[name]] for name in ("weights", "state"))
    address, old = weights[0].unsafe_buffer_pointer(), np.array(weights[0])
    (new, _), _ = names["step"](weights, state, names["x"], names["y"])
    assert new.unsafe_buffer_pointer() == address
    assert not np.array_equal(new, old)


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_in_the_repository(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
