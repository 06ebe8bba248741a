"""Ctrl-C at any point of an eager step leaves all of the step, or none of it."""

import itertools
import signal
import sys
from pathlib import Path

import pytest

import keras_opt as ko
from tests.models import Pair, averages, draw, full_stack, gradients, number, scaled
from tests.support import assert_close, assert_same, snapshot

PACKAGE = str(Path(ko.__file__).parent)


def pressing_at(line, presses, work):
    """Runs `work`, with Ctrl-C at that line of the package. Returns whether it came so far."""
    lines, has_pressed = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == line:
            has_pressed.append(True)
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        return trace

    # A shell starts a background job with the signal ignored.
    before, was_raised = signal.signal(signal.SIGINT, signal.default_int_handler), False
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        was_raised = True
    finally:
        sys.settrace(None)
        after = signal.signal(signal.SIGINT, before)
    assert after is signal.default_int_handler or presses > 1
    assert was_raised == bool(has_pressed)
    return was_raised


def around_stock(o):
    return o.FP16Optimizer(o.ModelAverage(o.Lookahead(o.SGD(0.1, momentum=0.5), k=2)))


@pytest.mark.parametrize("nest", [full_stack, around_stock])
def test_training_goes_on_after_ctrl_c_anywhere_in_a_step(nest):
    pair, outcomes = Pair(nest), set()
    pair.optimizer.build(pair.variables)
    for line in itertools.count(0, 37):
        grads = draw(line + 1)
        given = scaled(pair.optimizer, grads, pair.variables)
        if not pressing_at(line, 1, lambda given=given: pair.optimizer.apply(given)):
            break
        is_taken = number(pair.optimizer.iterations) > pair.loop.rule.updates
        pair.loop.train([grads] * is_taken).check(pair.optimizer, pair.variables)
        outcomes.add(is_taken)
    assert outcomes == {False, True}


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:A step was cut short")
@pytest.mark.parametrize("average", ["ExponentialAverage", "ModelAverage"])
def test_a_second_ctrl_c_in_the_first_step_leaves_no_count_ahead_of_its_copy(average):
    def nest(o):
        return getattr(o, average)(o.Lookahead(o.FusedAdam(1e-7), k=1))

    for line in itertools.count(0, 7):
        pair = Pair(nest)
        pair.optimizer.build(pair.variables)
        given = scaled(pair.optimizer, draw(1), pair.variables)
        if not pressing_at(line, 2, lambda pair=pair, given=given: pair.optimizer.apply(given)):
            break
        pair.train(gradients(2))
        assert_close(averages(pair.optimizer, pair.variables), draw(0))
    assert line > 100


def test_a_constraint_that_raises_takes_no_sample():
    errors = [RuntimeError]

    def constraint(values):
        if errors:
            raise errors.pop()
        return values

    pair = Pair(lambda o: o.ExponentialAverage(o.FusedAdam(1e-7)))
    pair.variables[0].constraint = constraint
    with pytest.raises(RuntimeError):
        pair.train(gradients(1))
    pair.train(gradients(1))
    assert_close(averages(pair.optimizer, pair.variables), draw(0))


@pytest.mark.once
def test_ctrl_c_anywhere_around_averaged_loses_no_training_weight():
    def look():
        with pair.optimizer.averaged():
            pass

    pair = Pair(full_stack).train(gradients(4))
    before = snapshot(pair.variables)
    for line in itertools.count():
        if not pressing_at(line, 1, look):
            break
        assert_same(pair.variables, before)
    pair.train(gradients(2, start=5)).check()
