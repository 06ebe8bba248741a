"""Copies state between two optimizers that have some variables in common."""

import contextlib
from collections.abc import Iterator, Sequence

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler, state_of
from keras_opt._saving import layouts
from keras_opt._saving.matching import Positions, by_identity
from keras_opt._saving.restore import RATE, Lacking, restore
from keras_opt._saving.snapshot import Snapshot, owners_of
from keras_opt._state import relayout, rows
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
    new optimizer's. If `fit` has left an average in the model, training still goes on from the
    training weights.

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
    variables = list(variables)
    restart_schedule = _checks.flag("restart_schedule", restart_schedule)
    old, new = _without_stock_scaler(old_optimizer), _without_stock_scaler(new_optimizer)
    if not (state_of(old) and old.built):
        raise ValueError(
            "`old_optimizer` must be a built keras_opt optimizer. Received: "
            f"{'' if old.built else 'an unbuilt '}{type(old).__name__}."
        )
    if new.built and set(map(id, _keras.built_variables(new))) != set(map(id, variables)):
        raise ValueError("`new_optimizer` is built for other variables already. Pass a fresh one.")
    Nesting(old).settle()
    trained = _keras.built_variables(old)
    is_shared = not set(map(id, trained)).isdisjoint(map(id, variables))
    if not (is_shared or any(tables.may_have_grown(a, b) for a in trained for b in variables)):
        raise ValueError(
            "`old_optimizer` trained none of `variables`, so there is no state to carry. "
            "Pass the variables of the same model."
        )
    pairs = list(_paired(Nesting(old), Nesting(new)))
    if not new_optimizer.built:
        new_optimizer.build(variables)
    snapshots = [(target, Snapshot.of(x).without(RATE, "gradient_norm")) for x, target in pairs]
    with contextlib.ExitStack() as undo:
        for source, target in pairs:
            positions = by_identity(target, owners := owners_of(source))
            kept = layouts.saved_for(target, owners, positions)
            undo.enter_context(relayout.changed_to(target, kept))
            _check_each_variable(source, target, positions)
        restore(snapshots, by_identity, Lacking.RESET)
    for _, target in pairs:
        target.take_weights_as_they_are()
        if restart_schedule and target.matcher:  # a partial accumulation is kept
            tensors.assign(target.calls, tensors.fetch(target.calls) % (target.period or 1))
    if old is not old_optimizer and new is not new_optimizer and old_optimizer.built:
        for name in ("dynamic_scale", "step_counter"):
            tensors.assign(getattr(new_optimizer, name), tensors.read(getattr(old_optimizer, name)))


def _without_stock_scaler(optimizer: KerasOptimizer) -> KerasOptimizer:
    return _keras.held_by(optimizer)[0] if is_stock_scaler(optimizer) else optimizer


def _paired(old: Nesting, new: Nesting) -> Iterator[tuple[State, State]]:
    """Yields the matching (old, new) pairs: first the rules, then the wrappers."""
    if not set(map(id, old.optimizers)).isdisjoint(map(id, new.optimizers)):
        raise ValueError(
            "`new_optimizer` must not be, or hold, a part of `old_optimizer`. Create a new "
            "optimizer for every level of the nesting."
        )
    rules = [[state for state in each.levels if state.matcher] for each in (old, new)]
    old_kinds, new_kinds = (
        " and ".join([*(state.kind for state in own), *(type(x).__name__ for x in each.stock)])
        for own, each in zip(rules, (old, new), strict=True)
    )
    if old_kinds != new_kinds:
        raise ValueError(
            f"State cannot be carried from {old_kinds} to {new_kinds}. "
            "Give `new_optimizer` the same kind of rule."
        )
    if old.stock:
        raise ValueError(
            "State cannot be carried for a stock optimizer, which has one step count for all "
            f"variables. Received: {old_kinds}. Call `keras_opt.adopt` first."
        )
    yield from zip(*rules, strict=True)

    unpaired = [state for state in old.levels if state.inner]
    for wrapper in (state for state in new.levels if state.inner):
        if source := next((each for each in unpaired if each.kind == wrapper.kind), None):
            unpaired.remove(source)
            yield source, wrapper


def _check_each_variable(old: State, new: State, positions: Positions) -> None:
    """A group can give a variable different slots from the others, and a table may have grown."""
    for parameter, k in zip(new.parameters, positions, strict=False):
        source = parameter if k is None else old.parameters[k]
        if source.shape != parameter.shape:
            rows.check_editable(new, parameter.variable)
        before, after = (
            [f"{slot.values.dtype} {name}" for name, slot in each.all_slots.items()]
            for each in (source, parameter)
        )
        if before != after:
            raise ValueError(
                f"State cannot be carried for '{parameter.variable.path}': its slots are {before} "
                f"in the old {old.kind} and {after} in the new one. Give both optimizers, and "
                "its group in each, the same arguments."
            )
