"""An optimizer together with all the optimizers inside it. The only code that walks them."""

import collections
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import held
from keras_opt._state.averaging import Average, Values
from keras_opt._state.state import State
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.plan import Enclosure, Plan
from keras_opt._types import KerasOptimizer, Variable

_NEED_THE_NORM = ("clipnorm", "global_clipnorm", "skip_nonfinite")

models_in_training: list[keras.Model] = []  # those that are in `fit` or `train_on_batch`


def state_of(optimizer: object) -> State | None:
    """None for a stock optimizer."""
    state = getattr(optimizer, "_state", None)
    return state if isinstance(state, State) else None


def is_stock_scaler(optimizer: object) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer) and not state_of(optimizer)


def inside(optimizer: KerasOptimizer) -> list[KerasOptimizer]:
    if state := state_of(optimizer):
        return [x.optimizer if isinstance(x, State) else x for x in state.inner.values()]
    return _keras.held_by(optimizer)


def _walk(optimizer: KerasOptimizer, enters_stock: bool) -> Iterator[KerasOptimizer]:
    yield optimizer
    if enters_stock or state_of(optimizer):
        for inner in inside(optimizer):
            yield from _walk(inner, enters_stock)


class Nesting:
    """`outermost` may be any Keras optimizer, or None. Every list has outer optimizers first."""

    def __init__(self, outermost: Any) -> None:
        self.outermost = outermost

    @property
    def optimizers(self) -> list[KerasOptimizer]:
        return list(_walk(self.outermost, enters_stock=True))

    @property
    def states(self) -> list[State]:
        return [state for state in map(state_of, self.optimizers) if state]

    @property
    def stock(self) -> list[KerasOptimizer]:
        return [each for each in self.optimizers if not state_of(each)]

    @property
    def parts(self) -> list["Nesting"]:
        """The nestings that each take a step of their own: this one, and any in a stock wrapper."""
        roots = [self.outermost, *(x for each in self.stock for x in inside(each))]
        return [Nesting(root) for root in roots if state_of(root)]

    @property
    def averages(self) -> list[Average]:
        """The outermost average of each variable."""
        state = state_of(self.outermost)
        if state and state.average:
            return [state.average]
        return [x for inner in inside(self.outermost) for x in Nesting(inner).averages]

    # What one step covers. These leave out the inside of a stock wrapper, which steps by itself.

    @property
    def levels(self) -> list[State]:
        return [x for x in map(state_of, _walk(self.outermost, enters_stock=False)) if x]

    @property
    def scaler(self) -> State | None:
        return next((state for state in self.levels if state.scaler), None)

    @property
    def errors(self) -> list[DeferredError]:
        of_averages = [state.average.error for state in self.levels if state.average]
        return of_averages + [state.scaler.error for state in self.levels if state.scaler]

    @property
    def norm(self) -> Variable | None:
        """Where a step puts the gradients' norm, if anything needs it."""
        for state in (each for each in self.levels if "gradient_norm" in each):
            is_needed = state.scaler or any(map(vars(state.optimizer).get, _NEED_THE_NORM))
            if is_needed or self.levels[0].always_measures:
                return state["gradient_norm"]
        return None

    @property
    def skip_counts(self) -> list[Variable]:
        """That of the loss scaler, or else those of the rules with `skip_nonfinite`."""
        states = [self.scaler] if self.scaler else self.levels
        return [state["skipped_steps"] for state in states if "skipped_steps" in state]

    def plan(self) -> Plan:
        """Returns the plan, making it if needed. Raises as long as loaded state does not fit."""
        state = self.levels[0]
        if not self.outermost.built:
            raise ValueError(
                f"The optimizer '{self.outermost.name}' is not built yet. "
                "Call `optimizer.build(model.trainable_variables)` first."
            )
        self.finish_loading()
        state.plan = state.plan or self._new_plan()
        return state.plan

    def _new_plan(self) -> Plan:
        self.check_arguments()
        return Plan(
            _keras.built_variables(self.outermost),
            self.outermost._partitions(Enclosure()),
            self.scaler.scaler if self.scaler else None,
            self.errors,
            self.norm,
            self.skip_counts,
            self.levels[0].always_measures,
        )

    def check_arguments(self) -> None:
        for state in self.levels:
            state.optimizer._check_combination()  # type: ignore[attr-defined]

    def replan(self) -> None:
        """Makes later steps use the current arguments and shapes. Raises if state is lacking."""
        states = [state for state in self.levels[0].with_holders() if state.optimizer.built]
        try:
            for state in states:
                Nesting(state.optimizer).check_arguments()
        except ValueError:  # the user may be about to set another argument, or the next step raises
            for state in states:
                state.plan, state.is_ready = None, False
            return
        for state in (each for each in states if each.plan or each is states[0]):
            plan = Nesting(state.optimizer)._new_plan()
            if state.plan:
                plan.choose_paths()
                state.plan = plan

    # What has happened to the state since the last step.

    def finish_loading(self) -> None:
        for state in self.states:
            if state.pending:
                state.pending.finish()

    def settle(self) -> None:
        """Brings the state up to date with loads, and with writes over a swapped-in average."""
        self.finish_loading()
        with tensors.creating_state(None):
            for state in self.states:
                if state.average:
                    self.restart(state.average.overwritten())

    def built_averages(self) -> list[Average]:
        """The `averages`, up to date. None before the build, when they equal the weights."""
        self.settle()
        for part in self.parts:
            if part.levels[0].pending:
                part.plan()  # raises, or the loaded average would look empty
        return [average for average in self.averages if average.parameters]

    def restart(self, parameters: Iterable[Parameter], only_pulling: bool = False) -> None:
        """Restarts the copies of these weights, or only those that training pulls toward."""
        ids = {id(parameter.variable) for parameter in parameters}
        if not ids:
            return
        for state in self.states:
            roles = [
                role for role, x in state.copies.items() if x.pulls_weights or not only_pulling
            ]
            state.restart((p for p in state.parameters if id(p.variable) in ids), roles)

    def sizes(self) -> dict[tuple[str, int], int]:
        """The bytes of state, by category and by the id of the variable that they are for."""
        entries = {id(held(x.variable)): x for state in self.states for x in state.entries.values()}
        sizes: dict[tuple[str, int], int] = collections.Counter()
        for variable in self.outermost.variables:
            entry, other = (
                entries.get(id(variable)),
                "stock optimizer" if variable.ndim else "counters",
            )
            sizes[(entry.category, id(entry.owner)) if entry else (other, 0)] += _size(variable)
        for average in (state.average for state in self.states if state.average):
            for i, backup in average.backups.items():
                sizes["parked weights", id(average.parameters[i].variable)] += _size(backup)
        return sizes


def _size(values: Variable | Values) -> int:
    return (
        math.prod(values.shape) * np.dtype(keras.backend.standardize_dtype(values.dtype)).itemsize
    )


def nestings_of(model: keras.Model) -> list[Nesting]:
    """Those of the model's optimizers that hold one of ours. A GAN keeps several as attributes."""
    found = {}
    for name, value in vars(model).items():
        held = [value]
        if isinstance(value, list | tuple | dict) and not name.startswith("_"):
            held = list(value.values() if isinstance(value, dict) else value)
        found.update({id(x): Nesting(x) for x in held if isinstance(x, keras.optimizers.Optimizer)})
    inner = {id(x) for nesting in found.values() for x in nesting.optimizers[1:]}
    return [nesting for key, nesting in found.items() if nesting.states and key not in inner]


def link(model: keras.Model) -> list[Nesting]:
    """Gives the model's optimizers their model, and returns their nestings."""
    nestings, is_in_fit = nestings_of(model), any(x is model for x in models_in_training)
    for state in (state for nesting in nestings for state in nesting.states):
        state.model, state.is_in_fit = weakref.ref(model), is_in_fit
    return nestings
