"""The kernels on torch, as the operators `keras_opt::measure` and `keras_opt::update`."""

import contextlib
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend import gpus
from keras_opt._backend.paths import SPLIT_OVER_DEVICES, Path, Result, no_kernel_for
from keras_opt._backend.torch.tensors import read, writable
from keras_opt._build import compiler

VARIABLES_PER_CALL = None
KEEPS_EAGER_CALLS = False

library = compiler.torch_binding
_LOOKUP = [ord(c) for c in "lookup"]


def open_library(path: pathlib.Path) -> None:
    torch.ops.load_library(str(path))

    # What torch.compile needs to know: the results' shapes.
    @torch.library.register_fake("keras_opt::measure")
    def _(program: list[float], inputs: list[Tensor], count: int, in_float64: bool) -> Tensor:
        return inputs[0].new_empty((2, count), dtype=torch.float64 if in_float64 else torch.float32)

    @torch.library.register_fake("keras_opt::update")
    def _(rule: list[int], program: list[float], state: list[Tensor], inputs: list[Tensor]) -> None:
        return None


def build_ahead() -> None:
    pass


def may_need_no_core() -> bool:
    return False


def default_platform() -> str:
    return keras.ops.zeros(()).device.type


def placement(variable: Variable) -> Any:
    value = _keras.storage(variable)
    return None if value is None else value.device


def device_of(variables: Sequence[Variable]) -> Any:
    values = [value for value in _keras.storages(variables) if value is not None]
    device = (values[0] if values else keras.ops.zeros(())).device
    if any(value.device != device or hasattr(value, "placements") for value in values):
        return SPLIT_OVER_DEVICES
    if device.type == "cuda" and torch.version.hip:
        return no_kernel_for("rocm")
    return device if device.type in ("cpu", "cuda") else no_kernel_for(device.type)


def paths(device: Any) -> list[Path]:
    if device.type == "cpu":
        return [Path("torch extension")]
    return [gpus.path("torch CUDA extension", torch.__version__)]


def on_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    return keras.device("cpu:0" if device.type == "cpu" else str(device))


def stepper(device: Any, step: Callable[..., None], state: list[Variable]) -> Callable[..., None]:
    return torch.no_grad()(step)


def measure(
    program: list[float], inputs: list[Tensor], count: int, dtype: str, near: Variable
) -> Tensor:
    return torch.ops.keras_opt.measure.default(program, inputs, count, dtype == "float64")


def update(rule: str, program: list[float], state: list[Variable], inputs: list[Tensor]) -> None:
    values = writable(state)
    torch.ops.keras_opt.update.default([ord(c) for c in rule], program, values, inputs)
    if not torch.compiler.is_compiling():
        # So that autograd refuses a graph that saved the old weights.
        torch.autograd.graph.increment_version(values)


def look_up(
    program: list[float], tables: list[Variable], inputs: list[Tensor], results: list[Result]
) -> list[Tensor]:
    on = inputs[0].device
    made = [torch.empty(shape, dtype=getattr(torch, dtype), device=on) for shape, dtype in results]
    with torch.no_grad():
        torch.ops.keras_opt.update.default(_LOOKUP, program, made, [*map(read, tables), *inputs])
    return made
