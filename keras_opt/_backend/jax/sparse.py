"""Lookups whose gradient stays sparse on JAX, which has no sparse gradients.

A lookup's backward pass returns the correct dense gradient, and also records its rows in `_notes`,
keyed by the identity of that array. An optimizer that finds the note uses the rows, and XLA removes
the unused dense array. Any other use of the table produces a new gradient array that has no note,
which is slower but still correct.

A lookup also returns the table as a *link*, which the next lookup takes as its input. The gradients
of several lookups are then added in our backward pass, which keeps the note, and not by JAX.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental.sparse import JAXSparse
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.id_errors import Check, check_id_range, raise_problem
from keras_opt._backend.jax import id_check
from keras_opt._backend.jax.tensors import is_traced, ops, read, would_be_frozen
from keras_opt._backend.sparse_rows import Found, Rows, Usage
from keras_opt._keras import callers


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


_FEWEST_ROWS = 16

_notes = _ByIdentity()
_newest_link = _ByIdentity()


def note_new_table() -> None:
    """Called for each new table, so that a process with no table needs no global hook."""


def is_finding_shapes(ids: Tensor) -> bool:
    """Whether Keras is known to run the model only to learn the shapes of its results."""
    return False


def is_exporting(ids: Tensor) -> bool:
    """Whether this lookup will run where keras_opt is absent."""
    is_open = any(map(jax.export.is_symbolic_dim, ids.shape))
    return is_open or (would_be_frozen(np.zeros(())) and callers.is_exporting())


def _current_trace() -> Any:
    with jax.extend.core.take_current_trace() as current:
        return current


def may_use_kernel(tables: Sequence[Variable]) -> bool:
    """Not on a mesh, where XLA would gather all operands of a native call on every device."""
    return all(_keras.layout_of(table) is None for table in tables)


def needs_gradient(weights: Tensor) -> bool:
    """Whether the gradient with respect to `weights` may be needed."""
    current = _current_trace()
    is_differentiating = type(current).__name__ in ("JVPTrace", "LinearizeTrace")
    return is_traced(weights) and (weights._trace is current or not is_differentiating)


def records_gradient(table: Variable) -> bool:
    return table.trainable and is_traced(read(table))


def can_attach(tables: Sequence[Variable]) -> bool:
    """Whether the tables belong to the current trace, as `attach_gradient` requires.

    Inside remat, scan, cond, vmap or jit, a table belongs to an outer trace.
    """
    current = _current_trace()
    return all(read(table)._trace is current for table in tables)


def attach_gradient(
    outputs: list[Tensor], tables: Sequence[Variable], usages: Sequence[Usage]
) -> list[Tensor]:
    """Gives `outputs` a backward pass that sends their gradient to `tables` as rows."""
    values = [read(table) for table in tables]
    layout = tuple((x.table, x.output) for x in usages), tuple((x.shape, x.dtype) for x in values)
    starts = [_newest_link.get(value, value) for value in values]
    outputs, links = _attached(layout, outputs, starts, [x[2:] for x in usages])
    for value, link in zip(values, links, strict=True):
        if link is not value:
            _newest_link.put(value, link)
    return outputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attached(layout: Any, outputs: Any, tables: Any, entries: Any) -> Any:
    return outputs, tables


def _forward(layout: Any, *primals: Any) -> Any:
    outputs, tables, entries = custom_vjp_primal_tree_values(primals)
    return _attached(layout, outputs, tables, entries), entries


def _backward(layout: Any, entries: Any, cotangents: Any) -> tuple[None, list[Any], None]:
    (places, kinds), (of_outputs, of_links) = layout, cotangents
    # A link's gradient comes from the lookups further down the chain.
    gradients = [None if isinstance(each, SymbolicZero) else each for each in of_links]
    by_bag: dict[int, Tensor] = {}
    for place, own in zip(places, entries, strict=True):
        usage = Usage(*place, *own)
        if isinstance(of_output := of_outputs[usage.output], SymbolicZero):
            continue
        (shape, dtype), later = kinds[usage.table], gradients[usage.table]
        if usage.output not in by_bag:
            by_bag[usage.output] = of_output.reshape(-1, shape[1])
        rows, parts = (
            usage.gradient(by_bag[usage.output]),
            () if later is None else _notes.get(later),
        )
        gradients[usage.table] = dense = _added(later, rows, shape, dtype)
        if parts is not None:
            _notes.put(dense, (*parts, rows))
    return None, gradients, None


def _added(total: Tensor | None, rows: Rows, shape: tuple[int, int], dtype: Any) -> Tensor:
    """Adds `rows` to `total`. It uses `lax`, since `jnp` would retrace for each table shape."""
    total = lax.full(shape, 0, dtype) if total is None else total
    values = lax.convert_element_type(rows.per_id(ops), dtype)
    axes = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return lax.scatter_add(total, lax.expand_dims(rows.ids, (1,)), values, axes, mode="drop")


_attached.defvjp(_forward, _backward, symbolic_zeros=True)


def as_bags(value: Any) -> tuple[Tensor, Tensor] | None:
    """The values and lengths of one of the framework's sparse or ragged tensors."""
    if not isinstance(value, JAXSparse):
        return None
    value = value.to_bcoo() if hasattr(value, "to_bcoo") else value
    examples = value.indices[:, 0]
    lengths = jnp.zeros(value.shape[0], "int32").at[examples].add(1, mode="drop")
    return value.data[jnp.argsort(examples, stable=True)], lengths


def is_sparse(value: Any) -> bool:
    """Whether it is one of the framework's sparse or ragged tensors."""
    return isinstance(value, JAXSparse)


def padded(gradient: Any) -> Any:
    """Outside `jit`, pads the row count to a power of two, as each count compiles a kernel."""
    if not isinstance(gradient, Rows) or gradient.is_aligned or gradient.sources is not None:
        return gradient
    ids, values = gradient.ids, gradient.values
    if is_traced(ids) or is_traced(values) or not len(ids):
        return gradient
    more = max(1 << (len(values) - 1).bit_length(), _FEWEST_ROWS) - len(values)
    if not more:
        return gradient
    # Pad in NumPy, since JAX would compile the padding op for each row count too.
    more_ids = np.pad(np.asarray(ids), (0, more), constant_values=-1)
    more_values = np.pad(np.asarray(values), [(0, more)] + [(0, 0)] * (values.ndim - 1))
    ids, values = jax.device_put((more_ids, more_values), _home_of(values))
    return Rows(ids, values)


def _home_of(array: Tensor) -> Any:
    return array.sharding if array.committed else None


def find_rows(gradient: Any) -> Found | None:
    """The rows of a sparse gradient, or None if the gradient is dense."""
    parts = _notes.get(gradient)
    return None if parts is None else Found(parts, is_checked=True)


def dense_shape(gradient: Any) -> tuple[int, ...] | None:
    """The dense shape of a sparse gradient, or None if it is not known."""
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
        bad_id = jnp.where(ids.min() < 0, ids.min(), ids.max())
        problem = jnp.stack([is_bad.any(), bad_id]).astype("int32")
        is_bad &= reported(problem, (Check(table, rows),), [problem])[0][0] > 0
    return jnp.where(is_bad, jnp.asarray(rows, ids.dtype), ids)


def reported(problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]) -> list[Tensor]:
    """Raises if `problem` reports a failed check, or warns in a compiled step.

    The caller must use the returned results, or the compiler removes the report.
    """
    if is_traced(problem):
        return id_check.reported(problem, checks, results)
    raise_problem(problem.tolist(), checks)
    return results


def warn_of_dropped_ids() -> None:
    """Reports what compiled steps could not report themselves."""
    id_check.report_late()


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    """Gathers rows. An id past the end reads the last row."""
    return jnp.take(read(variable), ids, axis=0, mode="clip")


def write_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    """Scatters rows. Ids past the end write nothing, and the others must be distinct."""
    variable.assign(read(variable).at[ids].set(rows, mode="drop"))
