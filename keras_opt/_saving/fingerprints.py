"""Matches saved optimizer state to variables, by a checksum of each variable's values.

A variable's position changes when other layers are frozen, and its path changes when the model is
built again. Its values are the one thing that loading restores exactly.
"""

import collections
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_opt._state import chunks
from keras_opt._types import Variable


class SavedVariable(NamedTuple):
    fingerprint: str
    path: str
    entries: dict[str, str]  # role of the state, such as "m" -> its name in the file


def fingerprint(variable: Variable) -> str:
    """A checksum of the variable's shape and values. It is part of the saved format."""
    checksum = zlib.crc32(repr(tuple(map(int, variable.shape))).encode())
    for part in chunks.of(variable):
        with np.errstate(over="ignore"):
            on_host = np.ascontiguousarray(keras.ops.convert_to_numpy(part), "<f4")
        checksum = zlib.crc32(on_host.reshape(-1).data, checksum)
    return f"{checksum:08x}"


def places_of(variables: Sequence[Variable], saved: Sequence[SavedVariable]) -> list[int | None]:
    """The index of each variable in `saved`, or None if no fingerprint there matches."""
    own = [fingerprint(variable) for variable in variables]
    if own == [each.fingerprint for each in saved]:
        return list(range(len(own)))
    free: dict[str, list[int]] = collections.defaultdict(list)
    for place, each in enumerate(saved):
        free[each.fingerprint].append(place)

    # Variables with equal values, such as zeros, are matched by path first and then by order.
    places: list[int | None] = [None] * len(own)
    for needs_path in (True, False):
        for i, variable in enumerate(variables):
            fitting = (p for p in free[own[i]] if not needs_path or saved[p].path == variable.path)
            if places[i] is None and (place := next(fitting, -1)) >= 0:
                places[i] = place
                free[own[i]].remove(place)
    return places
