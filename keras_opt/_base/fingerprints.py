"""Tells which variable saved state was made for, by the values that were saved with it.

A position changes when other layers are frozen, and a path when a model is built again. The values
come back from the file as they were.
"""

import collections
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_opt._base import pieces
from keras_opt._types import Variable


class SavedVariable(NamedTuple):
    fingerprint: str
    path: str
    entries: dict[str, str]  # the name in the file of each role of state that it has


def fingerprint(variable: Variable) -> str:
    """A checksum of its shape and of all its values. It is part of the saved format."""
    checksum = zlib.crc32(repr(tuple(map(int, variable.shape))).encode())
    for part in pieces.of(variable):
        with np.errstate(over="ignore"):
            on_host = np.ascontiguousarray(keras.ops.convert_to_numpy(part), "<f4")
        checksum = zlib.crc32(on_host.reshape(-1).data, checksum)
    return f"{checksum:08x}"


def places_of(variables: Sequence[Variable], saved: Sequence[SavedVariable]) -> list[int | None]:
    """Where each variable stands in `saved`, or None if its values are not among them."""
    own = [fingerprint(variable) for variable in variables]
    if own == [each.fingerprint for each in saved]:
        return list(range(len(own)))
    free: dict[str, list[int]] = collections.defaultdict(list)
    for place, each in enumerate(saved):
        free[each.fingerprint].append(place)

    # Equal values, such as zeros, are told apart by the path if they can be, and else by order.
    places: list[int | None] = [None] * len(own)
    for needs_path in (True, False):
        for i, variable in enumerate(variables):
            fitting = (p for p in free[own[i]] if not needs_path or saved[p].path == variable.path)
            if places[i] is None and (place := next(fitting, -1)) >= 0:
                places[i] = place
                free[own[i]].remove(place)
    return places
