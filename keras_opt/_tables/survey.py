"""What one look through all of a dataset's examples tells of each column."""

import dataclasses

import keras
import numpy as np
import xxhash

from keras_opt._tables.examples import Examples, Key, Lists

_EXACT_IN_FLOAT32 = 2**24


@dataclasses.dataclass
class Numbers:
    shape: tuple[int, ...]
    dtype: np.dtype
    largest: int = 0  # the magnitude, while all are integers
    is_whole: bool = True

    def add(self, key: Key, column: np.ndarray) -> None:
        if column.shape[1:] != self.shape:
            raise ValueError(
                f"The rows of {key} have the shapes {self.shape} and {column.shape[1:]}."
            )
        self.dtype = np.result_type(self.dtype, column.dtype)
        if column.dtype.kind == "f":
            self.is_whole &= bool((column == np.rint(column)).all())
        if column.size and column.dtype.kind != "b":
            self.largest = max(self.largest, -int(column.min()), int(column.max()))

    @property
    def fits_int32(self) -> bool:
        return self.is_whole and self.largest < 2**31

    @property
    def batch_dtype(self) -> str:
        """Keras would let an integer past 32 bits wrap around."""
        return float_dtype() if self.dtype.kind == "f" or not self.fits_int32 else self.dtype.name

    @property
    def input_dtype(self) -> str:
        """Floats, since a later day's may have fractions, unless they would lose an id's digits."""
        is_long = self.dtype.kind in "iu" and self.fits_int32 and self.largest > _EXACT_IN_FLOAT32
        return "int32" if is_long else float_dtype()


def float_dtype() -> str:
    """No narrower than float32, since a layer casts its own inputs."""
    return "float64" if keras.config.floatx() == "float64" else "float32"


class Survey:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self.numbers: dict[Key, Numbers] = {}
        self.longest: dict[str, np.ndarray] = {}  # a batch of each feature's, from the longest down
        self.weighted: set[str] = set()
        self.digest = batch_size  # and all examples, to tell whether processes have the same

    def add(self, examples: Examples) -> None:
        for column in (examples[key] for key in sorted(examples, key=str)):
            for array in (column.values, column.lengths) if isinstance(column, Lists) else [column]:
                self.digest = xxhash.xxh3_64_intdigest(np.ravel(array).data, self.digest)
        for key, column in examples.items():
            if not isinstance(column, Lists):
                self.numbers.setdefault(key, Numbers(column.shape[1:], column.dtype)).add(
                    key, column
                )
                continue
            name = str(key.name)
            lengths = np.concatenate([self.longest.get(name, column.lengths[:0]), column.lengths])
            self.longest[name] = np.sort(lengths)[::-1][: self._batch_size].copy()
            if column.weights is not None:
                self.weighted.add(name)
