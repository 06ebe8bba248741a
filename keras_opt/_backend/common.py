"""Tensor helpers that the three backends share."""

import functools
import pathlib
import types
from typing import Any

import keras


def keras_ops_with(**replacements: Any) -> Any:
    """A copy of keras.ops with a few additions, and with the backend's `replacements`."""

    def sum_along(x: Any, axes: tuple[int, ...], factors: list[Any]) -> Any:
        """Sums `x`. If it is a product, `factors` are its operands, which JAX's version uses."""
        return ops.sum(x, axis=axes, keepdims=True)

    additions = {"add_product": _add_product, "sum_along": sum_along}
    ops = types.SimpleNamespace(**{**vars(keras.ops), **additions, **replacements})
    return ops


def _add_product(x: Any, weight: float, a: Any, b: Any, factor: float) -> Any:
    return weight * x + (a @ b if factor == 1 else factor * (a @ b))


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has AVX-512 BF16 instructions, which every CPU with Intel's AMX has too."""
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def wrapped_to_int32(position: int) -> int:
    """Wraps a position to int32, since the rounding noise uses positions modulo 2^32."""
    return (position + 2**31) % 2**32 - 2**31


def first_axis_of(layout: Any) -> Any:
    if not isinstance(layout, keras.distribution.TensorLayout):
        return None
    return keras.distribution.TensorLayout(layout.axes[:1] or [None], layout.device_mesh)
