"""A run that goes on in a new process ends as the unbroken one does. See `resume_child.py`."""

import itertools
import os
import pickle
import signal
import subprocess
import sys

import pytest

from tests.saving.resume_child import MAKERS, READS_RULES_FROM, RUNS
from tests.support import ROOT, assert_close, assert_same

pytestmark = [pytest.mark.once, pytest.mark.slow]

BACKENDS = ("torch", "jax", "tensorflow")


def child(job, backend, folder, status):
    process = subprocess.run(
        [sys.executable, "-m", "tests.saving.resume_child", job, folder],
        cwd=ROOT,
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert process.returncode == status, process.stderr
    return pickle.loads((folder / f"{backend}.{job}").read_bytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resume")


@pytest.fixture(scope="module")
def unbroken(folder):
    return {backend: child("stop", backend, folder, -signal.SIGKILL) for backend in BACKENDS}


@pytest.fixture(scope="module")
def resumed(folder, unbroken):
    return {backend: child("resume", backend, folder, 0) for backend in BACKENDS}


def assert_identical(got, expected):
    assert_same(got["outcome"], expected["outcome"])
    assert_same(got["state"], expected["state"])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("path", "kind"),
    [("fused", "keras"), ("fused", "weights.h5"), ("fused", "pickle"), ("reference", "keras")],
)
def test_the_same_backend_and_path_go_on_bit_for_bit(name, backend, path, kind, unbroken, resumed):
    got = resumed[backend][name, backend, path, kind, path]
    assert_identical(got, unbroken[backend][name, path])


@pytest.mark.parametrize("backend", BACKENDS)
def test_backup_and_restore_goes_on_bit_for_bit_after_a_kill(backend, unbroken, resumed):
    assert resumed[backend]["fit"]["epochs"] == [1, 2]
    assert_identical(resumed[backend]["fit"], unbroken[backend]["fit"])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(("writer", "reader"), list(itertools.permutations(BACKENDS, 2)))
def test_another_backend_goes_on_within_rounding(name, writer, reader, unbroken, resumed):
    got = resumed[reader][name, writer, "fused", "keras", "fused"]
    assert_close(got["outcome"], unbroken[writer][name, "fused"]["outcome"])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("first", "then"), [("fused", "reference"), ("reference", "fused")])
def test_the_other_path_goes_on_within_rounding(name, backend, first, then, unbroken, resumed):
    got = resumed[backend][name, backend, first, "weights.h5", then]
    assert_close(got["outcome"], unbroken[backend][name, first]["outcome"])


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize(("reader", "writer"), READS_RULES_FROM.items())
def test_every_rule_goes_on_under_another_backend(name, writer, reader, unbroken, resumed):
    assert_close(resumed[reader][name, writer], unbroken[writer][name])
