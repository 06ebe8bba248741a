"""Edits the rows of the state that optimizers keep for a table."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np

from keras_opt._backend import ops, sparse, storage, tensors
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._state import chunks
from keras_opt._state.state import Entry
from keras_opt._types import Tensor, Variable


def not_editable(kind: str, table: Variable) -> ValueError:
    return ValueError(
        f"The state that {kind} keeps for '{table.path}' cannot be edited by rows. Train the table "
        "with a row-wise rule, such as keras_opt.RowwiseAdagrad, or compile with a new optimizer."
    )


def check_editable(optimizer: Optimizer, table: Variable) -> None:
    state = optimizer._state
    for stock in state.stock.values():
        if any(parameter.variable is table for parameter in stock.parameters):
            raise not_editable(type(stock.optimizer).__name__, table)
    for parameter in (each for each in state.parameters if each.variable is table):
        is_factored = any(each.slot.shape for each in parameter.shaped_slots)
        if (
            is_factored
            or parameter.sharding
            or any(each.block_scales is not None for each in parameter.slots)
        ):
            raise not_editable(optimizer._kind, table)


def _entries(optimizer: Optimizer, table: Variable) -> list[Entry]:
    return [entry for entry in optimizer._state.entries.values() if entry.owner is table]


def _first_values(optimizer: Optimizer, entry: Entry, ids: np.ndarray) -> Tensor:
    """The initial state of the rows `ids`, as if their weights had never had other values."""
    assert entry.owner is not None
    variable = entry.variable
    if (multiple := optimizer._multiples_of_weights().get(entry.role)) is not None:
        rows = sparse.read_rows(entry.owner, tensors.as_tensor(ids))
        return ops.cast(ops.stop_gradient(rows), variable.dtype) * multiple
    (parameter,) = (each for each in optimizer._state.parameters if each.variable is entry.owner)
    stored = (each for each in parameter.slots if each.values is variable)
    start = next((each.slot.start for each in stored), entry.initial_value)
    return keras.ops.full((len(ids), *variable.shape[1:]), start, variable.dtype)


def restart_rows(optimizers: Sequence[Optimizer], table: Variable, ids: np.ndarray) -> None:
    for optimizer in optimizers:
        entries = _entries(optimizer, table)
        # The accumulated sum of a row that is marked untouched is never read, so it needs no reset.
        is_marked = any(entry.role == "touches" for entry in entries)
        for entry in (each for each in entries if not (is_marked and each.role == "sum")):
            storage.overwrite_rows(entry.variable, ids, _first_values(optimizer, entry, ids))


def grow(optimizers: Sequence[Optimizer], table: Variable, old_rows: int) -> None:
    """Grows the state to match a grown table. `optimizers` lists every level of each nesting."""
    for optimizer in optimizers:
        for entry in _entries(optimizer, table):
            variable = entry.variable
            shape = table.shape[0], *variable.shape[1:]
            grown = storage.assembled(shape, variable.dtype, _grown(optimizer, entry, old_rows))
            storage.replace_value(variable, grown)
        optimizer._note_new_shapes()
    for optimizer in optimizers:
        optimizer._use_new_arguments()


def _grown(optimizer: Optimizer, entry: Entry, old_rows: int) -> Iterator[Tensor]:
    assert entry.owner is not None
    yield from chunks.of(entry.variable)
    for rows in chunks.ranges((entry.owner.shape[0] - old_rows, *entry.variable.shape[1:])):
        yield _first_values(optimizer, entry, chunks.as_ids(rows) + old_rows)
