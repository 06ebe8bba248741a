"""Converts each accepted form of ids to a tensor, or to values and lengths, for a lookup."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.id_errors import check_id_range
from keras_opt._keras import callers
from keras_opt._kernels.scalars import dtype_of, select
from keras_opt._step.gradients import fits
from keras_opt._tables.meaning import BAGS, ONE_ID, PADDED, WEIGHTED_BAGS, Form
from keras_opt._tables.specs import Bags, Feature
from keras_opt._types import Tensor, Variable

Axes: TypeAlias = tuple[int | None, ...]  # a shape, in which a length may be unknown
Ids: TypeAlias = Tensor | tuple[Tensor, ...]  # or values, lengths and optional weights

_MOST_INT32 = 2**31 - 1


def as_tensors(name: str, given: Any, feature: Feature, table: Variable, raises: bool) -> Ids:
    """Returns a tensor, or a plain tuple for bags of any length."""
    if tensors.is_plain_tensor(given) and given.ndim:
        return given
    given = _as_bags(given) or given
    if (isinstance(given, Bags) or is_jagged(given)) and not feature.combiner:
        raise ValueError(
            f"The bags of '{name}' differ in length, so they must be pooled. Give its Feature a "
            "`combiner`, or pad them with -1."
        )
    if not isinstance(given, Bags):
        ids = as_tensor(narrowed(name, given, table, raises))
        if len(ids.shape) == 0:
            raise ValueError(f"The ids of '{name}' need a batch axis. Received: a scalar.")
        return ids
    lengths = given.lengths
    if not _is_tensor(lengths):
        lengths = _integers(name, lengths).clip(-_MOST_INT32, _MOST_INT32).astype("int32")
    parts = tuple(
        map(as_tensor, (narrowed(name, given.values, table, raises), lengths, *given[2:]))
    )
    shapes = [tuple(part.shape) for part in parts]
    if any(len(shape) != 1 for shape in shapes) or not all(fits(x, shapes[0]) for x in shapes[2:]):
        raise ValueError(
            f"The Bags of '{name}' must have vectors as values and lengths, and one weight for "
            f"each value if any. Received: the shapes {', '.join(map(str, shapes))}."
        )
    if str(shapes[0][0]) == str(shapes[1][0]) == _keras.EXPORTED_BATCH_SIZE:
        raise ValueError(
            f"This export would take the Bags of '{name}' only with as many values as bags, "
            "because Keras gives every open first axis the same size. Give the values a size of "
            "their own in `jax2tf_kwargs={'polymorphic_shapes': ...}`. See docs/tables.md."
        )
    return parts


def is_from_input(given: object) -> bool:
    """Whether ids of any form come straight from a `keras.Input`."""
    return _keras.is_model_input(given[0] if isinstance(given, tuple | list) and given else given)


def form_of_input(given: Ids) -> Form | None:
    """None unless `given` comes straight from a `keras.Input`."""
    if not is_from_input(given):
        return None
    if isinstance(given, tuple):
        return Form(WEIGHTED_BAGS if len(given) == 3 else BAGS)
    if is_jagged(given) or len(given.shape) > 2:
        return None
    return Form(PADDED, given.shape[1]) if len(given.shape) == 2 else Form(ONE_ID)


def is_jagged(value: object) -> bool:
    """Whether it is a symbolic input whose rows differ in length."""
    return isinstance(value, keras.KerasTensor) and (value.sparse or value.ragged)


def _is_tensor(value: object) -> bool:
    return keras.ops.is_tensor(value) or isinstance(value, keras.KerasTensor)


def as_tensor(value: Any) -> Tensor:
    return value if _is_tensor(value) else keras.ops.convert_to_tensor(np.asarray(value))


def _as_bags(given: object) -> Bags | None:
    if isinstance(given, Bags):
        return given
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        is_tuple_of_arrays = isinstance(given, tuple) and hasattr(given[0], "shape")
        if (
            is_tuple_of_arrays
            or isinstance(given[0], keras.KerasTensor)
            or _is_placeholder(given[0])
        ):
            return Bags(*given)  # a loaded or exported model passes `Bags` as a plain sequence
    if isinstance(given, list) and given and isinstance(given[0], list | tuple | np.ndarray):
        return jagged(given) if len(set(map(len, given))) > 1 else None
    found = sparse.as_bags(given)
    return Bags(*found) if found else None


def _is_placeholder(value: object) -> bool:
    """Whether Keras is building a loaded model, which it calls with lists for its tuples."""
    return keras.ops.is_tensor(value) and callers.is_loading()


def jagged(bags: Sequence[Sequence[int]]) -> Bags:
    """Makes `Bags` from a sequence of sequences."""
    values = np.array(list(itertools.chain.from_iterable(bags)))
    return Bags(values, np.array([len(bag) for bag in bags], "int64"))


def _integers(name: str, values: object) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array
    if array.size and not (array.dtype.kind in "fb" and np.all(array % 1 == 0)):
        raise ValueError(
            f"The ids and lengths of '{name}' must be integers. Received: {array.dtype} values "
            f"such as {array.flat[0]!r}. `TableDataset` can hash strings."
        )
    return array.astype("int64")


def narrowed(name: str, ids: Any, table: Variable, raises: bool) -> Any:
    """Converts an array of ids to int32, clipping those that do not fit.

    Keras would let them wrap around, which could turn an out-of-range id into a valid row.
    """
    if _is_tensor(ids):
        return ids
    ids = np.asarray(ids)
    ids = _integers(name, np.where(np.isnan(ids), -1, ids) if ids.dtype.kind == "f" else ids)
    if not np.can_cast(ids.dtype, "int32") and ids.size:
        lowest, highest = int(ids.min()), int(ids.max())
        if raises and max(-lowest, highest) > _MOST_INT32:
            check_id_range(lowest if lowest < -1 else 0, highest, table.path, table.shape[0])
        ids = np.maximum(np.minimum(ids, _MOST_INT32), -_MOST_INT32 if lowest < 0 else 0)
    return ids.astype("int32", copy=False)


def as_integers(ids: Tensor) -> Tensor:
    """Floats are cast as in Keras's `Embedding`, since a model's inputs are float by default.

    NaN is a missing id, and becomes -1.
    """
    dtype = dtype_of(ids)
    if dtype in ("int32", "int64"):
        return ids
    if dtype == "string":
        raise ValueError("Ids must be integers. Received: strings. `TableDataset` can hash those.")
    if "float" in dtype:
        ids = select(ids == ids, ids, -1.0)
    return ops.cast(ids, "int64" if dtype == "uint64" else "int32")


def as_bags_of_one_size(ids: Tensor, pools: bool) -> tuple[Tensor, Axes | None]:
    """Reshapes `ids` to a vector, or to a matrix with one bag per row.

    Also returns the leading shape to give the result, or None if the result needs no reshaping.
    """
    if len(ids.shape) == 1 or (pools and len(ids.shape) == 2):
        return ids, None
    shape = tuple(ops.shape(ids))
    if not pools:
        return ops.reshape(ids, (-1,)), shape
    return ops.reshape(ids, (math.prod(shape[:-1]), shape[-1])), shape[:-1]


def check_joinable(inputs: Mapping[str, Ids], axes_of: Callable[[str, Ids], Axes]) -> Axes:
    """Returns the leading axes that all results share."""
    (first, axes), *others = ((name, axes_of(name, given)) for name, given in inputs.items())
    for name, own in others:
        if not fits(own, axes):
            raise ValueError(
                f"output='concat' cannot join '{first}', whose rows have the leading shape {axes}, "
                f"to '{name}', whose rows have {own}. Give all features the same number of "
                "examples, and a `combiner` to each that has several ids."
            )
    return axes


def tensors_in(inputs: Mapping[str, Ids]) -> list[Tensor]:
    return [x for own in inputs.values() for x in (own if isinstance(own, tuple) else (own,))]
