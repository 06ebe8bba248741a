"""The pooled lookup against keras.ops, over many warps of a real or simulated GPU."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import assert_close, reference_path, snapshot
from tests.tables.bags import eager_gradients

BAGS = 700


def rows_and_tables_after_a_step(dtype):
    random = np.random.default_rng(0)
    sizes = {"wide": (50, 70), "narrow": (3000, 3)}
    tables = ko.layers.EmbeddingTables(
        {name: ko.Table(*size, dtype) for name, size in sizes.items()},
        {
            "jagged": ko.Feature("wide", "sqrtn"),
            "padded": ko.Feature("wide", "mean"),
            "single": ko.Feature("narrow"),
        },
        output="concat",
        bad_ids="zeros",
    )
    tables.set_weights([random.integers(-8, 9, size) / 8 for size in sizes.values()])
    lengths = np.minimum(random.zipf(1.7, BAGS) - 1, 100)
    values = random.integers(-2, 52, lengths.sum() + 77)
    x = {
        "jagged": ko.Bags(values, lengths, random.random(len(values), "float32")),
        "padded": random.integers(-1, 8, (BAGS, 5)),
        "single": random.integers(-1, 3002, BAGS),
    }
    factors = keras.ops.array(random.normal(size=(BAGS, 143)), "float32")
    rows = tables(x)
    gradients = eager_gradients(lambda: keras.ops.sum(tables(x) * factors), tables.weights)
    ko.SparseSGD(0.01, stochastic_rounding=False).apply(gradients, tables.weights)
    return snapshot([rows, *tables.weights])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 2**-7)])
def test_the_lookup_and_its_gradient_are_those_of_the_reference_path(dtype, tolerance):
    got = rows_and_tables_after_a_step(dtype)
    with reference_path():
        expected = rows_and_tables_after_a_step(dtype)
    assert_close(got[:1], expected[:1])
    assert_close(got[1:], expected[1:], tolerance)


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("place", "value", "length", "message"),
    [(650, 9, 1, "Id 9 "), (0, 0, -3, "length -3 "), (0, 0, BAGS, f"length {BAGS} ")],
)
def test_bad_input_far_into_a_batch_is_found(place, value, length, message):
    tables = ko.layers.EmbeddingTables({"x": ko.Table(9, 2)}, {"x": ko.Feature("x", "sum")})
    values, lengths = np.zeros(BAGS, "int32"), np.ones(BAGS, "int32")
    values[place], lengths[200] = value, length
    with pytest.raises((ValueError, RuntimeWarning), match=message):  # noqa: PT012
        tables({"x": ko.Bags(values, lengths)})
        tables.metrics  # noqa: B018  (which reports what a GPU has found)
