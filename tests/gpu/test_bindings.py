"""What the bindings do for a GPU, as far as a CPU can show it."""

import keras
import numpy as np
import pytest

pytestmark = pytest.mark.only(path="fused")


@pytest.mark.only("torch")
@pytest.mark.parametrize("key", ["CPU", "CUDA"])
def test_torch_refuses_tensors_that_are_elsewhere(key):
    import torch

    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    here, elsewhere = torch.ones(1), torch.ones(1, device="meta")
    with pytest.raises((ValueError, RuntimeError), match="on different devices"):
        torch.ops.keras_opt.update.default.redispatch(keys, list(b"trace"), [], [elsewhere], [here])
    with pytest.raises((ValueError, RuntimeError), match="on different devices"):
        torch.ops.keras_opt.measure.default.redispatch(
            keys, [0, -1, 1, -1], [here, elsewhere], 2, False
        )


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", ["keras_opt_measure_cuda", "keras_opt_update_cuda"])
def test_the_jax_handlers_ask_for_a_stream(name):
    import jax

    from keras_opt._backend.jax.native import _handlers as handlers

    jax.ffi.register_ffi_target(f"{name}_on_cpu", jax.ffi.pycapsule(handlers[name]), platform="cpu")
    call = jax.ffi.ffi_call(f"{name}_on_cpu", jax.ShapeDtypeStruct((2, 1), "float32"))
    rule = {"rule": "trace"} if "update" in name else {}
    with pytest.raises(jax.errors.JaxRuntimeError, match="platform stream"):
        call(keras.ops.ones(3), program=np.array([0.0, -1.0]), **rule).block_until_ready()
