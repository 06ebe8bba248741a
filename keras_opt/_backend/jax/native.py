"""The kernels on JAX, through its foreign function interface."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from keras_opt import _keras
from keras_opt._backend import compiler
from keras_opt._backend.common import Obstacle
from keras_opt._backend.jax.tensors import read
from keras_opt._keras import Tensor, Variable

BINDING = "JAX FFI call"
_SHARDED = "variables that are split over several devices"
DOCUMENTED_OBSTACLES = (_SHARDED,)

library = compiler.jax_binding


def open_library(path: Path) -> None:
    handlers = ctypes.CDLL(str(path))
    for name in ("keras_opt_measure", "keras_opt_update"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handlers[name]), platform="cpu")


def device() -> str:
    """The kind of device that new variables go to."""
    chosen = jax.config.jax_default_device
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def obstacle(variables: Sequence[Variable]) -> Obstacle | None:
    if device() != "cpu":
        return Obstacle(f"there is no kernel for the device {device()!r}", is_documented=False)
    if any(_is_sharded(_keras.layout_of(variable)) for variable in variables):
        return Obstacle(_SHARDED)
    return None


def _is_sharded(layout: object) -> bool:
    sharding = getattr(layout, "backend_layout", layout)
    return not getattr(sharding, "is_fully_replicated", True)


def measure(program: list[float], inputs: list[Tensor], count: int, dtype: str) -> Tensor:
    call = jax.ffi.ffi_call("keras_opt_measure", jax.ShapeDtypeStruct((2, count), dtype))
    return call(*inputs, program=np.array(program, "float64"))


def update(rule: str, program: list[float], state: list[Variable], inputs: list[Tensor]) -> None:
    values = [read(variable) for variable in state]
    call = jax.ffi.ffi_call(
        "keras_opt_update",
        [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values],
        input_output_aliases={i: i for i in range(len(values))},
    )
    results = call(*values, *inputs, rule=rule, program=np.array(program, "float64"))
    for variable, result in zip(state, results, strict=True):
        variable.assign(result)
