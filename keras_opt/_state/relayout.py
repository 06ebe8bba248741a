"""Gives a built matrix rule's variables other layouts, and with them other slots."""

import contextlib
from collections.abc import Iterator, Mapping

from keras_opt import _keras
from keras_opt._arguments.layouts import Layout
from keras_opt._backend import tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import held
from keras_opt._state import slots
from keras_opt._state.state import Entry, State


def layouts_of(state: State) -> dict[int, Layout]:
    """By the parameter's index. Empty unless the state is a matrix rule's."""
    variants = (each.variant for each in state.matcher.memberships) if state.matcher else ()
    return {i: variant for i, variant in enumerate(variants) if isinstance(variant, Layout)}


def change(state: State, layouts: Mapping[int, Layout]) -> None:
    with changed_to(state, layouts):
        pass


def follow_model(state: State) -> None:
    """A rule that was built before it had a model reads it now, for variables with no step yet."""
    if not (state.was_built_blind and state.matcher and layouts_of(state)):
        return
    state.finish_pending()
    state.was_built_blind = False
    anew, steps = state.matcher.variants_of(state.matcher.variables), tensors.fetch(state["steps"])
    change(state, {i: x for i, x in enumerate(anew) if isinstance(x, Layout) and not steps[i]})


@contextlib.contextmanager
def changed_to(state: State, layouts: Mapping[int, Layout]) -> Iterator[None]:
    """The change stays, unless the context ends with an error. The rule's exclusions stay too.

    A slot that both layouts have keeps its value, and a new one starts at zero.
    """
    own, matcher = layouts_of(state), state.matcher
    wanted = {i: x._replace(is_excluded=own[i].is_excluded) for i, x in layouts.items()}
    if not (matcher and (changes := {i: x for i, x in wanted.items() if x != own[i]})):
        yield
        return
    memberships, entries = list(matcher.memberships), dict(state.entries)
    tracked = _keras.tracked_variables(state.optimizer)
    old_slots = {i: [*state.parameters[i].all_slots.values()] for i in changes}
    for holder in state.with_holders():
        holder.compiled.discard("the slots")
        holder.plan, holder.is_ready = None, False
    try:
        for i, layout in changes.items():
            matcher.memberships[i] = memberships[i]._replace(variant=layout)
        with tensors.creating_state(None):
            _replace_slots(state, [state.parameters[i] for i in changes])
        yield
    except BaseException:
        matcher.memberships[:] = memberships
        state.set_entries(entries)
        _keras.set_tracked_variables(state.optimizer, tracked)
        for i, each in old_slots.items():
            state.parameters[i].set_slots(each)
        raise


def _replace_slots(state: State, parameters: list[Parameter]) -> None:
    """The new slots stand where a build would put them, since `set_weights` goes by position."""
    entries, tracked = dict(state.entries), _keras.tracked_variables(state.optimizer)
    successors: dict[int, list[Entry]] = {}  # by the id of an old slot's variable
    for parameter in parameters:
        old, wanted = parameter.all_slots, state.storage_of(parameter)
        new = [
            old[name]
            if name in old and old[name].slot == slot
            else slots.add_slot(
                state,
                state.owners,
                parameter.index,
                name,
                slot,
                wanted.state_dtype,
                parameter.sharding,
            )
            for name, slot in wanted.slots.items()
        ]
        first, *others = (id(held(v)) for each in old.values() for v in each.variables)
        successors |= {key: [] for key in others}
        successors[first] = [state.entries[held(v).name] for x in new for v in x.variables]
        parameter.set_slots(new)
    in_order: dict[str, Entry] = {}
    for name, entry in entries.items():
        replaced = successors.get(id(held(entry.variable)))
        in_order |= (
            {name: entry} if replaced is None else {held(x.variable).name: x for x in replaced}
        )
    state.set_entries(in_order)
    variables = {key: [held(x.variable) for x in own] for key, own in successors.items()}
    _keras.set_tracked_variables(
        state.optimizer, [new for v in tracked for new in variables.get(id(v), [v])]
    )
