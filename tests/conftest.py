"""One process tests one backend on one path; `make test` runs all six."""

import gc
import os
import sys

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
from tests.support import PATH, interpreted_chunks

pytest_plugins = ["pytester", "tests.choice"]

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


def pytest_collection_finish():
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

    for name in ("measure", "sums", "tabulate", "update"):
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
