"""The layering that docs/architecture.md describes."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path
from types import FunctionType

import keras
import pytest

import keras_opt as ko

pytestmark = pytest.mark.once

PACKAGE = Path(ko.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
# From the bottom up. All other modules are at the top.
LAYERS = [
    "_types",
    "_build",
    "_keras",
    "_checks",
    "_trace",
    "_backend",
    "_kernels",
    "_step",
    "_arguments",
    "_state",
    "_saving",
    "_optimizer",
    "_rules",
    "_twins",
    "_wrappers",
    "_tables",
    "_interop",
    "_tools",
    "_callbacks",
    "_link",
]


def home(path):
    return path.parts[0].removesuffix(".py")


def height(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def module_of(path):
    return ("keras_opt", *path.with_suffix("").parts)[: -1 if path.stem == "__init__" else None]


def imported_by(path, source):
    """Wherever the import stands: in a function, or under TYPE_CHECKING, it still counts."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(("keras_opt", *path.parent.parts))
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_of(sources):
    return [
        (path, name.split(".")) for path in sources for name in imported_by(path, sources[path])
    ]


IMPORTS = imports_of(SOURCES)


def circle_in(sources):
    """Modules that import each other, directly or through others. Empty if there are none."""
    graph = {module_of(path): set() for path in sources}
    for path, name in imports_of(sources):
        prefixes = [tuple(name[:end]) for end in range(len(name), 0, -1)]
        graph[module_of(path)].update([module for module in prefixes if module in graph][:1])
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_imports_go_one_way():
    upward = [
        (path, name)
        for path, name in IMPORTS
        if name[0] == "keras_opt" and height(name[1]) > height(home(path))
    ]
    assert upward == []
    assert circle_in(SOURCES) == []


@pytest.mark.parametrize(
    "line",
    [
        "from keras_opt._step import step",
        "from . import step",
        "def late():\n    import keras_opt._step.rule_step",
        "if TYPE_CHECKING:\n    from keras_opt._step.rule_step import RuleStep",
    ],
)
def test_a_circle_within_one_layer_would_be_found(line):
    path = Path("_step/plan.py")
    assert ("keras_opt", "_step", "plan") in circle_in(SOURCES | {path: f"{SOURCES[path]}\n{line}"})


def is_private(name):
    return bool(re.match("_[a-z]", name))


OF_OPTIMIZERS = ("_optimizer", "_rules", "_twins", "_wrappers")


def test_only_the_optimizer_classes_use_an_optimizers_private_attributes():
    made = [ko.FusedAdam(), ko.EnsembleRowwiseAdagrad(), ko.FP16Optimizer(ko.FusedMuon())]
    names = {name for optimizer in made for name in dir(optimizer) if is_private(name)}
    used = [
        (path, node.attr)
        for path, source in SOURCES.items()
        if home(path) not in (*OF_OPTIMIZERS, "_keras")
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr in names
        if ast.unparse(node.value) not in ("self", "super()")
    ]
    assert "_state" in names
    assert used == []


def test_there_are_few_private_hooks():
    """A hook is a private method that one of our optimizer classes overrides in another."""
    public = (getattr(x, name) for x in (ko, ko.optimizers) for name in x.__all__)
    optimizers = [x for x in public if isinstance(x, type) and issubclass(x, keras.Optimizer)]
    ours = {x for cls in optimizers for x in cls.__mro__ if x.__module__.startswith("keras_opt.")}
    hooks = {
        name
        for cls in ours
        for name, value in vars(cls).items()
        if is_private(name) and isinstance(value, FunctionType | property | classmethod)
        if any(name in vars(base) for base in ours.intersection(cls.__mro__[1:]))
    }
    assert 10 < len(hooks) <= 30, sorted(hooks)


def test_only_the_keras_package_reads_the_call_stack():
    reads = r"_getframe|currentframe|inspect\.stack|\bf_back\b"
    assert {home(path) for path, text in SOURCES.items() if re.search(reads, text)} == {"_keras"}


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
    assert public == {"callbacks", "interop", "layers", "ops", "optimizers", "presets", "schedules"}
