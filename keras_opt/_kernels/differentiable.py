"""Gives a fused path the derivative of keras.ops, so that JAX can differentiate through a step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._backend.common import as_function, assign_all
from keras_opt._backend.protocols import Output
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels import reference
from keras_opt._kernels.actions import Action
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import Gradient, Passes, StepInputs, Update
from keras_opt._types import Tensor


@dataclasses.dataclass(frozen=True)
class DifferentiablePasses:
    fused: Passes

    def prepare(self, updates: Sequence[Update]) -> None:
        self.fused.prepare(updates)

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        return self._run(lambda passes, own: passes.measure(parameters, own, dtype), gradients)

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        return self._read(lambda passes, own: passes.sums(update, own), update, inputs)

    def tabulate(self, update: Update, inputs: StepInputs, matrix: tuple[int, ...]) -> Tensor:
        return self._read(lambda passes, own: passes.tabulate(update, own, matrix), update, inputs)

    def _read(
        self, run_pass: Callable[[Any, StepInputs], Tensor], update: Update, inputs: StepInputs
    ) -> Tensor:
        state = [v for parameter in update.parameters for v in update.state_of(parameter)]

        def work(passes: Passes, own: StepInputs, values: list[Tensor]) -> Tensor:
            with _keras.nested_stateless_scope():
                assign_all(state, values)
                return run_pass(passes, own)

        return self._run(work, inputs, [tensors.read(variable) for variable in state])

    def update(self, update: Update, inputs: StepInputs) -> None:
        state = [v for parameter in update.parameters for v in update.state_of(parameter)]
        values = [tensors.read(variable) for variable in state]

        def updated(passes: Passes, own: StepInputs, values: list[Tensor]) -> list[Tensor]:
            return as_function(state, passes.update)(values, update, own)

        if any(map(tensors.is_traced, _tensors_in([inputs, values]))):
            assign_all(state, self._run(updated, inputs, values))
        else:
            self.fused.update(update, inputs)

    def _run(self, work: Callable[..., Output], *arguments: object) -> Output:
        # JAX may call the derivative rule long after this trace has ended, so the functions must
        # not close over any tensor. All tensors are passed as operands instead.
        template = _mapped(arguments, lambda tensor: _HOLE)

        def on(passes: Passes, operands: list[Tensor]) -> Output:
            remaining = iter(operands)
            return work(passes, *_mapped(template, lambda hole: next(remaining)))

        fused, exact = functools.partial(on, self.fused), functools.partial(on, reference)
        return tensors.with_derivative_of(exact, fused, _tensors_in(arguments))


_HOLE = object()  # marks the position of a tensor in a template


def _mapped(item: object, function: Callable[[Any], Any]) -> Any:
    """`item`, with `function` applied to each tensor or hole in it."""
    if isinstance(item, Rows):
        return item.map(function)
    if isinstance(item, list | tuple):
        return [_mapped(each, function) for each in item]
    if isinstance(item, StepInputs | Action):
        fields = {name: _mapped(x, function) for name, x in vars(item).items()}
        return dataclasses.replace(item, **fields)
    return function(item) if item is _HOLE or keras.ops.is_tensor(item) else item


def _tensors_in(item: object) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(item, found.append)
    return found
