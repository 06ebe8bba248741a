"""A step's work grows in proportion to the variables and groups. It is counted, not timed."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.rules.table import RULES
from tests.support import assert_close, tensor, variable

PACKAGE = str(Path(ko.__file__).parent)


def layers_of(count):
    shapes = {"kernel": (4, 2), "bias": (2,)}
    return [
        [keras.Variable("ones", shape, name=f"layer{i}_{name}") for name, shape in shapes.items()]
        for i in range(count)
    ]


def lines_in_a_step(make, count):
    """How many lines of the package one step runs. Each turn of a loop counts."""
    layers = layers_of(count)
    optimizer, variables = make(layers), [each for layer in layers for each in layer]
    gradients = [keras.ops.ones(each.shape) for each in variables]
    optimizer.apply(gradients, variables)
    lines = 0

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    sys.settrace(count_line)
    try:
        optimizer.apply(gradients, variables)
    finally:
        sys.settrace(before)
    return lines


def assert_linear(make):
    few, more, most = (lines_in_a_step(make, count) for count in (10, 30, 50))
    assert most - more <= 1.01 * (more - few)


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", RULES)
def test_a_step_is_linear_with_a_rate_for_each_layer(name):
    assert_linear(lambda layers: RULES[name].make(groups=ko.layerwise_decay(layers, 0.99)))


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["adam", "lamb", "adafactor", "muon", "soap", "lazyadam"])
def test_a_step_is_linear_with_a_formula_for_each_layer(name):
    argument = {"muon": "momentum", "adafactor": "clip_threshold"}.get(name, "beta_1")

    def make(layers):
        options = ({argument: 0.5 + i / 1000} for i in range(len(layers)))
        return RULES[name].make(groups=[ko.Group(f"layer{i}_", **x) for i, x in enumerate(options)])

    assert_linear(make)


@pytest.mark.parametrize("name", ["muon", "soap", "lamb"])
@pytest.mark.parametrize("argument", ["learning_rate_scale", "own_formula"])
def test_each_group_steps_as_it_would_alone(name, argument):
    random, rule = np.random.default_rng(0), RULES[name]
    starts = [random.normal(size=(3 + i % 2, 3)).astype("float32") for i in range(10)]
    steps = [[random.normal(size=x.shape).astype("float32") for x in starts] for _ in range(3)]
    if argument == "own_formula":
        argument = "momentum" if name == "muon" else "beta_1"

    def trained(indices):
        variables = [variable(starts[i], name=f"w{i}") for i in indices]
        groups = [ko.Group(f"w{i}", **{argument: 0.5 + i / 50}) for i in indices]
        optimizer = rule.make(groups=groups)
        for step in steps:
            optimizer.apply([tensor(step[i]) for i in indices], variables)
        return [each.numpy() for each in variables]

    assert_close(trained(range(10)), [trained([i])[0] for i in range(10)])
