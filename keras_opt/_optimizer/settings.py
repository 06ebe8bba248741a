"""What a rule's arguments, groups and schedules come to, for code outside the optimizer classes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_opt import _keras
from keras_opt._arguments.layouts import Layout
from keras_opt._arguments.matching import Membership
from keras_opt._kernels.update import Formula
from keras_opt._state.state import State
from keras_opt._trace.slots import Slot
from keras_opt._trace.values import Decay, Shape
from keras_opt._types import Variable


class Settings(NamedTuple):
    """What holds for one variable in the next step."""

    rate: float
    rate_scale: float
    values: Mapping[str, Any]  # each argument, and each option of its groups
    grouped: set[str]  # the names that a group sets
    scheduled: set[str]  # the names whose value comes from a schedule
    treatment: str = ""  # what a matrix rule makes of the variable


def settings_of(state: State) -> list[Settings]:
    """For each parameter of a built rule."""
    rule: Any = state.optimizer
    rate, now = float(rule._current_rate()), rule._schedules.at(rule._schedule_count)

    @functools.cache
    def settings(membership: Membership) -> Settings:
        own = rule._as_seen_by(membership)
        values = {name: vars(own).get(name) for name in (*rule._arguments, *own._group)}
        values["weight_decay"] = rule._decay_of(membership)
        scheduled = {
            name: float(now[x.detail]) for name, x in values.items() if isinstance(x, Decay)
        }
        names = {*scheduled, *["learning_rate"] * callable(_keras.rate_source(rule))}
        scale = values.get("learning_rate_scale", 1.0)
        return Settings(rate, scale, values | scheduled, set(own._group), names)

    @functools.cache
    def treated(membership: Membership, shape: Shape) -> Settings:
        if not isinstance(membership.variant, Layout):
            return settings(membership)
        return settings(membership)._replace(
            treatment=rule._as_seen_by(membership)._treatment(shape)
        )

    return list(map(treated, rule._matcher.memberships, (p.shape for p in state.parameters)))


def schedule_count(state: State) -> int:
    """The step at which a rule reads its schedules next."""
    rule: Any = state.optimizer
    return int(keras.ops.convert_to_numpy(rule._schedule_count()))


def slots_of(state: State, variables: Sequence[Variable]) -> list[Mapping[str, Slot]]:
    """The slots that a rule that is not built would keep for each of `variables`."""
    rule: Any = state.optimizer
    pairs = zip(rule._matcher.selected(variables), variables, strict=True)
    return [rule._as_seen_by(own)._storage(tuple(v.shape)).slots for own, v in pairs]


def formula_of(
    rule: Any, shape: Shape, has_decay: bool = False, variant: int | Layout = 0
) -> Formula:
    """The trace of a rule for a variable that is in no group."""
    return rule._as_seen_by(Membership(variant=variant))._formula(shape, has_decay)
