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
from keras_opt._keras import callers
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import held
from keras_opt._state.averaging import Average, Values
from keras_opt._state.state import State
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.plan import Enclosure, Plan
from keras_opt._step.release import refusal
from keras_opt._types import KerasOptimizer, Variable

_CLIPS = ("clipnorm", "global_clipnorm")
_NEED_THE_NORM = (*_CLIPS, "skip_nonfinite")

models_in_training: list[keras.Model] = []  # those that are in `fit` or `train_on_batch`


def state_of(optimizer: object) -> State | None:
    """None for a stock optimizer."""
    state = getattr(optimizer, "_state", None)
    return state if isinstance(state, State) else None


def skips_nonfinite(state: State) -> bool:
    """By default a rule skips if it is clipped by a norm, which shows what is not finite."""
    if not state.matcher or (chosen := vars(state.optimizer)["skip_nonfinite"]) is not None:
        return bool(state.matcher and chosen)
    around = state.with_holders()
    is_clipped = any(vars(each.optimizer).get(name) for each in around for name in _CLIPS)
    return is_clipped and not any(each.scaler for each in around)


def releases(state: State) -> bool:
    return bool(state.matcher and vars(state.optimizer).get("release_gradients"))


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

    @property
    def averages_in_use(self) -> list[Average]:
        """Those that `fit` validates and ends with."""
        state = state_of(self.outermost)
        if state and state.average and vars(self.outermost).get("use_average", True):
            return [state.average]
        return [x for inner in inside(self.outermost) for x in Nesting(inner).averages_in_use]

    @property
    def skips_nonfinite(self) -> bool:
        return any(map(skips_nonfinite, self.states))

    @property
    def awaits_build(self) -> bool:
        """Whether it holds loaded state that only a build can take."""
        return any(state.pending for state in self.states) and not self.outermost.built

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
            if state.scaler or any(map(vars(state.optimizer).get, _NEED_THE_NORM)):
                return state["gradient_norm"]
        return None

    @property
    def skip_counts(self) -> list[Variable]:
        """That of the loss scaler, or else those of the rules that skip."""
        states = [self.scaler] if self.scaler else filter(skips_nonfinite, self.levels)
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
            () if any(map(releases, self.levels)) else self.skip_counts,
            self.levels[0].probe,
        )

    def check_arguments(self) -> None:
        for state in self.levels:
            state.optimizer._check_combination()  # type: ignore[attr-defined]
        self.check_release()

    def check_release(self) -> None:
        """Raises if a rule has `release_gradients`, and anything needs all gradients first."""
        if not any(map(releases, self.states)):
            return
        if any(map(_keras.held_by, self.stock)) and len(self.levels) < len(self.states):
            raise refusal(
                "Keras's LossScaleOptimizer and MultiOptimizer need all gradients first. In place "
                "of a loss scale, train in bfloat16; in place of several optimizers, use `groups`"
            )
        for state in self.levels:
            arguments = vars(state.optimizer)
            if state.scaler:
                raise refusal("a loss scaler needs all gradients first. Train in bfloat16")
            if arguments.get("global_clipnorm") and (releases(state) or state.inner):
                raise refusal("`global_clipnorm` needs all gradients first. Use `clipnorm`")
            if arguments.get("skip_nonfinite") or (skips_nonfinite(state) and not releases(state)):
                raise refusal(
                    f"'{state.optimizer.name}' needs all gradients to skip a step. Use `clipnorm` "
                    "on the rule that releases, which skips each variable by itself, and give any "
                    "other rule `skip_nonfinite=False`"
                )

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
            state.finish_pending()

    def settle(self) -> None:
        """Brings the state up to date with loads, and with writes over a swapped-in average."""
        self.finish_loading()
        with tensors.creating_state(None):
            for state in self.states:
                if state.average:
                    written = state.average.overwritten()
                    self.restart(p for p in written if not state.writes.is_restored(p.variable))
            if not self._is_swapped_briefly():
                for state in self.states:
                    state.writes.look_for_unseen()
                    state.writes.follow()

    def _is_swapped_briefly(self) -> bool:
        """If so, what is written to the variables will be undone."""
        return any(state.average.is_brief for state in self.states if state.average)

    def follow_writes(self) -> None:
        """The part of `settle` that is safe whenever someone reads the optimizer's variables."""
        noted = [x for x in self.states if x.writes.old and not x.writes.are_from_a_load]
        if not noted or _keras.stateless_scope() or callers.file_load():
            return
        with tensors.creating_state(None):
            for state in noted:
                is_readable = tensors.has_value(state.calls) and not self._is_swapped_briefly()
                if is_readable and not tensors.would_be_frozen(tensors.read(state.calls)):
                    state.writes.follow()

    def prepare(self) -> None:
        """Readies the weights and the state for a step, unless `averaged()` forbids one."""
        averages = [state.average for state in self.states if state.average]
        if any(average.error.forbids_steps for average in averages):
            return
        self.settle()
        with tensors.creating_state(None):
            for average in (each for each in averages if each.backups):
                average.swap_out()
        for state in self.states:
            state.writes.clear()
            state.is_ready = True

    def rest(self) -> None:
        """Called when a run ends. A swapped-in average already looks out for any write."""
        if not any(state.average.backups for state in self.states if state.average):
            self.follow_writes()
            for state in (each for each in self.states if each.copies):
                state.writes.rest()
                state.needs_settling()

    def built_averages(self, only_in_use: bool = False) -> list[Average]:
        """The `averages`, up to date. None before the build, when they equal the weights."""
        self.settle()
        for part in self.parts:
            if part.levels[0].pending:
                part.plan()  # raises, or the loaded average would look empty
        averages = self.averages_in_use if only_in_use else self.averages
        return [average for average in averages if average.parameters]

    def restart(self, parameters: Iterable[Parameter], only_pulling: bool = False) -> None:
        """Restarts the copies of these weights, or only those that training pulls toward."""
        ids = {id(parameter.variable) for parameter in parameters}
        if not ids:
            return
        for state in self.states:
            roles = [
                role for role, x in state.copies.items() if x.pulls_weights or not only_pulling
            ]
            own = [parameter for parameter in state.parameters if id(parameter.variable) in ids]
            state.restart(own, roles)
            for parameter in own:
                state.writes.old.pop(id(parameter.variable), None)

    def sizes(self) -> dict[tuple[str, int], int]:
        """The bytes of state, by category and by the id of the variable that they are for."""
        entries = {id(held(x.variable)): x for state in self.states for x in state.entries.values()}
        sizes: dict[tuple[str, int], int] = collections.Counter()
        for variable in self.outermost.variables:
            entry, other = (
                entries.get(id(variable)),
                "stock optimizer" if variable.ndim else "counters",
            )
            sizes[(entry.category, id(entry.owner)) if entry else (other, 0)] += size_of(variable)
        for average in (state.average for state in self.states if state.average):
            for i, backup in average.backups.items():
                sizes["parked weights", id(average.parameters[i].variable)] += size_of(backup)
        return sizes


def size_of(values: Variable | Values) -> int:
    return (
        math.prod(values.shape) * np.dtype(keras.backend.standardize_dtype(values.dtype)).itemsize
    )


def optimizers_of(model: keras.Model) -> dict[str, KerasOptimizer]:
    """A model's outermost optimizers, by the name of their attribute. A GAN keeps several."""
    found: dict[int, tuple[str, KerasOptimizer]] = {}
    for name, value in vars(model).items():
        held = {name: value}
        if isinstance(value, list | tuple | dict) and not name.startswith("_"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held = {f"{name}_{key}": item for key, item in items}
        for key, item in held.items():
            if isinstance(item, keras.optimizers.Optimizer):
                found.setdefault(id(item), (key, item))
    inner = {id(x) for _, each in found.values() for x in Nesting(each).optimizers[1:]}
    return dict(pair for key, pair in found.items() if key not in inner)


def link(model: keras.Model) -> list[Nesting]:
    """Gives the model's optimizers their model, and returns their nestings."""
    nestings = [each for each in map(Nesting, optimizers_of(model).values()) if each.states]
    is_in_fit = any(each is model for each in models_in_training)
    for state in (state for nesting in nestings for state in nesting.states):
        if state.released and not is_in_fit:  # before Keras loads any weights
            state.released.close_if_failed()
        state.model, state.is_in_fit = weakref.ref(model), is_in_fit
    return nestings
