"""Edits the rows of the state that optimizers keep for a table."""

import itertools
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from keras_opt._backend import ops, sparse, storage, tensors
from keras_opt._kernels.sharded.state import held
from keras_opt._state import chunks
from keras_opt._state.state import Entry, State
from keras_opt._types import Tensor, Variable


def not_editable(kind: str, table: Variable) -> ValueError:
    return ValueError(
        f"The state that {kind} keeps for '{table.path}' cannot be edited by rows. Train the table "
        "with a row-wise rule, such as keras_opt.RowwiseAdagrad, or compile with a new optimizer."
    )


def check_editable(state: State, table: Variable) -> None:
    for stock in state.stock.values():
        if any(parameter.variable is table for parameter in stock.parameters):
            raise not_editable(type(stock.optimizer).__name__, table)
    if not _is_by_rows(state, table):
        raise not_editable(state.kind, table)


def _is_by_rows(state: State, table: Variable) -> bool:
    return not any(
        p.sharding
        or any(each.slot.shape for each in p.shaped_slots)
        or any(each.block_scales is not None for each in p.slots)
        for p in state.parameters
        if p.variable is table
    )


def _entries(state: State, table: Variable) -> list[Entry]:
    return [entry for entry in state.entries.values() if entry.owner is table]


def _first_values(state: State, entry: Entry, ids: np.ndarray) -> Tensor:
    """The initial state of the rows `ids`, as if their weights had never had other values."""
    assert entry.owner is not None
    variable, copy = entry.variable, state.copies.get(entry.role)
    if copy or entry.role == "master":
        rows = ops.stop_gradient(sparse.read_rows(entry.owner, tensors.as_tensor(ids)))
        return ops.cast(rows, variable.dtype) * (copy.samples() if copy else 1)
    (parameter,) = (each for each in state.parameters if each.variable is entry.owner)
    stored = (each for each in parameter.slots if each.values is variable)
    start = next((each.slot.start for each in stored), entry.initial_value)
    return keras.ops.full((len(ids), *variable.shape[1:]), start, variable.dtype)


def restart_rows(states: Sequence[State], table: Variable, ids: np.ndarray) -> None:
    """Of state that is not kept by rows, only the copies of the weights restart."""
    for state in states:
        # The accumulated sum of a row that is marked untouched is never read, so it needs no reset.
        is_marked, is_whole = id(table) in state.owned("touches"), _is_by_rows(state, table)
        for entry in (x for x in _entries(state, table) if not (is_marked and x.role == "sum")):
            if is_whole or (entry.role in state.copies and held(entry.variable) is entry.variable):
                storage.overwrite_rows(entry.variable, ids, _first_values(state, entry, ids))


def grown(state: State, entry: Entry, old: Variable) -> Tensor:
    """The rows of `old`, followed by the initial state of the rows that the table has gained."""
    assert entry.owner is not None
    old_rows, (rows, *_), (_, *width) = old.shape[0], entry.owner.shape, old.shape
    added: Iterator[Tensor] = (
        _first_values(state, entry, chunks.as_ids(each) + old_rows)
        for each in chunks.ranges((rows - old_rows, *width))
    )
    return storage.assembled((rows, *width), old.dtype, itertools.chain(chunks.of(old), added))


def grow(state: State, table: Variable, copies: int | None) -> None:
    """With `copies`, the table now holds its old rows that many times."""
    for entry in _entries(state, table):
        old, shape = entry.variable, (table.shape[0], *entry.variable.shape[1:])
        new = (
            storage.assembled(shape, old.dtype, chunks.repeated(old, copies))
            if copies
            else grown(state, entry, old)
        )
        storage.replace_value(old, new)
    for parameter in state.parameters:
        parameter.note_shape()
