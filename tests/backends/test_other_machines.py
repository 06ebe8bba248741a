"""Machines and devices for which there is no kernel, and a model off the default device."""

import dataclasses
import sys
from unittest import mock

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import joining, native, tensors
from keras_opt._build import compiler
from keras_opt._kernels.reference import blocks
from tests.gpu.scenarios import SCENARIOS
from tests.support import assert_close, reference_path, snapshot

only = pytest.mark.only
pytestmark = [only(path="fused"), pytest.mark.uses_keras_ops]


def ops_in_a_step(optimizer_class, **options):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += not op.is_view
            return op(*args, **(kwargs or {}))

    with keras.device("meta"), reference_path():  # as on a GPU, Python learns no value
        variables = [keras.Variable("zeros", (768, 768)[: 1 + bool(i % 3)]) for i in range(148)]
        optimizer = optimizer_class(weight_decay=0.01, **options)
        optimizer.build(variables)
        gradients = [torch.empty(v.shape, device="meta") for v in variables]
        with Counting() as counting:
            optimizer.apply(gradients, variables)
    return counting.count


@only("torch")
@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}])
@pytest.mark.parametrize("ours", [ko.FusedAdam, ko.optimizers.AdamW])
def test_with_no_kernel_a_step_takes_at_most_three_times_the_ops_of_stock(ours, options):
    assert ops_in_a_step(ours, **options) <= 3 * ops_in_a_step(keras.optimizers.AdamW, **options)


@only("torch")
@pytest.mark.parametrize(
    "name",
    [
        *("adamw", "amsgrad_clipnorm", "adam_groups", "adam_accumulation", "adam_dithered"),
        *("full_stack", "stack_on_stock_sgd", "float64_adam", "adam_float32_gradients"),
    ],
)
def test_joined_variables_get_the_numbers_of_single_ones(name, monkeypatch):
    monkeypatch.setattr(tensors, "known", lambda tensor: tensor)
    scenario = SCENARIOS[name]
    if "clipnorm" in name:  # norms are summed in another order, which can tip a 16-bit weight over
        scenario = dataclasses.replace(scenario, dtypes=["float32"])
    with (
        reference_path(),
        mock.patch.object(joining, "write_blocks", wraps=joining.write_blocks) as write,
    ):
        got = snapshot(scenario.run())
        assert write.called
        monkeypatch.setattr(blocks, "is_worth_it", lambda *_: False)
        assert_close(got, scenario.run())


@only("torch")
@pytest.mark.parametrize("rate", [0.25, keras.optimizers.schedules.ExponentialDecay(0.25, 1, 1.0)])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda rule: ko.FP16Optimizer(ko.Lookahead(rule), 2.0),
        lambda rule: ko.ExponentialAverage(ko.ModelAverage(rule)),
        lambda rule: ko.Lookahead(rule),
    ],
)
def test_an_optimizer_follows_its_variables_off_the_default_device(wrap, rate):
    weights = keras.Variable([1.0, 2.0])
    with keras.device("meta"):  # which stands for a GPU
        optimizer = wrap(ko.FusedAdam(rate, global_clipnorm=9.0))
        optimizer.apply([np.array([3.0, -3.0], "float32")], [weights])
    assert {variable.value.device.type for variable in optimizer.variables} == {"cpu"}
    assert_close([weights], [np.array([0.75, 2.25])])


@pytest.mark.once
@pytest.mark.parametrize(("system", "advice"), [("win32", "WSL 2"), ("darwin", "xcode-select")])
def test_a_machine_that_cannot_compile_gets_advice_that_works_there(
    system, advice, monkeypatch, tmp_path
):
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "absent" if system == "darwin" else "g++")
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(compiler.BuildError, match=advice):
        next(compiler.candidates(compiler.CORE))
    assert not any(tmp_path.iterdir())


@only("jax")
@pytest.mark.filterwarnings("error")
def test_a_tpu_gets_no_warning(monkeypatch):
    tpu = mock.Mock(platform="tpu", device_kind="TPU v5 lite", id=0)
    tpu.client.platform_version = "TFRT TPU v5 lite"
    home = mock.Mock(addressable_devices={tpu}, is_fully_replicated=True)
    monkeypatch.setattr(native, "placement", lambda variable: home)
    monkeypatch.setattr("keras_opt._kernels.selection.selector.obstacles_met", [])
    ko.FusedAdam().build([keras.Variable([1.0])])
    assert "FusedAdam: keras.ops (steps on a TPU" in ko.kernel_report()


@only("jax")
@pytest.mark.parametrize(("version", "first"), [((0, 10, 2), "Pallas"), ((0, 11, 0), "JAX FFI")])
def test_pallas_comes_first_until_jax_deprecates_its_backend(version, first, monkeypatch):
    monkeypatch.setattr("jax.__version_info__", version)
    assert native.paths(mock.Mock(platform="gpu"))[0].name.startswith(first)
