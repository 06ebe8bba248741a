"""A user's rule: what it can say, and what it is told when it says something else."""

import inspect
import math
import re

import keras
import numpy as np
import pytest

import keras_opt as ko
from examples import own_rules as own
from keras_opt import Slot, ops
from keras_opt._kernels.native import cuda_source, loops
from tests import models
from tests.models import TorchAdam, draw, gradients, make_variables, overflowing, train
from tests.rules.own import rule_of
from tests.support import assert_close, assert_same, snapshot, tensor, to_numpy, variable

once, only = pytest.mark.once, pytest.mark.only


@only("torch")
@pytest.mark.parametrize("name", ["NAdam", "Adadelta"])
def test_it_gives_torchs_numbers(name):
    variables, steps = make_variables(), gradients(9)
    steps[0][1] = steps[4][0] = None
    train(getattr(own, name)(0.05, weight_decay=0.1), variables, steps)
    assert_close(
        variables, TorchAdam(draw(0), name, lr=0.05, weight_decay=0.1).train(steps).weights
    )


def test_lars_follows_its_formula():
    variables, weights, momenta = make_variables(), draw(0), [0, 0]
    train(own.LARS(2.0, trust=0.01, weight_decay=0.1), variables, gradients(4))
    for grads in gradients(4):
        for i, (w, g) in enumerate(zip(weights, grads, strict=True)):
            u = g + 0.1 * w
            momenta[i] = 0.9 * momenta[i] + 2.0 * 0.01 * np.linalg.norm(w) / np.linalg.norm(u) * u
            w -= momenta[i]
    assert_close(variables, weights)


@only(path="fused")
def test_it_nests_and_resumes_in_the_middle_of_fit(tmp_path):
    rule = own.NAdam(0.05, 0.8, state_dtype="int8", groups=[ko.Group("bias", beta_2=0.5)])
    model = models.make_model(ko.FP16Optimizer(ko.Lookahead(rule, k=3)))
    data = models.make_data(4, spoiled=[1])
    models.fit(model, *data)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for each in (model, loaded):
        train(each.optimizer, each.weights, gradients(3))
    assert_same(*([*each.weights, *each.optimizer.variables] for each in (model, loaded)))


@once
def test_its_signature_and_its_kind_come_from_the_class():
    class Tuned(own.LARS):
        trust: float = ko.argument(0.5)
        offset: float = ko.argument(-1.0)

    class Other(Tuned):
        def update(self, w, g, s, h):
            return w

    class FromAdam(ko.FusedAdam):
        update = Other.update

    names = "learning_rate momentum trust offset weight_decay state_dtype master_weights kwargs"
    assert list(inspect.signature(Tuned).parameters) == names.split()
    assert (Tuned().trust, Tuned(offset=-2).offset) == (0.5, -2)
    assert models.number(rule_of(lambda w, g, s, h: w).learning_rate) == 0.25
    for cls, kind in {Tuned: b"LARS", Other: b"Other", FromAdam: b"FusedAdam"}.items():
        cls().save_own_variables(file := {})
        assert bytes(file["kind"]) == kind


# Each takes a namespace of functions, ours or NumPy's, a matrix and its gradient.
REDUCTIONS = {
    "sums": lambda f, w, g: g * f.sum(w) + f.mean(g * g) - f.norm(w - g),
    "a sum that needs a sum": lambda f, w, g: g / f.norm(g - f.mean(g)),
    "more sums than one pass has": lambda f, w, g: w + sum(f.mean(g * w**k) for k in range(1, 7)),
    "along each axis": lambda f, w, g: g * f.mean(w, 0) + f.sum(g, 1) - f.norm(w * g, -1),
    "along two axes": lambda f, w, g: g * f.mean(w, (0, 2)) + f.sum(g, (0, 1)),
    "a sum of sums": lambda f, w, g: w + f.mean(f.sum(g, 1) ** 2),
    "a result that broadcasts": lambda f, w, g: f.mean(g, 1),
    "a choice of the smaller shape": lambda f, w, g: f.sum(
        f.where(f.sum(w * w) < 0, g, f.mean(g, 0)), 0
    ),
}


class InNumPy:
    where = staticmethod(np.where)

    def sum(self, x, axis=None):
        return np.sum(x, axis, keepdims=True)

    def mean(self, x, axis=None):
        return np.mean(x, axis, keepdims=True)

    def norm(self, x, axis=None):
        return np.sqrt(self.sum(x * x, axis))


@only("torch")
@pytest.mark.parametrize("shape", [(3, 1, 5), (7, 41, 131)])
@pytest.mark.parametrize("formula", REDUCTIONS.values(), ids=REDUCTIONS)
def test_reductions_give_numpys_numbers(formula, shape):
    (w,), (g,) = draw(0, [shape]), draw(1, [shape])
    moved = variable(w)
    rule_of(lambda w, g, s, h: formula(ops, w, g), clipvalue=1.5).apply([tensor(g)], [moved])
    assert_close([moved], [np.broadcast_to(formula(InNumPy(), w, g.clip(-1.5, 1.5)), shape)])


def test_a_total_runs_over_groups_and_leaves_out_a_variable_with_no_gradient():
    def formula(w, g, s, h):
        s.seen = s.seen + ops.total(h.rate * (g + h.decay * w))
        return w + s.seen

    groups = [ko.Group("w1", learning_rate_scale=2.0, weight_decay=1.0)]
    optimizer = rule_of(formula, {"seen": Slot(start=8.0, shape=(), shared=True)}, groups=groups)
    variables = [variable([0.0, 0.0], name="w0"), variable([2.0], name="w1")]
    train(optimizer, variables, [[[1.0, 3.0], [2.0]], [[4.0, 0.0], None]])
    assert_same(variables, [np.array([23.0, 23.0]), np.array([13.0])])


@pytest.mark.parametrize("batched", [False, True])
def test_whole_sees_real_tensors_unless_the_step_is_skipped_or_not_due(batched):
    calls = []

    def squashed(x, limit):
        calls.append(tuple(x.shape))
        return limit * keras.ops.tanh(x)

    def formula(w, g, s, h):
        return w - ops.whole(squashed, 2 * g, 0.5, when=h.t != 2, batched=batched)

    optimizer, shapes = ko.FP16Optimizer(rule_of(formula)), [(4,)] * 2
    variables, (a, b, c) = make_variables(shapes=shapes), gradients(3, shapes)
    optimizer.build(variables)
    calls.clear()
    train(optimizer, variables, [[a[0], None], [overflowing()[1]] * 2, b, c])
    moves = [
        np.tanh(2 * a[0]) / 2 + 2 * b[0] + np.tanh(2 * c[0]) / 2,
        np.tanh(2 * b[1]) / 2 + 2 * c[1],
    ]
    assert_close(variables, [w - move for w, move in zip(draw(0, shapes), moves, strict=True)])
    assert calls == ([(1, 4), (2, 4), (2, 4)] if batched else [(4,)] * 3)


@only("torch")
def test_a_slot_of_its_own_shape_starts_where_it_says_and_keeps_its_own_memory():
    def formula(w, g, s, h):
        s.old, s.last = s.last, g
        return w + s.old

    slots = {"old": Slot(shape=(2,)), "last": Slot(start=5.0, shape=(2,))}
    w, g, optimizer = variable([0.0, 0.0]), tensor([1.0, 2.0]), rule_of(formula, slots)
    optimizer.apply([g], [w])
    g *= 10
    optimizer.apply([g], [w])
    assert to_numpy(w).tolist() == [6, 7]


def counted(w, g, s, h):
    s.r = ops.mean(g)
    return ops.sum(s.r)


def gram_of(g):
    return g @ keras.ops.transpose(g)


# With weights and gradients of ones, in shape (3, 4).
SHAPES_KEPT = {
    "a known choice": (
        lambda w, g, s, h: ops.sum(ops.where(h.t > 50, g, ops.mean(g, 0)), 0),
        {},
        3,
    ),
    "a start": (lambda w, g, s, h: ops.sum(s.r, 1), {"r": Slot(start=2.0)}, 8),
    "a start in its own shape": (
        lambda w, g, s, h: ops.sum(ops.whole(gram_of, g, like=s.r) + s.r),
        {"r": Slot(start=1.0, shape=(3, 3))},
        45,
    ),
    "an assigned number": (counted, {"r": Slot(shape=(3, 1))}, 3),
    "one for each element": (counted, {"r": Slot()}, 12),
    "no decay": (lambda w, g, s, h: 5 + ops.mean(h.decay * w, 0), {}, 5),
    "one number": (lambda w, g, s, h: 2 * ops.whole(keras.ops.max, g, like=h.rate), {}, 2),
}


@pytest.mark.parametrize(("formula", "slots", "expected"), SHAPES_KEPT.values(), ids=SHAPES_KEPT)
def test_a_value_keeps_its_shape_in_an_eager_step(formula, slots, expected):
    def update(w, g, s, h):
        for name in slots:
            s[name] = s[name]
        return w * formula(w, g, s, h)

    w = variable(np.ones((3, 4)))
    rule_of(update, slots).apply([tensor(np.ones((3, 4)))], [w])
    assert_close([w], [np.full((3, 4), float(expected))])


@once
def test_a_scalar_variable_takes_a_slot_of_its_own_shape():
    def formula(w, g, s, h):
        s.r = s.r + g
        return w + s.r

    train(rule_of(formula, {"r": Slot(shape=())}), [w := variable(1.0)], [[2.0], [3.0]])
    assert to_numpy(w) == 8


@once
def test_a_variable_adds_to_a_total_that_it_does_not_use():
    def formula(w, g, s, h):
        count = ops.total(g)
        return g * count if len(h.shape) == 2 else g / ops.norm(g)

    variables = make_variables()
    train(rule_of(formula), variables, [[np.ones((3, 4)), np.ones(4)]])
    assert_close(variables, [np.full((3, 4), 16.0), np.full(4, 0.5)])


@once
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_an_if_may_ask_whether_there_is_decay(decay):
    def formula(w, g, s, h):
        tests = h.decay, h.decay > 0, h.decay != 0, 0 < h.decay, not h.decay == 0  # noqa: SIM201, SIM300
        return w * sum(1.0 for test in tests if test)

    train(rule_of(formula, weight_decay=decay), [w := variable([1.0])], [[[1.0]]])
    assert to_numpy(w) == 10 * decay


@only("torch")
def test_a_view_from_whole_does_not_see_the_update():
    def formula(w, g, s, h):
        old, s.m = s.m, s.m + g
        return ops.whole(lambda x: x[:1], old, like=ops.mean(g, 0))

    w = variable(np.zeros((40, 512)))
    train(rule_of(formula, {"m": Slot()}), [w], [[np.ones((40, 512))]] * 2)
    assert_same([w], [np.ones((40, 512))])


@once
def test_a_plain_value_is_a_new_default_and_a_range_leaves_room_for_a_schedule():
    class Plain(ko.Rule):
        learning_rate: float = 0.5
        weight_decay: float = 0.25

        def update(self, w, g, s, h):
            return w * (h.rate + h.decay)

    class Ranged(Plain):
        learning_rate: float = ko.argument(0.5, "(0, inf)")

    for optimizer, expected in ((Plain(), 0.75), (Ranged(lambda: 2.0), 2.25)):
        train(optimizer, [w := variable([1.0])], [[[1.0]]])
        assert to_numpy(w) == expected


def endless(w, g, s, h):
    while True:
        w = w + g


def without_the_quoted_line(error):
    """That line of a table below has the expected advice in it too."""
    return re.sub(r", line \d+\n.*", "", str(error))


SHARED = {"n": Slot(shape=(), shared=True)}
MISTAKES = [
    (lambda w, g, s, h: w if g > 0 else g, {}, "ops.where"),
    (lambda w, g, s, h: w if h.t == 1 else g, {}, "ops.where"),
    (lambda w, g, s, h: max(w, g), {}, "ops.maximum"),
    (lambda w, g, s, h: ops.where(g, w, g), {}, "comparison"),
    (lambda w, g, s, h: np.sqrt(g), {}, "keras_opt.ops"),
    (lambda w, g, s, h: np.linalg.norm(g), {}, "keras_opt.ops"),
    (lambda w, g, s, h: w * math.sqrt(h.t), {}, "keras_opt.ops"),
    (lambda w, g, s, h: keras.ops.sqrt(g), {}, "keras_opt.ops"),
    (lambda w, g, s, h: g.mean(), {}, "have no `mean`"),
    (lambda w, g, s, h: g[0], {}, "ops.whole"),
    (lambda w, g, s, h: w * np.ones(4), {}, "ops.whole"),
    (lambda w, g, s, h: ops.tanh(g), {}, "ops.whole"),
    (lambda w, g, s, h: w * h.lr, {}, "`rate`"),
    (lambda w, g, s, h: w / w.shape[0], {}, "h.shape"),
    (lambda w, g, s, h: h.t // 10, {}, "ops.whole"),
    (lambda w, g, s, h: ops.where((g > 0) & -1, w, g), {}, "write `not`"),
    (lambda w, g, s, h: ops.whole(sum, g, [w, g]), {}, "each one by itself"),
    (lambda w, g, s, h: ops.mean(g, 2), {}, "no axis 2"),
    (lambda w, g, s, h: s.m, {}, "'m', which `slots` does not declare"),
    (lambda w, g, s, h: setattr(s, "v", g), {"m": Slot()}, "'v', which `slots` does not"),
    (lambda w, g, s, h: setattr(s, "n", g), {"n": Slot(shape=())}, "'n' is one number"),
    (lambda w, g, s, h: setattr(s, "r", g), {"r": Slot(shape=(3, 1))}, "'r' has shape"),
    (lambda w, g, s, h: w * s.r, {"r": Slot(shape=(3,))}, "do not broadcast"),
    (endless, {}, "can have 4096 operations"),
]


@once
@pytest.mark.parametrize(("formula", "slots", "advice"), MISTAKES)
def test_a_mistake_names_its_line_and_its_fix_and_builds_nothing(formula, slots, advice):
    class Mistaken(ko.Rule):
        update = staticmethod(formula)

        def slots(self, shape):
            return slots

    optimizer, variables = ko.Lookahead(Mistaken()), make_variables()
    before = len(optimizer.variables)
    with pytest.raises((TypeError, ValueError, AttributeError)) as caught:
        train(optimizer, variables, gradients(1))
    line = formula.__code__.co_firstlineno + 2 * (formula is endless)
    assert f'"{__file__}", line {line}\n' in str(caught.value)
    assert advice in without_the_quoted_line(caught.value)
    assert len(optimizer.variables) == before
    assert_same(variables, draw(0))


@once
@pytest.mark.parametrize(
    ("formula", "slots", "advice"),
    [
        (lambda w, g, s, h: None, {}, "End it with `return`"),
        (lambda w, g, s, h: w, {"master": Slot()}, "Saved files use the name 'master'"),
        (lambda w, g, s, h: w, {"owner_of": Slot()}, "Saved files use the name"),
        (lambda w, g, s, h: w, {"m; int x": Slot()}, "letters, digits or underscores"),
        (lambda w, g, s, h: w, {"m": 0.0}, "must return a dict such as"),
        (lambda w, g, s, h: w, dict.fromkeys("abcdefg", Slot()), "can have 6 slots"),
        (lambda w, g, s, h: sum([g] * 300, w), {}, "can compute 256 values"),
        (lambda w, g, s, h: setattr(s, "n", h.t) or w, SHARED, "inside `ops.total`"),
        (lambda w, g, s, h: setattr(s, "n", len(h.shape)) or w, SHARED, "differs between groups"),
        (lambda w, g, s, h: ops.total(g) if len(h.shape) == 2 else w, {}, "outside the `if`"),
    ],
)
def test_a_rule_that_cannot_run_is_refused_by_the_build(formula, slots, advice):
    with pytest.raises((TypeError, ValueError)) as caught:
        rule_of(formula, slots).build(make_variables())
    assert advice in without_the_quoted_line(caught.value)


@once
def test_the_rate_of_the_optimizer_is_not_that_of_the_formula():
    class Mistaken(ko.Rule):
        def update(self, w, g, s, h):
            return w - g * self.learning_rate

    with pytest.raises(TypeError, match=r"is `h\.rate`"):
        Mistaken().build(make_variables())


@pytest.mark.parametrize("function", [keras.ops.transpose, lambda g: np.ones(g.shape)])
def test_a_whole_with_the_wrong_result_is_refused_before_fit_takes_the_weights(function):
    model = models.make_model(rule_of(lambda w, g, s, h: w - ops.whole(function, g)))
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=r"line \d+ must return tensors of shapes \[\(3, 4\)\]"):
        models.fit(model, *models.make_data(1))
    assert_same(model.weights, before)


@once
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (ko.Rule, "has no formula"),
        (lambda: ko.argument("fast"), "for a choice"),
        (lambda: ko.argument(0.9, "0 to 1"), "for a number"),
        (lambda: type("Bad", (ko.Rule,), {"iterations": ko.argument(3)}), "Choose another"),
        (lambda: Slot(small="int8"), "signed"),
        (lambda: Slot("signed", shape=(2,)), "Leave `shape` out"),
        (lambda: Slot("signed", "weights"), "Leave `small` out"),
        (lambda: Slot(shared=True), "one number"),
    ],
)
def test_a_wrong_declaration_says_what_to_write(make, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        make()


@once
def test_no_name_or_number_of_a_rule_reaches_generated_source():
    class Unmistakable(ko.Rule):
        def slots(self, shape):
            return {"unmistakable_slot": Slot()}

        def update(self, w, g, s, h):
            s.unmistakable_slot = 0.123456 * g
            return w - ops.norm(s.unmistakable_slot)

    optimizer = Unmistakable(name="unmistakable")
    optimizer.build([variable([1.0], name="unmistakable")])
    (partition,) = optimizer._plan().partitions
    updates = [*partition.updates, *partition.updates[0].sum_passes]
    formats = cuda_source.Formats.of(partition.parameters[0])
    sources = [loops.source(loop) for loop in loops.needed_by(updates)]
    sources += [cuda_source.module_for(update.formula, formats).source for update in updates]
    assert len(sources) == 4
    assert not re.search("(?i)unmistakable|123456", "".join(sources))


@once
def test_a_slot_that_is_read_and_never_assigned_is_refused():
    class Forgetful(ko.Rule):
        def slots(self, shape):
            return {"first": Slot(start="weights"), "unused": Slot(), "m": Slot()}

        def update(self, w, g, s, h):
            m = 0.9 * s.m + g
            return w - h.rate * (m + w - s.first)

    with pytest.raises(ValueError, match=r"never assigns.*`s\.m = \.\.\.`"):
        Forgetful().build(make_variables())


def test_a_slot_that_is_assigned_to_itself_keeps_its_value():
    class Masked(ko.Rule):
        def slots(self, shape):
            return {"mask": Slot()}

        def update(self, w, g, s, h):
            s.mask = s.mask
            return w - h.rate * s.mask * g

    w, optimizer = variable([0.0, 0.0]), Masked(1.0)
    optimizer.build([w])
    optimizer.set_state_of(w, {"mask": np.array([0.0, 1.0])})
    train(optimizer, [w], [[np.ones(2)]] * 2)
    assert to_numpy(w).tolist() == [0.0, -2.0]


DECAY_TERMS = {  # each with its value for a variable of shape (2, 3) that has no decay
    "sum": (lambda w, h: ops.sum(abs(h.decay * w) + 1), 6),
    "added to a number": (lambda w, h: ops.sum(h.rate + w * h.decay), 6),
    "subtracted": (lambda w, h: ops.sum(1 - h.rate * (h.decay * w)), 6),
    "axis": (lambda w, h: ops.sum(h.decay * w + 1, axis=1), 3),
    "summed first": (lambda w, h: ops.sum(ops.sum(h.decay * w, axis=1) + 1), 2),
    "mean": (lambda w, h: ops.sum(ops.mean(h.decay * w, axis=0) + 1), 3),
    "broadcast": (lambda w, h: ops.sum(ops.mean(w, axis=0) + h.decay * w), 6),
    "infinite factor": (lambda w, h: ops.sum(h.decay * (w / 0.0) + 1), 6),
    "whole": (lambda w, h: ops.sum(ops.whole(keras.ops.exp, h.decay * w)), 6),
}


@pytest.mark.parametrize(("term", "expected"), DECAY_TERMS.values(), ids=DECAY_TERMS)
def test_a_decay_term_keeps_its_shape_at_a_decay_of_0(term, expected):
    class Own(ko.Rule):
        def update(self, w, g, s, h):
            return w - g * term(w, h)

    w = variable(np.ones((2, 3)))
    Own(1.0, weight_decay=0.0).apply([tensor(np.ones((2, 3)))], [w])
    assert_close([w], [np.full((2, 3), 1.0 - expected)])
