"""What the three backends share."""

import dataclasses
import functools
import pathlib
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import keras

from keras_opt._types import Tensor

Place: TypeAlias = Hashable  # a device, in a backend's own terms

TABLE_MARK = "_keras_opt_table"  # an attribute of the variables that our layers look rows up in

# What the kernels cannot do one shard at a time.
SPLIT_WITHIN_ROWS = "tables of a row-wise rule whose columns are split over devices"
SPLIT_AND_DITHERED = "variables that are split over devices and rounded stochastically"
SPLIT_AND_WHOLE = "variables that are split over devices, under a rule that steps on whole tensors"


class Rows(NamedTuple):
    """A sparse gradient: `ids[i]` gets `values[i // bag]`. An id outside the table is dropped."""

    ids: Tensor
    values: Tensor
    bag: int = 1
    is_aligned: bool = False  # `values` has the table's shape, and `ids[i]` is i or dropped

    def per_id(self, ops: Any) -> Tensor:
        """The values with one row for each id."""
        return self.values if self.bag == 1 else ops.repeat(self.values, self.bag, axis=0)


class Found(NamedTuple):
    """The rows in a framework's own kind of gradient."""

    parts: tuple[Rows, ...]
    is_checked: bool  # by one of our lookups


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why a step cannot use the kernels although they are loaded."""

    reason: str
    is_documented: bool = True  # else it is worth a warning, or an error under `fused`


SPREAD = Obstacle("variables that are split over several devices, unless by a layout on JAX")


def no_kernel_for(device: str) -> Obstacle:
    return Obstacle(f"there is no kernel for the device {device!r}", is_documented=False)


@dataclasses.dataclass(frozen=True)
class Path:
    """One fused way to run a step's passes on one device."""

    name: str
    open: Callable[[], object] | None = None  # loads what it needs, or raises
    needs_check: bool = False  # against keras.ops, before its first use
    pallas: Any = None  # launches kernels that are traced from the formulas; else the core runs
    on_cuda: bool = False  # whether the core launches kernels that NVRTC has compiled
    # The versions and devices that it rests on. With these, a passed check is kept in the cache.
    identity: Callable[[], object] | None = None


def keras_ops_with(**replacements: Any) -> Any:
    """keras.ops with a few additions, and without the functions that narrow 64-bit tensors."""

    def sum_along(x: Any, axes: tuple[int, ...], factors: list[Any]) -> Any:
        """If `x` is a product, `factors` are its two. A compiler may do better with those."""
        return ops.sum(x, axis=axes, keepdims=True)

    additions = {"add_product": _add_product, "sum_along": sum_along}
    ops = types.SimpleNamespace(**{**vars(keras.ops), **additions, **replacements})
    return ops


def _add_product(x: Any, weight: float, a: Any, b: Any, factor: float) -> Any:
    return weight * x + (a @ b if factor == 1 else factor * (a @ b))


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether it has AVX-512's instructions for that, as all with Intel's AMX do too."""
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def first_axis_of(layout: Any) -> Any:
    if not isinstance(layout, keras.distribution.TensorLayout):
        return None
    return keras.distribution.TensorLayout(layout.axes[:1] or [None], layout.device_mesh)


def bad_id_message(table: str, rows: int, received: object = None) -> str:
    which = "An id" if received is None else f"Id {received}"
    return (
        f"{which} is out of range for '{table}', which has {rows} rows. "
        f"Ids must lie in [0, {rows}): map the others into it, or make the table larger."
    )


def check_id_range(lowest: int, highest: int, table: str, rows: int) -> None:
    if lowest < 0 or highest >= rows:
        raise ValueError(bad_id_message(table, rows, lowest if lowest < 0 else highest))


DROPPED_NOTE = " The step could not stop, so it looked up zeros and changed no row for it."
