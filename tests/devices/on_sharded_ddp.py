"""`shard_state` under DistributedDataParallel. Four processes run this file together."""

import keras
import pytest

from tests import models
from tests.devices import training
from tests.devices.processes import Processes, in_groups_of
from tests.devices.training import PATHS, SHARDED, outcome, take_steps, wide_model
from tests.rules.table import RULES
from tests.support import assert_close


def share_of_state(model, alone):
    held, whole = (
        training.bytes_of(v.value for v in x.optimizer.variables) for x in (model, alone)
    )
    return held / whole


@pytest.mark.parametrize(
    ("case", "path"), [*((case, "fused") for case in SHARDED), ("8-bit state", "reference")]
)
def test_sharded_state_equals_one_device_and_resumes_on_fewer(case, path, tmp_path):
    with PATHS[path]():
        alone = take_steps(wide_model(case), range(6))
        with in_groups_of(4):
            model = take_steps(wide_model(case, shard_state=True), range(3))
            model.save(tmp_path / "model.keras")
            assert_close(outcome(take_steps(model, range(3, 6))), outcome(alone))
            assert share_of_state(model, alone) <= 0.3
        for size in (2, 1):
            with in_groups_of(size):
                loaded = take_steps(keras.saving.load_model(tmp_path / "model.keras"), range(3, 6))
                assert_close(outcome(loaded), outcome(alone))


def test_fit_keeps_the_state_sharded_and_the_average_is_whole():
    alone = wide_model("wrapped")
    training.OneDevice().fit(alone, *training.wide_batches())
    with in_groups_of(4):
        model = wide_model("wrapped", shard_state=True)
        Processes().fit(model, *training.wide_batches())
        assert share_of_state(model, alone) <= 0.3
        assert_close(model.weights, alone.weights, atol=2e-5)
        assert_close(training.averages(model), training.averages(alone), atol=2e-5)


@pytest.mark.parametrize("name", [name for name, entry in RULES.items() if entry.is_dense])
def test_every_dense_rule_takes_shard_state(name):
    alone = take_steps(models.make_model(RULES[name].make()), range(3))
    with in_groups_of(4):
        model = take_steps(models.make_model(RULES[name].make(shard_state=True)), range(3))
        assert_close(outcome(model), outcome(alone), atol=2e-5)
