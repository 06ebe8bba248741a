"""Creates and edits a table outside a step on JAX, without a second copy in memory."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.jax.tensors import read


@functools.partial(jax.jit, donate_argnums=0)
def _with_piece(whole: Tensor, start: Tensor, piece: Tensor) -> Tensor:
    return jax.lax.dynamic_update_slice_in_dim(whole, piece.astype(whole.dtype), start, axis=0)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(whole: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return whole.at[ids].set(rows.astype(whole.dtype))


def assembled(shape: tuple[int, ...], dtype: str, pieces: Iterable[Tensor]) -> Tensor:
    """Concatenates `pieces`, holding only one of them in memory at a time."""
    whole, start = jnp.zeros(shape, dtype), 0
    for piece in pieces:
        # Waiting keeps Python from making all pieces ahead of their use.
        whole = jax.block_until_ready(_with_piece(whole, start, piece))
        start += len(piece)
    return whole


def overwrite_rows(variable: Variable, ids: np.ndarray, rows: Tensor) -> None:
    """Overwrites rows in place. The ids must be distinct and in range."""
    variable.assign(jax.block_until_ready(_with_rows(read(variable), ids, rows)))


def replace_value(variable: Variable, value: Tensor) -> None:
    """Gives the variable a value of another shape."""
    _keras.set_shape(variable, value.shape)
    variable.assign(value)
