"""Tells listeners when `assign` is called on a variable from outside the package."""

import weakref
from collections.abc import Iterable
from typing import Protocol

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._types import Tensor, Variable


class Listener(Protocol):
    def needs_old_value(self, variable: Variable) -> bool: ...

    def note_assigned(self, variable: Variable, old: Tensor | None) -> None: ...

    def forget(self, variable: Variable) -> None: ...


class _OwnWrites:
    """A context in which no listener is told."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


own_writes = _OwnWrites()


class _Assign:
    """Stands in for the method of one variable, so that no other variable pays for it."""

    def __init__(self, variable: Variable) -> None:
        self._variable = weakref.ref(variable)
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()

    def __reduce__(self) -> tuple[type, tuple[Variable | None]]:
        return _Assign, (self._variable(),)

    def __call__(self, value: object) -> Tensor:
        variable = self._variable()
        assert variable is not None
        # A variable is empty while JAX's trainer holds its value, which it then writes back.
        stored = None if own_writes.depth or _keras.stateless_scope() else _keras.storage(variable)
        if stored is None or tensors.is_traced(stored):
            return type(variable).assign(variable, value)
        listeners = list(self.listeners)
        is_needed = any(listener.needs_old_value(variable) for listener in listeners)
        old = tensors.copy(tensors.read(variable)) if is_needed else None
        new = type(variable).assign(variable, value)
        for listener in listeners:
            listener.note_assigned(variable, old)
        return new


def add_listener(variable: Variable, listener: Listener) -> None:
    if not isinstance(vars(variable).get("assign"), _Assign):
        vars(variable)["assign"] = _Assign(variable)
    vars(variable)["assign"].listeners.add(listener)


def _listeners(variable: Variable) -> Iterable[Listener]:
    return list(getattr(vars(variable).get("assign"), "listeners", ()))


def note_replaced(variable: Variable) -> None:
    """For a write of all its values that does not go through `assign`."""
    for listener in _listeners(variable):
        listener.note_assigned(variable, None)


def note_undone(variable: Variable) -> None:
    for listener in _listeners(variable):
        listener.forget(variable)
