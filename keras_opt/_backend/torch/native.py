"""The kernels on torch, as the operators `keras_opt::measure` and `keras_opt::update`."""

from collections.abc import Sequence
from pathlib import Path

import keras
import torch

from keras_opt import _keras
from keras_opt._backend import compiler
from keras_opt._backend.common import Obstacle
from keras_opt._backend.torch.tensors import writable
from keras_opt._keras import Tensor, Variable

BINDING = "torch extension"
_SHARDED = "variables that are split over several devices"
DOCUMENTED_OBSTACLES = (_SHARDED,)

library = compiler.torch_binding


def open_library(path: Path) -> None:
    torch.ops.load_library(str(path))

    # What torch.compile needs to know: the results' shapes.
    @torch.library.register_fake("keras_opt::measure")
    def _(program: list[float], inputs: list[Tensor], count: int, in_float64: bool) -> Tensor:
        return inputs[0].new_empty((2, count), dtype=torch.float64 if in_float64 else torch.float32)

    @torch.library.register_fake("keras_opt::update")
    def _(rule: str, program: list[float], state: list[Tensor], inputs: list[Tensor]) -> None:
        return None


def device() -> str:
    return keras.ops.zeros(()).device.type


def obstacle(variables: Sequence[Variable]) -> Obstacle | None:
    for value in _keras.storages(variables):
        if not value.is_cpu:
            reason = f"there is no kernel for the device {value.device.type!r}"
            return Obstacle(reason, is_documented=False)
        if type(value) is not torch.nn.Parameter and hasattr(value, "placements"):
            return Obstacle(_SHARDED)
    return None


def measure(program: list[float], inputs: list[Tensor], count: int, dtype: str) -> Tensor:
    return torch.ops.keras_opt.measure.default(program, inputs, count, dtype == "float64")


def update(rule: str, program: list[float], state: list[Variable], inputs: list[Tensor]) -> None:
    values = writable(state)
    torch.ops.keras_opt.update.default(rule, program, values, inputs)
    if not torch.compiler.is_compiling():
        # So that autograd refuses a graph that saved the old weights.
        torch.autograd.graph.increment_version([v for v in values if v.requires_grad])
