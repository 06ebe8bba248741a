"""The examples run on their real data, shortened, and reach what their pages say."""

import pytest

from examples import clicks, fine_tuning, gan, lora, own_loop, two_towers

pytestmark = [pytest.mark.slow, pytest.mark.only(path="fused")]


def test_the_click_model_is_trained_resumed_and_served(tmp_path):
    figures = clicks.run(tmp_path, examples=20_000)
    assert figures["trained"] < 0.95 * figures["guessing the mean"]
    assert figures["served"] == pytest.approx(figures["trained"], rel=0.005)
    assert figures["size"] <= 0.3


def test_two_towers_go_from_parquet_files_to_a_served_int8_model(tmp_path):
    figures = two_towers.run(tmp_path, epochs=1)
    assert figures["recall"] > 5 * figures["recall by chance"]
    assert figures["agreement"] > 0.9


def test_a_pretrained_transformer_is_fine_tuned_with_8_bit_state(capsys):
    figures = fine_tuning.run(blocks=2, epochs=1)
    assert figures["accuracy"] > 0.5  # of three equal classes
    assert figures["bytes a parameter"] < 2.1
    assert "0.64 x 0 (scheduled)" in capsys.readouterr().out


def test_a_lora_run_resumes_bit_for_bit(tmp_path):
    figures = lora.run(tmp_path, blocks=2, films=480)
    assert figures["accuracy"] > 0.45
    assert figures["distance"] == 0


def test_a_gans_averaged_generator_is_closest_to_the_digits():
    distances = gan.run(epochs=40)
    assert distances["average"] < distances["training weights"] < distances["untrained"] / 3


def test_an_own_loop_finds_its_loss_scale_and_trains():
    figures = own_loop.run()
    assert figures["accuracy"] > 0.93
    assert figures["skipped steps"] > 0
    assert figures["loss scale"] == 2.0 ** (24 - figures["skipped steps"])
