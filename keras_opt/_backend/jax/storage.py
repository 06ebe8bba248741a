"""Creates and edits variables outside a step on JAX, with few copies and few compiles."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.jax.tensors import is_traced, read


@functools.partial(jax.jit, donate_argnums=0)
def _with_chunk(whole: Tensor, start: Tensor, chunk: Tensor) -> Tensor:
    return jax.lax.dynamic_update_slice_in_dim(whole, chunk.astype(whole.dtype), start, axis=0)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(whole: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return whole.at[ids].set(rows.astype(whole.dtype))


def filled(shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
    """A small tensor of one value. NumPy fills it, since JAX would compile for each new shape."""
    return jax.device_put(np.full(shape, value, dtype))


def first_rows(make: Callable[[int], Tensor], rows: int, usual: int) -> Tensor:
    """Returns `make(rows)`, where a row does not depend on how many rows follow it.

    A random initializer compiles for 0.4 s for each new shape. So this asks for the `usual` number
    of rows whenever that is enough, and drops the others in NumPy.
    """
    if rows >= usual:
        return make(rows)
    made = make(usual)
    return made[:rows] if is_traced(made) else jax.device_put(np.asarray(made)[:rows].copy())


def assembled(shape: tuple[int, ...], dtype: str, chunks: Iterable[Tensor]) -> Tensor:
    """Concatenates `chunks`, holding only one of them in memory at a time."""
    whole, start = jnp.zeros(shape, dtype), 0
    for chunk in chunks:
        # Waiting keeps Python from making all chunks ahead of their use.
        whole = jax.block_until_ready(_with_chunk(whole, start, chunk))
        start += len(chunk)
    return whole


def overwrite_rows(variable: Variable, ids: np.ndarray, rows: Tensor) -> None:
    """Overwrites rows in place. The ids must be distinct and in range."""
    variable.assign(jax.block_until_ready(_with_rows(read(variable), ids, rows)))


def replace_value(variable: Variable, value: Tensor) -> None:
    """Gives the variable a value of another shape."""
    _keras.set_shape(variable, value.shape)
    variable.assign(value)
