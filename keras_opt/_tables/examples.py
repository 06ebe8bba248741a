"""Examples as NumPy arrays, from which a dataset cuts its batches."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np


class Key(NamedTuple):
    argument: str  # "x", "y" or "sample_weight"
    name: object = None  # in a dict, or the position in a tuple

    def __str__(self) -> str:
        if self.argument == "x":
            return f"'{self.name}'"
        return f"`{self.argument}`" if self.name is None else f"`{self.argument}[{self.name!r}]`"


@dataclasses.dataclass(eq=False)
class Lists:
    """A feature's rows in its table: a list for each example, even where that has one id."""

    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.lengths, dtype="int64")

    def __getitem__(self, chosen: np.ndarray | slice) -> "Lists":
        lengths, ends = self.lengths[chosen], self.ends[chosen]
        at: np.ndarray | slice = slice(ends[0] - lengths[0], ends[-1])
        if not isinstance(chosen, slice):
            new_ends = lengths.cumsum()
            at = (ends - new_ends).repeat(lengths) + np.arange(new_ends[-1])
        return Lists(self.values[at], lengths, None if self.weights is None else self.weights[at])

    def only(self, is_kept: np.ndarray) -> "Lists":
        """`is_kept` has a flag for each value."""
        if is_kept.all():
            return self
        kept = np.append(0, np.cumsum(is_kept))[self.ends]
        weights = None if self.weights is None else self.weights[is_kept]
        return Lists(self.values[is_kept], np.diff(kept, prepend=0).astype("int32"), weights)

    def without_padding_at_ends(self) -> "Lists":
        seen = np.append(0, np.cumsum(self.values >= 0))
        return self.only(seen[:-1] < np.repeat(seen[self.ends], self.lengths))

    def last(self, count: int) -> "Lists":
        return self.only(np.arange(len(self.values)) >= np.repeat(self.ends - count, self.lengths))

    def padded(self, length: int) -> np.ndarray:
        matrix = np.full((len(self), length), -1, "int32")
        matrix[np.arange(length) < self.lengths[:, None]] = self.values
        return matrix

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        weights = [each.weights for each in parts if each.weights is not None]
        return cls(
            np.concatenate([each.values for each in parts]),
            np.concatenate([each.lengths for each in parts]),
            np.concatenate(weights) if weights else None,
        )


Examples: TypeAlias = Mapping[Key, np.ndarray | Lists]


def joined(parts: Sequence[Examples]) -> Examples:
    def column(own: list[Any]) -> np.ndarray | Lists:
        return Lists.joined(own) if isinstance(own[0], Lists) else np.concatenate(own)

    return (
        parts[0] if len(parts) == 1 else {key: column([x[key] for x in parts]) for key in parts[0]}
    )
