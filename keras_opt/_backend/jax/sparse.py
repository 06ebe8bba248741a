"""Lookups whose gradient stays sparse on JAX, which has no sparse gradients.

A lookup's backward pass returns the true dense gradient and files a note of its rows under the
identity of that array. An optimizer that finds the note uses the rows, and XLA drops the unused
array. Any other use of the table makes a new array with no note: that costs speed, never
correctness. A lookup also returns the table, and the next one starts from there, so that the
gradients of several lookups meet in our backward pass and not in JAX's addition.
"""

import functools
import weakref
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor
from jax.custom_derivatives import SymbolicZero
from jax.experimental.sparse import JAXSparse
from keras import Variable

from keras_opt._backend.common import Found, Rows, check_id_range
from keras_opt._backend.jax import id_check
from keras_opt._backend.jax.tensors import is_traced, read


class _ByIdentity:
    """A weak map for arrays, which cannot be hashed."""

    def __init__(self) -> None:
        self._entries: dict[int, Any] = {}

    def get(self, array: Tensor, default: Any = None) -> Any:
        return self._entries.get(id(array), default)

    def put(self, array: Tensor, value: Any) -> None:
        if id(array) not in self._entries:
            weakref.finalize(array, self._entries.pop, id(array))
        self._entries[id(array)] = value


_LONGEST_UNROLLED_BAG = 16
_FEWEST_ROWS = 16

_notes = _ByIdentity()
_newest_link = _ByIdentity()


def lookup(table: Variable, ids: Tensor, pooled: bool, skips_zero: bool, trains: bool) -> Tensor:
    """The rows of `ids`, which `checked_ids` has seen, or their sum over the last axis.

    With `skips_zero`, id 0 gets no gradient and counts in no sum.
    """
    value = read(table)
    counted = jnp.where(ids == 0, value.shape[0], ids) if skips_zero else ids
    with jax.extend.core.take_current_trace() as current:
        # Inside remat, scan, cond, vmap or jit the table belongs to an outer trace.
        is_linkable = getattr(value, "_trace", None) is current
    if trains and is_linkable:
        rows, link = _linked_gather(value.shape, pooled, _newest_link.get(value, value), counted)
        if link is not value:
            _newest_link.put(value, link)
    else:
        rows = _gather(value if trains else jax.lax.stop_gradient(value), counted, pooled)
    if skips_zero and not pooled:
        rows = jnp.where(ids[..., None] == 0, jax.lax.stop_gradient(value)[0], rows)
    return rows


def _gather(table: Tensor, ids: Tensor, pooled: bool) -> Tensor:
    take = functools.partial(jnp.take, table, axis=0, mode="fill", fill_value=0)
    if not pooled:
        return take(ids)
    if jax.export.is_symbolic_dim(ids.shape[-1]) or not 0 < ids.shape[-1] <= _LONGEST_UNROLLED_BAG:
        return take(ids).sum(axis=-2)
    # XLA fuses additions with their gathers, where a reduction would first write all rows out.
    wide = jnp.promote_types(table.dtype, "float32")
    rows = [take(column).astype(wide) for column in jnp.unstack(ids, axis=-1)]
    return functools.reduce(jnp.add, rows).astype(table.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linked_gather(shape: Any, pooled: bool, table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return _gather(table, ids, pooled), table


def _forward(shape: Any, pooled: bool, table: Any, ids: Any) -> Any:
    return (_gather(table.value, ids.value, pooled), table.value), ids.value


def _backward(shape: Any, pooled: bool, ids: Tensor, cotangents: Any) -> tuple[Tensor, None]:
    values, later = cotangents  # `later` comes from the lookups further down the chain
    if isinstance(values, SymbolicZero):
        return (None if isinstance(later, SymbolicZero) else later), None
    if isinstance(later, SymbolicZero):
        later, parts = jnp.zeros(shape, values.dtype), ()
    else:
        parts = _notes.get(later)
    per_id = jnp.broadcast_to(values[..., None, :], (*ids.shape, shape[1])) if pooled else values
    dense = later.at[ids].add(per_id, mode="drop")
    if parts is not None:
        bag = max(ids.shape[-1], 1) if pooled else 1
        kept = values.reshape(-1, shape[1])[: ids.size // bag]
        _notes.put(dense, (*parts, Rows(ids.reshape(-1), kept, bag)))
    return dense, None


_linked_gather.defvjp(_forward, _backward, symbolic_zeros=True)


def lay_out_by_rows(table: Variable) -> None:
    """Makes each row of a new table one piece of memory, where the framework has a choice."""


def is_sparse(value: Any) -> bool:
    """Whether it is one of the framework's sparse or ragged tensors."""
    return isinstance(value, JAXSparse)


def padded(gradient: Any) -> Any:
    """Outside `jit`, rounds the number of rows up, or each number would compile a kernel."""
    if not isinstance(gradient, Rows) or gradient.is_aligned:
        return gradient
    ids, values, bag, _ = gradient
    if is_traced(ids) or is_traced(values) or not len(ids):
        return gradient
    more = max(1 << (len(values) - 1).bit_length(), _FEWEST_ROWS) - len(values)
    if not more:
        return gradient
    # By NumPy, since JAX would compile the padding itself for each number.
    more_ids = np.pad(np.asarray(ids), (0, more * bag), constant_values=-1)
    more_values = np.pad(np.asarray(values), [(0, more)] + [(0, 0)] * (values.ndim - 1))
    ids, values = jax.device_put((more_ids, more_values), _home_of(values))
    return Rows(ids, values, bag)


def _home_of(array: Tensor) -> Any:
    return array.sharding if array.committed else None


def find_rows(gradient: Any) -> Found | None:
    """The rows of a gradient that is sparse in the framework's own way."""
    parts = _notes.get(gradient)
    return None if parts is None else Found(parts, is_checked=True)


def dense_shape(gradient: Any) -> tuple[int, ...] | None:
    """The shape that a gradient with rows stands for, if it says."""
    return tuple(gradient.shape)


def sparse_for_stock(rows: Rows, shape: tuple[int, ...]) -> Any:
    """`rows` as stock optimizers take them, or None if they need a dense gradient."""
    return None


def checked_ids(ids: Tensor, rows: int, table: str) -> Tensor:
    """Raises for an id out of range. A compiled step warns, and moves the id past the table."""
    if ids.size == 0:
        return ids
    if not isinstance(ids, jax.core.Tracer):
        on_host = np.asarray(ids)
        check_id_range(on_host.min(), on_host.max(), table, rows)
        return ids
    is_bad = (ids < 0) | (ids >= rows)
    if not any(jax.export.is_symbolic_dim(size) for size in ids.shape):  # else it is exported
        extremes = id_check.reported(jnp.stack([ids.min(), ids.max()]), rows, table)
        is_bad &= (extremes[0] < 0) | (extremes[1] >= rows)  # or XLA would drop the report
    return jnp.where(is_bad, jnp.asarray(rows, ids.dtype), ids)


def warn_of_dropped_ids() -> None:
    """Reports what compiled steps could not report themselves."""
    id_check.report_late()


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    """Ids past the end read the last row."""
    return jnp.take(read(variable), ids, axis=0, mode="clip")


def write_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    """Ids are distinct, but for those past the end, which write nothing."""
    variable.assign(read(variable).at[ids].set(rows, mode="drop"))
