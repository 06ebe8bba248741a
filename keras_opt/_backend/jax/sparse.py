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
from keras_opt._backend.jax.tensors import ops, tensors
from keras_opt._backend.protocols import Sparse
from keras_opt._backend.sparse_rows import Found, Gradient, Rows, Usage, rows_by_table
from keras_opt._keras import callers


class _ByIdentity:
    """A weak map for arrays, which cannot be hashed."""

    def __init__(self) -> None:
        self._entries: dict[int, Any] = {}

    def get(self, array: Tensor, default: Any = None) -> Any:
        return self._entries.get(id(array), default)

    def put(self, array: Tensor, value: object) -> None:
        if id(array) not in self._entries:
            weakref.finalize(array, self._entries.pop, id(array))
        self._entries[id(array)] = value


_FEWEST_ROWS = 16
# The table and the output of each usage, and the shape and dtype of each table.
_Layout = tuple[tuple[tuple[int, int], ...], tuple[jax.ShapeDtypeStruct, ...]]

_notes = _ByIdentity()
_newest_link = _ByIdentity()


def _current_trace() -> object:
    with jax.extend.core.take_current_trace() as current:
        return current


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attached(layout: _Layout, outputs: list[Tensor], tables: list[Tensor], entries: object) -> Any:
    return outputs, tables


def _forward(layout: _Layout, *primals: Any) -> Any:
    outputs, tables, entries = custom_vjp_primal_tree_values(primals)
    return _attached(layout, outputs, tables, entries), entries


def _backward(layout: _Layout, entries: Any, cotangents: Any) -> tuple[None, list[Tensor], None]:
    (users, shapes), (of_outputs, of_links) = layout, cotangents

    def by_bag(usage: Usage) -> Tensor | None:
        gradient, width = of_outputs[usage.output], shapes[usage.table].shape[1]
        return None if isinstance(gradient, SymbolicZero) else gradient.reshape(-1, width)

    usages = (Usage(*user, *own) for user, own in zip(users, entries, strict=True))
    # A link's gradient comes from the lookups further down the chain.
    gradients = [None if isinstance(each, SymbolicZero) else each for each in of_links]
    for i, parts in enumerate(rows_by_table(usages, len(shapes), by_bag)):
        later = () if gradients[i] is None else _notes.get(gradients[i])
        for rows in parts:
            gradients[i] = _added(gradients[i], rows, shapes[i].shape, shapes[i].dtype)
        if parts and later is not None:
            _notes.put(gradients[i], (*later, *parts))
    return None, gradients, None


def _added(total: Tensor | None, rows: Rows, shape: tuple[int, int], dtype: np.dtype) -> Tensor:
    """Adds `rows` to `total`. It uses `lax`, since `jnp` would retrace for each table shape."""
    total = lax.full(shape, 0, dtype) if total is None else total
    values = lax.convert_element_type(rows.per_id(ops), dtype)
    axes = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return lax.scatter_add(total, lax.expand_dims(rows.ids, (1,)), values, axes, mode="drop")


_attached.defvjp(_forward, _backward, symbolic_zeros=True)


class JaxSparse(Sparse):
    def is_exporting(self, ids: Tensor) -> bool:
        is_open = any(map(jax.export.is_symbolic_dim, ids.shape))
        return is_open or (tensors.would_be_frozen(np.zeros(())) and callers.is_exporting())

    def may_use_kernel(self, tables: Sequence[Variable]) -> bool:
        """Not on a mesh, where XLA would gather all operands of a native call on every device."""
        return all(_keras.layout_of(table) is None for table in tables)

    def needs_gradient(self, weights: Tensor) -> bool:
        current = _current_trace()
        is_differentiating = type(current).__name__ in ("JVPTrace", "LinearizeTrace")
        return tensors.is_traced(weights) and (weights._trace is current or not is_differentiating)

    def records_gradient(self, table: Variable) -> bool:
        return table.trainable and tensors.is_traced(tensors.read(table))

    def can_attach(self, tables: Sequence[Variable]) -> bool:
        # Inside remat, scan, cond, vmap or jit, a table belongs to an outer trace.
        current = _current_trace()
        return all(tensors.read(table)._trace is current for table in tables)

    def attach_gradient(
        self, outputs: list[Tensor], tables: Sequence[Variable], usages: Sequence[Usage]
    ) -> list[Tensor]:
        values = [tensors.read(table) for table in tables]
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values)
        layout = tuple((x.table, x.output) for x in usages), shapes
        starts = [_newest_link.get(value, value) for value in values]
        outputs, links = _attached(layout, outputs, starts, [x[2:] for x in usages])
        for value, link in zip(values, links, strict=True):
            if link is not value:
                _newest_link.put(value, link)
        return outputs

    def as_bags(self, value: Tensor) -> tuple[Tensor, Tensor] | None:
        if not isinstance(value, JAXSparse):
            return None
        value = value.to_bcoo() if hasattr(value, "to_bcoo") else value
        examples = value.indices[:, 0]
        lengths = jnp.zeros(value.shape[0], "int32").at[examples].add(1, mode="drop")
        return value.data[jnp.argsort(examples, stable=True)], lengths

    def is_sparse(self, value: object) -> bool:
        return isinstance(value, JAXSparse)

    def padded(self, gradient: Gradient) -> Gradient:
        """Outside `jit`, pads the row count to a power of two, as each count compiles a kernel."""
        if not isinstance(gradient, Rows) or gradient.is_aligned or gradient.sources is not None:
            return gradient
        ids: Tensor = gradient.ids
        values: Tensor = gradient.values
        if tensors.is_traced(ids) or tensors.is_traced(values) or not len(ids):
            return gradient
        more = max(1 << (len(values) - 1).bit_length(), _FEWEST_ROWS) - len(values)
        if not more:
            return gradient
        # Pad in NumPy, since JAX would compile the padding op for each row count too.
        more_ids = np.pad(np.asarray(ids), (0, more), constant_values=-1)
        more_values = np.pad(np.asarray(values), [(0, more)] + [(0, 0)] * (values.ndim - 1))
        home = values.sharding if values.committed else None
        return Rows(*jax.device_put((more_ids, more_values), home))

    def find_rows(self, gradient: Tensor) -> Found | None:
        parts = _notes.get(gradient)
        return None if parts is None else Found(parts, is_checked=True, shape=gradient.shape)

    def checked_ids(self, ids: Tensor, rows: int, table: str) -> Tensor:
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
            is_bad &= self.reported(problem, (Check(table, rows),), [problem])[0][0] > 0
        return jnp.where(is_bad, jnp.asarray(rows, ids.dtype), ids)

    def reported(
        self, problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]
    ) -> list[Tensor]:
        if tensors.is_traced(problem):
            return id_check.reported(problem, checks, results)
        raise_problem(problem.tolist(), checks)
        return results

    def warn_of_dropped_ids(self) -> None:
        id_check.report_late()

    def read_rows(self, variable: Variable, ids: Tensor) -> Tensor:
        return jnp.take(tensors.read(variable), ids, axis=0, mode="clip")

    def write_rows(self, variable: Variable, ids: Tensor, rows: Tensor) -> None:
        variable.assign(tensors.read(variable).at[ids].set(rows, mode="drop"))


sparse = JaxSparse()
