"""Loads the checkpoint of a torch optimizer into the equivalent rule."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from keras_opt._interop.counterparts import counterpart_of, flipped, key_in_torch, rule_for
from keras_opt._kernels.parameter import Parameter
from keras_opt._optimizer.nesting import Nesting
from keras_opt._optimizer.settings import slots_of
from keras_opt._saving.restore import Lacking, restore
from keras_opt._saving.snapshot import Snapshot
from keras_opt._state.slot_values import as_array, entries_for
from keras_opt._state.state import State
from keras_opt._trace.slots import Slot
from keras_opt._types import KerasOptimizer, Variable

_MAXIMA = "max_exp_avg_sq"


def load_torch_state(
    optimizer: KerasOptimizer,
    state_dict: Mapping[str, Any],
    variables: Sequence[Variable],
    transpose: str | None = None,
) -> None:
    """Resumes from a checkpoint of one of torch's optimizers, or of DeepSpeed's FusedAdam.

    It supports every rule that torch also has: `FusedAdam` (for Adam and AdamW), `RAdam`,
    `FusedSGD`, `FusedRMSprop`, `FusedAdagrad`, `FusedAdafactor`, `FusedMuon`, `LazyAdam` (for
    SparseAdam), `SparseAdagrad` and `SparseSGD`. For `FusedMuon`, call it twice: with the
    checkpoint of torch's `Muon`, and then with that of the `AdamW` that trained the other
    parameters.

    It loads the moments and step counts, including DeepSpeed's per-group counts, and sets
    `iterations` to the largest count. torch's SGD and Muon do not count steps, so assign
    `iterations` yourself if a schedule needs it. Hyperparameters and model weights are not loaded.
    If the checkpoint does not fit, it raises an error and changes nothing.

    >>> w, optimizer = keras.Variable([1.0]), ko.FusedAdam()
    >>> entry = {"step": 7, "exp_avg": np.ones(1), "exp_avg_sq": np.ones(1)}
    >>> state_dict = {"state": {0: entry}, "param_groups": [{"params": [0]}]}
    >>> ko.interop.load_torch_state(optimizer, state_dict, [w])
    >>> int(optimizer.iterations.numpy())
    7

    Args:
        optimizer: One of those rules, or a wrapper around one. It is built here if necessary.
        state_dict: What the torch optimizer's `state_dict()` returned.
        variables: One variable for each torch parameter, in the order of the checkpoint's groups.
            Frozen variables are skipped. You may instead list only the variables that the
            checkpoint has state for.
        transpose: A regular expression for the paths of the matrices that torch stores transposed,
            such as the weights of `Linear`. Pass "" if there are none. With None, a square matrix
            is refused, because its shape cannot show which way it is stored. For other
            shapes, such as a convolution's kernel, permute the moments yourself.
    """
    variables = list(variables)
    rule = rule_for(optimizer, variables)
    entries = _entries(state_dict, variables)
    variables, entries = _without_frozen(rule, variables, entries)
    rows = zip(
        variables, entries, _slots(rule, variables), flipped(variables, transpose), strict=True
    )
    states = [
        _state(rule, variable, *entry, slots, flips) for variable, entry, slots, flips in rows
    ]
    square = [v.path for v in variables if len(v.shape) == 2 and v.shape[0] == v.shape[1] > 1]
    if square and transpose is None:
        raise ValueError(
            f"'{square[0]}' is square, so its shape cannot show whether torch transposed it, "
            "as Linear does. Pass `transpose`: a pattern for such matrices, or '' for none."
        )
    if not optimizer.built:
        optimizer.build(variables)
    Nesting(optimizer).settle()
    values = entries_for(rule, zip(_parameters(rule, variables), states, strict=True))
    if any(t for _, t in entries) or not any(entry for entry, _ in entries):
        values["iterations"] = max(values["steps"], default=0) * (rule.period or 1)
        values["accumulated_calls"] = [0] * len(rule.parameters)
    restore([(rule, Snapshot(values))], lacking=Lacking.KEEP)
    rule.restart(rule.parameters)


def _slots(rule: State, variables: Sequence[Variable]) -> list[Mapping[str, Slot]]:
    """The slots that each variable has, or will have once the rule is built."""
    if not rule.optimizer.built:
        return slots_of(rule, variables)
    found = (parameter.all_slots for parameter in _parameters(rule, variables))
    return [{name: stored.slot for name, stored in each.items()} for each in found]


def _parameters(rule: State, variables: Sequence[Variable]) -> list[Parameter]:
    known = {id(parameter.variable): parameter for parameter in rule.parameters}
    for variable in variables:
        if id(variable) not in known:
            raise ValueError(
                f"Unknown variable: '{variable.path}' is not one that the {rule.kind} trains. "
                "Build the optimizer for all variables, and pass those of the checkpoint here."
            )
    return [known[id(variable)] for variable in variables]


def _entries(state_dict: Any, variables: Sequence[Variable]) -> list[tuple[Any, int]]:
    """Returns each parameter's state (None if it never had a gradient) and its step count."""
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
        # Early DeepSpeed kept one count per group. Later versions count only in its last tensor.
        shared = max([int(group.get("step", 0)), *steps])
        entries += [(e, (t or shared) if e else 0) for e, t in zip(found, steps, strict=True)]
    with_state = [(entry, t) for entry, t in entries if entry]
    if len(with_state) == len(variables):
        return with_state
    if len(entries) != len(variables):
        extra = variables[len(entries) :]
        first = f"; '{extra[0].path}' is the first without a parameter" if extra else ""
        raise ValueError(
            f"The checkpoint has {len(entries)} parameters for {len(variables)} variables{first}. "
            "Pass one variable for each. A ZeRO checkpoint must be unflattened first."
        )
    return entries


def _without_frozen(
    rule: State, variables: Sequence[Variable], entries: Sequence[tuple[Any, int]]
) -> tuple[list[Variable], list[tuple[Any, int]]]:
    known = {id(parameter.variable) for parameter in rule.parameters}
    is_kept = [variable.trainable or id(variable) in known for variable in variables]
    return list(compress(variables, is_kept)), list(compress(entries, is_kept))


def _state(
    rule: State, variable: Variable, entry: Any, t: int, slots: Mapping[str, Slot], flips: bool
) -> dict[str, Any]:
    counterpart, state = counterpart_of(rule, slots), {}
    for name, slot in slots.items():
        shape = slot.shape or tuple(variable.shape)
        if entry is None or name not in counterpart.slots:
            state[name] = np.full(shape, slot.start, "float32")
            continue
        key = key_in_torch(counterpart, name, flips)
        if key == _MAXIMA and entry.get(key) is None:
            key = counterpart.slots["v"]
        if entry.get(key) is None:
            raise ValueError(
                f"The checkpoint's entry for '{variable.path}' has no '{key}', so it did not come "
                f"from torch's {counterpart.optimizer} with this optimizer's arguments. It has "
                f"the keys {list(entry)}. Use the rule and arguments that match torch's optimizer."
            )
        state[name] = array = as_array(entry[key]).T if flips else as_array(entry[key])
        if array.shape != shape:
            raise ValueError(
                f"'{variable.path}' has shape {shape}, but the checkpoint's '{key}' has shape "
                f"{array.shape}{' once transposed' if flips else ''}. {_advice(shape, array.shape)}"
            )
    for name, key in counterpart.slots.items() if entry else ():
        if name not in slots and entry.get(key) is not None:
            fix = "`amsgrad=True`" if key == _MAXIMA else "the original's arguments"
            warnings.warn(
                f"The checkpoint holds '{key}', which this {rule.kind} does not use, so its steps "
                f"will differ from the original's. Create it with {fix}.",
                stacklevel=4,
            )
    return {**state, "steps": t if counterpart.counts_steps else int(entry is not None)}


def _advice(shape: tuple[int, ...], found: tuple[int, ...]) -> str:
    if sorted(shape) != sorted(found):
        return "Pass `variables` in torch's order."
    if len(shape) == 2:
        return "Change `transpose`."
    return "Permute the axes of its moments in the checkpoint first, as you did for the weights."
