"""Binds the kernels to JAX through its FFI. On NVIDIA GPUs, Pallas may come first."""

import ctypes
import functools
import importlib.util
import pathlib
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import jax
import jaxlib
import numpy as np
from jax import Array as Tensor
from keras import Variable

from keras_opt import _keras
from keras_opt._backend import gpus
from keras_opt._backend.common import as_function, assign_all
from keras_opt._backend.jax import pallas
from keras_opt._backend.jax.shards import split_axes
from keras_opt._backend.jax.tensors import tensors
from keras_opt._backend.paths import (
    SPLIT_OVER_DEVICES,
    Encoded,
    Obstacle,
    Path,
    Result,
    no_kernel_for,
)
from keras_opt._backend.protocols import Context, Native
from keras_opt._build import compiler

_TARGETS = ("keras_opt_measure", "keras_opt_update", "keras_opt_look_up")

_handlers: Any = None


def is_open() -> bool:
    return _handlers is not None


def register(target: str, platform: str) -> None:
    handler = _handlers[target if platform == "cpu" else f"{target}_cuda"]
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=platform)


@functools.cache
def _open_cuda() -> None:
    for name in _TARGETS:
        register(name, "CUDA")


class JaxNative(Native[jax.Device]):
    # The time that XLA takes to compile a call grows with the square of its aliased buffers.
    VARIABLES_PER_CALL = 100
    CALLS_PER_UPDATE = 12

    def library(self) -> compiler.Library:
        return compiler.jax_binding()

    def open_library(self, path: pathlib.Path) -> None:
        global _handlers
        _handlers = ctypes.CDLL(str(path))
        for name in _TARGETS:
            register(name, "cpu")

    def may_need_no_core(self) -> bool:
        # Pallas needs only a CUDA plugin, and a TPU nothing. Listing the devices would initialize
        # JAX too early.
        has_cuda = any("cuda" in each.name for each in metadata.entry_points(group="jax_plugins"))
        return (has_cuda and pallas.is_supported()) or bool(importlib.util.find_spec("libtpu"))

    def default_platform(self) -> str:
        chosen = jax.config.jax_default_device
        return getattr(chosen, "platform", chosen) or jax.default_backend()

    def placement(self, variable: Variable) -> jax.sharding.Sharding | None:
        value = _keras.storage(variable)
        return None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)

    def device_of(self, variables: Sequence[Variable]) -> jax.Device | Obstacle:
        shardings = set(filter(None, map(self.placement, variables)))
        # A variable that a Keras layout splits is updated shard by shard. Other shardings are not
        # visible while a step is traced, so the kernels cannot handle them.
        others = filter(None, (self.placement(v) for v in variables if not split_axes(v)))
        if not all(sharding.is_fully_replicated for sharding in others):
            return SPLIT_OVER_DEVICES
        homes = {frozenset(sharding.addressable_devices) for sharding in shardings}
        if len(homes) > 1 and any(len(home) == 1 for home in homes):
            return SPLIT_OVER_DEVICES
        home = homes.pop() if homes else jax.local_devices(backend=self.default_platform())
        first = min(home, key=lambda device: device.id)
        if first.platform == "cpu" or "cuda" in first.client.platform_version.lower():
            return first
        return no_kernel_for("tpu" if first.platform == "tpu" else first.device_kind)

    def paths(self, device: jax.Device) -> list[Path]:
        if device.platform == "cpu":
            return [Path("JAX FFI call")]
        versions = jax.__version__, jaxlib.__version__, device.client.platform_version
        by_pallas = Path(
            "Pallas kernel",
            functools.partial(pallas.check_device, device),
            needs_check=True,
            pallas=pallas.Pallas(),
            identity=lambda: (*versions, device.device_kind),
        )
        by_core = gpus.path("JAX FFI call to CUDA", jax.__version__, _open_cuda)
        return [by_pallas, by_core] if pallas.is_supported() else [by_core]

    def on_device(self, device: jax.Device) -> Context:
        return jax.default_device(device)

    def stepper(
        self, device: jax.Device, step: Callable[..., None], state: list[Variable]
    ) -> Callable[..., None]:
        stateless = jax.jit(as_function(state, step))
        return lambda *inputs: assign_all(state, stateless([v.value for v in state], *inputs))

    def measure(
        self, program: Encoded, inputs: list[Tensor], count: int, dtype: str, near: Variable
    ) -> Tensor:
        result = jax.ShapeDtypeStruct((2, count), dtype)
        call = jax.ffi.ffi_call("keras_opt_measure", result, vmap_method="sequential")
        return call(*inputs, program=np.array(program, "float64"))

    def update(
        self, rule: str, program: Encoded, state: list[Variable], inputs: list[Tensor]
    ) -> None:
        values = [tensors.read(variable) for variable in state]
        call = jax.ffi.ffi_call(
            "keras_opt_update",
            [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values],
            input_output_aliases={i: i for i in range(len(values))},
            vmap_method="sequential",
        )
        results = call(*values, *inputs, rule=rule, program=np.array(program, "float64"))
        for variable, result in zip(state, results, strict=True):
            _keras.assign_any_shape(variable, result)  # it may be one shard

    def look_up(
        self, program: Encoded, tables: list[Variable], inputs: list[Tensor], results: list[Result]
    ) -> list[Tensor]:
        shapes = [jax.ShapeDtypeStruct(*each) for each in results]
        call = jax.ffi.ffi_call("keras_opt_look_up", shapes, vmap_method="sequential")
        values = jax.lax.stop_gradient([tensors.read(table) for table in tables])
        return list(call(*values, *inputs, program=np.array(program, "float64")))


native = JaxNative()
