"""Which variables a `Group` is for."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._types import Config, Variable

_BIASES_AND_SCALES = re.compile(r"(.*_)?bias|gamma|beta|scale")


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    patterns: Sequence[str] = ()
    members: Sequence[Any] = ()  # layers and variables
    functions: Sequence[Callable[[Variable], object]] = ()
    is_for_biases: bool = False
    # A config cannot hold members and functions, so it stores the paths that they selected.
    paths: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, select: Any) -> "Selector":
        if isinstance(select, Selector):
            return select
        if isinstance(select, Mapping) and select.keys() == cls().config(()).keys():
            return cls(**select)
        parts = keras.tree.flatten(select) if isinstance(select, list | tuple) else [select]
        members = [x for x in parts if isinstance(x, keras.Layer | keras.Variable)]
        others = [x for x in parts if not isinstance(x, keras.Layer | keras.Variable)]
        patterns = [_checks.pattern(name, x) for x in others if isinstance(x, str)]
        functions = [x for x in others if callable(x) and not isinstance(x, type)]
        if not parts or len(patterns) + len(functions) < len(others):
            raise ValueError(
                f"`{name}` must be a pattern, a layer, a variable, a function of a variable, or a "
                f"list of those. Received: {select!r}."
            )
        return cls(patterns, members, functions)

    def __repr__(self) -> str:
        parts = [*map(repr, (*self.patterns, *self.paths))]
        parts += (f"<{getattr(x, 'path', None) or x.name}>" for x in self.members)
        parts += (getattr(function, "__name__", "<function>") for function in self.functions)
        parts += ["<biases and scales>"] * self.is_for_biases
        return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"

    def _owned(self) -> list[Variable]:
        """The members' variables. Read late, since a layer may be built after its group is made."""
        return [v for x in self.members for v in (x.weights if isinstance(x, keras.Layer) else [x])]

    def picks(self, variables: Sequence[Variable]) -> list[bool]:
        owned, paths = set(map(id, self._owned())), set(self.paths)

        def is_picked(variable: Variable) -> bool:
            # Loading a model can put a prefix before a path.
            parts = variable.path.split("/")
            return (
                id(variable) in owned
                or any("/".join(parts[i:]) in paths for i in range(len(parts)))
                or any(re.search(pattern, variable.path) for pattern in self.patterns)
                or (self.is_for_biases and bool(_BIASES_AND_SCALES.fullmatch(variable.name)))
                or any(function(variable) for function in self.functions)
            )

        return [is_picked(variable) for variable in variables]

    def config(self, variables: Sequence[Variable]) -> Config:
        """`variables` are those that its functions can be asked about."""
        picked = [v for v in variables if any(function(v) for function in self.functions)]
        paths = dict.fromkeys([*self.paths, *(v.path for v in (*self._owned(), *picked))])
        return {
            "patterns": [*self.patterns],
            "paths": [*paths],
            "is_for_biases": self.is_for_biases,
        }

    def needs_variables(self) -> bool:
        """Whether its config is complete only once the optimizer is built."""
        return bool(self.functions) or not all(getattr(x, "built", True) for x in self.members)
