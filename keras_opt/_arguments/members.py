"""Which variables a `Group` is for."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._types import Config, Variable

USUAL_NAMES = ("bias", "gamma", "beta", "scale")  # of the variables that take no weight decay


def endings(path: str) -> Iterator[str]:
    """`path`, and what is left of it after each "/". Loading a model can put a prefix before it."""
    parts = path.split("/")
    return ("/".join(parts[i:]) for i in range(len(parts)))


class Index:
    """Finds variables without a search of all of them, so that many groups take linear time."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables, self.paths = variables, [variable.path for variable in variables]
        self.by_id = {id(variable): i for i, variable in enumerate(variables)}
        self.by_ending: dict[str, list[int]] = collections.defaultdict(list)
        for i, path in enumerate(self.paths):
            for ending in endings(path):
                self.by_ending[ending].append(i)

    def matching(self, pattern: str) -> list[int]:
        return [i for i, found in enumerate(map(re.compile(pattern).search, self.paths)) if found]


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    patterns: Sequence[str] = ()
    # A config cannot hold `objects` and `functions`, so it stores the paths that they selected.
    paths: Sequence[str] = ()
    is_for_biases: bool = False
    is_for_vectors: bool = False
    is_exclusive: bool = False  # whether later groups leave them alone, as after an old file's dict
    objects: Sequence[keras.Layer | Variable] = ()
    functions: Sequence[Callable[[Variable], object]] = ()

    @classmethod
    def of(cls, select: Any) -> "Members":
        if isinstance(select, Members):
            return select
        parts = keras.tree.flatten(select) if isinstance(select, list | tuple) else [select]
        objects = [x for x in parts if isinstance(x, keras.Layer | keras.Variable)]
        others = [x for x in parts if not isinstance(x, keras.Layer | keras.Variable)]
        patterns = [_checks.pattern("select", x) for x in others if isinstance(x, str)]
        functions = [x for x in others if callable(x) and not isinstance(x, type)]
        if not parts or len(patterns) + len(functions) < len(others):
            raise ValueError(
                "`select` must be a pattern, a layer, a variable, a function of a variable, or a "
                f"list of those. Received: {select!r}."
            )
        return cls(patterns, objects=objects, functions=functions)

    def __repr__(self) -> str:
        parts = [*map(repr, (*self.patterns, *self.paths))]
        parts += (f"<{x.path or x.name}>" for x in self.objects)
        parts += (getattr(function, "__name__", "<function>") for function in self.functions)
        parts += ["<biases and scales>"] * self.is_for_biases
        return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"

    def _owned(self) -> list[Variable]:
        """The variables of `objects`. Read late, since a layer may be built after its group."""
        return [v for x in self.objects for v in getattr(x, "weights", [x])]

    def among(self, index: Index) -> set[int]:
        found = {index.by_id[id(v)] for v in self._owned() if id(v) in index.by_id}
        found.update(i for path in self.paths for i in index.by_ending.get(path, ()))
        found.update(i for pattern in self.patterns for i in index.matching(pattern))
        built_in = [_is_bias_or_scale] * self.is_for_biases + [_is_vector] * self.is_for_vectors
        for selects in (*self.functions, *built_in):
            found.update(i for i, variable in enumerate(index.variables) if selects(variable))
        return found

    def config(self, variables: Sequence[Variable]) -> Config:
        """`variables` are those that its functions can be asked about."""
        picked = [v for function in self.functions for v in variables if function(v)]
        paths = dict.fromkeys([*self.paths, *(v.path for v in (*self._owned(), *picked))])
        own = {"patterns": [*self.patterns], "paths": [*paths], "is_for_biases": self.is_for_biases}
        return own | {name: True for name in ("is_for_vectors", "is_exclusive") if vars(self)[name]}

    def expects_variables(self) -> bool:
        """Whether selecting nothing is a mistake. It is none for frozen layers."""
        return bool(self.functions) or any(variable.trainable for variable in self._owned())

    def needs_variables(self) -> bool:
        """Whether its config is complete only once the optimizer is built."""
        return bool(self.functions) or not all(getattr(x, "built", True) for x in self.objects)


def _is_bias_or_scale(variable: Variable) -> bool:
    return variable.name in USUAL_NAMES or variable.name.endswith("_bias")


def _is_vector(variable: Variable) -> bool:
    return len(variable.shape) <= 1
