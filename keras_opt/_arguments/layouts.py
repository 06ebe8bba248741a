"""What a variable is to a matrix rule: its role, and which axes are inputs and outputs."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from keras_opt._step import tables
from keras_opt._types import Variable

MATRIX, HEAD, TABLE, ADAPTER, VECTOR, UNKNOWN = ROLES = (
    "matrix",
    "head",
    "table",
    "adapter",  # one of LoRA's two factors
    "vector",  # element by element, as a bias or a scale is, whatever its rank
    "unknown",
)
_BY_OWN_NAME = (
    (ADAPTER, re.compile(r"^lora_")),
    (TABLE, re.compile(r"embedding|(^|_)table$", re.IGNORECASE)),
    (VECTOR, re.compile(r"(^|_)(bias|gamma|beta|scale|alpha)$")),
)


class Layout(NamedTuple):
    """Axes that are neither inputs nor outputs count separate matrices, such as experts."""

    role: str = UNKNOWN
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    pieces: int = 1  # matrices side by side along the outputs, such as an LSTM's four gates
    is_excluded: bool = False  # by a pattern in the rule's arguments

    @classmethod
    def split_at(cls, axis: int, rank: int, role: str = MATRIX, pieces: int = 1) -> Self:
        """The axes before `axis` are the inputs, and the others the outputs."""
        return cls(role, tuple(range(axis)), tuple(range(axis, rank)), pieces)

    @classmethod
    def of_bare(cls, variable: Variable) -> Self:
        """For a variable that no layer explains. Its layer's name says nothing of it."""
        named = (role for role, name in _BY_OWN_NAME if name.search(variable.name))
        role = TABLE if tables.is_table(variable) else next(named, MATRIX)
        return cls.of_rank(len(variable.shape), role)

    @classmethod
    def of_rank(cls, rank: int, role: str = MATRIX) -> Self:
        if rank < 2 or role == VECTOR:
            return cls(VECTOR)
        return cls.split_at(1, 2, role) if rank == 2 else cls(UNKNOWN if role == MATRIX else role)

    @classmethod
    def from_saved(cls, saved: Sequence[Any], shape: Sequence[int]) -> Self:
        role, inputs, outputs, pieces, is_excluded = saved
        axes = [*inputs, *outputs]
        is_sound = role in ROLES and all(type(x) is int for x in (*axes, pieces)) and pieces > 0
        if not (is_sound and len(set(axes) & set(range(len(shape)))) == len(axes)):
            raise ValueError(f"The file is damaged: {saved!r:.100} is no layout of {shape}.")
        if math.prod(shape[i] for i in outputs) % pieces:
            raise ValueError(f"The file is damaged: {shape} has no {pieces} equal pieces.")
        return cls(role, tuple(inputs), tuple(outputs), pieces, bool(is_excluded))
