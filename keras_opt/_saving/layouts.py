"""The layouts that a matrix rule's state was saved with."""

import re
from collections.abc import Sequence

from keras_opt._arguments.layouts import Layout
from keras_opt._saving.snapshot import Owner
from keras_opt._state.relayout import layouts_of
from keras_opt._state.state import State

_SPLIT_INTO_HEADS = re.compile(r"(^|/)(query|key|value)/kernel$")


def saved_for(
    state: State, owners: Sequence[Owner], positions: Sequence[int | None]
) -> dict[int, Layout]:
    """By the parameter's index. `positions` says which of the `owners` each parameter is."""
    return {
        i: _of(owners[k], state.parameters[i].shape, state.kind)
        for i in layouts_of(state)
        if (k := positions[i]) is not None
    }


def _of(owner: Owner, shape: tuple[int, ...], kind: str) -> Layout:
    if owner.layout is not None:
        return Layout.from_saved(owner.layout, shape)
    # Format 2 has no layouts. SOAP took each axis by itself, and Muon went by the path.
    if len(shape) < 2:
        return Layout.of_rank(len(shape))
    if kind != "FusedMuon" or "v" in owner.entries:
        return Layout()
    return Layout.split_at(
        1 if _SPLIT_INTO_HEADS.search(owner.path) else len(shape) - 1, len(shape)
    )
