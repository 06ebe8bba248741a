"""Arithmetic and logic on a step's counts and flags, which are Python numbers or tensors.

Where reading a value is free, as in an eager step on a CPU, they are Python numbers, and the logic
costs almost nothing. Elsewhere the same code builds tensors and never waits for the device. A value
is called *known* if it is a Python number.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import keras

from keras_opt._backend import ops, tensors
from keras_opt._types import Flag, Scalar, Tensor, Variable

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_PYTHON_DTYPES = {bool: "bool", int: "int32", float: "float32"}


def is_known(value: Scalar) -> "TypeIs[float]":
    return isinstance(value, bool | int | float)


def always(flag: Flag) -> bool:
    """Whether `flag` is known to be true. Returns False for any tensor."""
    return flag is True


def never(flag: Flag) -> bool:
    """Whether `flag` is known to be false. Returns False for any tensor."""
    return flag is False


def dtype_of(tensor: Tensor | Variable) -> str:
    return tensors.DTYPE_NAMES.get(tensor.dtype) or keras.backend.standardize_dtype(tensor.dtype)


def value_of(variable: Variable) -> Scalar:
    return tensors.known(tensors.read(variable))


def entries(vector: Tensor) -> list[Scalar]:
    values = tensors.known(vector)
    return values if isinstance(values, list) else list(ops.unstack(values))


def _are_few(indices: Sized, count: int) -> bool:
    # Each group may have an update of its own, so an update must not visit all the variables.
    return 0 < 8 * len(indices) < count


def entries_at(values: Scalar, indices: Sequence[int]) -> dict[int, Scalar]:
    """At least those entries of a vector, by index. A single number stands for all of them."""
    if is_known(values) or not (indices and len(values.shape)):
        return dict.fromkeys(indices, tensors.known(values))
    if not _are_few(indices, values.shape[0]):
        return dict(enumerate(entries(values)))
    taken = ops.take(values, tensors.constant(list(indices), "int32", values), axis=0)
    return dict(zip(indices, entries(taken), strict=True))


def vector_of(values: Mapping[int, Tensor], count: int, zero: Tensor) -> Tensor:
    """The inverse of `entries_at`. The other entries are `zero`."""
    if not _are_few(values, count):
        return ops.stack([values.get(i, zero) for i in range(count)])
    indices = tensors.constant(list(values), "int32", zero)
    return ops.segment_sum(ops.stack(list(values.values())), indices, count)


def real(value: Scalar, dtype: str = "float32") -> Scalar:
    return float(value) if is_known(value) else ops.cast(value, dtype)


def as_tensor(value: Scalar, dtype: str, like: Tensor) -> Tensor:
    """Converts a known value to `dtype`, on the device of `like`. A tensor is returned as is."""
    return tensors.constant(value, dtype, like) if is_known(value) else value


def both(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def either(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return True if a else b
    return either(b, a) if isinstance(b, bool) else a | b


def all_of(flags: Iterable[Flag]) -> Flag:
    return functools.reduce(both, [True, *flags])


def any_of(flags: Iterable[Flag]) -> Flag:
    return functools.reduce(either, [False, *flags])


def negated(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def select(flag: Flag, yes: Scalar, no: Scalar, dtype: str | None = None) -> Any:
    """`yes` where `flag` is true, else `no`. `dtype` applies only if both are Python numbers."""
    if isinstance(flag, bool):
        return yes if flag else no
    if yes is no and not is_known(yes):
        return yes
    typed = [choice for choice in (yes, no) if not is_known(choice)]
    dtype = dtype_of(typed[0]) if typed else dtype or _PYTHON_DTYPES[type(yes)]
    return ops.where(flag, as_tensor(yes, dtype, flag), as_tensor(no, dtype, flag))
