"""A packed batch holds all features of one id in one matrix, and all plain bags in two.

Keras spends time on each tensor of a batch. The first axes are those that devices divide.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_opt._backend import ops
from keras_opt._tables.meaning import BAGS, ONE_ID, Meaning
from keras_opt._tables.specs import Bags
from keras_opt._types import Tensor

# [batch, features], twice, and [capacity, features]. Keras takes the batch's size from the first.
IDS, LENGTHS, VALUES = KEYS = "packed_ids", "packed_lengths", "packed_values"


def members(meaning: Meaning, kind: str) -> list[str]:
    return [
        name
        for name in meaning.features
        if name in meaning.forms and meaning.forms[name].kind == kind
    ]


def names_in(meaning: Meaning, inputs: Mapping[str, object]) -> set[str]:
    """The features that are packed in `inputs`."""
    kinds = (kind for key, kind in ((IDS, ONE_ID), (VALUES, BAGS)) if key in inputs)
    return {name for kind in kinds for name in members(meaning, kind)}


def packed(meaning: Meaning, batch: Mapping[str, Any]) -> dict[str, Any]:
    single, bags = members(meaning, ONE_ID), members(meaning, BAGS)
    columns = {
        IDS: [batch[name] for name in single],
        LENGTHS: [batch[name].lengths for name in bags],
        VALUES: [batch[name].values for name in bags],
    }
    inside = {*single, *bags}
    others = {name: x for name, x in batch.items() if name not in inside}
    return others | {key: np.stack(own, axis=1) for key, own in columns.items() if own}


def unpacked(meaning: Meaning, inputs: Mapping[str, Any]) -> dict[str, Any]:
    if IDS not in inputs and VALUES not in inputs:
        return dict(inputs)
    single, bags = members(meaning, ONE_ID), members(meaning, BAGS)
    found = {name: x for name, x in inputs.items() if name not in KEYS}
    if IDS in inputs:
        found |= zip(single, _columns(inputs[IDS], len(single)), strict=True)
    if VALUES in inputs:
        parts = (_columns(inputs[key], len(bags)) for key in (VALUES, LENGTHS))
        found |= zip(bags, map(Bags, *parts), strict=True)
    return found


def _columns(matrix: Any, count: int) -> list[Tensor]:
    if matrix.shape[1] != count:
        raise ValueError(
            f"A packed input has {matrix.shape[1]} features, where this layer packs {count}. Make "
            "the `TableDataset` for this layer."
        )
    if isinstance(matrix, keras.KerasTensor):
        return [matrix[:, i] for i in range(count)]
    # Flattening makes each feature contiguous, with one copy for all.
    flat = ops.reshape(ops.swapaxes(matrix, 0, 1), (-1,))
    return list(ops.unstack(ops.reshape(flat, (count, -1))))
