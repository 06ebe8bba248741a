"""Grows a table or resets some of its rows, together with the optimizers' state for them."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import storage
from keras_opt._backend.id_errors import check_id_range
from keras_opt._keras import link
from keras_opt._optimizer.nesting import Nesting
from keras_opt._state import averaging, chunks
from keras_opt._state import rows as row_state
from keras_opt._state.state import State
from keras_opt._state.watch import own_writes
from keras_opt._step import tables as marks
from keras_opt._step.interrupts import uninterrupted
from keras_opt._tables.base import TableLayer
from keras_opt._tables.stored import StoredTable
from keras_opt._types import KerasOptimizer, Variable


def resize_table(
    tables: TableLayer, name: str, rows: int, optimizer: KerasOptimizer | None = None
) -> None:
    """Grows a table. The old rows keep their values and state, and the new ones are initialized.

    A hashed table grows to a multiple of its size, by copying its rows and their state, so that
    each id reads what it has learned. Make its datasets again afterwards.

    The table remains the same variable, and every keras_opt optimizer that trains it grows its
    state to match. `fit`, `evaluate` and `predict` recompile automatically, but you must recompile
    any function that you compiled yourself. The old and the new table are briefly both in memory.

    >>> tables = ko.layers.EmbeddingTables({"item": ko.Table(5, 2)}, {"id": ko.Feature("item")})
    >>> ko.resize_table(tables, "item", 8)
    >>> tuple(tables.table("item").shape)
    (8, 2)

    Args:
        tables: An `EmbeddingTables` layer, or a `SparseEmbedding`.
        name: The name of the table, or of the `SparseEmbedding`.
        rows: The new number of rows.
        optimizer: The optimizer that trains the table, if any. Passing it checks that its state can
            grow, and raises an error otherwise, as for a stock Keras optimizer.
    """
    stored, rows = _table_of(tables, name), _checks.integer("rows", rows)
    table, (old_rows, width) = stored.values, stored.values.shape
    if rows < old_rows:
        raise ValueError(
            f"'{table.path}' has {old_rows} rows, and a table can only grow. "
            f"Received: rows={rows}. To reuse rows, call `keras_opt.reset_rows`."
        )
    copies = rows // old_rows if tables._is_hashed(name) else None
    if copies and rows % old_rows:
        raise ValueError(
            f"'{table.path}' is hashed, so its ids keep their values only if it grows to a "
            f"multiple of its {old_rows} rows, such as {(copies + 1) * old_rows}. "
            f"Received: rows={rows}."
        )
    _build_for_loaded_state(table)
    _check_trainer(optimizer, table)
    trainers = _editable([Nesting(each).states[0] for each in marks.users_of(table)], table)
    if rows == old_rows:
        return
    added = [
        range(old_rows + x.start, old_rows + x.stop)
        for x in chunks.ranges((rows - old_rows, width))
    ]
    new = stored.initializer.in_chunks((rows, width), table.dtype, added)
    with _training_weights(table):
        parts = chunks.repeated(table, copies) if copies else itertools.chain(chunks.of(table), new)
        grown = storage.assembled((rows, width), table.dtype, parts)
        with uninterrupted(), own_writes:
            storage.replace_value(table, grown)
            tables._note_rows(name, rows)
            for state in trainers:
                row_state.grow(state, table, copies)
            for state in trainers:
                Nesting(state.optimizer).replan()
    for model in list(link.models_in_use):
        if any(variable is table for variable in model.weights):
            _keras.forget_compiled_steps(model)


def reset_rows(
    tables: TableLayer, name: str, ids: Any, optimizer: KerasOptimizer | None = None
) -> None:
    """Reinitializes some rows of a table, so that they can be reused for other items.

    Their state in each keras_opt optimizer starts afresh, and all other rows keep their values and
    state. The new values are seeded from NumPy's global
    generator, so `keras.utils.set_random_seed` makes them reproducible.

    >>> table = ko.Table(3, 1, initializer="zeros")
    >>> tables = ko.layers.EmbeddingTables({"item": table}, {"id": ko.Feature("item")})
    >>> _ = tables.table("item").assign(np.ones((3, 1)))
    >>> ko.reset_rows(tables, "item", [1])
    >>> tables.table("item").numpy().tolist()
    [[1.0], [0.0], [1.0]]

    Args:
        tables: An `EmbeddingTables` layer, or a `SparseEmbedding`.
        name: The name of the table, or of the `SparseEmbedding`.
        ids: The indices of the rows to reset.
        optimizer: The optimizer that trains the table, if any. Passing it checks that its state can
            be reset, and raises an error otherwise, as for a stock Keras optimizer.
    """
    stored = _table_of(tables, name)
    table, ids = (
        stored.values,
        np.unique(keras.ops.convert_to_numpy(ids) if keras.ops.is_tensor(ids) else ids),
    )
    if ids.size and ids.dtype.kind not in "iu":
        raise ValueError(f"`ids` must be integers. Received: {ids.dtype} values.")
    if ids.size:
        check_id_range(ids[0], ids[-1], table.path, table.shape[0])
    _build_for_loaded_state(table)
    _check_trainer(optimizer, table)
    _editable(Nesting(optimizer).states if optimizer and optimizer.built else [], table)
    if not ids.size:
        return
    ids, seed = ids.astype("int32"), int(np.random.randint(1, 2**31))
    new = stored.initializer.rows(tuple(table.shape), table.dtype, ids, seed)
    users = [Nesting(each).states[0] for each in marks.users_of(table)]
    with _training_weights(table), uninterrupted(), own_writes:
        storage.overwrite_rows(table, ids, new)
        row_state.restart_rows(users, table, ids)


def _table_of(layer: Any, name: str) -> StoredTable:
    if not isinstance(layer, TableLayer) or layer._held.serving:
        raise ValueError(
            "`tables` must be an EmbeddingTables or a SparseEmbedding layer, and not one from "
            f"`for_serving`. Received: a {type(layer).__name__}."
        )
    if not layer.built:
        layer.build()
    return layer._held.tables[_checks.known("table", name, layer._held.tables)]


def _build_for_loaded_state(table: Variable) -> None:
    """State from a file finds its table by the values, so it must do so before they change."""
    for model in list(link.models_in_use):
        is_waiting = Nesting(getattr(model, "optimizer", None)).awaits_build
        if is_waiting and any(variable is table for variable in model.trainable_variables):
            model.optimizer.build(model.trainable_variables)


def _check_trainer(optimizer: KerasOptimizer | None, table: Variable) -> None:
    if optimizer is None:
        return
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"`optimizer` must be an optimizer. Received: optimizer={optimizer!r}.")
    if not optimizer.built:
        return
    if not Nesting(optimizer).states:
        raise row_state.not_editable(type(optimizer).__name__, table)
    if table.trainable and not set(marks.users_of(table)) & set(Nesting(optimizer).optimizers):
        raise ValueError(f"`optimizer` does not train '{table.path}'. Pass the one that does.")


def _editable(states: list[State], table: Variable) -> list[State]:
    for state in states:
        row_state.check_editable(state, table)
    return states


@contextlib.contextmanager
def _training_weights(table: Variable) -> Iterator[None]:
    """If the table holds averaged weights, swaps the training weights in for the duration."""
    for optimizer in marks.users_of(table):
        Nesting(optimizer).settle()  # while state from a file still fits the table's shape
    averages = averaging.swapped_into([table])
    for average in averages:
        average.swap_out()
    try:
        yield
    finally:
        for optimizer in marks.users_of(table):
            Nesting(optimizer).states[0].writes.clear()
        for average in averages:
            average.swap_in()
