"""Copies state between two optimizers that have some variables in common."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._optimizer.base_rule import BaseRule
from keras_opt._optimizer.optimizer import Optimizer, is_stock_scaler
from keras_opt._optimizer.wrapper import Wrapper
from keras_opt._state import rows as row_state
from keras_opt._state.state import State
from keras_opt._step import tables
from keras_opt._types import KerasOptimizer, Variable


def carry_state(
    old_optimizer: KerasOptimizer,
    new_optimizer: KerasOptimizer,
    variables: Sequence[Variable],
    restart_schedule: bool = False,
) -> None:
    """Builds `new_optimizer` for `variables`, with the state that `old_optimizer` has for them.

    Use it after unfreezing layers. A variable that both optimizers train keeps its moments, master
    weights, averages and step count. A new variable starts as if its gradient had been None so far.
    `iterations` and the loss scale carry over; the learning rate and the other arguments are the
    new optimizer's. If `UseAverage` has left the average in the model, the next `fit` with that
    callback still resumes from the training weights.

    An embedding table of another model gets the state of the old table with the same name, for the
    rows that both have. Copy the old table's values into it first.

    Both optimizers must use the same kind of rule. It cannot be a stock Keras optimizer, because
    that has one step count for all variables. The wrappers may differ, and a wrapper that is in
    both keeps its state.

    >>> head, body = keras.Variable([1.0]), keras.Variable([1.0])
    >>> old, new = ko.FusedAdam(), ko.FusedAdam(1e-4)
    >>> old.apply([np.ones(1)], [head])
    >>> ko.carry_state(old, new, [body, head])
    >>> int(new.iterations.numpy())
    1

    Args:
        old_optimizer: The optimizer that has trained so far. It is not changed.
        new_optimizer: An optimizer that has not taken a step yet.
        variables: All the variables that `new_optimizer` will train.
        restart_schedule: Whether to reset `iterations` to 0, which restarts every schedule and
            `use_ema`. Each variable keeps its own step count either way.
    """
    for name, optimizer in (("old_optimizer", old_optimizer), ("new_optimizer", new_optimizer)):
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise ValueError(f"`{name}` must be an optimizer. Received: {name}={optimizer!r}.")
    variables, restart_schedule = (
        list(variables),
        _checks.flag("restart_schedule", restart_schedule),
    )
    old, new = _without_stock_scaler(old_optimizer), _without_stock_scaler(new_optimizer)
    if not isinstance(old, Optimizer) or not old.built:
        raise ValueError(
            "`old_optimizer` must be a built keras_opt optimizer. Received: "
            f"{'' if old.built else 'an unbuilt '}{type(old).__name__}."
        )
    if new.built and set(map(id, _keras.built_variables(new))) != set(map(id, variables)):
        raise ValueError("`new_optimizer` is built for other variables already. Pass a fresh one.")
    trained = old._plan().variables
    is_shared = not set(map(id, trained)).isdisjoint(map(id, variables))
    if not (is_shared or any(tables.may_have_grown(a, b) for a in trained for b in variables)):
        raise ValueError(
            "`old_optimizer` trained none of `variables`, so there is no state to carry. "
            "Pass the variables of the same model."
        )
    pairs = list(_paired(old, new))
    if not new_optimizer.built:
        new_optimizer.build(variables)
    states = [(source._state, target._state) for source, target in pairs]
    for source_state, target_state in states:
        _check_same_slots(source_state, target_state)
    origins = new._state.origins_in(old._state)
    grown = [(v, origins[id(v)]) for v in variables if origins.get(id(v), v).shape != v.shape]
    for optimizer, (table, _) in itertools.product(new._ours(), grown):
        row_state.check_editable(optimizer, table)
    with _training_weights(states):
        for source, target in pairs:
            target._take_over(source)
        _carry_masters(old._state, new._state)
        for table, origin in grown:
            row_state.restart_rows(new._ours(), table, np.arange(origin.shape[0], table.shape[0]))
    for rule in (each for each in new._ours() if restart_schedule and isinstance(each, BaseRule)):
        calls, period = rule._state.calls, rule.gradient_accumulation_steps or 1
        tensors.assign(calls, tensors.fetch(calls) % period)  # keep a partial accumulation
    if old is not old_optimizer and new is not new_optimizer and old_optimizer.built:
        for name in ("dynamic_scale", "step_counter"):
            tensors.assign(getattr(new_optimizer, name), tensors.read(getattr(old_optimizer, name)))


def _without_stock_scaler(optimizer: KerasOptimizer) -> KerasOptimizer:
    return optimizer.inner_optimizer if is_stock_scaler(optimizer) else optimizer


def _paired(old: Optimizer, new: KerasOptimizer) -> Iterator[tuple[Optimizer, Optimizer]]:
    """Yields the matching (old, new) pairs: first the rules, then the wrappers."""
    nestings = list(old._nesting()), list(new._nesting()) if isinstance(new, Optimizer) else [new]
    if not set(map(id, nestings[0])).isdisjoint(map(id, nestings[1])):
        raise ValueError(
            "`new_optimizer` must not be, or hold, a part of `old_optimizer`. Create a new "
            "optimizer for every level of the nesting."
        )
    old_rules, new_rules = ([o for o in each if not isinstance(o, Wrapper)] for each in nestings)
    old_kinds, new_kinds = (" and ".join(map(_describe, each)) for each in (old_rules, new_rules))
    if old_kinds != new_kinds:
        raise ValueError(
            f"State cannot be carried from {old_kinds} to {new_kinds}. "
            "Give `new_optimizer` the same kind of rule."
        )
    if not all(isinstance(rule, BaseRule) for rule in old_rules):
        raise ValueError(
            "State cannot be carried for a stock optimizer, which has one step count for all "
            f"variables. Received: {old_kinds}. Call `keras_opt.adopt` first."
        )
    yield from zip(old_rules, new_rules, strict=True)

    unpaired, new_wrappers = ([o for o in each if isinstance(o, Wrapper)] for each in nestings)
    for wrapper in new_wrappers:
        if source := next((o for o in unpaired if o._kind == wrapper._kind), None):
            unpaired.remove(source)
            yield source, wrapper


def _describe(rule: KerasOptimizer) -> str:
    return rule._description() if isinstance(rule, BaseRule) else type(rule).__name__


def _check_same_slots(old: State, new: State) -> None:
    """Checks each variable, because a group can give it different slots from the others."""
    by_id = {id(parameter.variable): parameter for parameter in old.parameters}
    sources = {key: by_id.get(id(origin)) for key, origin in new.origins_in(old).items()}
    for parameter in new.parameters:
        before, after = (
            [f"{slot.values.dtype} {name}" for name, slot in each.all_slots.items()]
            for each in (sources.get(id(parameter.variable)) or parameter, parameter)
        )
        if before != after:
            raise ValueError(
                f"State cannot be carried for '{parameter.variable.path}': its slots are {before} "
                f"in the old optimizer and {after} in the new one. Give its group the same "
                "arguments in both optimizers."
            )


@contextlib.contextmanager
def _training_weights(states: Sequence[tuple[State, State]]) -> Iterator[None]:
    """Swaps the training weights in for the block. Both optimizers then show their average."""
    averages = [(old.average, new.average) for old, new in states]
    shown = [(a, b, a.parked_weights()) for a, b in averages if a and b and a.is_shown()]
    for old, _, _ in shown:
        old.hide()
    try:
        yield
    finally:
        for old, new, parked in shown:
            new.show()
            old.load_parked(parked)
            old.show_anew(except_for=new.parameters)


def _carry_masters(old: State, new: State) -> None:
    """Sets the new masters, even where the old one is missing or the variable was overwritten."""
    sources = {id(parameter.variable): parameter for parameter in old.parameters}
    for parameter in new.parameters:
        if parameter.master is not None and (source := sources.get(id(parameter.variable))):
            tensors.assign(parameter.master, source.current())
