"""Checkpoints of other frameworks."""

import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._base import groups
from keras_opt._base.optimizer import all_of_ours
from keras_opt._kernels import formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._rules.adam import FusedAdam
from keras_opt._types import KerasOptimizer, Tensor, Variable

__all__ = ["load_torch_state"]

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def load_torch_state(
    optimizer: KerasOptimizer,
    state_dict: Mapping[str, Any],
    variables: Sequence[Variable],
    transpose: str | None = None,
) -> None:
    """Resumes from a checkpoint of torch's Adam or AdamW, or of DeepSpeed's FusedAdam.

    It reads the moments and step counts, also where DeepSpeed kept one count per group, and sets
    `iterations` to the largest. Hyper-parameters and the model's weights are not read. A checkpoint
    that does not fit changes nothing.

    >>> w, optimizer = keras.Variable([1.0]), ko.FusedAdam()
    >>> entry = {"step": 7, "exp_avg": np.ones(1), "exp_avg_sq": np.ones(1)}
    >>> state_dict = {"state": {0: entry}, "param_groups": [{"params": [0]}]}
    >>> ko.interop.load_torch_state(optimizer, state_dict, [w])
    >>> int(optimizer.iterations.numpy())
    7

    Args:
        optimizer: A `FusedAdam`, or a nesting with one. It is built for `variables` if need be.
        state_dict: What the torch optimizer's `state_dict()` returned.
        variables: One for each parameter, in the order of the checkpoint's groups. Frozen ones are
            passed over. You may also leave out all those that the checkpoint has no state for.
        transpose: A pattern for the paths of matrices that torch stores the other way round, as it
            does those of `Linear`. Pass "" if there are none; with None, a square matrix gets a
            warning. Permute the moments of other shapes, such as a convolution's, yourself.
    """
    variables = list(variables)
    rule = _the_adam(optimizer)
    entries = _entries(state_dict, variables)
    variables, entries = _without_frozen(rule, variables, entries)
    is_flipped = _flipped(variables, transpose)
    moments = [
        _moments(entry, variable, flips)
        for (entry, _), variable, flips in zip(entries, variables, is_flipped, strict=True)
    ]
    if optimizer.built:
        _check_known(rule, variables)
    square = [v.path for v in variables if len(v.shape) == 2 and v.shape[0] == v.shape[1] > 1]
    if square and transpose is None:
        warnings.warn(
            f"'{square[0]}' is square, so its shape cannot show whether torch transposed it, "
            "as Linear does. Pass `transpose`: a pattern for such matrices, or '' for none.",
            stacklevel=2,
        )
    _warn_of_unused_maxima(rule, entries)
    if not optimizer.built:
        optimizer.build(variables)
        _check_known(rule, variables)

    parameters = {id(parameter.variable): parameter for parameter in rule._state.parameters}
    steps = tensors.fetch(rule._state["steps"])
    for variable, values, (_, t) in zip(variables, moments, entries, strict=True):
        steps[parameters[id(variable)].index] = t
        _set_slots(parameters[id(variable)], values, t)
    tensors.assign(rule._state["steps"], steps)
    rule._resume_at(max(steps, default=0))


def _set_slots(parameter: Parameter, arrays: Sequence[np.ndarray], t: int) -> None:
    for k, (slot, array) in enumerate(zip(parameter.slots, arrays, strict=False)):
        value = tensors.as_tensor(array.astype(parameter.wide_dtype))
        stored: Sequence[Tensor] = (value,)
        if slot.is_small:
            positions = formats.positions(parameter.shape, value)
            noise = formats.moment_noise(parameter.index, t, k, positions)
            stored = formats.encode_small_slot(slot, value, noise)
        for variable, values in zip(slot.variables, stored, strict=True):
            tensors.assign(variable, values)


def _the_adam(optimizer: KerasOptimizer) -> FusedAdam:
    found = [each for each in all_of_ours(optimizer) if isinstance(each, FusedAdam)]
    if len(found) != 1:
        raise ValueError(
            "`optimizer` must be a keras_opt.FusedAdam, or hold exactly one. "
            f"Received: a {type(optimizer).__name__} with {len(found)}."
        )
    return found[0]


def _check_known(rule: FusedAdam, variables: Sequence[Variable]) -> None:
    known = {id(parameter.variable) for parameter in rule._state.parameters}
    for variable in variables:
        if id(variable) not in known:
            raise ValueError(
                f"Unknown variable: '{variable.path}' is not one that the FusedAdam trains. "
                "Build the optimizer for all variables, and pass those of the checkpoint here."
            )


def _entries(state_dict: Any, variables: Sequence[Variable]) -> list[tuple[Any, int]]:
    """Each parameter's entry, or None if it never had a gradient, and its step count."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        received = list(state_dict)[:5] if isinstance(state_dict, Mapping) else type(state_dict)
        raise ValueError(
            "`state_dict` must have the keys 'state' and 'param_groups', as a torch optimizer's "
            f"`state_dict()` has. Received: {received}."
        )
    state, entries = state_dict["state"], []
    for group in state_dict["param_groups"]:
        # A checkpoint that went through JSON has strings for keys.
        found = [state.get(key, state.get(str(key))) or None for key in group["params"]]
        steps = [int(entry.get("step", 0)) if entry else 0 for entry in found]
        # DeepSpeed kept one count per group at first, and later only that of its last tensor.
        shared = max([int(group.get("step", 0)), *steps])
        entries += [(e, (t or shared) if e else 0) for e, t in zip(found, steps, strict=True)]
    with_state = [(entry, t) for entry, t in entries if entry]
    if len(with_state) == len(variables):
        return with_state
    if len(entries) != len(variables):
        extra = variables[len(entries) :]
        first = f"; '{extra[0].path}' is the first without one" if extra else ""
        raise ValueError(
            f"The checkpoint has {len(entries)} parameters for {len(variables)} variables{first}. "
            "Pass one variable for each. A ZeRO checkpoint must be unflattened first."
        )
    return entries


def _without_frozen(
    rule: FusedAdam, variables: Sequence[Variable], entries: Sequence[tuple[Any, int]]
) -> tuple[list[Variable], list[tuple[Any, int]]]:
    known = {id(parameter.variable) for parameter in rule._state.parameters}
    is_kept = [variable.trainable or id(variable) in known for variable in variables]
    rows = zip(variables, entries, is_kept, strict=True)
    if dropped := [variable.path for variable, (entry, _), kept in rows if entry and not kept]:
        warnings.warn(
            f"'{dropped[0]}' is frozen, so the checkpoint's state for it is dropped.", stacklevel=3
        )
    return list(compress(variables, is_kept)), list(compress(entries, is_kept))


def _warn_of_unused_maxima(rule: FusedAdam, entries: Sequence[tuple[Any, int]]) -> None:
    has_maxima = any(entry and entry.get(_MOMENTS[2]) is not None for entry, _ in entries)
    if has_maxima and not rule.amsgrad:
        warnings.warn(
            f"The checkpoint holds '{_MOMENTS[2]}', which this FusedAdam does not use, so its "
            "steps will differ from the original's. Make it with `amsgrad=True`.",
            stacklevel=3,
        )


def _flipped(variables: Sequence[Variable], transpose: str | None) -> list[bool]:
    if not transpose:
        return [False] * len(variables)
    pattern = _checks.pattern("transpose", transpose)
    matches = [len(v.shape) == 2 and bool(re.search(pattern, v.path)) for v in variables]
    if not any(matches):
        matrices = [v for v in variables if len(v.shape) == 2]
        if not matrices:
            raise ValueError(f"`transpose` is for matrices only. Received: {pattern!r}. Pass ''.")
        raise groups.no_match("transpose", pattern, matrices)
    return matches


def _moments(entry: Any, variable: Variable, flips: bool) -> list[np.ndarray]:
    shape = tuple(variable.shape)
    if entry is None:
        return [np.zeros(shape, "float32")] * len(_MOMENTS)
    if missing := [name for name in _MOMENTS[:2] if entry.get(name) is None]:
        raise ValueError(
            f"The checkpoint's entry for '{variable.path}' has no '{missing[0]}', so it is not "
            f"Adam's. Received: the keys {list(entry)}."
        )
    names = [name if entry.get(name) is not None else _MOMENTS[1] for name in _MOMENTS]
    arrays = [_as_array(entry[name]).T if flips else _as_array(entry[name]) for name in names]
    for name, array in zip(names, arrays, strict=True):
        if array.shape != shape:
            raise ValueError(
                f"'{variable.path}' has shape {shape}, but the checkpoint's '{name}' has shape "
                f"{array.shape}{' once transposed' if flips else ''}. {_advice(shape, array.shape)}"
            )
    return arrays


def _advice(shape: tuple[int, ...], found: tuple[int, ...]) -> str:
    if sorted(shape) != sorted(found):
        return "Pass `variables` in torch's order."
    if len(shape) == 2:
        return "Change `transpose`."
    return "Permute its moments' axes in the checkpoint first, as you did those of the weights."


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, on whatever backend we run
        value = value.detach().cpu()
        value = (value.float() if value.element_size() < 4 else value).numpy()
    return np.asarray(value)
