"""Each rule's counterpart in `torch.optim`: the names of its state and of its arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_opt import _checks
from keras_opt._arguments import groups
from keras_opt._optimizer.nesting import Nesting
from keras_opt._state.state import State
from keras_opt._types import KerasOptimizer, Variable


class Counterpart(NamedTuple):
    optimizer: str
    slots: Mapping[str, str]  # our slot name -> torch's state key
    # torch's argument -> our argument, or several of ours that torch takes as one tuple.
    arguments: Mapping[str, str | tuple[str, ...]] = {}
    # Our arguments that torch lacks, with the value that matches torch's behaviour.
    assumed: Mapping[str, Any] = {}
    counts_steps: bool = True
    has_decay: bool = True


_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_BETAS: Mapping[str, Any] = {"betas": ("beta_1", "beta_2"), "eps": "epsilon"}
_COUPLED = {"decoupled_weight_decay": False}
_ADAGRAD = {
    "lr_decay": "learning_rate_decay",
    "initial_accumulator_value": "initial_accumulator_value",
    "eps": "epsilon",
}
_ADAM_SLOTS = {**_MOMENTS, "vmax": "max_exp_avg_sq"}
_OF_KERAS_ADAM = Counterpart(
    "AdamW", _ADAM_SLOTS, {**_BETAS, "amsgrad": "amsgrad"}, {"cautious": False}
)
_COUNTERPARTS = {
    "Adam": _OF_KERAS_ADAM,
    "AdamW": _OF_KERAS_ADAM,
    "FusedAdam": Counterpart(
        "Adam",
        _ADAM_SLOTS,
        {**_BETAS, "amsgrad": "amsgrad", "decoupled_weight_decay": "adam_w_mode"},
        {"bias_correction": True, "cautious": False},
    ),
    "RAdam": Counterpart(
        "RAdam", _MOMENTS, {**_BETAS, "decoupled_weight_decay": "decoupled_weight_decay"}
    ),
    "FusedSGD": Counterpart(
        "SGD",
        {"b": "momentum_buffer"},
        {"momentum": "momentum", "dampening": "dampening", "nesterov": "nesterov"},
        _COUPLED,
        counts_steps=False,
    ),
    "FusedRMSprop": Counterpart(
        "RMSprop",
        {"v": "square_avg", "a": "grad_avg", "b": "momentum_buffer"},
        {"alpha": "rho", "eps": "epsilon", "momentum": "momentum", "centered": "centered"},
        _COUPLED,
    ),
    "FusedAdagrad": Counterpart("Adagrad", {"s": "sum"}, _ADAGRAD, _COUPLED),
    "FusedAdafactor": Counterpart(
        "Adafactor",
        {"rows": "row_var", "columns": "col_var", "v": "variance"},
        {"beta2_decay": "beta_2_decay", "eps": ("epsilon_1", "epsilon_2"), "d": "clip_threshold"},
        # We scale the weight decay by the size of the weights and torch does not, so only 0
        # matches.
        {"beta_1": None, "relative_step": True, "scale_parameter": True, "weight_decay": 0.0},
    ),
    "FusedMuon": Counterpart(
        "Muon",
        {"m": "momentum_buffer"},
        {
            **{"momentum": "momentum", "nesterov": "nesterov", "ns_steps": "ns_steps"},
            **{"ns_coefficients": ("muon_a", "muon_b", "muon_c"), "eps": "ns_epsilon"},
            "adjust_lr_fn": "adjust_lr",
        },
        counts_steps=False,
    ),
    "LazyAdam": Counterpart("SparseAdam", _MOMENTS, _BETAS, has_decay=False),
    "SparseAdagrad": Counterpart("Adagrad", {"s": "sum"}, _ADAGRAD),
    "SparseSGD": Counterpart("SGD", {}, counts_steps=False),
}
# In torch, the variables that Muon does not train have a separate AdamW optimizer.
_BESIDE_MUON = Counterpart(
    "AdamW", _MOMENTS, {"betas": ("adam_beta_1", "adam_beta_2"), "eps": "epsilon"}
)


def counterpart_of(rule: State, slots: Mapping[str, object]) -> Counterpart:
    """The torch optimizer that would train a variable with these slots."""
    return _BESIDE_MUON if rule.kind == "FusedMuon" and "v" in slots else _COUNTERPARTS[rule.kind]


def rule_for(optimizer: KerasOptimizer, variables: Sequence[Variable]) -> State:
    """The state of the rule that has a counterpart; of several, the one that trains `variables`."""
    rules = [state for state in Nesting(optimizer).states if state.kind in _COUNTERPARTS]
    wanted = set(map(id, variables))
    trainers = [rule for rule in rules if not wanted.isdisjoint(map(id, rule.owners))]
    if len(found := trainers if len(rules) > 1 else rules) != 1:
        raise ValueError(
            f"`optimizer` must be one of keras_opt's {', '.join(_COUNTERPARTS)}, or hold exactly "
            f"one that is built for `variables`. Received: a {type(optimizer).__name__} with "
            f"{len(found) or len(rules)} such rules."
        )
    return found[0]


def flipped(variables: Sequence[Variable], transpose: str | None) -> list[bool]:
    """For each variable, whether torch stores it transposed."""
    if not transpose:
        return [False] * len(variables)
    pattern = _checks.pattern("transpose", transpose)
    matches = [len(v.shape) == 2 and bool(re.search(pattern, v.path)) for v in variables]
    if not any(matches):
        matrices = [v for v in variables if len(v.shape) == 2]
        if not matrices:
            raise ValueError(
                "`transpose` is for matrices only, and `variables` has none. "
                f"Received: {pattern!r}. Pass ''."
            )
        raise groups.no_match("transpose", pattern, matrices)
    return matches


def key_in_torch(counterpart: Counterpart, slot: str, flips: bool) -> str:
    """torch's key for `slot`. Transposing a matrix swaps Adafactor's row and column moments."""
    return counterpart.slots[
        {"rows": "columns", "columns": "rows"}.get(slot, slot) if flips else slot
    ]
