"""Errors name what is wrong, and a refused call changes nothing."""

import re

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import Pair, draw, full_stack, gradients, make_model, make_variables
from tests.support import assert_same, snapshot, tensor, variable

once = pytest.mark.once
NAN, INF = float("nan"), float("inf")
WRAPPERS = [
    "Lookahead",
    "ExponentialAverage",
    "StochasticWeightAverage",
    "ModelAverage",
    "FP16Optimizer",
]

BAD_VALUES = {
    "FusedAdam": {
        "learning_rate": [-0.1, NAN, INF, "0.1", None],
        "beta_1": [1.0, -0.1, NAN, (0.9, 0.999)],
        "beta_2": [1.0, -0.1, NAN],
        "epsilon": [-1e-8, NAN, "tiny"],
        "weight_decay": [-0.1, NAN],
        "amsgrad": ["no"],
        "adam_w_mode": ["no"],
        "bias_correction": ["no"],
        "clipnorm": [0.0, -1.0, NAN],
        "clipvalue": [-1.0, NAN],
        "global_clipnorm": [-1.0, NAN],
        "gradient_accumulation_steps": [-2, 2.5],
        "loss_scale_factor": [0.0, -8.0, NAN],
    },
    "Lookahead": {"k": [0, -1, 2.5], "alpha": [1.5, -0.1, NAN]},
    "ExponentialAverage": {
        "decay": [-0.1, 1.5, NAN],
        "every": [0, 1.5],
        "start_step": [-1],
        "warmup": ["no"],
    },
    "StochasticWeightAverage": {"every": [0], "start_step": [-1, 0.5]},
    "ModelAverage": {
        "average_window_rate": [-0.1, NAN],
        "min_average_window": [-1, 10001],
        "max_average_window": [0],
    },
    "FP16Optimizer": {
        "init_scale": [0.0, -1.0, INF, NAN],
        "scale_factor": [0.5, NAN],
        "scale_window": [0, 2.5],
        "tolerance": [-0.1, 1.5],
        "threshold": [-1.0, NAN],
        "min_loss_scale": [2.0**16, -1.0, NAN],
    },
}


def construct(name, **arguments):
    inner = [] if name == "FusedAdam" else [ko.FusedAdam()]
    return getattr(ko, name)(*inner, **arguments)


def mentions(*parts):
    """A pattern for a message that holds all of `parts`, in any order."""
    return "(?s)" + "".join(f"(?=.*{re.escape(str(part))})" for part in parts)


@once
@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        (name, argument, value)
        for name, arguments in BAD_VALUES.items()
        for argument, values in arguments.items()
        for value in values
    ],
    ids=str,
)
def test_a_bad_value_is_refused_with_its_argument(name, argument, value):
    with pytest.raises(ValueError, match=mentions(argument, value)):
        construct(name, **{argument: value})


@once
@pytest.mark.parametrize(
    ("name", "argument", "value", "bounds"),
    [
        ("FusedAdam", "beta_1", 7.5, ["0", "1"]),
        ("Lookahead", "alpha", 7.5, ["0", "1"]),
        ("Lookahead", "k", -7, ["1"]),
        ("ExponentialAverage", "decay", 7.5, ["0", "1"]),
        ("FP16Optimizer", "min_loss_scale", 2.0**16, ["32768"]),
    ],
)
def test_the_error_gives_the_allowed_range(name, argument, value, bounds):
    with pytest.raises(ValueError, match=argument) as caught:
        construct(name, **{argument: value})
    assert set(bounds) <= set(re.findall(r"\w+", str(caught.value)))


@once
def test_use_ema_checks_its_own_arguments():
    with pytest.raises(ValueError, match=mentions("ema_momentum", 1.5)):
        ko.FusedAdam(use_ema=True, ema_momentum=1.5)
    with pytest.raises(ValueError, match=mentions("ema_overwrite_frequency", -1)):
        ko.FusedAdam(use_ema=True, ema_overwrite_frequency=-1)


@once
def test_a_misspelt_choice_gets_the_list_of_choices():
    with pytest.raises(
        ValueError, match=mentions("early", "before_first_step", "after_first_step")
    ):
        construct("Lookahead", slow_start="early")
    with pytest.raises(ValueError, match=mentions("state_dtype", "fp32", "float32")):
        ko.FusedAdam(state_dtype="fp32")


@once
def test_only_one_kind_of_clipping_is_taken():
    with pytest.raises(ValueError, match=mentions("clipvalue", "global_clipnorm")):
        ko.FusedAdam(clipvalue=1.0, global_clipnorm=1.0)


@once
@pytest.mark.parametrize(
    ("name", "argument", "hint"),
    [
        ("FusedAdam", "lr", "Use learning_rate"),
        ("FusedAdam", "betas", "Use beta_1 and beta_2"),
        ("FusedAdam", "eps", "Use epsilon"),
        ("FusedAdam", "decay", "or a schedule"),  # Keras only warns about this one.
        ("RowwiseAdagrad", "betas", "Leave it out"),
        ("EnsembleRowwiseAdagrad", "step_ema_coef", "Use momentum"),
        ("Lookahead", "sync_period", "Use k"),
        ("Lookahead", "lr", "the optimizer inside it"),
        ("ExponentialAverage", "momentum", "Use decay"),
        ("StochasticWeightAverage", "swa_lr", "the optimizer inside it"),
        ("ModelAverage", "parameters", "the optimizer inside it"),
        ("FP16Optimizer", "initial_scale", "Use init_scale"),
    ],
)
def test_the_argument_names_of_other_libraries_are_refused(name, argument, hint):
    with pytest.raises(ValueError, match=rf"\b{argument}\b.*{hint}"):
        construct(name, **{argument: 0.5})


@once
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize(
    "argument",
    ["clipnorm", "clipvalue", "global_clipnorm", "weight_decay", "gradient_accumulation_steps"],
)
def test_a_wrapper_refuses_the_arguments_of_a_rule(name, argument):
    with pytest.raises(ValueError, match=argument):
        construct(name, **{argument: 2})


@once
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("inner", [None, 0.01, ko.FusedAdam], ids=["none", "number", "class"])
def test_a_wrapper_needs_an_optimizer(name, inner):
    with pytest.raises(ValueError, match="inner_optimizer"):
        getattr(ko, name)(inner)


@once
@pytest.mark.parametrize(
    ("groups", "named"),
    [
        (lambda: [ko.Group("w0", lr=0.1)], ["groups[0]", "lr", "learning_rate_scale"]),
        (lambda: [ko.Group("w0(", weight_decay=0.1)], ["w0("]),
        (lambda: [ko.Group("w0", learning_rate_scale=-1.0)], ["learning_rate_scale", "-1.0"]),
        (lambda: [ko.Group("w0", weight_decay=NAN)], ["weight_decay", "nan"]),
        (ko.no_decay, ["groups", "list"]),
        (lambda: [{"match": "w0", "weight_decay": 0.1}], ["groups", "keras_opt.Group("]),
        (lambda: [ko.no_decay()] * 10_001, ["at most 10,000 groups"]),
    ],
    ids=["unknown_key", "bad_pattern", "scale", "decay", "no_list", "dict", "too_many"],
)
def test_a_malformed_group_is_refused(groups, named):
    with pytest.raises(ValueError, match=mentions(*named)):
        ko.FusedAdam(groups=groups())


@once
def test_a_group_that_matches_nothing_is_refused_at_build_with_real_paths():
    rule = ko.FusedAdam(groups=[ko.no_decay(), ko.Group("encoder", weight_decay=0.0)])
    optimizer = ko.Lookahead(rule)
    with pytest.raises(ValueError, match=mentions("groups[1]", "encoder", "dense/kernel")):
        optimizer.build(make_model().trainable_variables)
    assert not optimizer.built
    assert not rule.built


@once
@pytest.mark.parametrize(
    "make_inner",
    [
        lambda: ko.FP16Optimizer(ko.FusedAdam()),
        lambda: ko.Lookahead(ko.ExponentialAverage(ko.FP16Optimizer(ko.FusedAdam()))),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        lambda: ko.FusedAdam(loss_scale_factor=8.0),
        lambda: ko.Lookahead(keras.optimizers.SGD(loss_scale_factor=8.0)),
    ],
    ids=["adjacent", "far_apart", "stock_scaler", "factor", "stock_factor"],
)
def test_two_loss_scalers_in_one_nesting_are_refused(make_inner):
    inner = make_inner()
    with pytest.raises(ValueError, match="scale"):
        ko.FP16Optimizer(inner)


@once
def test_memory_efficient_refuses_a_stock_rule_on_narrow_variables():
    optimizer = ko.FP16Optimizer(keras.optimizers.SGD(), memory_efficient=True)
    with pytest.raises(ValueError, match="memory_efficient"):
        optimizer.build(make_variables("float16"))


@once
def test_an_integer_variable_is_refused():
    counts = keras.Variable(np.zeros(4, "int32"), dtype="int32", trainable=False, name="counts")
    with pytest.raises(ValueError, match=mentions("counts", "int32")):
        ko.FusedAdam().build([counts])


@once
def test_exclude_from_weight_decay_is_refused_once_built():
    optimizer = Pair(full_stack).train(gradients(1)).optimizer
    with pytest.raises(ValueError, match="exclude_from_weight_decay"):
        optimizer.exclude_from_weight_decay(var_names=["w1"])


@once
@pytest.mark.parametrize("rate", [-0.1, NAN])
def test_setting_a_bad_learning_rate_is_refused(rate):
    pair = Pair(full_stack)
    with pytest.raises(ValueError, match=mentions("learning_rate", rate)):
        pair.optimizer.learning_rate = rate
    pair.train(gradients(1)).check()


def ones(*shape):
    return tensor(np.ones(shape))


def rows(count, *shape):
    return ko.SparseRows(keras.ops.arange(count, dtype="int32"), ones(*shape))


# Each call's fault is in its last place, after the point where a careless step would have begun.
BAD_CALLS = {
    "broadcastable": (lambda w, b: ([ones(4), ones(4)], [b, w]), ["w0", (4,), (3, 4)]),
    "transposed": (lambda w, b: ([ones(4), ones(4, 3)], [b, w]), ["w0", (4, 3), (3, 4)]),
    "too_long": (lambda w, b: ([ones(3, 4), ones(3, 4)], [w, b]), ["w1", (3, 4), (4,)]),
    "too_few": (lambda w, b: ([ones(3, 4)], [w, b]), [1, 2]),
    "too_many": (lambda w, b: ([ones(3, 4), ones(4), ones(4)], [w, b]), [3, 2]),
    "too_few_for_the_built_list": (lambda w, b: ([ones(3, 4)],), [1, 2]),
    "unknown_variable": (
        lambda w, b: ([ones(3, 4), ones(4)], [w, variable(draw(0)[1], name="stranger")]),
        ["stranger"],
    ),
    "variable_twice": (lambda w, b: ([ones(4), ones(4)], [b, b]), ["w1"]),
    "rows_and_indices": (lambda w, b: ([ones(4), rows(3, 2, 4)], [b, w]), [(3,), (2, 4)]),
    "rows_too_wide": (lambda w, b: ([ones(4), rows(2, 2, 5)], [b, w]), [(2, 5), (3, 4)]),
}


@pytest.mark.parametrize("call", BAD_CALLS)
@pytest.mark.parametrize(
    "nest", [full_stack, lambda o: o.Lookahead(o.SGD(0.1), k=2)], ids=["ours", "stock"]
)
def test_a_bad_call_is_refused_and_changes_nothing(nest, call):
    make_arguments, named = BAD_CALLS[call]
    pair = Pair(nest).train(gradients(1))
    watched = [*pair.variables, *pair.optimizer.variables]
    before = snapshot(watched)
    with pytest.raises(ValueError, match=mentions(*named)):
        pair.optimizer.apply(*make_arguments(*pair.variables))
    assert_same(watched, before)


@pytest.mark.only("tensorflow")
def test_a_wrong_shape_that_a_graph_learns_at_run_time_is_refused():
    import tensorflow as tf

    pair = Pair(lambda o: o.FusedAdam(0.1)).train(gradients(1))

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(grad):
        pair.optimizer.apply([ones(3, 4), grad], pair.variables)

    before = snapshot(pair.variables)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?i)shape|size|elements"):
        step(ones(1))
    assert_same(pair.variables, before)


@pytest.mark.only(path="fused")
def test_stateless_apply_checks_the_length_of_the_state():
    pair = Pair(full_stack).train(gradients(1))
    state = [v.value for v in pair.optimizer.variables]
    weights = [v.value for v in pair.variables]
    with pytest.raises(ValueError, match=mentions(len(state), len(state) - 1)):
        pair.optimizer.stateless_apply(state[:-1], [ones(3, 4), ones(4)], weights)


@once
def test_a_first_apply_needs_the_variables():
    with pytest.raises(ValueError, match="build"):
        ko.FusedAdam().apply([ones(4)])
