"""The examples run on their real data, shortened, and reach what their pages say."""

import pytest

from examples import clicks

pytestmark = [pytest.mark.slow, pytest.mark.only(path="fused")]


def test_the_click_model_is_trained_resumed_and_served(tmp_path):
    figures = clicks.run(tmp_path, examples=20_000)
    assert figures["trained"] < 0.95 * figures["guessing the mean"]
    assert figures["served"] == pytest.approx(figures["trained"], rel=0.005)
    assert figures["size"] <= 0.3
