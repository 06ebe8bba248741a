"""Programs written against a release keep working, and `FusedAdam` keeps its bytes."""

import json

import pytest

from tests.saving import released
from tests.support import ROOT

PINS = json.loads((ROOT / "tests/saved/v1/released.pins").read_text())

ADAM_RUNS = [
    pytest.param(run, marks=[pytest.mark.only("torch")] if "float64" in run else [])
    for run in released.ADAM_RUNS
]


@pytest.mark.only(path="fused")
@pytest.mark.parametrize("run", ADAM_RUNS)
def test_fused_adam_gives_the_released_bytes(run):
    assert released.adam_digest(run) == PINS["adam"][run]


@pytest.mark.once
def test_every_released_name_keeps_its_arguments_in_their_places():
    def by_position(arguments):
        return [argument for argument in arguments if argument.startswith("POSITIONAL")]

    now = released.signatures(with_inherited=True)
    for name, then in PINS["signatures"].items():
        assert set(then) <= set(now[name]), name
        assert by_position(now[name])[: len(by_position(then))] == by_position(then), name


@pytest.mark.once
def test_every_released_config_keeps_its_keys():
    now = released.config_keys()
    for name, then in PINS["config_keys"].items():
        assert set(then) <= set(now[name]), name
