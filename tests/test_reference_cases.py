"""Replays training runs recorded from the original software; each file names its `source`.

A file holds an optimizer, starting weights and a list of steps. A step has unscaled `grads` and
may have `assign` (values written from outside first), `overflow` (a value that spoils the first
gradient), `raises` (text of the expected error) and the values expected afterwards.
"""

import collections
import contextlib
import json
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import averages, number
from tests.rules.table import RULES
from tests.support import assert_close, tensor, variable

CASES = sorted(Path(__file__).with_name("cases").glob("*.json"))
HOMES = {"": ko, "keras": keras.optimizers, "keras.schedules": keras.optimizers.schedules}
# The originals' defaults, where ours differ.
RECORDED_WITH = {
    "ExponentialAverage": {"warmup": False},
    "StochasticWeightAverage": {"start_step": 0},
    "FP16Optimizer": {"init_scale": 128.0},
}


def construct(description):
    if not (isinstance(description, dict) and "class" in description):
        return description
    home, _, name = description["class"].rpartition(".")
    arguments = {key: construct(value) for key, value in description["args"].items()}
    arguments = RECORDED_WITH.get(name, {}) | arguments
    if "groups" in arguments:  # as in torch, the first that matches sets every option
        rest = {"learning_rate_scale": 1.0, "weight_decay": arguments.get("weight_decay", 0.0)}
        groups = [rest | group for group in arguments["groups"]]
        arguments["groups"] = [ko.Group(group.pop("match"), **group) for group in groups]
    return getattr(HOMES[home], name)(**arguments)


def recorded_gradients(step, scale, dtype):
    for position, recorded in enumerate(step["grads"]):
        if recorded is None:
            yield None
            continue
        by_rows = isinstance(recorded, dict)
        values = np.array(recorded["values"] if by_rows else recorded, "float32")
        values *= scale
        if position == 0 and "overflow" in step:
            values.flat[0] = float(step["overflow"])
        values = tensor(values, dtype)
        if by_rows:
            values = ko.SparseRows(keras.ops.array(recorded["indices"], "int32"), values)
        yield values


def replay(step, optimizer, variables, case):
    for target, value in zip(variables, step.get("assign", ()), strict=False):
        if value is not None:
            target.assign(tensor(value, case["dtype"]))
    grads = list(recorded_gradients(step, number(optimizer.loss_scale), case["dtype"]))
    failure = "raises" in step and pytest.raises(FloatingPointError, match=step["raises"])
    with failure or contextlib.nullcontext():
        optimizer.apply(grads, variables)

    tolerance = case["rtol"], case["atol"]
    if "average" in step and isinstance(optimizer, ko.EnsembleRowwiseAdagrad):
        states = [optimizer.state_of(v) for v in variables]  # its average fills in unblended rows
        slow = [x["slow"] if x["steps"] else v for x, v in zip(states, variables, strict=True)]
        assert_close(slow, map(np.array, step["average"]), *tolerance)
    elif "average" in step:
        assert_close(averages(optimizer, variables), map(np.array, step["average"]), *tolerance)
    if "weights" in step:
        assert_close(variables, map(np.array, step["weights"]), *tolerance)
    for name in ("loss_scale", "iterations", "skipped_steps"):
        if name in step:
            assert number(getattr(optimizer, name)) == pytest.approx(step[name], rel=1e-6), name


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
@pytest.mark.unsampled
def test_reproduces_the_original_software(path):
    case = json.loads(path.read_text())
    variables = [variable(w, case["dtype"], f"w{i}") for i, w in enumerate(case["weights"])]
    optimizer = construct(case["optimizer"])
    optimizer.build(variables)
    for count, step in enumerate(case["steps"], start=1):
        try:
            replay(step, optimizer, variables, case)
        except AssertionError as error:
            error.add_note(f"at step {count}; expected values from {case['source']}")
            raise


@pytest.mark.once
def test_the_recorded_runs_are_found():
    expected = {name: entry.cases for name, entry in RULES.items() if entry.cases}
    expected |= {"lookahead": 3, "modelaverage": 2, "ema": 2, "swa": 2, "fp16": 7, "stack": 4}
    assert collections.Counter(path.stem.split("_")[0] for path in CASES) == expected
