"""Gives a table its first values, a piece at a time where the initializer allows that."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import initializers

from keras_opt._backend import ops, storage, tensors
from keras_opt._base import pieces
from keras_opt._types import Tensor

_RANDOM = (
    initializers.RandomUniform,
    initializers.RandomNormal,
    initializers.TruncatedNormal,
    initializers.VarianceScaling,
)


@dataclasses.dataclass(frozen=True, eq=False)
class TableInitializer:
    """`initializer`, for a table whose second half starts as a copy of the first if `is_split`."""

    initializer: Any
    is_split: bool = False

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        shape, ranges = tuple(shape), pieces.ranges(shape)
        # With a distribution, Keras compiles this call so that each device makes its own shard.
        if len(ranges) == 1 or not self._is_elementwise() or keras.distribution.distribution():
            # Flattening lays it out by rows. An orthogonal initializer leaves it transposed.
            return ops.reshape(
                ops.reshape(self._made(self.initializer, shape, dtype), (-1,)), shape
            )
        return storage.assembled(shape, dtype, self.pieces(shape, dtype, ranges))

    def pieces(self, shape: tuple[int, ...], dtype: str, ranges: list[range]) -> Iterator[Tensor]:
        """Those rows of a table of `shape`."""
        if not self._is_elementwise():
            whole = self._made(self.initializer, shape, dtype)
            yield from (whole[rows.start : rows.stop] for rows in ranges)
            return
        for rows in ranges:
            own = self._for_piece(shape, len(rows), rows.start)
            yield self._made(own, (len(rows), shape[1]), dtype)

    def rows(self, shape: tuple[int, ...], dtype: str, ids: np.ndarray, seed: int) -> Tensor:
        """New values for those rows. Another `seed` gives other random ones."""
        if not self._is_elementwise():
            whole = self._made(self.initializer, shape, dtype)
            return ops.take(whole, tensors.as_tensor(ids), axis=0)
        return self._made(self._for_piece(shape, len(ids), seed), (len(ids), shape[1]), dtype)

    def _is_elementwise(self) -> bool:
        """A user's subclass may do anything."""
        initializer = self.initializer
        if isinstance(initializer, initializers.Constant) and np.ndim(initializer.value):
            return False
        kinds = (*_RANDOM, initializers.Constant, initializers.Zeros, initializers.Ones)
        return isinstance(initializer, kinds) and type(initializer).__module__.startswith("keras.")

    def _for_piece(self, shape: tuple[int, ...], rows: int, seed: int) -> Any:
        own = copy.copy(self.initializer)
        if isinstance(own, _RANDOM) and isinstance(own.seed, int):  # which gives one sequence
            entropy = own.seed % 2**32, seed
            own.seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 2)
        if isinstance(own, initializers.VarianceScaling) and own.mode != "fan_out":
            width = shape[1] // (1 + self.is_split) * (own.mode == "fan_avg")
            own.scale *= (rows + width) / (shape[0] + width)
        return own

    def _made(self, initializer: Any, shape: tuple[int, ...], dtype: Any) -> Tensor:
        values = initializer((shape[0], shape[1] // (1 + self.is_split)), dtype=dtype)
        values = ops.cast(tensors.as_tensor(values), dtype)
        return ops.concatenate([values, values], axis=1) if self.is_split else values
