"""An optimizer's state, in an object that Keras and TensorFlow do not track as an attribute."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import checkpoints, ops, storage, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import ShardedVariable, Sharding
from keras_opt._state import chunks
from keras_opt._state.averaging import Average, Averages
from keras_opt._state.stock import Stock
from keras_opt._step import tables
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.plan import Plan
from keras_opt._types import KerasOptimizer, Variable


@dataclasses.dataclass(frozen=True)
class Entry:
    """One variable of an optimizer's state."""

    variable: Variable
    role: str  # its name without a variable's number: "m" for "m_3"
    category: str = "counters"  # in the memory report
    initial_value: float = 0
    owner: Variable | None = None  # the model's variable that it is for
    # Whether it is a vector with a number for each of the optimizer's parameters.
    is_per_parameter: bool = False

    def reset(self) -> None:
        shape, dtype = self.variable.shape, self.variable.dtype
        tensors.assign(self.variable, keras.ops.full(shape, self.initial_value, dtype))


Entries: TypeAlias = dict[str, np.ndarray]  # one optimizer's part of a file


@dataclasses.dataclass(frozen=True)
class Pending:
    """What was loaded before there were variables to hold it."""

    entries: Entries
    stock: dict[int, Entries]  # those of the stock optimizers in the nesting, by id
    may_skip: bool  # whether it was loaded with `skip_mismatch=True`


class State:
    def __init__(self, optimizer: KerasOptimizer) -> None:
        self._optimizer = optimizer
        self.calls = _keras.call_counter(optimizer)
        # By their names in a saved file.
        self.entries = {"iterations": Entry(self.calls, "iterations")}
        self.pending: Pending | None = None
        self.restored_owners: str | None = None  # from a checkpoint, until they are checked

        self.parameters: list[Parameter] = []  # trained by it or by its inner optimizers
        self.overwritten: list[Variable] = []  # those with `overwrite_with_gradient`
        self.stock: dict[str, Stock] = {}  # inner stock optimizers, by the name of their argument
        # Native framework variables that the user passed, each with its Keras wrapper, by id.
        self.foreign: dict[int, tuple[object, Variable]] = {}

        self.average: Average | None = None
        self.errors: list[DeferredError] = []
        self.plan: Plan | None = None
        self.always_measures = False  # whether `Monitor` has asked for each update's norm
        # The model that built this optimizer, if any.
        self.model: Callable[[], keras.Model | None] = lambda: None
        # The wrappers that hold this optimizer, whose plans depend on its arguments.
        self.holders: weakref.WeakSet[KerasOptimizer] = weakref.WeakSet()

    def __getitem__(self, name: str) -> Variable:
        return self.entries[name].variable

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    @property
    def owners(self) -> list[Variable]:
        """The model's variables that it may keep state for."""
        return [*(parameter.variable for parameter in self.parameters), *self.overwritten]

    @property
    def is_for_variables(self) -> bool:
        """Whether it keeps state for each variable, itself or in a stock optimizer."""
        entries = self.entries.values()
        return bool(self.stock) or any(e.owner is not None or e.is_per_parameter for e in entries)

    def names_by_owner(self) -> dict[int, dict[str, str]]:
        """Maps the id of each model variable to the names of its entries, by role."""
        names: dict[int, dict[str, str]] = {}
        for name, entry in self.entries.items():
            if entry.owner is not None:
                names.setdefault(id(entry.owner), {})[entry.role] = name
        return names

    def discard_pending(self) -> None:
        """Drops pending state, and resets the counters, whose updates are lost with it."""
        if self.pending:
            self.pending = None
            for name, entry in self.entries.items():
                if name != "learning_rate":
                    entry.reset()

    def expect_owners(self, owners: str) -> list[KerasOptimizer]:
        """Stores fingerprints for the next plan to check. Returns optimizers that lost a plan."""
        self.restored_owners = owners
        return self._drop_plans()

    def _drop_plans(self) -> list[KerasOptimizer]:
        dropped, self.plan = [self._optimizer] * (self.plan is not None), None
        return dropped + [each for holder in self.holders for each in holder._state._drop_plans()]

    def keep_average(
        self,
        values: Callable[[], Averages],
        warn_if_unsound: Callable[[], None] = lambda: None,
        when_replaced: Callable[[list[Parameter]], None] | None = None,
    ) -> None:
        name = self._optimizer.name
        self.average = Average(
            name, self.calls, self.parameters, values, warn_if_unsound, when_replaced
        )

    def add_number(self, name: str, dtype: str, initial_value: float = 0) -> Variable:
        variable = self._new_variable(name, (), dtype, initial_value)
        self.entries[name] = Entry(variable, name, initial_value=initial_value)
        return variable

    def add_vector(self, name: str, variables: Sequence[Variable], dtype: str = "int") -> Variable:
        """One number for each of `variables`, in a single vector."""
        near = variables[0] if variables else None
        vector = self._new_variable(name, (len(variables),), dtype, near=near)
        self.entries[name] = Entry(vector, name, is_per_parameter=True)
        return vector

    def add_for(
        self,
        owner: Variable,
        role: str,
        number: int,
        category: str,
        dtype: str,
        initial_value: float = 0,
        per_row: bool = False,
        shape: tuple[int, ...] | None = None,
        sharding: Sharding | None = None,
    ) -> Variable:
        """Creates state for each element or row of `owner`, sharded over devices like `owner`.

        If `shape` is given, the state is replicated on every device, unless it has a `sharding`.
        """
        layout = None
        if shape is None:
            shape, layout = tuple(owner.shape), _keras.layout_of(owner)
            if per_row:
                shape, layout = shape[:1] or (1,), tensors.layout_of_rows(layout) if shape else None
        name = f"{role}_{number}"
        if sharding:
            share, layout = (
                (sharding.devices.share_length(sharding.chunk_size),),
                sharding.devices.layout,
            )
            local = self._new_variable(name, share, dtype, initial_value, owner, layout)
            variable: Any = ShardedVariable(local, shape, sharding)
        else:
            variable = self._new_variable(name, shape, dtype, initial_value, owner, layout)
        self.entries[name] = Entry(variable, role, category, initial_value, owner)
        return variable

    def _new_variable(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        initial_value: float = 0,
        near: Variable | None = None,
        layout: object = None,
    ) -> Variable:
        initializer = keras.initializers.Constant(initial_value) if initial_value else "zeros"
        # Without an explicit layout, Keras would look its name up in the user's layout map.
        layout = layout or _replicated(len(shape))
        if layout is None and math.prod(shape) <= chunks.VALUES_IN_A_PIECE:
            initializer = functools.partial(storage.filled, value=initial_value)
        with tensors.creating_state(near):
            variable = self._optimizer.add_variable(
                shape, initializer, dtype, "only_first_replica", layout, name
            )
            checkpoints.track(self._optimizer, name, variable)
        return variable

    def origins_in(self, old: "State") -> dict[int, Variable]:
        """Maps the id of each of its variables to the variable in `old` whose state it inherits.

        That is the same variable, or else a table of the same name that has no more rows.
        """
        ours = set(map(id, self.owners))
        origins = {id(variable): variable for variable in old.owners if id(variable) in ours}
        left = [variable for variable in old.owners if id(variable) not in ours]
        for table in (each for each in self.owners if id(each) not in origins):
            if len(found := [each for each in left if tables.may_have_grown(each, table)]) == 1:
                origins[id(table)] = found[0]
        return origins

    def take_over(self, old: "State", except_for: Container[str] = ()) -> None:
        """Copies each entry of `old` with the same role and variable, except `except_for` roles."""
        sources = {(entry.role, id(entry.owner)): entry.variable for entry in old.entries.values()}
        origins = self.origins_in(old)
        for entry in self.entries.values():
            owner = origins.get(id(entry.owner), entry.owner)
            source = sources.get((entry.role, id(owner)))
            if source is None or entry.role in except_for:
                continue
            value: Any = tensors.read(source)
            if entry.is_per_parameter:
                old_variables = (id(parameter.variable) for parameter in old.parameters)
                counts = dict(zip(old_variables, tensors.fetch(source), strict=True))
                value = [counts.get(id(origins.get(id(p.variable))), 0) for p in self.parameters]
            elif source.shape != entry.variable.shape:
                value = ops.concatenate([value, tensors.read(entry.variable)[source.shape[0] :]])
            tensors.assign(entry.variable, value)

    def owned(self, role: str) -> dict[int, Variable]:
        """The entries of one role, by the id of the variable that each is for."""
        entries = self.entries.values()
        return {id(e.owner): e.variable for e in entries if e.role == role and e.owner is not None}


def _replicated(rank: int) -> object:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    return keras.distribution.TensorLayout([None] * rank, distribution.device_mesh)
