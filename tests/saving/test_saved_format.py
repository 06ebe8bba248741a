"""Files of each format keep opening, and state that cannot be used is never dropped in silence."""

import io
import itertools
import json
import pickle
import re
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest

import keras_opt as ko
from tests import runs
from tests.models import Loop, full_stack, gradients, make_data, make_model, ours, predict, train
from tests.rules.table import RULES
from tests.support import ROOT, assert_close, assert_same, snapshot

pytestmark = pytest.mark.only(path="fused")
once = pytest.mark.once

V1, V2, NEWEST = FOLDERS = [ROOT / "tests" / "saved" / f"v{version}" for version in (1, 2, 3)]
every_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
every_file = pytest.mark.parametrize(
    ("name", "folder"),
    [*((name, V1) for name in runs.IN_FORMAT_1), *itertools.product(runs.RUNS, (V2, NEWEST))],
    ids=lambda value: getattr(value, "name", value),
)
MANUAL = ROOT / "docs" / "file-format.md"


def record(name, folder=NEWEST):
    return json.loads((folder / f"{name}.json").read_text())


def check_outcome(name, model, folder):
    expected = [np.array(values, "float32") for values in record(name, folder)["outcome"]]
    assert_close(runs.outcome(runs.go_on(model)), expected)


def entries(path):
    """The shape and kind of number of each optimizer entry in a `.keras` file."""
    found = {}

    def note(key, item):
        if isinstance(item, h5py.Dataset):
            found[key] = None if "/owner_" in key else item.shape, item.dtype.kind

    with zipfile.ZipFile(path) as archive:
        h5py.File(io.BytesIO(archive.read("model.weights.h5")))["optimizer"].visititems(note)
    return found


def our_configs(serialized):
    if isinstance(serialized, list):  # a rule for each table
        for item in serialized:
            yield from our_configs(item.get("optimizer") if isinstance(item, dict) else None)
    elif isinstance(serialized, dict) and serialized.get("module", "").startswith("keras_opt"):
        yield serialized["class_name"], serialized["config"]
        for value in serialized["config"].values():
            yield from our_configs(value)


def recorded_configs():
    objects = [
        x for name in runs.RUNS for x in (record(name)["optimizer"], *record(name)["layers"])
    ]
    return [pair for serialized in objects for pair in our_configs(serialized)]


@pytest.mark.filterwarnings("error::UserWarning")
@every_file
@pytest.mark.unsampled
def test_a_model_file_goes_on_to_the_recorded_numbers(name, folder):
    check_outcome(name, keras.saving.load_model(folder / f"{name}.keras"), folder)


@every_format
@pytest.mark.unsampled
def test_a_weights_file_and_a_config_go_on_to_the_recorded_numbers(folder):
    model = runs.make_model("everything")
    model.compile(keras.optimizers.deserialize(record("everything", folder)["optimizer"]), "mse")
    model.load_weights(folder / "everything.weights.h5")
    check_outcome("everything", model, folder)


@once
@every_file
def test_a_config_comes_back_as_it_was_recorded(name, folder):
    for serialized in (record(name, folder)["optimizer"], *record(name, folder)["layers"]):
        restored = keras.saving.deserialize_keras_object(serialized)
        again = json.loads(json.dumps(keras.saving.serialize_keras_object(restored)))
        for (_, old), (_, new) in zip(our_configs(serialized), our_configs(again), strict=True):
            # Keras may add to the configs of its own objects.
            own = [k for k, v in old.items() if not (isinstance(v, dict) and "class_name" in v)]
            own.remove("format_version")
            if name == "scheduled" and old.get("groups"):  # dicts, which are translated
                own = [key for key in own if key not in ("groups", "matched")]
            if isinstance(old.get("sparse"), list):  # `our_configs` goes into it
                own.remove("sparse")
            for key in {"tables", "features"} & set(own if "features" in old else ()):
                pairs = zip(old[key], new[key], strict=True)  # which may have gained arguments
                new[key] = [{name: after[name] for name in before} for before, after in pairs]
            assert {key: new[key] for key in own} == {key: old[key] for key in own}


@once
@pytest.mark.parametrize("name", runs.RUNS)
def test_new_files_have_the_layout_of_their_format_version(name, tmp_path):
    model = runs.make_model(name)
    runs.train(model, runs.BEFORE)
    runs.save(name, model, lambda: model.save(tmp_path / "new.keras"))
    assert entries(tmp_path / "new.keras") == entries(NEWEST / f"{name}.keras")


@once
def test_a_config_names_no_class_that_only_torch_can_run():
    routes = keras.optimizers.OptimizerMap(keras.optimizers.Adam(), {"b": keras.optimizers.SGD()})
    config = ko.Lookahead(keras.optimizers.MultiOptimizer(routes)).get_config()
    assert "torch" not in json.dumps(config)
    assert len(ko.Lookahead.from_config(config).optimizers) == 2


@once
def test_every_class_that_can_be_saved_has_a_file():
    public = [getattr(module, name) for module in (ko, ko.layers) for name in module.__all__]
    saveable = {item.__name__ for item in public if hasattr(item, "from_config")}
    from_the_table = {RULES[path.stem].cls.__name__ for path in V1.parent.glob("rules/*.keras")}
    assert {name for name, _ in recorded_configs()} | from_the_table == saveable - {"Rule"}


@once
def test_the_manual_names_every_entry_and_config_key():
    names = {key.rpartition("/")[2] for path in NEWEST.glob("*.keras") for key in entries(path)}
    names = {re.sub(r"_\d+$", "_<i>", name) for name in names if not name.isdigit()}
    stock_keys = set(keras.layers.Embedding(1, 1).get_config())
    names |= {key for _, config in recorded_configs() for key in config} - stock_keys
    assert {name for name in names if f"`{name}`" not in MANUAL.read_text()} == set()


@once
@pytest.mark.parametrize("level", ["", "inner_optimizer/inner_optimizer/inner_optimizer/dense/"])
def test_a_file_from_a_newer_version_is_refused(level, tmp_path):
    path = shutil.copy(V1 / "everything.weights.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file[f"optimizer/{level}vars/format_version"][()] = 4
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        runs.make_model("everything").load_weights(path)


def weights_file(optimizer, folder):
    model = make_model(optimizer)
    train(optimizer, model.weights, gradients(4))
    model.save_weights(folder / "model.weights.h5")
    return folder / "model.weights.h5"


@pytest.mark.parametrize("wrap", [lambda rule: rule, ko.Lookahead], ids=["rule", "wrapper"])
def test_state_that_turns_out_not_to_fit_refuses_every_step(wrap, tmp_path):
    model = make_model(wrap(ko.FusedAdam(amsgrad=True)))
    model.load_weights(weights_file(wrap(ko.FusedAdam()), tmp_path))
    before = snapshot(model.weights)
    for _ in range(3):
        with pytest.raises(ValueError, match=r"does not fit.*vmax_0"):
            train(model.optimizer, model.weights, gradients(1))
    assert_same(model.weights, before)

    model.load_weights(weights_file(wrap(ko.FusedAdam(amsgrad=True)), tmp_path))
    train(model.optimizer, model.weights, gradients(1))
    assert snapshot([model.optimizer.iterations]) == [5]


@once
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("saved", [ko.FusedAdam, keras.optimizers.SGD, keras.optimizers.Adamax])
def test_a_stock_rule_in_a_wrapper_refuses_the_state_of_another(saved, tmp_path):
    model = make_model(ko.Lookahead(keras.optimizers.Adam()))
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match=f"does not fit.*Adam.*{saved.__name__}"):
        model.load_weights(weights_file(ko.Lookahead(saved()), tmp_path))


def test_an_average_that_was_loaded_before_the_build_is_never_passed_over(tmp_path):
    model, x = make_model(full_stack(ours)), make_data(1)[0]
    model.load_weights(weights_file(full_stack(ours), tmp_path))
    for use in (model.optimizer.averaged, model.optimizer.assign_average):
        with pytest.raises(ValueError, match=r"optimizer\.build"):
            use()
    got = model.predict(x, verbose=0, callbacks=[ko.callbacks.UseAverage()])
    assert_close([got], [predict(Loop(full_stack).train(gradients(4)).average, x)])


@once
def test_a_rate_set_between_loading_and_saving_is_saved(tmp_path):
    model, path = make_model(ko.FusedAdam()), weights_file(ko.FusedAdam(0.5), tmp_path)
    model.load_weights(path)
    model.optimizer.learning_rate = 0.25
    model.save_weights(path)
    model = make_model(ko.FusedAdam())
    model.load_weights(path)
    assert snapshot([model.optimizer.learning_rate, model.optimizer.iterations]) == [0.25, 4]


def test_a_pickled_optimizer_takes_its_state_to_the_variables_of_its_next_step():
    model = make_model(full_stack(ours))
    train(model.optimizer, model.weights, gradients(4))
    optimizer = pickle.loads(pickle.dumps(model.optimizer))
    train(optimizer, model.weights, gradients(3, start=5))
    Loop(full_stack).train(gradients(7)).check(optimizer, model.weights)


@once
def test_state_that_is_spread_over_shards_resumes(tmp_path):
    model = keras.saving.load_model(V1 / "everything.keras")
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=300 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 3
    model = runs.make_model("everything")
    model.load_weights(tmp_path / "model.weights.json")
    check_outcome("everything", model, V1)
