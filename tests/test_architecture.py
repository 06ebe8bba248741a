"""The layering that docs/architecture.md describes."""

import ast
import re
from pathlib import Path

import pytest

import keras_opt as ko

pytestmark = pytest.mark.once

PACKAGE = Path(ko.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
HEIGHTS = {"_keras": 0, "_checks": 0, "_backend": 1, "_core": 2, "_rules": 3, "_wrappers": 3}
TOP = 4


def home(path):
    return path.parts[0].removesuffix(".py")


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [(path, name.split(".")) for path, text in SOURCES.items() for name in imported_by(text)]


def test_imports_go_one_way():
    upward = [
        (path, name)
        for path, name in IMPORTS
        if name[0] == "keras_opt" and HEIGHTS.get(name[1], TOP) > HEIGHTS.get(home(path), TOP)
    ]
    assert upward == []


@pytest.mark.parametrize("framework", ["jax", "torch", "tensorflow"])
def test_a_framework_is_imported_only_by_its_own_backend(framework):
    importers = {path.parts[:2] for path, name in IMPORTS if name[0] == framework}
    assert importers == {("_backend", framework)}


def test_only_the_backend_package_asks_which_backend_runs():
    askers = {home(path) for path, text in SOURCES.items() if re.search(r"\bbackend\(\)", text)}
    assert askers == {"_backend"}


def test_private_keras_modules_have_one_home():
    assert {home(path) for path, name in IMPORTS if name[:2] == ["keras", "src"]} == {"_keras"}


def test_the_public_modules_are_deliberate():
    public = {home(path) for path in SOURCES if not home(path).startswith("_")}
    assert public == {"callbacks", "interop", "layers"}
