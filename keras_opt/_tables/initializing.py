"""Initializes a table, chunk by chunk if the initializer allows it, to limit peak memory."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import initializers

from keras_opt._backend import ops, storage, tensors
from keras_opt._state import chunks
from keras_opt._types import Tensor

_RANDOM = (
    initializers.RandomUniform,
    initializers.RandomNormal,
    initializers.TruncatedNormal,
    initializers.VarianceScaling,
)


@dataclasses.dataclass(frozen=True, eq=False)
class TableInitializer:
    """Applies `initializer` to a table. If `is_split`, the slow half is a copy of the fast half."""

    initializer: keras.Initializer
    is_split: bool = False

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        shape, ranges = tuple(shape), chunks.ranges(shape)
        # With a distribution, Keras compiles this call so that each device makes its own shard.
        if not self._is_elementwise() or keras.distribution.distribution():
            # Flattening forces a row-major layout. An orthogonal initializer returns a transposed
            # one.
            return ops.reshape(
                ops.reshape(self._made(self.initializer, shape, dtype), (-1,)), shape
            )
        if len(ranges) == 1:
            return self._chunk(shape, dtype, shape[0], seed=None)
        return storage.assembled(shape, dtype, self.in_chunks(shape, dtype, ranges))

    def in_chunks(
        self, shape: tuple[int, ...], dtype: str, ranges: list[range]
    ) -> Iterator[Tensor]:
        """Yields the initial values of each range of rows, for a table of `shape`."""
        if not self._is_elementwise():
            whole = self._made(self.initializer, shape, dtype)
            yield from (whole[rows.start : rows.stop] for rows in ranges)
            return
        for rows in ranges:
            yield self._chunk(shape, dtype, len(rows), seed=rows.start)

    def rows(self, shape: tuple[int, ...], dtype: str, ids: np.ndarray, seed: int) -> Tensor:
        """Returns new values for the rows `ids`. Each `seed` gives different random values."""
        if not self._is_elementwise():
            whole = self._made(self.initializer, shape, dtype)
            return ops.take(whole, tensors.as_tensor(ids), axis=0)
        return self._chunk(shape, dtype, len(ids), seed)

    def _chunk(self, shape: tuple[int, ...], dtype: str, rows: int, seed: int | None) -> Tensor:
        def make(count: int) -> Tensor:
            return self._made(self._for_chunk(shape, count, seed), (count, shape[1]), dtype)

        return storage.first_rows(make, rows, usual=chunks.rows_per_chunk(shape))

    def _is_elementwise(self) -> bool:
        """Whether rows can be initialized independently. A user's subclass is assumed not to be."""
        initializer = self.initializer
        if isinstance(initializer, initializers.Constant) and np.ndim(initializer.value):
            return False
        classes = (*_RANDOM, initializers.Constant, initializers.Zeros, initializers.Ones)
        return isinstance(initializer, classes) and type(initializer).__module__.startswith(
            "keras."
        )

    def _for_chunk(self, shape: tuple[int, ...], rows: int, seed: int | None) -> keras.Initializer:
        own = copy.copy(self.initializer)
        # With an integer seed every chunk would get the same values, so derive one for each.
        if seed is not None and isinstance(own, _RANDOM) and isinstance(own.seed, int):
            entropy = own.seed % 2**32, seed
            own.seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 2)
        if isinstance(own, initializers.VarianceScaling) and own.mode != "fan_out":
            width = shape[1] // (1 + self.is_split) * (own.mode == "fan_avg")
            own.scale *= (rows + width) / (shape[0] + width)
        return own

    def _made(self, initializer: keras.Initializer, shape: tuple[int, ...], dtype: str) -> Tensor:
        values = initializer((shape[0], shape[1] // (1 + self.is_split)), dtype=dtype)
        values = ops.cast(tensors.as_tensor(values), dtype)
        return ops.concatenate([values, values], axis=1) if self.is_split else values
