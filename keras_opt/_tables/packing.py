"""A packed batch holds all features of one id in one matrix, and all plain bags in two.

Keras spends time on each tensor of a batch. The first axes are those that devices divide.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_opt._backend import ops
from keras_opt._tables.examples import Lists
from keras_opt._tables.meaning import BAGS, ONE_ID, Meaning
from keras_opt._tables.specs import Bags
from keras_opt._types import Tensor

# [batch, features], twice, and [capacity, features]. Keras takes the batch's size from the first.
IDS, LENGTHS, VALUES = KEYS = "packed_ids", "packed_lengths", "packed_values"


def members(meaning: Meaning, kind: str) -> list[str]:
    """Sorted, so that a batch also fits a layer that lists the same features in another order."""
    return sorted(name for name, form in meaning.forms.items() if form.kind == kind)


def names_in(meaning: Meaning, inputs: Mapping[str, object]) -> set[str]:
    """The features that are packed in `inputs`."""
    kinds = (kind for key, kind in ((IDS, ONE_ID), (VALUES, BAGS)) if key in inputs)
    return {name for kind in kinds for name in members(meaning, kind)}


def of_ids(columns: Sequence[Lists]) -> dict[str, np.ndarray]:
    return {IDS: np.array([each.padded(1)[:, 0] for each in columns]).T} if columns else {}


def of_bags(columns: Sequence[Lists], capacity: int) -> dict[str, np.ndarray]:
    """In memory each feature stays contiguous, as the lookup wants it."""
    values = np.full((len(columns), capacity), -1, "int32")
    for row, lists in zip(values, columns, strict=True):
        row[: len(lists.values)] = lists.values
    return {LENGTHS: np.array([x.lengths for x in columns]).T, VALUES: values.T} if columns else {}


def split(meaning: Meaning, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Each packed matrix becomes a tuple of its columns."""
    kinds = {IDS: ONE_ID, LENGTHS: BAGS, VALUES: BAGS}
    return {
        name: tuple(_columns(x, len(members(meaning, kinds[name])))) if name in kinds else x
        for name, x in inputs.items()
    }


def named(meaning: Meaning, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what `split` returns to the features."""
    found = {name: x for name, x in columns.items() if name not in KEYS}
    if IDS in columns:
        found |= zip(members(meaning, ONE_ID), columns[IDS], strict=True)
    if VALUES in columns:
        bags = map(Bags, columns[VALUES], columns[LENGTHS])
        found |= zip(members(meaning, BAGS), bags, strict=True)
    return found


def unpacked(meaning: Meaning, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return named(meaning, split(meaning, inputs))


def _columns(matrix: Any, count: int) -> list[Tensor]:
    if matrix.shape[1] != count:
        raise ValueError(
            f"A packed input has {matrix.shape[1]} features, where this layer packs {count}. Make "
            "the `TableDataset` for this layer."
        )
    if isinstance(matrix, keras.KerasTensor):
        return [matrix[:, i] for i in range(count)]
    # Flattening makes each feature contiguous, with at most one copy for all.
    flat = ops.reshape(ops.swapaxes(matrix, 0, 1), (-1,))
    return list(ops.unstack(ops.reshape(flat, (count, -1))))
