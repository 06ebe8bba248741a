"""The tracer, and the three ways in which a CPU runs a trace."""

import operator
import random
import re

import numpy as np
import pytest

import keras_opt as ko
from keras_opt import Rule, Slot, argument, ops
from keras_opt._build import compiler
from keras_opt._kernels.native import loops
from keras_opt._trace.values import Op
from tests.models import Pair, gradients, make_variables, train
from tests.rules.own import rule_of
from tests.rules.table import RULES
from tests.support import (
    BACKEND,
    ROOT,
    assert_close,
    assert_same,
    interpreter,
    snapshot,
    tensor,
    to_numpy,
    variable,
)

once, only = pytest.mark.once, pytest.mark.only


# Each takes a namespace of functions, ours or NumPy's, and three values.
OPERATIONS = [
    lambda f, a, b, c: a + b,
    lambda f, a, b, c: a - b,
    lambda f, a, b, c: 0.75 - a,
    lambda f, a, b, c: a * b,
    lambda f, a, b, c: a / b,
    lambda f, a, b, c: 2 / a,
    lambda f, a, b, c: -(a**3),
    lambda f, a, b, c: f.sqrt(abs(a)),
    lambda f, a, b, c: f.sqrt(a),
    lambda f, a, b, c: f.sign(a),
    lambda f, a, b, c: f.expm1(a),
    lambda f, a, b, c: f.exp(a),
    lambda f, a, b, c: f.log(a),
    lambda f, a, b, c: abs(a) ** b,
    lambda f, a, b, c: a % b,
    lambda f, a, b, c: (a != b) * 3 + ((a > 0) & ~(b > 0) | (a < -1)),
    lambda f, a, b, c: f.maximum(a, b),
    lambda f, a, b, c: f.minimum(a, b),
    *(
        lambda f, a, b, c, compare=compare: f.where(compare(a, b), c, a)
        for compare in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq)
    ),
]
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, np.inf, -np.inf, np.nan]


def random_rule(seed):
    """Up to six slots of any kind, and up to thirty operations on elements and on numbers."""
    choose = random.Random(seed)
    kinds = [choose.choice([None, "signed", "positive"]) for _ in range(seed % 7)]
    slots = {f"s{k}": Slot(kind, choose.choice([0.0, 0.5])) for k, kind in enumerate(kinds)}

    def formula(w, g, s, h):
        choose = random.Random(seed)
        values = [h.t, h.rate, h.decay, h.bias_correction(0.5), *(s[name] for name in slots), w, g]
        for _ in range(choose.randint(1, 30)):
            operands = choose.choices(values, range(1, len(values) + 1), k=3)
            values.append(choose.choice(OPERATIONS)(ops, *operands))
        for name in slots:
            setattr(s, name, choose.choice(values))
        if seed % 3 == 0:  # a sum, which the interpreter must add up in the loop's order
            values.append(ops.mean(ops.clip(values[-1] + g, -1, 1) > 0) + ops.sum(g * (g == 0.5)))
        return w + values[-1] if seed % 5 else choose.choice(values)

    state_dtype = choose.choice(["float32", "bfloat16", "int8"]) if any(kinds) else "float32"
    return rule_of(formula, slots, weight_decay=0.5, state_dtype=state_dtype, clipvalue=2.5)


@once
@pytest.mark.uses_interpreter
@pytest.mark.parametrize("seed", range(28))
def test_the_interpreter_and_the_compiled_loop_agree_on_random_expressions(seed):
    def run():
        rng, optimizer = np.random.default_rng(seed), random_rule(seed)

        def draw():
            return np.concatenate([rng.normal(size=700), rng.choice(AWKWARD, 77)])

        dtype = "float64" if seed % 4 == 3 else "float32"
        w, trail = variable(draw(), dtype), []
        for _ in range(3):
            w.assign(tensor(draw(), dtype))
            optimizer.apply([tensor(draw(), dtype)], [w])
            trail += snapshot([w, *optimizer.variables])
        return trail

    compiled = run()
    with interpreter():
        assert_same(run(), compiled)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@only(path=None if BACKEND == "torch" else "reference")  # all backends run the same loops
@pytest.mark.parametrize("k", range(len(OPERATIONS)))
def test_each_operation_gives_numpys_numbers(k):
    """On two elements, on an element and a number either way round, and on two numbers."""

    def results(f, w, g, t):
        pairs = [(w, g), (w, t), (t, g), (t, t - 1), (-t, 1000 * t), (1000 * t, t)]
        return [OPERATIONS[k](f, a, b, a + 7) for a, b in pairs]

    def formula(w, g, s, h):
        for name, result in zip("abcdef", results(ops, w, g, h.t), strict=True):
            setattr(s, name, result)
        return w

    w, g = (x.ravel().astype("float32") for x in np.meshgrid(AWKWARD, AWKWARD))
    optimizer = rule_of(formula, dict.fromkeys("abcdef", Slot()))
    optimizer.apply([tensor(g)], [variable(w)])
    expected = [np.broadcast_to(x, w.shape) for x in results(np, w, g, np.float32(1))]
    assert_close(optimizer.variables[-6:], expected)


def test_slots_may_trade_places_and_take_the_old_weights():
    def formula(w, g, s, h):
        s.a, s.b, s.old = s.b, s.a, w
        return g

    optimizer = rule_of(formula, {"a": Slot(start=1.0), "b": Slot(), "old": Slot()})
    w = variable([5.0])
    train(optimizer, [w], [[[6.0]], [[7.0]]])
    assert [to_numpy(v)[0] for v in (w, *optimizer.variables[-3:])] == [7, 1, 0, 6]


def test_there_is_a_trace_for_each_shape():
    class MatricesOnly(Rule):
        factor: float = argument(2.0)

        def slots(self, shape):
            return {"total": Slot()} if len(shape) == 2 else {}

        def update(self, w, g, s, h):
            if len(h.shape) < 2:
                return w - g
            s.total = s.total + g
            return w - self.factor * s.total

    variables = [variable([[0.0]]), variable([0.0])]
    train(ko.Lookahead(MatricesOnly(1.0, 3.0), alpha=1.0), variables, [[[[1.0]], [1.0]]] * 2)
    assert_same(variables, [np.array([[-9.0]]), np.array([-2.0])])


@once
def test_python_and_the_core_number_the_operations_alike():
    header = (ROOT / "custom_ops/core/operations.h").read_text()
    names = re.findall(r"k(\w+),", re.search(r"enum class Op[^}]*", header)[0])
    assert [name.upper() for name in names] == [op.name.replace("_", "") for op in Op]


@pytest.fixture
def no_loops_yet(monkeypatch, tmp_path):
    monkeypatch.setattr(loops, "_tried", set())
    monkeypatch.setattr(loops, "problem", None)
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))


@once
@pytest.mark.usefixtures("no_loops_yet")
def test_a_loop_is_compiled_once_and_holds_no_number(tmp_path, monkeypatch):
    ko.FusedLion(beta_1=0.625).build(make_variables())
    (loop,) = loops._tried
    assert not re.search(r"\d\.\d", loops.source(loop))
    assert len(list(tmp_path.glob("loop-*.so"))) == 1

    loops._tried.clear()  # as in the next process
    monkeypatch.delattr(compiler, "build")
    ko.FusedLion(0.5, beta_1=0.0, beta_2=0.25).build(make_variables())
    assert loops._tried == {loop}
    assert loops.problem is None


@once
@pytest.mark.uses_interpreter
@pytest.mark.usefixtures("no_loops_yet")
@pytest.mark.parametrize(("command", "warnings"), [("no-such-compiler", 0), ("false", 1)])
def test_without_a_working_compiler_a_rule_is_interpreted(command, warnings, monkeypatch, recwarn):
    monkeypatch.setenv("CXX", command)
    for power in (11, 12):  # loops that no other test has compiled
        w = variable([2.0])
        rule_of(lambda w, g, s, h, power=power: g - w**power).apply([tensor([1.0])], [w])
        assert to_numpy(w) == 1 - 2**power
    assert len([w for w in recwarn if "interprets the rule" in str(w.message)]) == warnings
    assert re.search(f"Rules: .*interpreted.*{command}", ko.kernel_report())


@once
@pytest.mark.parametrize(
    ("name", "argument", "value", "complaint"),
    [
        ("adam", "amsgrad", True, "slots cannot change"),
        ("sgd", "momentum", 0.0, "slots cannot change"),
        ("ensemble", "step_mode", "table", "slots cannot change"),
        ("adafactor", "beta_1", None, "slots cannot change"),
        ("adam", "gradient_accumulation_steps", 2, "cannot change"),
    ],
)
def test_an_argument_that_needs_other_state_is_refused_and_training_goes_on(
    name, argument, value, complaint
):
    pair = Pair(lambda o: o.Lookahead(o.rule(RULES[name]))).train(gradients(2))
    with pytest.raises(ValueError, match=complaint):
        setattr(pair.optimizer.inner_optimizer, argument, value)
    pair.train(gradients(2, start=3)).check()


@once
@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: ko.FusedSGD(nesterov=True), "needs a `momentum`"),
        (lambda: ko.FusedSGD(momentum=0.9, dampening=0.1, nesterov=True), "no `dampening`"),
        (
            lambda: ko.FusedSGD(groups=[ko.Group("w", nesterov=True)]).build(make_variables()),
            "needs a `momentum`",
        ),
        (lambda: ko.FusedSGD(state_dtype="int8"), "no state that can be stored in fewer bits"),
        (lambda: ko.FusedRMSprop(centered=True, state_dtype="bfloat16"), "fewer bits"),
        (lambda: ko.FusedSGD(groups=[ko.Group("w", state_dtype="int8")]), r"bits.*groups\[0\]"),
        (lambda: ko.FusedRMSprop(alpha=0.9), "Use rho"),
        (lambda: ko.Adan(groups=[ko.Group("w", beta_3=1.0)]), r"groups\[0\]\['beta_3'\]"),
        (lambda: ko.Adan(groups=[ko.Group("w", clipnorm=1.0)]), "unknown key 'clipnorm'"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


@once
def test_small_state_may_serve_a_group_alone():
    optimizer = ko.FusedSGD(state_dtype="bfloat16", groups=[ko.Group("w1", momentum=0.9)])
    optimizer.build([variable(np.zeros(4096), name=f"w{i}") for i in range(2)])
    assert [v.dtype for v in optimizer.variables if v.shape == (4096,)] == ["bfloat16"]


def test_centered_rmsprop_survives_a_steady_gradient():
    """torch's gives NaN here, as rounding takes the variance below zero."""
    w, optimizer = variable(np.zeros(50)), ko.FusedRMSprop(1e-6, rho=0.3, centered=True)
    train(optimizer, [w], [[np.linspace(0.1, 3, 50)]] * 25)
    assert np.isfinite(to_numpy(w)).all()


@only("jax")
@pytest.mark.parametrize("beta_2", [0.999, 0.9999, 0.99999])
def test_radam_is_right_in_float32_where_its_formula_cancels(beta_2):
    import jax

    def first_steps(step):
        optimizer, w = ko.RAdam(1.0, beta_2=beta_2), variable([0.0])
        optimizer.build([w])
        state, moves = [v.value for v in optimizer.variables], []
        step = step(optimizer.stateless_apply)
        for _ in range(12):
            (moved,), state = step(state, [tensor([1.0])], [w.value])
            moves.append(-float(moved[0]))
        return moves

    t = np.arange(1, 13)
    most = 2 / (1 - beta_2) - 1
    p = most - 2 * t * beta_2**t / -np.expm1(t * np.log(beta_2))
    rectifier = np.sqrt(np.abs((p - 4) * (p - 2) * most / ((most - 4) * (most - 2) * p)))
    np.testing.assert_allclose(first_steps(jax.jit), np.where(p > 5, rectifier, 1), rtol=1e-5)


@once
def test_a_subclass_with_its_own_constructor_keeps_the_released_kind():
    class Tuned(ko.FusedAdam):
        def __init__(self, rate, note, **kwargs):
            super().__init__(rate, 0.5, **kwargs)
            self.note = note

    optimizer, file = Tuned(0.25, "mine", weight_decay=None), {}
    assert (optimizer.beta_1, optimizer.weight_decay, optimizer.note) == (0.5, 0.0, "mine")
    optimizer.save_own_variables(file)
    assert bytes(file["kind"]) == b"FusedAdam"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.uses_interpreter  # a formula that computes nothing has no loop
@only("torch")
@pytest.mark.parametrize("operate", [operator.add, operator.sub, operator.truediv])
def test_no_decay_counts_as_zero_on_either_side(operate):
    def formula(w, g, s, h):
        s.left, s.right = operate(h.decay * w, g), operate(g, h.decay * w)
        return w

    optimizer, g = rule_of(formula, {"left": Slot(), "right": Slot()}), np.array([3.0])
    optimizer.apply([tensor(g)], [variable([2.0])])
    assert_same(optimizer.variables[-2:], [operate(0, g), operate(g, 0)])


@only("torch")
@pytest.mark.parametrize("extreme", [ops.maximum, ops.minimum])
def test_a_number_that_is_nan_wins_a_maximum_or_minimum(extreme):
    w = variable([2.0])
    rule_of(lambda w, g, s, h: w + extreme(h.t, ops.sqrt(-h.t))).apply([tensor([1.0])], [w])
    assert np.isnan(to_numpy(w)).all()


def test_adan_keeps_the_last_gradient_exact_beside_small_state():
    """Its rounding error would pass for a change of the gradient."""
    optimizer, g = ko.Adan(state_dtype="bfloat16"), np.linspace(0.1, 3, 4096, dtype="float32")
    optimizer.apply([tensor(g)], [variable(g)])
    assert_same([v for v in optimizer.variables if v.name == "last_0"], [g])
