"""One optimizer's state as plain data, whether it comes from a file or from another optimizer."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_opt._state.averaging import Values
from keras_opt._state.relayout import layouts_of
from keras_opt._state.state import State
from keras_opt._types import Variable


class Owner(NamedTuple):
    """A variable of the model that a snapshot has state for."""

    key: Any  # what `restore` recognizes it by: a fingerprint, or the variable itself
    path: str
    entries: dict[str, str]  # the role of each entry, such as "m" -> its name, such as "m_3"
    position: int | None = None  # among the model's weights, if the model is known
    layout: Sequence[Any] | None = None  # under a matrix rule


@dataclasses.dataclass(frozen=True)
class Snapshot:
    values: Mapping[str, Any]  # by the entry's name: arrays, tensors or live variables
    # In the order of `State.owners`. With None, the names are those of the optimizer to restore.
    owners: Sequence[Owner] | None = None
    # The training weights while an average is swapped in, by the owner's position.
    backups: Mapping[int, Values] = dataclasses.field(default_factory=dict)
    # The numbered entries of each stock optimizer inside, by its id.
    stock: dict[int, dict[str, np.ndarray]] = dataclasses.field(default_factory=dict)

    # A stock optimizer's entries for its twin, until the twin is built and can read them.
    numbered: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    is_partial: bool = False  # whether it comes from an optimizer that keeps less than ours do
    adapters: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see adapters.py

    # What an optimizer must agree with, besides the names and shapes of the entries.
    kind: str = ""
    is_built: bool = True
    inner: str = ""
    period: int | None = None

    @classmethod
    def of(cls, state: State) -> Self:
        """It refers to the live variables, and copies nothing."""
        is_built = state.optimizer.built
        return cls(
            {name: entry.variable for name, entry in state.entries.items()},
            owners_of(state) if is_built and state.is_for_variables else None,
            state.average.backups if state.average else {},
            kind=state.kind,
            is_built=is_built,
            inner=describe_inner(state) if is_built else "",
            period=state.period,
        )

    def without(self, *names: str) -> Self:
        values = {name: x for name, x in self.values.items() if name not in names}
        return dataclasses.replace(self, values=values)


def owners_of(state: State) -> list[Owner]:
    names: dict[int, dict[str, str]] = collections.defaultdict(dict)
    for name, entry in state.entries.items():
        names[id(entry.owner)][entry.role] = name
    positions = {id(variable): i for i, variable in enumerate(weights_of_model(state))}
    layouts = layouts_of(state)
    return [
        Owner(v, v.path, names[id(v)], positions.get(id(v)), layouts.get(i))
        for i, v in enumerate(state.owners)
    ]


def weights_of_model(state: State) -> list[Variable]:
    return model.weights if (model := state.model()) else []


def describe_inner(state: State) -> str:
    """The kinds of the optimizers directly inside.

    A stock one is listed with its number of variables, because Keras only warns if that differs.
    Those for single tables are not listed: each checks its own state, and the tables may differ.
    """
    kinds = [
        x.kind if isinstance(x, State) else f"{type(x).__name__}({len(x.variables)} variables)"
        for x in state.inner.values()
    ]
    is_by_table = any(name.startswith("table_") for name in state.inner)
    return ", ".join(["a dict", kinds[-1]] if is_by_table else kinds)
