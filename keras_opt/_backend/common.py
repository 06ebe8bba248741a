"""Types and helpers that the three backends share."""

import dataclasses
import functools
import itertools
import pathlib
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras

from keras_opt._types import Tensor

Place: TypeAlias = Hashable  # a device, in a backend's own terms
# The shape and type of a tensor that a kernel is to make. On TensorFlow a length may be a tensor.
Result: TypeAlias = tuple[tuple[Any, ...], str]

TABLE_MARK = "_keras_opt_table"  # an attribute that marks a variable as a table of our layers

# The cases that the kernels cannot update one shard at a time.
SPLIT_WITHIN_ROWS = "tables of a row-wise rule whose columns are split over devices"
SPLIT_AND_DITHERED = (
    "split variables that have 8-bit state, or are rounded stochastically and not split by rows"
)
SPLIT_AND_WHOLE = "variables that are split over devices, under a rule that steps on whole tensors"


class Rows(NamedTuple):
    """A sparse gradient: row `ids[i]` of the table gets `scales[i] * values[sources[i]]`.

    `sources` lets all ids of a bag share one row of `values`. Out-of-range ids are dropped.
    """

    ids: Tensor
    values: Tensor
    sources: Tensor | None = None  # None means 0, 1, 2, ...
    scales: Tensor | None = None  # None means 1. Requires `sources`
    # If set, `values` has the table's shape, and `ids` is a positive float for each touched row.
    is_aligned: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that are present, in the order that the core expects."""
        return [x for x in (self.values, self.ids, self.sources, self.scales) if x is not None]

    def map(self, function: Callable[[Any], Any]) -> "Rows":
        ids, values, sources, scales = (None if x is None else function(x) for x in self[:4])
        return Rows(ids, values, sources, scales, self.is_aligned)  # type: ignore[arg-type]

    def per_id(self, ops: Any) -> Tensor:
        """The values with one row for each id."""
        if self.sources is None:
            return self.values
        rows = ops.take(self.values, self.sources, axis=0)
        if self.scales is None:
            return rows
        scales = ops.cast(self.scales, keras.backend.standardize_dtype(rows.dtype))
        return rows * ops.reshape(scales, (-1, *[1] * (len(rows.shape) - 1)))


def joined(parts: Sequence[Rows], ops: Any) -> Rows:
    """The sum of several sparse gradients of one table."""
    if len(parts) == 1:
        return parts[0]
    ids = ops.concatenate([part.ids for part in parts])
    if any(part.sources is None for part in parts):
        return Rows(ids, ops.concatenate([part.per_id(ops) for part in parts]))
    values = ops.concatenate([part.values for part in parts])
    starts = itertools.accumulate((ops.shape(part.values)[0] for part in parts), initial=0)
    sources = ops.concatenate([p.sources + n for p, n in zip(parts, starts, strict=False)])  # type: ignore[operator]
    if all(part.scales is None for part in parts):
        return Rows(ids, values, sources)
    dtype = keras.backend.standardize_dtype(values.dtype)
    scales = [ops.cast(p.ids == p.ids, dtype) if p.scales is None else p.scales for p in parts]
    return Rows(ids, values, sources, ops.concatenate(scales))


class Usage(NamedTuple):
    """The rows of one table that went into one output of a lookup."""

    table: int  # an index into the list of trained tables
    output: int
    ids: Tensor
    sources: Tensor
    scales: Tensor | None

    def gradient(self, of_output: Tensor) -> Rows:
        """The table's gradient, given the output's gradient with one row for each bag."""
        return Rows(self.ids, of_output, self.sources, self.scales)


class Found(NamedTuple):
    """The rows that were extracted from a framework's sparse gradient."""

    parts: tuple[Rows, ...]
    is_checked: bool  # whether one of our lookups has already checked the ids


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why a step cannot use the kernels although they are loaded."""

    reason: str
    is_documented: bool = True  # if False, warn, or raise under KERAS_OPT_KERNELS=fused


SPREAD = Obstacle("variables that are split over several devices, unless by a layout on JAX")


def no_kernel_for(device: str) -> Obstacle:
    return Obstacle(f"there is no kernel for the device {device!r}", is_documented=False)


@dataclasses.dataclass(frozen=True)
class Path:
    """One fused way to run a step's passes on one device."""

    name: str
    open: Callable[[], object] | None = None  # loads the path's libraries, or raises
    needs_check: bool = False  # whether to check it against keras.ops before its first use
    pallas: Any = None  # the Pallas launcher, or None if the C++ core runs the passes
    on_cuda: bool = False  # whether the core launches kernels that NVRTC has compiled
    # Returns the versions and devices that the path depends on, as the cache key of a passed check.
    identity: Callable[[], object] | None = None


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


class Check(NamedTuple):
    """One check of a lookup: ids against a table's `rows`, or bag lengths if `rows` is None."""

    name: str
    rows: int | None = None

    def message(self, received: int | None = None) -> str:
        is_known = received is not None and abs(received) != 2**31 - 1  # kernels clamp it to that
        if self.rows is None:
            return (
                f"{f'The length {received}' if is_known else 'A length'} does not fit the Bags of "
                f"'{self.name}'. No length may be negative, and together they may not exceed the "
                "number of values."
            )
        return (
            f"{f'Id {received}' if is_known else 'An id'} is out of range for '{self.name}', which "
            f"has {self.rows} rows. Ids must lie in [0, {self.rows}): map the others into it, or "
            "make the table larger."
        )

    def warn(self, received: int | None = None) -> None:
        """Warns about the failed check, for a step that could not raise."""
        outcome = "looked up zeros and changed no row for it"
        if self.rows is None:
            outcome = "took a negative length as 0, and cut the bags off where the values end"
        message = f"{self.message(received)} The step could not raise, so it {outcome}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def raise_problem(problem: Sequence[int], checks: Sequence[Check]) -> None:
    """Raises if a check failed. `problem` is its 1-based number (0 for none) and the bad value."""
    number, value = problem
    if number:
        raise ValueError(checks[number - 1].message(value))


def check_id_range(lowest: int, highest: int, table: str, rows: int) -> None:
    if lowest < 0 or highest >= rows:
        raise ValueError(Check(table, rows).message(int(lowest if lowest < 0 else highest)))
