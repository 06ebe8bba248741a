"""`FusedAdam` keeps the bytes of its first release."""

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
    assert released.adam_digest(run) == PINS[run]
