"""The ways to tell which of a snapshot's owners a variable is.

Each returns, for every variable of a state, its position among the owners, or None.
"""

import collections
from collections.abc import Callable, Sequence
from typing import TypeAlias

from keras_opt._saving.snapshot import Owner
from keras_opt._state.chunks import fingerprint
from keras_opt._state.state import State
from keras_opt._step import tables

Positions: TypeAlias = list[int | None]
Match: TypeAlias = Callable[[State, Sequence[Owner]], Positions]


def by_fingerprint(state: State, owners: Sequence[Owner]) -> Positions:
    """For a file, by a checksum of the values.

    A variable's position changes when other layers are frozen, and its path changes when the model
    is built again. Its values are the one thing that loading restores exactly.
    """
    own = [(fingerprint(variable), variable.path) for variable in state.owners]
    saved = [(owner.key, owner.path) for owner in owners]
    if [key for key, _ in own] == [key for key, _ in saved]:
        return list(range(len(own)))
    positions: Positions = [None] * len(own)
    # Variables with equal values, such as zeros, are matched by path first and then by order.
    for length in (2, 1):
        taken, free = set(positions), collections.defaultdict[object, list[int]](list)
        for k in (k for k in reversed(range(len(saved))) if k not in taken):
            free[saved[k][:length]].append(k)
        for i, each in enumerate(own):
            if positions[i] is None and free[each[:length]]:
                positions[i] = free[each[:length]].pop()
    return positions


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
