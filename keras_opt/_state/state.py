"""An optimizer's state, in an object that Keras and TensorFlow do not track as an attribute."""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import keras

from keras_opt import _keras
from keras_opt._arguments.matching import Matcher
from keras_opt._backend import checkpoints, ops, storage, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import ShardedVariable, Sharding
from keras_opt._state import chunks
from keras_opt._state.averaging import Average, Averages
from keras_opt._state.compiled import CompiledSteps
from keras_opt._state.copies import Copy, Writes
from keras_opt._state.stock import Stock
from keras_opt._state.watch import own_writes
from keras_opt._step.plan import Plan, ScalerPlan
from keras_opt._step.probe import Probe
from keras_opt._step.release import ReleasedCall
from keras_opt._trace.slots import Storage
from keras_opt._types import KerasOptimizer, Variable


@dataclasses.dataclass(frozen=True)
class Entry:
    """One variable of an optimizer's state."""

    variable: Variable
    role: str  # its name without a variable's number: "m" for "m_3"
    category: str = "counters"  # in the memory report
    initial_value: float = 0
    owner: Variable | None = None  # the model's variable that it is for
    is_per_parameter: bool = False  # whether it is a vector with a number for each parameter
    most: float | None = None  # a larger value, as from an old file, is lowered to this

    def assign(self, value: object) -> None:
        value = ops.minimum(tensors.as_tensor(value), self.most) if self.most else value
        with own_writes:
            tensors.assign(self.variable, value)

    def reset(self) -> None:
        self.assign(keras.ops.full(self.variable.shape, self.initial_value, self.variable.dtype))


class Pending(Protocol):
    """A load that has not reached the variables yet."""

    def finish(self) -> None: ...


class State:
    def __init__(self, optimizer: KerasOptimizer, kind: str) -> None:
        self.optimizer, self.kind = optimizer, kind  # `kind` names its class in a saved file
        self.calls = _keras.call_counter(optimizer)
        self.entries = {"iterations": Entry(self.calls, "iterations")}  # by their names in a file
        self._owned: dict[str, dict[int, Variable]] = collections.defaultdict(dict)

        # What the optimizer declares when it is constructed.
        self.copies: dict[str, Copy] = {}  # by role
        self.average: Average | None = None
        self.scaler: ScalerPlan | None = None
        self.matcher: Matcher | None = None  # only a rule has one
        self.is_twin = False  # whether it stands in for the Keras optimizer named `kind`
        # By the name of their argument: the state of an optimizer of ours, or a stock optimizer.
        self.inner: dict[str, State | KerasOptimizer] = {}
        self.holders: weakref.WeakSet[State] = weakref.WeakSet()  # the wrappers around it

        # What the build adds.
        self.parameters: list[Parameter] = []  # trained by it or by its inner optimizers
        self.overwritten: list[Variable] = []  # those with `overwrite_with_gradient`
        self.stock: dict[str, Stock] = {}  # for each stock optimizer in `inner`
        self.storage_of: Callable[[Parameter], Storage]  # what a rule would keep for it now
        self.beside: Variable | None = None  # one of the model's, if it is off the default device
        self.was_built_blind = False  # whether a rule had no model, or saved config, to go by
        # Native framework variables that the user passed, each with its Keras wrapper, by id.
        self.foreign: dict[int, tuple[object, Variable]] = {}

        self.plan: Plan | None = None
        self.pending: Pending | None = None
        self.released: ReleasedCall | None = None  # one that has begun, and awaits its `apply`
        self.is_ready = False  # whether a step may use `plan` without asking its `Nesting`
        self.probe: Probe | None = None  # once a `Monitor` has watched it
        self.sampled_norm: float | None = None  # of all gradients, in that callback's last sample
        self.compiled = CompiledSteps()
        self.writes = Writes(self.calls, self._note_write)
        self.last_update: tuple[int, float] | None = None  # the counts of calls and of skips
        # The model that last ran with this optimizer, and whether it is training right now.
        self.model: Callable[[], keras.Model | None] = lambda: None
        self.is_in_fit = False

    def __getitem__(self, name: str) -> Variable:
        return self.entries[name].variable

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def owned(self, role: str) -> dict[int, Variable]:
        """The entries of one role, by the id of the variable that each is for."""
        return self._owned[role]

    @property
    def owners(self) -> list[Variable]:
        """The model's variables that it may keep state for."""
        return [*(parameter.variable for parameter in self.parameters), *self.overwritten]

    @property
    def is_for_variables(self) -> bool:
        """Whether it keeps state for each variable, itself or in a stock optimizer."""
        entries = self.entries.values()
        return bool(self.stock) or any(e.owner is not None or e.is_per_parameter for e in entries)

    @property
    def period(self) -> int | None:
        """A rule's number of calls in an update, if it accumulates."""
        return self.optimizer.gradient_accumulation_steps if self.matcher else None

    def with_holders(self) -> list["State"]:
        found = [self]
        for state in found:
            found += state.holders
        return found

    def finish_pending(self) -> None:
        if self.released:
            self.released.close_if_failed()
        if self.pending:
            self.pending.finish()

    def needs_settling(self) -> None:
        for state in self.with_holders():
            state.is_ready = False

    # Copies of the weights.

    def restart(self, parameters: Iterable[Parameter], roles: Iterable[str] | None = None) -> None:
        """Sets its copies of these weights as if the weights had never had other values."""
        parameters = list(parameters)
        for role in self.copies if roles is None else roles:
            copies, samples = self.owned(role), self.copies[role].samples()
            for parameter in (each for each in parameters if id(each.variable) in copies):
                with own_writes:
                    tensors.assign(copies[id(parameter.variable)], parameter.current() * samples)

    def watch_writes(self) -> None:
        followers = [(self.owned(role), x) for role, x in self.copies.items() if x.follows_writes]
        for parameter in self.parameters:
            key = id(parameter.variable)
            if copies := [(own[key], copy) for own, copy in followers if key in own]:
                self.writes.watch(parameter, copies)

    def _note_write(self) -> None:
        self.needs_settling()
        if self.compiled.may_run_unseen and not (self.is_in_fit or self.pending):
            self.writes.follow()

    def take_weights_as_they_are(self) -> None:
        """The weights and the state belong together now, so only later writes count."""
        self.writes.clear()
        if self.average:
            self.average.overwritten()

    def keep_average(self, values: Callable[[], Averages]) -> None:
        """Declares what `averaged()` swaps in."""
        name, parameters = self.optimizer.name, self.parameters
        self.average = Average(name, self.calls, parameters, values, self.needs_settling)

    def started(self) -> list[Parameter]:
        """The parameters that have had an update, before which a copy may hold nothing."""
        if "steps" not in self:
            return self.parameters if tensors.fetch(self.calls) else []
        return [p for p, t in zip(self.parameters, tensors.fetch(self["steps"]), strict=True) if t]

    # Creating entries.

    def set_entries(self, entries: dict[str, Entry]) -> None:
        """Makes these the only ones."""
        self.entries = entries
        self._owned.clear()
        for entry in (each for each in entries.values() if each.owner is not None):
            self._owned[entry.role][id(entry.owner)] = entry.variable

    def move_beside(self, variable: Variable) -> None:
        """The rate and the counts are made before the variables are known."""
        for entry in self.entries.values():
            if storage.move_beside(entry.variable, variable, entry.initial_value):
                self.beside = variable

    def add_number(
        self, name: str, dtype: str, initial_value: float = 0, most: float | None = None
    ) -> Variable:
        variable = self._new_variable(name, (), dtype, initial_value, self.beside)
        self.entries[name] = Entry(variable, name, initial_value=initial_value, most=most)
        return variable

    def add_vector(self, name: str, variables: Sequence[Variable], dtype: str = "int") -> Variable:
        """One number for each of `variables`, in a single vector."""
        near = variables[0] if variables else None
        vector = self._new_variable(name, (len(variables),), dtype, near=near)
        self.entries[name] = Entry(vector, name, is_per_parameter=True)
        return vector

    def add_copies(self, roles: Sequence[str]) -> None:
        for i, p in enumerate(self.parameters):
            for role in roles:
                category = self.copies[role].category
                self.add_for(p.variable, role, i, category, p.wide_dtype, sharding=p.sharding)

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
        self._owned[role][id(owner)] = variable
        return variable

    def untracked_variable(self, name: str, shape: tuple[int, ...], dtype: str) -> Variable:
        """One that is no entry, and so in no file."""
        with tensors.creating_state(self.beside), keras.name_scope(self.optimizer.name):
            return keras.Variable(
                "zeros",
                shape,
                dtype,
                trainable=False,
                aggregation="only_first_replica",
                name=name,
                layout=_replicated(len(shape)),
            )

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
        if layout is None and math.prod(shape) <= chunks.VALUES_IN_A_CHUNK:
            initializer = functools.partial(storage.filled, value=initial_value)
        with tensors.creating_state(near):
            variable = self.optimizer.add_variable(
                shape, initializer, dtype, "only_first_replica", layout, name
            )
            checkpoints.track(self.optimizer, name, variable)
        return variable


def _replicated(rank: int) -> object:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    return keras.distribution.TensorLayout([None] * rank, distribution.device_mesh)
