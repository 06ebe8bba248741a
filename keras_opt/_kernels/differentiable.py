"""Gives a fused path the derivative of keras.ops, so that JAX can differentiate through a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels import reference
from keras_opt._kernels.actions import Action
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import Gradient, Passes, StepInputs, Update
from keras_opt._types import Tensor, Variable


@dataclasses.dataclass(frozen=True)
class DifferentiablePasses:
    fused: Passes

    def prepare(self, updates: Sequence[Update]) -> None:
        self.fused.prepare(updates)

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        return self._run(lambda passes, given: passes.measure(parameters, given, dtype), gradients)

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        state = [v for parameter in update.parameters for v in update.state_of(parameter)]

        def summed(passes: Passes, given: tuple[StepInputs, list[Tensor]]) -> Tensor:
            with _holding(state, given[1]):
                return passes.sums(update, given[0])

        return self._run(summed, [inputs, [tensors.read(variable) for variable in state]])

    def update(self, update: Update, inputs: StepInputs) -> None:
        state = [v for parameter in update.parameters for v in update.state_of(parameter)]
        values = [tensors.read(variable) for variable in state]

        def updated(passes: Passes, given: tuple[StepInputs, list[Tensor]]) -> list[Tensor]:
            with _holding(state, given[1]):
                passes.update(update, given[0])
                return [variable.value for variable in state]

        if not any(map(tensors.is_traced, _tensors_in([inputs, values]))):
            self.fused.update(update, inputs)
            return
        for variable, result in zip(state, self._run(updated, [inputs, values]), strict=True):
            variable.assign(result)

    def _run(self, work: Callable[[Passes, Any], Any], arguments: Any) -> Any:
        # JAX may call the derivative rule long after this trace has ended, so the functions must
        # not close over any tensor. All tensors are passed as operands instead.
        template = _mapped(arguments, lambda tensor: _HOLE)

        def on(passes: Passes, operands: list[Tensor]) -> Any:
            remaining = iter(operands)
            return work(passes, _mapped(template, lambda hole: next(remaining)))

        fused, exact = functools.partial(on, self.fused), functools.partial(on, reference)
        return tensors.with_derivative_of(exact, fused, _tensors_in(arguments))


@contextlib.contextmanager
def _holding(variables: Sequence[Variable], values: Sequence[Tensor]) -> Iterator[None]:
    with _keras.nested_stateless_scope():
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        yield


_HOLE = object()  # marks the position of a tensor in a template


def _mapped(item: Any, function: Callable[[Any], Any]) -> Any:
    """`item`, with `function` applied to each tensor or hole in it."""
    if isinstance(item, Rows):
        return item.map(function)
    if isinstance(item, list | tuple):
        return [_mapped(each, function) for each in item]
    if isinstance(item, StepInputs | Action):
        fields = {name: _mapped(x, function) for name, x in vars(item).items()}
        return dataclasses.replace(item, **fields)
    return function(item) if item is _HOLE or keras.ops.is_tensor(item) else item


def _tensors_in(item: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(item, found.append)
    return found
