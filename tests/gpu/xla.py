"""Whole `fit` steps through XLA's GPU compiler, which needs no device. Run by `make gpu-check`."""

import math
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import keras
import numpy as np
import pytest
from jax.experimental import topologies

import keras_opt as ko
from keras_opt._backend import native
from keras_opt._backend.jax.native import _open_cuda
from keras_opt._backend.jax.pallas import Pallas
from keras_opt._backend.paths import Path
from keras_opt._kernels.native import cuda
from keras_opt._kernels.selection import selector
from tests.rules.table import DENSE, RULES

NATIVE, PALLAS = Path("native", on_cuda=True), Path("Pallas", pallas=Pallas())
T4, H100 = (7, 5), (9, 0)
BATCH, LENGTH, WIDTH, ROWS = 3, 5, 64, 1000


def absent_gpu(capability):
    limits = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 1024,
        "core_count": 40,
        "fpus_per_core": 64,
        "clock_rate_ghz": 1.5,
        "memory_bandwidth": 320 * 10**9,
        "l2_cache_size": 2**22,
        "device_memory_size": 2**34,
        **{f"shared_memory_per_{unit}": 49152 for unit in ("block", "block_optin", "core")},
        **{f"registers_per_{unit}_limit": 65536 for unit in ("block", "core")},
        **{f"block_dim_limit_{axis}": 65535 for axis in "yz"},
        "block_dim_limit_x": 2**31 - 1,
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*capability),
    }
    info = " ".join(f"{name}: {value}" for name, value in limits.items())
    config = (
        f'gpu_device_info {{ {info} }} platform_name: "CUDA" device_description_str: "absent" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices[
        0
    ]


def transformer(blocks=1):
    ids = keras.Input((LENGTH,), dtype="int32")
    x = ko.layers.SparseEmbedding(ROWS, WIDTH)(ids)
    for _ in range(blocks):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 32)(x, x))
        hidden = keras.layers.Dense(4 * WIDTH, "relu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(WIDTH)(hidden))
    return keras.Model(ids, keras.layers.Dense(WIDTH)(x))


def compiled_step(model, optimizer, path, capability):
    sharding = jax.sharding.SingleDeviceSharding(absent_gpu(capability))
    _open_cuda()
    with selector.using(path), mock.patch.object(cuda, "load"):
        model.compile(optimizer, "mse")
        optimizer.build(model.trainable_variables)
        batch = [np.zeros((BATCH, *x.shape[1:]), x.dtype) for x in (*model.inputs, *model.outputs)]
        groups = model.trainable_variables, [], optimizer.variables, model.metrics_variables
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            (tuple([v.value for v in group] for group in groups), tuple(batch)),
        )
        lowered = jax.jit(model.train_step, donate_argnums=0).lower(*arguments)
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})


def copies_of_state(step, model):
    """Instructions that only copy a tensor of the size of a weight, and so of its moments."""
    sizes = {math.prod(variable.shape) for variable in model.trainable_variables}
    entry = step.as_text().partition("\nENTRY")[2]
    copies = re.findall(r"^ *(\S*copy\S*) = \(?(\w+\[([\d,]+)\])", entry, re.MULTILINE)
    return [x[:2] for x in copies if math.prod(map(int, x[2].split(","))) in sizes]


def count_of(target, step):
    return len(re.findall(f'custom_call_target="[^"]*{target}', step.as_text()))


def stack():
    rule = ko.FusedAdam(weight_decay=0.01, global_clipnorm=1.0)
    return ko.FP16Optimizer(ko.ExponentialAverage(rule))


@pytest.mark.parametrize(("capability", "blocks"), [(T4, 7), (H100, 1)], ids=["T4", "H100"])
def test_the_native_call_updates_all_variables_at_once_and_in_place(capability, blocks):
    model = transformer(blocks)
    step = compiled_step(model, stack(), NATIVE, capability)
    assert blocks == 1 or len(model.trainable_variables) > native.VARIABLES_PER_CALL
    assert (count_of("keras_opt_measure", step), count_of("keras_opt_update", step)) == (1, 1)
    assert copies_of_state(step, model) == []


@pytest.mark.parametrize("make", [stack, ko.FusedAdam])
def test_the_pallas_kernels_update_in_place(make):
    model = transformer()
    step = compiled_step(model, make(), PALLAS, H100)
    assert count_of("keras_opt_update", step) == 0
    assert count_of("triton", step) == len(model.trainable_variables)
    assert copies_of_state(step, model) == []


@pytest.mark.parametrize("name", DENSE)
def test_each_rule_has_a_pallas_kernel(name):
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH, use_bias=False)])
    assert count_of("triton", compiled_step(model, RULES[name].make(), PALLAS, H100)) == 1


@pytest.mark.parametrize("path", [NATIVE, PALLAS], ids=lambda path: path.name)
def test_a_table_is_updated_in_place_and_no_step_waits_for_its_ids(path):
    model = transformer(blocks=0)
    step = compiled_step(model, ko.SparseDense(ko.RowwiseAdagrad(), ko.FusedAdam()), path, H100)
    assert count_of("keras_opt_check_ids", step) == 1
    assert not re.search(r" conditional\(|callback", step.as_text().partition("\nENTRY")[2])
    assert copies_of_state(step, model) == []
    assert len(re.findall(rf"= f32\[{ROWS},{WIDTH}\]\S* (fusion|scatter)", step.as_text())) == 0


@pytest.mark.uses_keras_ops
def test_on_keras_ops_a_scaled_step_needs_no_more_scratch_than_stock_keras():
    def scratch(optimizer):
        layers = [keras.layers.Dense(1024) for _ in range(4)]
        step = compiled_step(keras.Sequential([keras.Input((1024,)), *layers]), optimizer, None, T4)
        return step.memory_analysis().temp_size_in_bytes

    stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    assert scratch(ko.FP16Optimizer(ko.FusedAdam())) <= 1.25 * scratch(stock)


def test_pallas_needs_no_compiler_and_a_cpu_is_told_when_it_steps(tmp_path):
    script = """if True:
        import warnings, keras, pytest
        from unittest import mock
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            import keras_opt as ko
            from keras_opt._backend import native
            from keras_opt._backend.paths import Path
            from keras_opt._backend.jax.pallas import Pallas
            pallas = Path("Pallas", needs_check=True, pallas=Pallas(interpret=True))
            paths = [Path("native"), pallas]
            with mock.patch.object(native, "paths", lambda place: paths):
                w = keras.Variable([1.0])
                ko.FusedSGD(0.25).apply([[1.0]], [w])
                assert w.numpy() == 0.75 and "FusedSGD: fused (Pallas)" in ko.kernel_report()
        with pytest.warns(RuntimeWarning, match="Install g"):
            ko.FusedSGD().build([w])
    """
    settings = {"CXX": "none", "KERAS_OPT_CACHE": str(tmp_path), "KERAS_OPT_KERNELS": "auto"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)


def test_a_t4_is_not_offered_to_pallas():
    t4 = mock.Mock(platform="gpu", compute_capability="7.5", device_kind="Tesla T4")
    pallas, by_core = native.paths(t4)
    with pytest.raises(RuntimeError, match="A100 or newer"):
        pallas.open()
    assert by_core.on_cuda
