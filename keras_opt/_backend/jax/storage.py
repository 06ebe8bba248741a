"""Creates and edits variables outside a step on JAX, with few copies and few compiles."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.jax.tensors import tensors
from keras_opt._backend.protocols import Storage


@functools.partial(jax.jit, donate_argnums=0)
def _with_chunk(whole: Tensor, start: Tensor, chunk: Tensor) -> Tensor:
    return jax.lax.dynamic_update_slice_in_dim(whole, chunk.astype(whole.dtype), start, axis=0)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(whole: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return whole.at[ids].set(rows.astype(whole.dtype))


class JaxStorage(Storage):
    def filled(self, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        # NumPy fills it, since JAX would compile for each new shape.
        return jax.device_put(np.full(shape, value, dtype))

    def first_rows(self, make: Callable[[int], Tensor], rows: int, usual: int) -> Tensor:
        # A random initializer compiles for 0.4 s for each new shape. So this asks for the `usual`
        # number of rows whenever that is enough, and drops the others in NumPy.
        if rows >= usual:
            return make(rows)
        made = make(usual)
        if tensors.is_traced(made):
            return made[:rows]
        return jax.device_put(np.asarray(made)[:rows].copy())

    def assembled(self, shape: tuple[int, ...], dtype: str, chunks: Iterable[Tensor]) -> Tensor:
        whole, start = jnp.zeros(shape, dtype), 0
        for chunk in chunks:
            # Waiting keeps Python from making all chunks ahead of their use.
            whole = jax.block_until_ready(_with_chunk(whole, start, chunk))
            start += len(chunk)
        return whole

    def overwrite_rows(self, variable: Variable, ids: np.ndarray, rows: Tensor) -> None:
        variable.assign(jax.block_until_ready(_with_rows(tensors.read(variable), ids, rows)))

    def replace_value(self, variable: Variable, value: Tensor) -> None:
        _keras.set_shape(variable, value.shape)
        variable.assign(value)


storage = JaxStorage()
