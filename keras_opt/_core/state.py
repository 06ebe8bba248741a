"""One level's own state: named variables, and their place in a saved file."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._keras import Variable

FORMAT_VERSION = 1

# Entries of a file that are not variables.
_VERSION, _KIND, _IS_BUILT = "format_version", "kind", "is_built"
_HEADER = (_VERSION, _KIND, _IS_BUILT)
# What a built wrapper holds. A stock optimizer would only warn of state that is not its own.
_INNER = "inner"
PARKED = "parked_"

# A schedule has no variable, and may have taken the place of a number or given way to one.
_OPTIONAL = "learning_rate"


def check_version(version: Any, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {what} has format version {version}, from a newer keras_opt than this one, "
            f"which reads versions up to {FORMAT_VERSION}. Upgrade keras_opt."
        )


class Store:
    def __init__(self, optimizer: _keras.Optimizer) -> None:
        self._optimizer = optimizer
        self.variables: dict[str, Variable] = {"iterations": _keras.call_counter(optimizer)}
        self._initial_values: dict[str, float] = {}
        self._owners: dict[str, str] = {}
        # What was loaded before there were variables to hold it.
        self.pending: dict[str, np.ndarray] | None = None

    def add(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        initial_value: float = 0,
        near: Variable | None = None,
        layout: Any = None,
    ) -> Variable:
        initializer = keras.initializers.Constant(initial_value) if initial_value else "zeros"
        # Without a layout of its own, it would be matched against the user's by name.
        layout = layout or _replicated(len(shape))
        with tensors.creating_state(near):
            variable = self._optimizer.add_variable(
                shape, initializer, dtype, "only_first_replica", layout, name
            )
        self.variables[name], self._initial_values[name] = variable, initial_value
        return variable

    def add_like(
        self, like: Variable, name: str, dtype: str, per: str = "element", initial_value: float = 0
    ) -> Variable:
        """State for each element or row of `like`, split over devices as that is."""
        shape, layout = tuple(like.shape), _keras.layout_of(like)
        if per == "row":
            shape, layout = shape[:1] or (1,), tensors.layout_of_rows(layout) if shape else None
        self._owners[name] = like.path
        return self.add(name, shape, dtype, initial_value, like, layout)

    def belongs_to_a_variable(self, name: str) -> bool:
        return name in self._owners

    def forget(self, name: str) -> None:
        self.variables.pop(name, None)

    def save(self, file: Any, parked: Mapping[str, Any]) -> None:
        if self.pending:
            entries = {name: value for name, value in self.pending.items() if name != _OPTIONAL}
            if _OPTIONAL in self.variables:
                entries[_OPTIONAL] = self.variables[_OPTIONAL]
        else:
            entries = {
                _VERSION: np.array(FORMAT_VERSION),
                _KIND: _as_bytes(self._kind()),
                _IS_BUILT: np.array(int(self._optimizer.built)),
                **self.variables,
                **parked,
            }
            if inner := self._inner():
                entries[_INNER] = _as_bytes(inner)
        for name, value in entries.items():
            file[name] = value

    def _kind(self) -> str:
        return self._optimizer._kind

    def _inner(self) -> str:
        """Names the optimizers directly inside, once they are built."""
        return ", ".join(
            getattr(inner, "_kind", None)
            or f"{type(inner).__name__}({len(inner.variables)} variables)"
            for inner in (self._optimizer._inner() if self._optimizer.built else ())
        )

    def load(self, file: Any) -> dict[str, np.ndarray]:
        """Changes nothing unless all of it fits. Returns the parked weights, if there are any."""
        names = set(file.keys())
        if not names:
            if self._optimizer.built:
                warnings.warn(
                    f"The file holds no state for the optimizer '{self._optimizer.name}', which "
                    "keeps the state it has. Compile with a new optimizer for a fresh start.",
                    stacklevel=2,
                )
            return {}
        self._check_header(file, names)
        was_built = bool(file[_IS_BUILT])
        if was_built and not self._optimizer.built:
            # Scalars now, so that `iterations` and the like read true; the rest when it is built.
            self._assign(file, names & set(self.variables))
            self.pending = {name: np.array(file[name]) for name in names}
            return {}
        if _INNER in names and (inner := bytes(file[_INNER]).decode()) != self._inner():
            raise self._misfit(f"it holds {self._inner()}, and the file's held {inner}")
        saved = {name for name in names - {*_HEADER, _INNER} if not name.startswith(PARKED)}
        missing = set(self.variables) - saved - {_OPTIONAL}
        unused = saved - set(self.variables) - {_OPTIONAL}
        if unused or (missing and was_built):
            problem = (
                f"lacks {self._describe(missing)}"
                if missing
                else f"has extra {self._describe(unused)}"
            )
            raise self._misfit(f"the file {problem}")
        self._assign(file, saved & set(self.variables))
        for name in missing:  # it was saved before its first step
            variable = self.variables[name]
            tensors.assign(variable, np.full(variable.shape, self._initial_values[name]))
        self.pending = None
        return {name: file[name] for name in names if name.startswith(PARKED)}

    def load_pending(self) -> dict[str, np.ndarray]:
        """State that does not fit stays pending, so that a second attempt is refused too."""
        pending = self.pending
        if pending is None:
            return {}
        with tensors.creating_state(None):
            # The scalars were assigned on loading, and the user may have set the rate since.
            return self.load({name: pending[name] for name in pending if name != _OPTIONAL})

    def _check_header(self, file: Any, names: set[str]) -> None:
        if not names.issuperset(_HEADER):
            raise self._misfit("the file's was not written by keras_opt")
        check_version(int(file[_VERSION]), "file")
        kind = bytes(file[_KIND]).decode()
        if kind != self._kind():
            raise self._misfit(f"the file's is that of a {kind}")

    def _assign(self, file: Any, names: set[str]) -> None:
        values = {name: file[name] for name in sorted(names)}
        for name, value in values.items():
            variable = self.variables[name]
            if value.shape != tuple(variable.shape):
                shapes = f"{value.shape} in the file and {tuple(variable.shape)} here"
                raise self._misfit(f"{self._describe({name})} has shape {shapes}")
            if (value.dtype.name == "int8") != (variable.dtype == "int8"):
                raise self._misfit(f"{self._describe({name})} is {value.dtype.name} in the file")
        for name, value in values.items():
            tensors.assign(self.variables[name], value)

    def _describe(self, names: set[str]) -> str:
        first = min(names)
        owner = f" (of '{self._owners[first]}')" if first in self._owners else ""
        return f"'{first}'{owner}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(
            f"The saved optimizer state does not fit this {self._kind()}: {problem}. Use the same "
            "optimizer, arguments and trainable variables as when it was saved. To load the "
            "weights alone, call `load_weights` before `compile`, or `load_model` with "
            "`compile=False`."
        )


def _as_bytes(text: str) -> np.ndarray:
    """Keras's files hold only numbers."""
    return np.frombuffer(text.encode(), "uint8")


def _replicated(rank: int) -> Any:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    return keras.distribution.TensorLayout([None] * rank, distribution.device_mesh)
