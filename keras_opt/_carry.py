"""Moves state from one optimizer to another that trains partly the same variables."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._core.averaging import current
from keras_opt._core.optimizer import Level
from keras_opt._core.passes import Action, Member
from keras_opt._core.rule import Rule
from keras_opt._core.wrapper import Holder, StageWrapper
from keras_opt._keras import Variable


def carry_state(
    old_optimizer: _keras.Optimizer, new_optimizer: _keras.Optimizer, variables: Sequence[Variable]
) -> None:
    """Builds `new_optimizer` for `variables`, with the state that `old_optimizer` has for them.

    Use it after unfreezing layers. A shared variable keeps its moments, master, averages and step
    count. A new one starts as if its gradient had been None so far. `iterations` and the loss scale
    go on; the learning rate and the other arguments are the new optimizer's. If `UseAverage` has
    left the average in the model, the next `fit` under it still goes on from the training weights.

    The two must have the same kind of rule, and not a stock one, which has one count for all
    variables. Wrappers may differ: those in both keep their state.

    >>> head, body = keras.Variable([1.0]), keras.Variable([1.0])
    >>> old, new = ko.FusedAdam(), ko.FusedAdam(1e-4)
    >>> old.apply([np.ones(1)], [head])
    >>> ko.carry_state(old, new, [body, head])
    >>> int(new.iterations.numpy())
    1

    Args:
        old_optimizer: The optimizer that has trained so far. It is left as it is.
        new_optimizer: One that has taken no step.
        variables: All the variables that the new one is to train.
    """
    for name, optimizer in (("old_optimizer", old_optimizer), ("new_optimizer", new_optimizer)):
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise ValueError(f"`{name}` must be an optimizer. Received: {name}={optimizer!r}.")
    variables = list(variables)
    old, new = _without_stock_scaler(old_optimizer), _without_stock_scaler(new_optimizer)
    if not isinstance(old, Level) or not old.built:
        raise ValueError(
            "`old_optimizer` must be one of keras_opt's, and built. "
            f"Received: {'' if old.built else 'an unbuilt '}{type(old).__name__}."
        )
    if new.built and set(map(id, _keras.built_variables(new))) != set(map(id, variables)):
        raise ValueError("`new_optimizer` is built for other variables already. Pass a fresh one.")
    if not any(id(variable) in old._plan().positions for variable in variables):
        raise ValueError(
            "`old_optimizer` trained none of `variables`, so there is no state to carry. "
            "Pass the variables of the same model."
        )
    pairs = list(_paired(old, new))
    if not new_optimizer.built:
        new_optimizer.build(variables)
    with _training_weights(pairs):
        for source, level in pairs:
            _carry(source, level)
        _carry_masters(old, new)
    if old is not old_optimizer and new is not new_optimizer and old_optimizer.built:
        for name in ("dynamic_scale", "step_counter"):
            _copy(getattr(old_optimizer, name), getattr(new_optimizer, name))


def _without_stock_scaler(optimizer: Any) -> Any:
    is_stock = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_stock and not isinstance(optimizer, Level) else optimizer


def _paired(old: Level, new: Any) -> Iterator[tuple[Any, Any]]:
    """Rules, stock optimizers and wrappers that correspond, from the inside out."""
    old_nesting = list(old._nesting())
    new_nesting = list(new._nesting()) if isinstance(new, Level) else [new]
    if not set(map(id, old_nesting)).isdisjoint(map(id, new_nesting)):
        raise ValueError("`new_optimizer` must not be, or hold, a part of `old_optimizer`.")
    ends = [
        [o for o in nesting if not isinstance(o, Holder)] for nesting in (old_nesting, new_nesting)
    ]
    old_kinds, new_kinds = ([_describe(end) for end in each] for each in ends)
    if old_kinds != new_kinds:
        raise ValueError(
            f"State cannot be carried from {' and '.join(old_kinds)} to {' and '.join(new_kinds)}. "
            "Give `new_optimizer` the same kind of rule."
        )
    if not all(isinstance(end, Rule) for end in ends[0]):
        raise ValueError(
            "State cannot be carried for a stock optimizer, which has one step count for all "
            f"variables. Received: {' and '.join(old_kinds)}. Use keras_opt.FusedAdam."
        )
    yield from zip(*ends, strict=True)
    unpaired = [level for level in old_nesting if isinstance(level, Holder)]
    for level in new_nesting:
        source = next(
            (o for o in unpaired if isinstance(level, Holder) and o._kind == level._kind), None
        )
        if source is not None:
            unpaired.remove(source)
            yield source, level


@contextlib.contextmanager
def _training_weights(pairs: Sequence[tuple[Level, Level]]) -> Iterator[None]:
    """Hides the averages that are shown. Afterwards the old and the new level both show them."""
    averages = [(old._parts.average, new._parts.average) for old, new in pairs]
    shown = [(a, b, a.parked_entries()) for a, b in averages if a and b and a.is_shown()]
    for old, _, _ in shown:
        old.hide()
    try:
        yield
    finally:
        for old, new, parked in shown:
            new.show()
            old.show()  # for the variables that only it has
            old.load_parked(parked)


def _describe(end: Any) -> str:
    if not isinstance(end, Rule):
        return type(end).__name__
    slots = (
        s.name if s.dtype in ("wide", "int") else f"{s.dtype} {s.name}"
        for s in end._formula().slots
    )
    return f"{end._kind} with state {', '.join(slots)}"


def _copy(source: Variable, target: Variable) -> None:
    tensors.assign(target, tensors.read(source))


def _by_variable(members: Sequence[Member]) -> dict[int, Member]:
    return {id(member.variable): member for member in members}


def _carry(old: Level, new: Level) -> None:
    if isinstance(new, Rule):
        _carry_rule(old, new)
        return
    for name, variable in new._parts.store.variables.items():
        if name in old._parts.store.variables and not new._parts.store.belongs_to_a_variable(name):
            _copy(old._parts.store.variables[name], variable)
    if isinstance(new, StageWrapper):
        _carry_copies(old, new)


def _carry_rule(old: Any, new: Rule) -> None:
    sources, old_steps = _by_variable(old._state.members), tensors.fetch(old._state.steps)
    calls = tensors.fetch(_keras.call_counter(old))
    new._resume_at(calls // (old.gradient_accumulation_steps or 1))
    steps, shared = [0] * len(new._state.members), []
    for member in new._state.members:
        if source := sources.get(id(member.variable)):
            shared.append((source.index, member.index))
            steps[member.index] = old_steps[source.index]
            for pair in zip(source.slots, member.slots, strict=True):
                _copy(*pair)
            if old._state.ema and new._state.ema:
                _copy(old._state.ema[source.index][0], new._state.ema[member.index][0])
    tensors.assign(new._state.steps, steps)
    if (
        new._state.accumulator
        and old.gradient_accumulation_steps == new.gradient_accumulation_steps
    ):
        new._state.accumulator.take_over(old._state.accumulator, shared)
        tensors.assign(_keras.call_counter(new), calls)


def _carry_copies(old: Any, new: Any) -> None:
    for member in new._held.members:
        copies = new._copies_of(member)
        if sources := old._held.copies.get(id(member.variable)):
            for pair in zip(sources, copies, strict=True):
                _copy(*pair)
            continue
        # It was frozen, so every sample so far would have been its present value.
        counts = new._sample_counts() if new._action == Action.SUM else (1,)
        for copy, count in zip(copies, counts, strict=True):
            tensors.assign(copy, current(member) * count)


def _carry_masters(old: Level, new: Level) -> None:
    sources = _by_variable([member for chain in old._chains() for member in chain.members])
    for member in (member for chain in new._chains() for member in chain.members):
        if member.master is not None and (source := sources.get(id(member.variable))):
            tensors.assign(member.master, current(source))
