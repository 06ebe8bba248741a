"""Checks the lists of variables and gradients that a caller hands to an optimizer."""

import operator
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import keras

from keras_opt._backend import tensors
from keras_opt._kernels.formats import FLOATS
from keras_opt._step.plan import Plan
from keras_opt._types import Variable


def as_trainable(
    given: Iterable[object], foreign: dict[int, tuple[object, Variable]]
) -> list[Variable]:
    """`given` as Keras variables. Wrappers made for native variables are cached in `foreign`."""
    variables = [_as_keras_variable(variable, foreign) for variable in given]
    seen: set[int] = set()
    for variable in variables:
        if variable.dtype not in FLOATS:
            raise ValueError(
                f"The variable '{variable.path}' is {variable.dtype}, but only {', '.join(FLOATS)} "
                "can be trained. Make it with `trainable=False`."
            )
        if id(variable) in seen:
            raise _listed_twice(variable)
        seen.add(id(variable))
    return variables


def _as_keras_variable(variable: Any, foreign: dict[int, tuple[object, Variable]]) -> Variable:
    if isinstance(variable, keras.Variable):
        return variable
    if id(variable) not in foreign:
        with tensors.creating_state(None):
            wrapped = tensors.as_variable(variable)
        if wrapped is None:
            raise ValueError(
                "Expected Keras variables, such as `model.trainable_variables`. "
                f"Received: an object of type {type(variable).__name__}."
            )
        foreign[id(variable)] = (variable, wrapped)
    return foreign[id(variable)][1]


def _listed_twice(variable: Variable) -> ValueError:
    return ValueError(
        f"The variable '{variable.path}' is listed twice. Pass it once, with the sum of its "
        "gradients."
    )


def check_count(gradients: Sized, variables: Sized) -> None:
    if len(gradients) != len(variables):
        raise ValueError(
            f"Received {len(gradients)} gradients for {len(variables)} variables. Pass one for "
            "each variable, with None for a variable that has no gradient."
        )


def check_values(name: str, values: Sized, variables: Sized) -> None:
    if len(values) != len(variables):
        raise ValueError(
            f"`{name}` must hold one value for each of the {len(variables)} variables that the "
            f"optimizer was built with. Received: {len(values)} values."
        )


def is_reordered(variables: Sequence[Variable], built: Sequence[Variable]) -> bool:
    given, known = list(map(id, variables)), list(map(id, built))
    return given != known and sorted(given) == sorted(known)


def in_plan_order(plan: Plan, grads: list[Any], variables: Sequence[object] | None) -> list[Any]:
    """One gradient for each variable of `plan`, with None for those that were left out."""
    if variables is None:
        check_count(grads, plan.variables)
        return grads
    if len(variables) == len(plan.variables) and all(map(operator.is_, variables, plan.variables)):
        return grads
    positions = [plan.positions.get(id(variable), -1) for variable in variables]
    ordered: dict[int, Any] = {}
    for position, gradient, variable in zip(positions, grads, variables, strict=True):
        if position < 0:
            name = getattr(variable, "path", None) or type(variable).__name__
            raise ValueError(
                f"Unknown variable: '{name}'. An optimizer updates only the variables that it was "
                "built with. Make a new one, and keep the state with `keras_opt.carry_state`."
            )
        if position in ordered:
            raise _listed_twice(plan.variables[position])
        ordered[position] = gradient
    return [ordered.get(position) for position in range(len(plan.variables))]
