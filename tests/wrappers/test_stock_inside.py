"""Every stock optimizer gives the same result inside a wrapper as outside."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import assert_rounded, gradients, make_variables, norm, number, train
from tests.support import assert_close, snapshot, tensor

pytestmark = pytest.mark.only(path="fused")

NOT_RULES = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}
STOCK = {
    name: cls
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and name not in NOT_RULES
}
BUSY = {"weight_decay": 0.1, "global_clipnorm": 2.0, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    "options", [{}, pytest.param(BUSY, marks=pytest.mark.once)], ids=["plain", "busy"]
)
@pytest.mark.parametrize("name", STOCK)
def test_masters_follow_the_bare_optimizer_in_float32(name, options):
    bare, expected = STOCK[name](0.05, **options), make_variables()
    for grads in gradients(4):
        bare.apply([tensor(g) for g in grads], expected)
    inner = STOCK[name](0.05, **options)
    optimizer = ko.FP16Optimizer(ko.ExponentialAverage(ko.Lookahead(inner, k=100), decay=0.0))
    variables = make_variables("bfloat16")
    train(optimizer, variables, gradients(4))
    assert_rounded(variables, snapshot(expected), "bfloat16")
    assert_close(inner.variables, bare.variables)


@pytest.mark.parametrize("period", [2, 3])
def test_the_norm_is_that_of_the_mean_that_it_accumulates(period):
    optimizer = ko.FP16Optimizer(keras.optimizers.SGD(gradient_accumulation_steps=period))
    steps = gradients(2 * period + 1)
    train(optimizer, make_variables(), steps)
    means = [np.mean(each, axis=0) for each in zip(*steps[period : 2 * period], strict=True)]
    assert number(optimizer.gradient_norm) == pytest.approx(norm(means), rel=1e-6)
