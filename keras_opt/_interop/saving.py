"""Exports a rule's state as the `state_dict` of the equivalent torch optimizer."""

import warnings
from collections.abc import Sequence
from typing import Any

from keras_opt._interop.counterparts import (
    Counterpart,
    counterpart_of,
    flipped,
    key_in_torch,
    rule_for,
)
from keras_opt._optimizer.nesting import Nesting
from keras_opt._optimizer.settings import Settings, settings_of
from keras_opt._state import slot_values
from keras_opt._types import KerasOptimizer, Variable


def to_torch_state(
    optimizer: KerasOptimizer, variables: Sequence[Variable], transpose: str | None = None
) -> dict[str, Any]:
    """Returns a `state_dict` from which the equivalent torch optimizer can resume.

    It supports the same rules as `load_torch_state`, and needs torch installed whatever the backend
    is. A wrapper's state is not exported.

    The `param_groups` hold the current learning rate and hyperparameters. Consecutive `variables`
    with the same settings form one group, and you must create the torch optimizer with the same
    groups. For `FusedMuon`, call it twice: with the matrices, for torch's `Muon`, and with the
    other variables, for torch's `AdamW`.

    >>> w, optimizer = keras.Variable([1.0]), ko.FusedAdam(beta_1=0.5)
    >>> optimizer.apply([np.array([4.0])], [w])
    >>> ko.interop.to_torch_state(optimizer, [w])["state"][0]["exp_avg"].tolist()
    [2.0]

    Args:
        optimizer: One of those rules, or a wrapper around one. It must be built.
        variables: One variable for each torch parameter, in torch's order. A frozen variable gets
            no state.
        transpose: A regular expression for the paths of the matrices that torch stores transposed.
    """
    from keras_opt._backend.torch import state_dicts  # imported late: torch is optional

    variables = list(variables)
    rule = rule_for(optimizer, variables)
    Nesting(rule.optimizer).plan()
    pairs = zip(rule.parameters, settings_of(rule), strict=True)
    known = {id(parameter.variable): (parameter, settings) for parameter, settings in pairs}
    state: dict[int, dict[str, Any]] = {}
    groups: list[dict[str, Any]] = []
    last: tuple[Counterpart, dict[str, Any]] | None = None
    frozen: list[int] = []
    for i, (variable, flips) in enumerate(
        zip(variables, flipped(variables, transpose), strict=True)
    ):
        if not variable.trainable and id(variable) not in known:
            (groups[-1]["params"] if groups else frozen).append(i)
            continue
        if id(variable) not in known:
            raise ValueError(f"The {rule.kind} does not train '{variable.path}'. Leave it out.")
        parameter, settings = known[id(variable)]
        slots = slot_values.read(rule, parameter)
        steps, counterpart = slots.pop("steps"), counterpart_of(rule, slots)
        if last and last[0] is not counterpart:
            raise ValueError(
                f"In torch, '{variable.path}' belongs to {counterpart.optimizer} and those before "
                f"it to {last[0].optimizer}. Call `to_torch_state` once for each of the two."
            )
        own = counterpart, _arguments(counterpart, settings)
        if own != last:
            groups.append(state_dicts.param_group(counterpart.optimizer, own[1]))
            groups[-1]["params"], last, frozen = frozen, own, []
        groups[-1]["params"].append(i)
        # torch's Adagrad creates its state in the constructor only, so it needs an entry at step 0.
        if (steps or counterpart.optimizer == "Adagrad") and slots:
            state[i] = {
                key_in_torch(counterpart, name, flips): state_dicts.as_tensor(x.T if flips else x)
                for name, x in slots.items()
                if name in counterpart.slots
            }
            if counterpart.counts_steps:
                is_plain = counterpart.optimizer == "SparseAdam"
                state[i]["step"] = steps if is_plain else state_dicts.as_tensor(steps)
    return {"state": state, "param_groups": groups}


def _arguments(counterpart: Counterpart, settings: Settings) -> dict[str, Any]:
    own = settings.values
    for name, assumed in counterpart.assumed.items():
        if own[name] != assumed:
            warnings.warn(
                f"torch's {counterpart.optimizer} has nothing like `{name}={own[name]}`, so its "
                "steps will differ from this optimizer's.",
                stacklevel=3,
            )
    rate = settings.rate * settings.rate_scale
    arguments: dict[str, Any] = {
        "lr": rate * (own["adam_lr_ratio"] if counterpart.optimizer == "AdamW" else 1)
    }
    if counterpart.has_decay:
        arguments["weight_decay"] = own["weight_decay"]
    for theirs, ours in counterpart.arguments.items():
        arguments[theirs] = own[ours] if isinstance(ours, str) else tuple(own[x] for x in ours)
    # Torch's first `eps` bounds a square root, while `epsilon_1` is added to the square.
    if counterpart.optimizer == "Adafactor":
        arguments["eps"] = own["epsilon_1"] ** 0.5, own["epsilon_2"]
    return arguments
