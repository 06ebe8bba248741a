"""The kernels on torch, as the operators `keras_opt::measure` and `keras_opt::update`."""

import itertools
import pathlib
from collections.abc import Callable, Sequence

import keras
import torch
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend import gpus
from keras_opt._backend.paths import (
    SPLIT_OVER_DEVICES,
    Encoded,
    Obstacle,
    Path,
    Result,
    no_kernel_for,
)
from keras_opt._backend.protocols import Context, Native
from keras_opt._backend.torch.tensors import tensors, writable
from keras_opt._build import compiler


class TorchNative(Native[torch.device]):
    KEEPS_EAGER_CALLS = False
    TRAINS_EAGERLY = True

    def library(self) -> compiler.Library:
        return compiler.torch_binding()

    def open_library(self, path: pathlib.Path) -> None:
        torch.ops.load_library(str(path))

        # What torch.compile needs to know: the results' shapes.
        @torch.library.register_fake("keras_opt::measure")
        def _(program: list[float], inputs: list[Tensor], count: int, in_float64: bool) -> Tensor:
            dtype = torch.float64 if in_float64 else torch.float32
            return inputs[0].new_empty((2, count), dtype=dtype)

        torch.library.register_fake("keras_opt::update", lambda *arguments: None)

    def default_platform(self) -> str:
        return keras.ops.zeros(()).device.type

    def placement(self, variable: Variable) -> object:
        value = _keras.storage(variable)
        return None if value is None else value.device

    def device_of(self, variables: Sequence[Variable]) -> torch.device | Obstacle:
        values = [value for value in _keras.storages(variables) if value is not None]
        device = (values[0] if values else keras.ops.zeros(())).device
        if any(value.device != device or hasattr(value, "placements") for value in values):
            return SPLIT_OVER_DEVICES
        if device.type == "cuda" and torch.version.hip:
            return no_kernel_for("rocm")
        return device if device.type in ("cpu", "cuda") else no_kernel_for(device.type)

    def paths(self, device: torch.device) -> list[Path]:
        if device.type == "cpu":
            return [Path("torch extension")]
        return [gpus.path("torch CUDA extension", torch.__version__)]

    def on_device(self, device: torch.device) -> Context:
        return keras.device("cpu:0" if device.type == "cpu" else str(device))

    def stepper(
        self, device: torch.device, step: Callable[..., None], state: list[Variable]
    ) -> Callable[..., None]:
        return torch.no_grad()(step)

    def measure(
        self, program: Encoded, inputs: list[Tensor], count: int, dtype: str, near: Variable
    ) -> Tensor:
        return torch.ops.keras_opt.measure.default(program, inputs, count, dtype == "float64")

    def update(
        self, rule: str, program: Encoded, state: list[Variable], inputs: list[Tensor]
    ) -> None:
        values = writable(state)
        torch.ops.keras_opt.update.default([ord(c) for c in rule], program, values, inputs)
        if not torch.compiler.is_compiling():
            # So that autograd refuses a graph that saved the old weights.
            torch.autograd.graph.increment_version(values)

    def look_up(
        self, program: Encoded, tables: list[Variable], inputs: list[Tensor], results: list[Result]
    ) -> list[Tensor]:
        return self.make("lookup", program, [*map(tensors.read, tables), *inputs], results)

    def make(
        self, kernel: str, program: Encoded, inputs: list[Tensor], results: list[Result]
    ) -> list[Tensor]:
        made: list[Tensor] = []
        for (shape, dtype), alike in itertools.groupby(results):  # one allocation for each run
            count, own = len([*alike]), getattr(torch, dtype)
            if len(shape) == 1:
                made += inputs[-1].new_empty((count, *shape), dtype=own).unbind()
            else:  # autograd would refuse to change a view of pooled rows in place
                made += (inputs[-1].new_empty(shape, dtype=own) for _ in range(count))
        with torch.no_grad():
            torch.ops.keras_opt.update.default([*map(ord, kernel)], program, made, inputs)
        return made


native = TorchNative()
