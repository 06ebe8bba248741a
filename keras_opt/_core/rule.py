"""The base of the rules: Keras's own arguments, groups, and the state that a formula asks for."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._core import formats
from keras_opt._core.accumulation import Accumulator
from keras_opt._core.averaging import current
from keras_opt._core.groups import Match, Matcher
from keras_opt._core.optimizer import KerasOptimizer, Level
from keras_opt._core.passes import Action, Controls, Formula, Member, Setting, Slot, Stage
from keras_opt._core.plan import Chain
from keras_opt._core.scalars import Flag, Scalar, both, dtype_of, is_known, select, value_of
from keras_opt._keras import Variable


@dataclasses.dataclass
class RuleState:
    matcher: Matcher
    members: list[Member] = dataclasses.field(default_factory=list)
    overwritten: list[Variable] = dataclasses.field(default_factory=list)
    matches: list[Match] = dataclasses.field(default_factory=list)  # the distinct ones
    steps: Variable = None
    accumulator: Accumulator | None = None
    ema: list[tuple[Variable, ...]] = dataclasses.field(default_factory=list)


class Rule(Level):
    """Turns gradients into new weights. A subclass gives its arguments and its `Formula`."""

    def __init__(
        self,
        learning_rate: Any,
        weight_decay: float | None,
        *,
        groups: Sequence[dict[str, Any]] | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        _checks.no_others(self, unknown, "Leave it out.")
        frequency, accumulated = ema_overwrite_frequency, gradient_accumulation_steps
        if frequency is not None:
            frequency = _checks.integer("ema_overwrite_frequency", frequency)
            if not use_ema:
                raise ValueError("`ema_overwrite_frequency` needs `use_ema=True`.")
        if accumulated is not None:
            accumulated = _checks.integer("gradient_accumulation_steps", accumulated, lowest=2)
        Level.__init__(
            self,
            weight_decay=_checks.number(
                "weight_decay", 0.0 if weight_decay is None else weight_decay
            ),
            clipnorm=_checks.positive_or_none("clipnorm", clipnorm),
            clipvalue=_checks.positive_or_none("clipvalue", clipvalue),
            global_clipnorm=_checks.positive_or_none("global_clipnorm", global_clipnorm),
            use_ema=_checks.flag("use_ema", use_ema),
            ema_momentum=_checks.number("ema_momentum", ema_momentum, "[0, 1]"),
            ema_overwrite_frequency=frequency,
            loss_scale_factor=_checks.positive_or_none("loss_scale_factor", loss_scale_factor),
            gradient_accumulation_steps=accumulated,
            name=name,
        )
        self._state = RuleState(Matcher(groups))
        store = self._parts.store
        if not callable(learning_rate):
            # Keras would use floatx, and 16 bits are too few for a rate.
            dtype = formats.wide_dtype(keras.config.floatx())
            rate = _checks.number("learning_rate", _as_number(learning_rate))
            learning_rate = store.add("learning_rate", (), dtype, rate)
        _keras.set_rate_source(self, learning_rate)
        self._parts.norm = store.add("gradient_norm", (), "float32")

    # What subclasses supply.

    def _formula(self) -> Formula:
        raise NotImplementedError

    def _rule_config(self) -> dict[str, Any]:
        raise NotImplementedError

    def _wants_masters(self) -> bool:
        return False

    def _split_tables(self, variables: Sequence[Variable]) -> list[bool]:
        return [False] * len(variables)

    # Arguments.

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [dict(group) for group in self._state.matcher.groups]

    @property
    def learning_rate(self) -> Any:
        return KerasOptimizer.learning_rate.fget(self)

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        if callable(learning_rate):
            self._parts.store.forget("learning_rate")
        elif not isinstance(_keras.rate_source(self), keras.Variable):
            raise TypeError(
                "The learning rate comes from a schedule or a callable, so it cannot be set to a "
                "number. Make the optimizer with a number as `learning_rate`."
            )
        elif not keras.ops.is_tensor(learning_rate):
            learning_rate = _checks.number("learning_rate", _as_number(learning_rate))
        KerasOptimizer.learning_rate.fset(self, learning_rate)

    def _current_rate(self) -> Scalar:
        source = _keras.rate_source(self)
        rate = source if isinstance(source, keras.Variable) else self.learning_rate
        if isinstance(rate, keras.Variable):
            rate = tensors.read(rate)
        if is_known(rate):
            return rate
        rate = tensors.as_tensor(rate)
        return ops.cast(
            ops.reshape(rate, ()) if len(rate.shape) else rate, formats.wide_dtype(dtype_of(rate))
        )

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exempts variables, and those whose `name` matches a pattern. The choice is saved."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        self._state.matcher.exclude(var_list or (), names)

    def _settings(self) -> list[Setting]:
        groups, settings = self._state.matcher.groups, []
        for match in self._state.matches:
            group = {} if match.group is None else groups[match.group]
            decay: Any = (
                group.get("weight_decay", self.weight_decay or 0.0) if match.decays else 0.0
            )
            settings.append(Setting(group.get("learning_rate_scale", 1.0), decay, match.is_split))
        return settings

    def _measures(self) -> bool:
        return bool(self.clipnorm or self.global_clipnorm)

    def _accumulator(self) -> Accumulator | None:
        accumulator = self._state.accumulator
        if self.gradient_accumulation_steps != (accumulator.steps if accumulator else None):
            raise ValueError(
                "`gradient_accumulation_steps` cannot change once the optimizer is built. "
                "Make a new one, and keep the state with `keras_opt.carry_state`."
            )
        return accumulator

    # Building.

    def _match(self, variables: list[Variable]) -> list[Match]:
        matcher = self._state.matcher
        decaying = matcher.decaying(variables)
        if (remembered := matcher.remembered(variables)) is not None:
            pairs = zip(remembered, decaying, strict=True)
            return [dataclasses.replace(m, decays=m.decays and decays) for m, decays in pairs]
        columns = matcher.groups_of(variables), decaying, self._split_tables(variables)
        return [Match(*outcome) for outcome in zip(*columns, strict=True)]

    def _check_variables(self, variables: list[Variable], scaler: Any) -> None:
        if not self.built:
            self._match([v for v in variables if not v.overwrite_with_gradient])

    def _build(self, variables: list[Variable], scaler: Any) -> None:
        state, store, formula = self._state, self._parts.store, self._formula()
        state.overwritten = [v for v in variables if v.overwrite_with_gradient]
        trained = [v for v in variables if not v.overwrite_with_gradient]
        matches = self._match(trained)
        state.matcher.remember(trained, matches)
        state.matches = list(dict.fromkeys(matches))
        state.steps = store.add(
            "steps", (len(trained),), "int", near=trained[0] if trained else None
        )
        keeps_masters = self._wants_masters() and not (scaler and scaler.memory_efficient)
        for i, (variable, match) in enumerate(zip(trained, matches, strict=True)):
            # A master starts at zero. The first update finds the variable written from outside.
            has_master = keeps_masters and variable.dtype in formats.NARROW
            master = store.add_like(variable, f"master_{i}", "float32") if has_master else None
            slots = [v for slot in formula.slots for v in self._add_slot(slot, variable, i)]
            state.members.append(Member(i, variable, master, slots, state.matches.index(match)))
        if steps := self.gradient_accumulation_steps:
            state.accumulator = Accumulator(
                store, steps, state.members, state.overwritten, formula.is_row_wise
            )
        if self.use_ema:
            state.ema = [
                (store.add_like(m.variable, f"ema_{m.index}", m.wide),) for m in state.members
            ]
            averages = iter(state.ema)
            _keras.publish_ema(
                self, [None if v.overwrite_with_gradient else next(averages)[0] for v in variables]
            )

    def _add_slot(self, slot: Slot, variable: Variable, i: int) -> list[Variable]:
        store = self._parts.store
        dtype = formats.wide_dtype(variable.dtype) if slot.dtype == "wide" else slot.dtype
        added = [store.add_like(variable, f"{slot.name}_{i}", dtype, slot.per, slot.initial_value)]
        if dtype == "int8":
            blocks = -(-math.prod(variable.shape) // formats.INT8_BLOCK)
            added.append(store.add(f"{slot.name}_tops_{i}", (blocks,), "int16", near=variable))
        return added

    def _chains(self) -> list[Chain]:
        state = self._state
        stages = (Stage(Action.BLEND, self, state.ema),) if state.ema else ()
        return [Chain(self, None, state.members, state.overwritten, stages)]

    # `use_ema` is a stage like any wrapper's, with the rule as its clock.

    def _seed_is_due(self) -> Flag:
        return False

    def _tick(self, updates: Flag, dtype: str) -> Controls:
        u = value_of(_keras.call_counter(self)) // (self.gradient_accumulation_steps or 1)
        c = select(u == 1, 1.0, 1 - self.ema_momentum, dtype)
        every = self.ema_overwrite_frequency
        return (
            False,
            select(updates, c, 0.0, dtype),
            both(updates, u % every == 0) if every else False,
        )

    def _finalize(self) -> None:
        counter = _keras.call_counter(self)
        if not self._state.ema or _keras.storage(counter) is None:
            return
        calls = tensors.fetch(counter)
        if calls is None or calls >= (self.gradient_accumulation_steps or 1):
            for member, (average,) in zip(self._state.members, self._state.ema, strict=True):
                for variable in member.weights:
                    tensors.assign(variable, ops.cast(tensors.read(average), variable.dtype))

    def _resume_at(self, updates: int) -> None:
        """Sets the clock of a rule whose state came from elsewhere."""
        tensors.assign(_keras.call_counter(self), updates * (self.gradient_accumulation_steps or 1))
        for member, (average,) in zip(self._state.members, self._state.ema, strict=False):
            tensors.assign(average, current(member))
        if accumulator := self._state.accumulator:
            tensors.assign(accumulator.counts, np.zeros(accumulator.counts.shape, "int32"))

    # Saving.

    def _own_config(self) -> dict[str, Any]:
        config = KerasOptimizer.get_config(self)
        return {**config, **self._rule_config(), **self._state.matcher.get_config()}

    @classmethod
    def _from_arguments(cls, config: dict[str, Any]) -> "Rule":
        matched = config.pop("matched", None)
        rule = cls(**config)
        if matched:
            rule._state.matcher.load_config(matched)
        return rule


def _as_number(value: Any) -> Any:
    is_scalar = isinstance(value, keras.Variable | np.ndarray) or keras.ops.is_tensor(value)
    return float(value) if is_scalar and len(value.shape) == 0 else value
