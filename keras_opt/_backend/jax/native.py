"""Binds the kernels to JAX through its FFI. On NVIDIA GPUs, Pallas is tried first."""

import contextlib
import ctypes
import functools
import pathlib
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import jax
import jaxlib
import keras
import numpy as np
from jax import Array as Tensor
from keras import Variable

from keras_opt import _keras
from keras_opt._backend import gpus
from keras_opt._backend.jax.pallas import Pallas, check_device
from keras_opt._backend.jax.shards import split_axes
from keras_opt._backend.jax.tensors import read
from keras_opt._backend.paths import SPLIT_OVER_DEVICES, Path, Result, no_kernel_for
from keras_opt._build import compiler

# The time that XLA takes to compile a call grows with the square of its aliased buffers.
VARIABLES_PER_CALL = 100
# Whether the framework keeps code for each distinct call that is made outside a trace.
KEEPS_EAGER_CALLS = True

_TARGETS = ("keras_opt_measure", "keras_opt_update", "keras_opt_look_up")

library = compiler.jax_binding
_handlers: Any = None


def open_library(path: pathlib.Path) -> None:
    global _handlers
    _handlers = ctypes.CDLL(str(path))
    for name in _TARGETS:
        register(name, "cpu")


def is_open() -> bool:
    return _handlers is not None


def register(target: str, platform: str) -> None:
    handler = _handlers[target if platform == "cpu" else f"{target}_cuda"]
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=platform)


def build_ahead() -> None:
    """Builds and opens this backend's libraries that would otherwise wait for their first use."""


@functools.cache
def _open_cuda() -> None:
    for name in _TARGETS:
        register(name, "CUDA")


def may_need_no_core() -> bool:
    """Whether a CUDA plugin is installed, so that Pallas may work without the C++ core.

    It checks the plugins because listing the devices would initialize JAX too early.
    """
    return any("cuda" in each.name for each in metadata.entry_points(group="jax_plugins"))


def default_platform() -> str:
    """The kind of device that new variables go to."""
    chosen = jax.config.jax_default_device
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def placement(variable: Variable) -> Any:
    """A cheap key for the variable's placement, or None if it is not known now.

    When the key changes, the path may have to be chosen again.
    """
    value = _keras.storage(variable)
    return None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)


def device_of(variables: Sequence[Variable]) -> Any:
    """The device on which a step on `variables` runs, or an `Obstacle` if no kernel can run it."""
    shardings = {placement(variable) for variable in variables} - {None}
    # A variable that a Keras layout splits is updated shard by shard. Other shardings are not
    # visible while a step is traced, so the kernels cannot handle them.
    if any(_is_sharded(placement(v)) and not split_axes(v) for v in variables):
        return SPLIT_OVER_DEVICES
    homes = {frozenset(sharding.addressable_devices) for sharding in shardings}
    if len(homes) > 1 and any(len(home) == 1 for home in homes):
        return SPLIT_OVER_DEVICES
    home = homes.pop() if homes else jax.local_devices(backend=default_platform())
    first = min(home, key=lambda device: device.id)
    if first.platform == "cpu" or "cuda" in first.client.platform_version.lower():
        return first
    return no_kernel_for(first.device_kind)


def _is_sharded(sharding: object) -> bool:
    return not getattr(sharding, "is_fully_replicated", True)


def paths(device: Any) -> list[Path]:
    """The fused paths for `device`, in order of preference."""
    if device.platform == "cpu":
        return [Path("JAX FFI call")]
    identity = (
        jax.__version__,
        jaxlib.__version__,
        device.client.platform_version,
        device.device_kind,
    )
    return [
        Path(
            "Pallas kernel",
            functools.partial(check_device, device),
            needs_check=True,
            pallas=Pallas(),
            identity=lambda: identity,
        ),
        gpus.path("JAX FFI call to CUDA", jax.__version__, _open_cuda),
    ]


def on_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    """New variables and tensors go to `device` in this context."""
    return jax.default_device(device)


def stepper(device: Any, step: Callable[..., None], state: list[Variable]) -> Callable[..., None]:
    """Wraps `step`, which changes `state`, so that it runs the way training does on `device`."""

    @jax.jit
    def stateless(values: list[Tensor], *arguments: Tensor) -> list[Tensor]:
        with keras.StatelessScope(list(zip(state, values, strict=True))):
            step(*arguments)
            return [variable.value for variable in state]

    def stateful(*arguments: Tensor) -> None:
        results = stateless([variable.value for variable in state], *arguments)
        for variable, value in zip(state, results, strict=True):
            variable.assign(value)

    return stateful


def measure(
    program: list[float], inputs: list[Tensor], count: int, dtype: str, near: Variable
) -> Tensor:
    result = jax.ShapeDtypeStruct((2, count), dtype)
    call = jax.ffi.ffi_call("keras_opt_measure", result, vmap_method="sequential")
    return call(*inputs, program=np.array(program, "float64"))


def update(rule: str, program: list[float], state: list[Variable], inputs: list[Tensor]) -> None:
    values = [read(variable) for variable in state]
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
    program: list[float], tables: list[Variable], inputs: list[Tensor], results: list[Result]
) -> list[Tensor]:
    kinds = [jax.ShapeDtypeStruct(*each) for each in results]
    call = jax.ffi.ffi_call("keras_opt_look_up", kinds, vmap_method="sequential")
    values = jax.lax.stop_gradient([read(table) for table in tables])
    return list(call(*values, *inputs, program=np.array(program, "float64")))
