"""Groups that combine, and the summary that shows what they did."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_opt as ko
from tests.models import gradients, make_variables, train
from tests.support import PATH, assert_close, assert_same, snapshot, tensor


def new_model():
    body = keras.Sequential(
        [keras.layers.Dense(4, name="inner"), keras.layers.RMSNormalization(name="rms")],
        name="body",
    )
    x = keras.Input((3,))
    return keras.Model(x, keras.layers.Dense(4, name="head")(body(x)))


def rates_and_decays(model, optimizer):
    """As two steps of SGD show them, by the name of the layer and of the variable."""
    found = []
    for start, gradient in ((0.0, 1.0), (1.0, 0.0)):
        variables = model.trainable_variables
        for variable in variables:
            variable.assign(np.full(variable.shape, start, "float32"))
        optimizer.apply([tensor(np.full(v.shape, gradient)) for v in variables], variables)
        found.append([start - float(w.flat[0]) for w in snapshot(variables)])
    names = ["/".join(v.path.split("/")[-2:]) for v in model.trainable_variables]
    return {
        name: (round(rate, 4), round(shrinkage / rate, 3))
        for name, rate, shrinkage in zip(names, *found, strict=True)
    }


def sgd(*groups):
    return ko.FusedSGD(1.0, weight_decay=0.5, groups=list(groups))


COMBINED = {
    "inner/kernel": (0.1, 0.5),
    "inner/bias": (0.1, 0.0),
    "rms/scale": (0.1, 0.0),
    "head/kernel": (1.0, 0.5),
    "head/bias": (1.0, 0.0),
}
SELECTORS = {
    "pattern": lambda body: "inner|rms",
    "layer": lambda body: body,
    "variables": lambda body: body.weights,
    "mixed": lambda body: [body.layers[0], "rms"],
    "function": lambda body: lambda variable: "head" not in variable.path,
}


@pytest.mark.parametrize("select", SELECTORS.values(), ids=SELECTORS)
def test_each_option_comes_from_the_first_group_that_sets_it_also_after_loading(select, tmp_path):
    model = new_model()
    slow = ko.Group(select(model.get_layer("body")), learning_rate_scale=0.1)
    model.compile(sgd(ko.no_decay(), slow), "mse")
    assert rates_and_decays(model, model.optimizer) == COMBINED
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert rates_and_decays(loaded, loaded.optimizer) == COMBINED


def test_a_layer_is_still_selected_if_the_model_was_saved_before_its_first_step(tmp_path):
    model = new_model()
    model.compile(sgd(ko.no_decay(), ko.Group(model.layers[1], learning_rate_scale=0.1)), "mse")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert rates_and_decays(loaded, loaded.optimizer) == COMBINED


def test_a_dict_in_an_old_config_still_sets_every_option():
    config = sgd(ko.Group("inner", learning_rate_scale=0.1)).get_config()
    config["groups"].insert(0, {"match": "bias", "weight_decay": 0.0})
    saved_again = ko.FusedSGD.from_config(config).get_config()
    found = rates_and_decays(new_model(), ko.FusedSGD.from_config(saved_again))
    assert (found["inner/kernel"], found["inner/bias"]) == ((0.1, 0.5), (1.0, 0.0))


def test_no_decay_spares_every_normalization_layer_whatever_its_name():
    layers = keras.layers
    norms = [layers.BatchNormalization, layers.LayerNormalization, layers.RMSNormalization]
    model = keras.Sequential(
        [
            keras.Input((2, 4)),
            *(norm(name=f"layer_{i}") for i, norm in enumerate(norms)),
            layers.GroupNormalization(2, name="layer_3"),
            layers.Dense(4, name="bias_and_scale"),
        ]
    )
    found = rates_and_decays(model, sgd(ko.no_decay()))
    assert [name for name, (_, decay) in found.items() if decay] == ["bias_and_scale/kernel"]


def test_layerwise_decay_lowers_the_rate_from_the_last_layer_back():
    model = new_model()
    groups = ko.layerwise_decay([*model.layers[1].layers, model.layers[2]], 0.5)
    rates = [rate for rate, _ in rates_and_decays(model, sgd(*groups)).values()]
    assert rates == [0.25, 0.25, 0.5, 1.0, 1.0]


OPTIONS = {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 0.1, "weight_decay": 0.3, "amsgrad": True}


@given(st.sets(st.sampled_from(sorted(OPTIONS)), min_size=1))
def test_a_group_steps_as_a_rule_with_its_arguments_would(names):
    options, steps = {name: OPTIONS[name] for name in names}, gradients(3)
    grouped, own, plain = make_variables(), make_variables(), make_variables()
    train(ko.FusedAdam(0.1, groups=[ko.Group("w0", **options)]), grouped, steps)
    train(ko.FusedAdam(0.1, **options), own, steps)
    train(ko.FusedAdam(0.1), plain, steps)
    assert_close(grouped, [own[0], plain[1]])


def test_a_group_may_keep_its_state_in_another_type():
    groups = [ko.Group("w1", state_dtype="float32")]
    variables = make_variables(shapes=((64, 64), (64, 64)))
    optimizer = ko.FusedAdam(state_dtype="int8", groups=groups)
    optimizer.build(variables)
    lines = []
    optimizer.summary(lines.append)
    rows = [line.split() for line in lines[0].splitlines() if line.startswith("FusedAdam")]
    assert [row[3] for row in rows] == ["int8", "float32"]
    assert rows[1][4] == f"{64 * 64 * 8:,}"


def test_a_group_that_can_never_apply_is_refused():
    groups = ko.Group("inner", weight_decay=0.1), ko.Group("inner/bias", weight_decay=0.0)
    with pytest.raises(ValueError, match=r"groups\[1\]"):
        sgd(*groups).build(new_model().trainable_variables)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ko.Group("inner"), "needs an option"),
        (lambda: ko.Group(3, weight_decay=0.0), "`select` must be a pattern"),
        (lambda: ko.Group("(", weight_decay=0.0), "select"),
        (lambda: ko.Group("inner", learning_rate=0.1), "learning_rate_scale"),
        (lambda: ko.Group("inner", momentum=-1.0), "momentum"),
        (lambda: ko.Group("nowhere", weight_decay=0.0), "no variable"),
        (lambda: ko.layerwise_decay(["inner"], 0.5), "must be a list such as"),
        (lambda: ko.layerwise_decay("inner", 0.5), "`layers` must be a list"),
        (lambda: ko.layerwise_decay(["inner"], 1.5), "decay"),
    ],
)
def test_a_bad_group_is_refused(make, message):
    model = new_model()
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=message):
        sgd(make()).apply([tensor(np.ones(v.shape)) for v in model.weights], model.weights)
    assert_same(model.weights, before)


def test_the_summary_shows_each_set_of_variables_and_how_it_is_treated(capsys):
    model = new_model()
    groups = [ko.no_decay(), ko.Group(model.layers[1], learning_rate_scale=0.1)]
    optimizer = ko.ExponentialAverage(ko.FusedAdam(0.5, weight_decay=0.25, groups=groups))
    with pytest.raises(ValueError, match="not built"):
        optimizer.summary()
    optimizer.build(model.trainable_variables)
    optimizer.summary()
    sets = [part.split() for part in capsys.readouterr().out.split("\nFusedAdam")[1:]]
    assert [cells[:4] for cells in sets] == [
        ["0.05", "0.25", "float32", "144"],
        ["0.05", "0", "float32", "96"],
        ["0.5", "0.25", "float32", "192"],
        ["0.5", "0", "float32", "48"],
    ]
    assert [path.split("/")[-1] for path in sets[1][-2:]] == ["bias", "scale"]
    assert sets[0][4] == ("fused:" if PATH == "fused" else "keras.ops")


@pytest.mark.once
def test_printed_groups_say_what_they_select():
    body = ko.Group([keras.layers.Dense(1, name="body"), "head"], learning_rate_scale=0.1)
    assert repr(ko.FusedAdam(groups=[ko.no_decay(), body]).groups) == (
        "(Group(<biases and scales>, weight_decay=0.0), "
        "Group(['head', <body>], learning_rate_scale=0.1))"
    )


def test_a_group_can_be_added_before_and_after_the_build():
    variables, optimizer = [keras.Variable([1.0], name=n) for n in "ab"], ko.FusedLion(1.0)
    optimizer.groups += (ko.Group("b", weight_decay=0.5),)
    optimizer.apply([np.zeros(1, "float32")] * 2, variables)
    assert [float(v.numpy()[0]) for v in variables] == [1.0, 0.5]
    optimizer.groups += (ko.Group("a", weight_decay=0.25),)
    optimizer.apply([np.zeros(1, "float32")] * 2, variables)
    assert [float(v.numpy()[0]) for v in variables] == [0.75, 0.25]
