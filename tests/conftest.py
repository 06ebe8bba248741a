"""One process tests one backend on one path; `make test` runs all six."""

import collections
import gc
import os
import sys
import zlib

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("KERAS_OPT_KERNELS", "fused")
# Compiling is most of the suite's time. This spares only the tuning of machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Several test processes share the cores, so an idle thread must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Only oneDNN's allocator counts memory, and TensorFlow turns it on by the processor's model.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import hypothesis
import keras
import pytest

from keras_opt._kernels import check, reference
from keras_opt._kernels.lookup import reference_lookup
from keras_opt._kernels.selection import selector
from tests.support import BACKEND, IS_SAMPLED, PATH, interpreted_chunks

hypothesis.settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), max_examples=300, derandomize=False
)
hypothesis.settings.load_profile("quick")


def names_this_suite(mark):
    return (not mark.args or BACKEND in mark.args) and mark.kwargs.get("path") in (None, PATH)


def belongs_here(item):
    if item.get_closest_marker("once"):
        return (BACKEND, PATH) == ("torch", "fused")
    return all(map(names_this_suite, item.iter_markers("only")))


def is_marked_sampled(item):
    return any(map(names_this_suite, item.iter_markers("sampled")))


def outside_the_sample(items):
    """Two of every three `sampled` cases. Each backend keeps another third."""
    turn = ("torch", "jax", "tensorflow").index(BACKEND)
    return {item for i, item in enumerate(filter(is_marked_sampled, items)) if i % 3 != turn}


def left_to_the_other_compiled_backend(items):
    """JAX and TensorFlow each take half of a parametrized test's cases. torch runs them all."""
    if BACKEND == "torch" or PATH == "reference":  # where the slow cases are marked `sampled`
        return set()
    cases_of = collections.defaultdict(list)
    for item in items:
        # A file with another name is run by a test or a target of its own, for one backend.
        is_in_suite = item.path.name.startswith("test_")
        runs_everywhere = is_in_suite and not any(mark.args for mark in item.iter_markers("only"))
        has_original_numbers = item.path.name == "test_reference_cases.py"
        if runs_everywhere and not has_original_numbers and not is_marked_sampled(item):
            cases_of[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for cases in cases_of.values():
        # Shuffled, or one backend would always get the same value of a parameter that has two.
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        if len(cases) > 2:
            left_out.update(cases[BACKEND == "jax" :: 2])
    return left_out


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if not belongs_here(item)}
    if IS_SAMPLED:
        here = list(filter(belongs_here, items))
        left_out |= outside_the_sample(here) | left_to_the_other_compiled_backend(here)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    # The frameworks' millions of objects would be walked again at every full collection.
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def no_fallback(request, monkeypatch):
    """Fail a test of the fused path if keras.ops does a kernel's work."""
    if PATH != "fused" or request.node.get_closest_marker("uses_keras_ops"):
        return

    def guarded(function):
        def run(*args, **kwargs):
            is_the_check = sys._getframe(1).f_globals is vars(check)
            assert selector.is_switched_off or is_the_check, "the fused path fell back to keras.ops"
            return function(*args, **kwargs)

        return run

    for name in ("measure", "sums", "update"):
        monkeypatch.setattr(reference, name, guarded(getattr(reference, name)))
    if request.node.path.name != "on_mesh.py":  # where a lookup is XLA's own by design
        monkeypatch.setattr(reference_lookup, "look_up", guarded(reference_lookup.look_up))


@pytest.fixture(autouse=True)
def no_interpreter(request):
    """Fail a test of the fused path if a rule runs without its compiled loop."""
    is_watched = PATH == "fused" and not request.node.get_closest_marker("uses_interpreter")
    before = is_watched and interpreted_chunks()
    yield
    assert not is_watched or interpreted_chunks() == before, "a rule was interpreted"
