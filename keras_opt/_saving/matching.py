"""The ways to tell which of a snapshot's owners a variable is.

Each returns, for every variable of a state, its position among the owners, or None.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from keras_opt._saving.snapshot import Owner, owners_of, weights_of_model
from keras_opt._state.chunks import fingerprint
from keras_opt._state.state import State
from keras_opt._step import tables
from keras_opt._types import Variable

Positions: TypeAlias = list[int | None]
Match: TypeAlias = Callable[[State, Sequence[Owner]], Positions]


def by_fingerprint(state: State, owners: Sequence[Owner]) -> Positions:
    """For a file, by a checksum of the values.

    A variable's position changes when other layers are frozen, and its path changes when the model
    is built again. Its values are the one thing that loading restores exactly.
    """
    own = [owner._replace(key=fingerprint(owner.key)) for owner in owners_of(state)]
    saved = _not_of_others(state, owners)
    if [owner.key for owner in own] == [owner.key for owner in owners] and len(saved) == len(own):
        return list(range(len(own)))
    positions: Positions = [None] * len(own)
    # Variables with equal values, such as zeros, are told apart by the first of these that can.
    for clue in map(operator.attrgetter, ("position", "path", "key")):
        taken, free = set(positions), collections.defaultdict[object, list[int]](list)
        for k in (k for k in reversed(saved) if k not in taken and clue(owners[k]) is not None):
            free[owners[k].key, clue(owners[k])].append(k)
        for i, owner in enumerate(own):
            if positions[i] is None and (found := free[owner.key, clue(owner)]):
                positions[i] = found.pop()
    return positions


def _not_of_others(state: State, owners: Sequence[Owner]) -> list[int]:
    """The owners that are not one of the model's other variables, such as one frozen since."""
    trained, weights = set(map(id, state.owners)), weights_of_model(state)
    others = [(i, variable) for i, variable in enumerate(weights) if id(variable) not in trained]
    by_clue: dict[object, Variable] = {x: v for i, v in others for x in (i, v.path)}
    rivals = (by_clue.get(x.path if x.position is None else x.position) for x in owners)
    return [k for k, v in enumerate(rivals) if v is None or fingerprint(v) != owners[k].key]


def by_identity(state: State, owners: Sequence[Owner]) -> Positions:
    """For a live optimizer: the same variable, or a table of that name that has no more rows."""
    ours = set(map(id, state.owners))
    known = {id(owner.key): k for k, owner in enumerate(owners)}
    left = [k for key, k in known.items() if key not in ours and tables.is_table(owners[k].key)]
    positions = [known.get(id(variable)) for variable in state.owners]
    for i, variable in enumerate(state.owners):
        found = [k for k in left if tables.may_have_grown(owners[k].key, variable)]
        if positions[i] is None and len(found) == 1:
            positions[i] = found[0]
    return positions
