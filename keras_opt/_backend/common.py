"""Tensor helpers that the three backends share."""

import functools
import pathlib
from collections.abc import Callable, Sequence

import keras

from keras_opt import _keras
from keras_opt._backend.sparse_rows import Ops
from keras_opt._types import Tensor, Variable


def keras_ops_with(**replacements: Callable[..., object]) -> Ops:
    """A copy of keras.ops with a few additions, and with the backend's `replacements`."""

    def sum_along(x: Tensor, axes: tuple[int, ...], factors: list[Tensor]) -> Tensor:
        """Sums `x`. If it is a product, `factors` are its operands, which JAX's version uses."""
        return ops.sum(x, axis=axes, keepdims=True)

    def product(a: Tensor, b: Tensor, transposes_a: bool, transposes_b: bool) -> Tensor:
        a = ops.swapaxes(a, -1, -2) if transposes_a else a
        return a @ (ops.swapaxes(b, -1, -2) if transposes_b else b)

    additions = {"add_product": _add_product, "sum_along": sum_along, "product": product}
    ops = Ops(**{**vars(keras.ops), **additions, **replacements})
    return ops


def _add_product(x: Tensor, weight: float, a: Tensor, b: Tensor, factor: float) -> Tensor:
    product, dtype = a @ b, keras.backend.standardize_dtype(x.dtype)
    if dtype == "bfloat16":  # which would round the two factors, and each term
        x, product = keras.ops.cast(x, "float32"), keras.ops.cast(product, "float32")
    return keras.ops.cast(weight * x + (product if factor == 1 else factor * product), dtype)


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has AVX-512 BF16 instructions, which every CPU with Intel's AMX has too."""
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def assign_all(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def as_function(
    variables: Sequence[Variable], action: Callable[..., object]
) -> Callable[..., list[Tensor]]:
    """Makes `action` a pure function from the values of `variables` to their new values."""

    def act(values: list[Tensor], *arguments: object) -> list[Tensor]:
        # A branch that assigned to the real variables would leak its tracers.
        with _keras.nested_stateless_scope():
            assign_all(variables, values)
            action(*arguments)
            return [variable.value for variable in variables]

    return act


def wrapped_to_int32(position: int) -> int:
    """Wraps a position to int32, since the rounding noise uses positions modulo 2^32."""
    return (position + 2**31) % 2**32 - 2**31
