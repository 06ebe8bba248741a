"""Arithmetic for deciding a step, on values that may be Python's or on the device.

Where reading a value is free, as in an eager step on a CPU, clocks and flags are Python numbers and
deciding costs next to nothing. Elsewhere the same code builds tensors and never waits for one.
"""

from typing import Any

import keras

from keras_opt._backend import ops, tensors
from keras_opt._keras import Tensor, Variable

Scalar = Any  # a Python number or a tensor
Flag = Any  # a bool or a tensor

_PYTHON_DTYPES = {bool: "bool", int: "int32", float: "float32"}


def is_known(value: Scalar) -> bool:
    return isinstance(value, bool | int | float)


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def value_of(variable: Variable) -> Scalar:
    return tensors.known(tensors.read(variable))


def entries(vector: Tensor) -> list[Scalar]:
    values = tensors.known(vector)
    return values if isinstance(values, list) else list(ops.unstack(values))


def real(value: Scalar, dtype: str = "float32") -> Scalar:
    return float(value) if is_known(value) else ops.cast(value, dtype)


def both(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def either(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return True if a else b
    return either(b, a) if isinstance(b, bool) else a | b


def negated(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def select(flag: Flag, yes: Any, no: Any, dtype: str | None = None) -> Any:
    """`dtype` is for the case that both choices are Python numbers."""
    if isinstance(flag, bool):
        return yes if flag else no
    if yes is no and not is_known(yes):
        return yes
    typed = [choice for choice in (yes, no) if not is_known(choice)]
    dtype = dtype_of(typed[0]) if typed else dtype or _PYTHON_DTYPES[type(yes)]
    yes, no = (tensors.constant(x, dtype, flag) if is_known(x) else x for x in (yes, no))
    return ops.where(flag, yes, no)


def advance(counter: Variable, flag: Flag) -> Scalar:
    """Counts one more if `flag` is set, and returns the count."""
    count = value_of(counter)
    count = select(flag, count + 1, count)
    tensors.write(counter, count)
    return count
