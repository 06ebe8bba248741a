"""Small helpers that several test files share."""

import contextlib
import os
import unittest.mock
from pathlib import Path

import keras
import numpy as np

from keras_opt._build import loader
from keras_opt._kernels.selection import selector
from keras_opt._optimizer import summary

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
PATH = os.environ["KERAS_OPT_KERNELS"]

# Steps taken inside this context use keras.ops, so that one process can compare both paths.
reference_path = selector.switched_off


@contextlib.contextmanager
def interpreter():
    """Steps in this context run on the core's interpreter, as they do without a compiler."""
    before = interpreted_chunks()
    loader.core().ko_interpret_all(True)
    try:
        yield
    finally:
        loader.core().ko_interpret_all(False)
    assert interpreted_chunks() > before, "the interpreter did not run"


def interpreted_chunks():
    return loader.core().ko_interpreted_chunks()


def tensor(values, dtype="float32"):
    wide = "float64" if dtype == "float64" else "float32"
    return keras.ops.cast(keras.ops.convert_to_tensor(np.array(values, wide), wide), dtype)


def variable(values, dtype="float32", name=None):
    wide = "float64" if dtype == "float64" else "float32"
    return keras.Variable(np.array(values, wide), dtype=dtype, name=name)


def to_numpy(value):
    """A NumPy copy, with 16-bit floats widened to float32."""
    array = np.array(keras.ops.convert_to_numpy(value))
    return array.astype("float32") if array.dtype.name in ("float16", "bfloat16") else array


def snapshot(variables):
    return [to_numpy(v) for v in variables]


def assert_same(got, expected):
    """Two lists of variables or arrays agree bit for bit."""
    for i, (a, b) in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_array_equal(to_numpy(a), to_numpy(b), err_msg=f"item {i}")


def assert_close(got, expected, rtol=2e-5, atol=2e-6):
    """Two lists of variables or arrays agree within float32 rounding."""
    for i, (a, b) in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_allclose(to_numpy(a), to_numpy(b), rtol, atol, err_msg=f"item {i}")


def treatments(optimizer):
    """What `summary()` says a matrix rule makes of each variable, by its path."""
    lines, found = [], {}
    with unittest.mock.patch.object(summary, "_MOST_NAMES", 10_000):
        optimizer.summary(lines.append)
    for line in lines[0].splitlines()[3:-3]:
        if line[0] != " ":
            treatment = line.partition(": ")[2].partition("  ")[0]
        else:
            found[line.strip()] = treatment
    return found
