"""The kernels on TensorFlow, as custom ops. Under XLA these compile into custom calls."""

import contextlib
import ctypes
import functools
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor
from tensorflow.python.eager import record

from keras_opt import _keras
from keras_opt._backend import gpus
from keras_opt._backend.paths import SPLIT_OVER_DEVICES, Path, Result, no_kernel_for
from keras_opt._backend.tensorflow.tensors import is_under_xla, local, read, write
from keras_opt._build import compiler, loader

VARIABLES_PER_CALL = None
KEEPS_EAGER_CALLS = True


class _Device(NamedTuple):
    platform: str
    number: int
    is_under_xla: bool


_ops: Any = None


def library() -> compiler.Library:
    flags = tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags()
    return compiler.tensorflow_binding(*flags, tf.__version__)


def open_library(path: pathlib.Path) -> None:
    global _ops
    _ops = tf.load_op_library(str(path))


@functools.cache
def _xla_libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """Loads the XLA libraries on first use, because building them is slow."""

    def open_ops(path: pathlib.Path) -> ctypes.CDLL:
        tf.load_op_library(str(path))
        return ctypes.CDLL(str(path))

    handlers = compiler.tensorflow_xla_handlers(library())
    return (
        loader.load(handlers, lambda path: ctypes.CDLL(str(path))),
        loader.load(compiler.tensorflow_xla_binding(library()), open_ops),
    )


def build_ahead() -> None:
    _open_xla("CPU")


@functools.cache
def _open_xla(platform: str) -> None:
    xla_platform, suffix = (b"Host", "") if platform == "CPU" else (b"CUDA", "_cuda")
    handlers, ops = _xla_libraries()
    ops.ko_register_xla_handler.restype = ctypes.c_bool
    for name in ("keras_opt_measure", "keras_opt_update"):
        if not ops.ko_register_xla_handler(name.encode(), xla_platform, handlers[name + suffix]):
            raise RuntimeError(f"XLA refuses the handler {name}")


def may_need_no_core() -> bool:
    return False


def default_platform() -> str:
    return "gpu" if tf.config.get_visible_devices("GPU") else "cpu"


def _device_of(variable: Variable) -> str:
    value = local(variable)
    return "" if value is None else value.device


def placement(variable: Variable) -> Any:
    return _device_of(variable), is_under_xla()


def device_of(variables: Sequence[Variable]) -> Any:
    names = {_device_of(variable) for variable in variables} - {""}
    if len(names) > 1:
        return SPLIT_OVER_DEVICES
    spec = tf.DeviceSpec.from_string(
        names.pop() if names else f"/device:{default_platform().upper()}:0"
    )
    if spec.device_type == "CPU" or (spec.device_type == "GPU" and tf.test.is_built_with_cuda()):
        return _Device(spec.device_type, spec.device_index or 0, is_under_xla())
    return no_kernel_for(spec.device_type)


def paths(device: _Device) -> list[Path]:
    on_gpu = device.platform == "GPU"
    name = "TensorFlow CUDA op" if on_gpu else "TensorFlow custom op"
    open_it: Callable[[], object] | None = None
    if device.is_under_xla:
        name, open_it = f"{name} under XLA", functools.partial(_open_xla, device.platform)
    return [gpus.path(name, tf.__version__, open_it) if on_gpu else Path(name, open_it)]


def on_device(device: _Device) -> contextlib.AbstractContextManager[Any]:
    return tf.device(f"/device:{device.platform}:{device.number}")


def stepper(
    device: _Device, step: Callable[..., None], state: list[Variable]
) -> Callable[..., None]:
    return tf.function(step, jit_compile=True, autograph=False) if device.is_under_xla else step


def _on_device_of(variable: Variable) -> contextlib.AbstractContextManager[Any]:
    """Pins ops to `variable`'s device. Ops with no variable input would default to a GPU."""
    name = "" if is_under_xla() else _device_of(variable)
    return tf.device(name) if name else contextlib.nullcontext()


def _as_attribute(program: list[float]) -> bytes:
    return np.array(program, "float64").tobytes()


def measure(
    program: list[float], inputs: list[Tensor], count: int, dtype: str, near: Variable
) -> Tensor:
    with _on_device_of(near):
        return _ops.KerasOptMeasure(
            inputs=inputs, program=_as_attribute(program), count=count, dtype=dtype
        )


def update(rule: str, program: list[float], state: list[Variable], inputs: list[Tensor]) -> None:
    arguments = {"inputs": inputs, "rule": rule, "program": _as_attribute(program)}
    if not (is_under_xla() or _keras.stateless_scope()):
        _ops.KerasOptUpdate(state=[local(variable).handle for variable in state], **arguments)
        return
    # XLA turns a read, an aliased call and a write into an update in device.
    with _on_device_of(state[0]):
        results = _ops.KerasOptUpdated(state=[read(variable) for variable in state], **arguments)
    for variable, result in zip(state, results, strict=True):
        write(variable, result)


@record.stop_recording()
def look_up(
    program: list[float], tables: list[Variable], inputs: list[Tensor], results: list[Result]
) -> list[Tensor]:
    shapes, dtypes = zip(*results, strict=True)
    if is_under_xla() or _keras.stateless_scope():
        with _on_device_of(tables[0]):
            return _ops.KerasOptUpdated(
                state=[tf.zeros(*each) for each in results],
                inputs=[*map(read, tables), *inputs],
                rule="lookup",
                program=_as_attribute(program),
            )
    made = _ops.KerasOptLookup(
        sizes=[shape[0] if len(shape) == 1 else math.prod(shape) for shape in shapes],
        tables=[local(table).handle for table in tables],
        inputs=inputs,
        program=_as_attribute(program),
        S=dtypes,
    )
    for i, shape in enumerate(shapes):
        if len(shape) > 1:
            made[i] = tf.reshape(made[i], shape)
        elif isinstance(shape[0], int):
            made[i].set_shape(shape)
    return made
