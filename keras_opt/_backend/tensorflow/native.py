"""The kernels on TensorFlow, as the custom ops KerasOptMeasure and KerasOptUpdate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_opt import _keras
from keras_opt._backend import compiler
from keras_opt._backend.common import Obstacle
from keras_opt._backend.tensorflow.tensors import is_under_xla, local
from keras_opt._keras import Tensor, Variable

BINDING = "TensorFlow custom op"
_XLA = "steps compiled by XLA (jit_compile=True)"
_STATELESS = "stateless_apply"
DOCUMENTED_OBSTACLES = (_XLA, _STATELESS)

_ops: Any = None


def library() -> compiler.Library:
    flags = tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags()
    return compiler.tensorflow_binding(*flags, tf.__version__)


def open_library(path: Path) -> None:
    global _ops
    _ops = tf.load_op_library(str(path))


def device() -> str:
    return "gpu" if tf.config.get_visible_devices("GPU") else "cpu"


def obstacle(variables: Sequence[Variable]) -> Obstacle | None:
    if is_under_xla():
        return Obstacle(_XLA)
    if _keras.stateless_scope():
        return Obstacle(_STATELESS)
    for name in {local(variable).device for variable in variables}:
        kind = tf.DeviceSpec.from_string(name).device_type or "CPU"
        if kind != "CPU":
            return Obstacle(f"there is no kernel for the device {kind!r}", is_documented=False)
    return None


def _as_attribute(program: list[float]) -> bytes:
    return np.array(program, "float64").tobytes()


def measure(program: list[float], inputs: list[Tensor], count: int, dtype: str) -> Tensor:
    return _ops.KerasOptMeasure(
        inputs=inputs, program=_as_attribute(program), count=count, dtype=dtype
    )


def update(rule: str, program: list[float], state: list[Variable], inputs: list[Tensor]) -> None:
    handles = [local(variable).handle for variable in state]
    _ops.KerasOptUpdate(state=handles, inputs=inputs, rule=rule, program=_as_attribute(program))
