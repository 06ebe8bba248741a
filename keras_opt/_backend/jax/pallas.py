"""Launches Pallas kernels that update arrays in place. `_kernels/pallas.py` writes their bodies."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array as Tensor

from keras_opt._build.compiler import BuildError

Ref: TypeAlias = Tensor  # an array in the device's memory, inside a kernel
Body = Callable[[Sequence[Ref], Sequence[Ref]], None]

# Enough programs to fill the largest GPUs. Each loops over its blocks, so a launch that has nothing
# to do costs the same for any size of variable.
_MOST_PROGRAMS = 4096


def is_supported() -> bool:
    """From 0.11 on, JAX deprecates the Triton backend of Pallas, and warns for each kernel."""
    return jax.__version_info__ < (0, 11)


def _modules() -> tuple[ModuleType, ModuleType]:
    """Imports Pallas lazily, so that a JAX without it can still train on another path."""
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    return pallas, triton


def check_device(device: jax.Device) -> None:
    if float(device.compute_capability) < 8:
        raise BuildError(f"Pallas needs an A100 or newer, not a {device.device_kind}")


@dataclasses.dataclass(unsafe_hash=True)
class _Kernel:
    """The key of a kernel in `jit`'s cache, so that JAX traces it only once for each shape."""

    key: Hashable
    blocks: int
    interpret: bool
    body: Body | None = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _call(kernel: _Kernel, inputs: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    pallas, triton = _modules()
    count = len(inputs)

    def keras_opt_update(*refs: Ref) -> None:
        assert kernel.body is not None
        kernel.body(refs[:count], refs[count + len(state) :])

    return pallas.pallas_call(
        keras_opt_update,
        out_shape=[jax.ShapeDtypeStruct(value.shape, value.dtype) for value in state],
        grid=(min(kernel.blocks, _MOST_PROGRAMS),),
        input_output_aliases={count + i: i for i in range(len(state))},
        # Without these, Pallas takes Mosaic GPU, which refuses most sizes.
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
        interpret=kernel.interpret,
    )(*inputs, *state)


@dataclasses.dataclass(frozen=True)
class Pallas:
    interpret: bool = False  # runs the kernels as ordinary JAX code, on any device

    def launch(
        self, key: Hashable, blocks: int, body: Body, inputs: list[Tensor], state: list[Tensor]
    ) -> list[Tensor]:
        """Returns the new `state`. `key` must cover all `body` uses, except shapes and dtypes."""
        kernel = _Kernel(key, blocks, self.interpret, body)
        try:
            return _call(kernel, inputs, state)
        finally:
            kernel.body = None  # or the cache would keep the optimizer and its state alive

    def after(self, earlier: list[Tensor], tensor: Tensor) -> Tensor:
        """Returns `tensor` behind a barrier, so that its users wait for all of `earlier`."""
        return jax.lax.optimization_barrier((earlier, tensor))[1]

    def for_each_block(
        self, blocks: int, is_active: Tensor, visit: Callable[[Tensor], None]
    ) -> None:
        """Inside a kernel: visits this program's share of the blocks, if `is_active`."""
        first, stride = _modules()[0].program_id(0), min(blocks, _MOST_PROGRAMS)
        share = jax.lax.div(blocks - first + (stride - 1), jnp.int32(stride))
        count = jnp.where(is_active, share, jnp.int32(0))
        jax.lax.fori_loop(jnp.int32(0), count, lambda k, _: visit(first + k * stride), None)

    def load(self, ref: Ref, index: tuple[Tensor, ...], mask: Tensor) -> Tensor:
        """Loads `ref[index]`. Where `mask` is false, it gives zeros and reads no memory."""
        index, mask = self._masked(ref, index, mask)
        return _modules()[1].load(ref.at[index], mask=mask, other=jnp.zeros(mask.shape, ref.dtype))

    def store(self, stores: Sequence[tuple[Ref, tuple[Tensor, ...], Tensor, Tensor]]) -> None:
        """Performs all writes of one block. Each is a tuple of ref, index, mask and value."""
        triton = _modules()[1]
        if not self.interpret:
            # Several warps may load a value that one of them stores, such as a row's accumulator.
            triton.debug_barrier()
        for ref, index, mask, value in stores:
            index, mask = self._masked(ref, index, mask)
            value = jnp.broadcast_to(value, mask.shape).astype(ref.dtype)
            triton.store(ref.at[index], value, mask=mask)

    def _masked(
        self, ref: Ref, index: tuple[Tensor, ...], mask: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        *indices, mask = jnp.broadcast_arrays(*index, mask)
        if self.interpret:
            # The interpreter writes the old value back where a mask is clear, unless out of bounds.
            indices[0] = jnp.where(mask, indices[0], ref.shape[0])
        return tuple(indices), mask
