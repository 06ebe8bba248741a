"""Muon, which steps a matrix by its orthogonalized momentum, and all else by AdamW."""

import json
import math
import re
import warnings
from collections.abc import Sequence
from typing import Self

import keras

from keras_opt import _checks
from keras_opt._base.arguments import Check
from keras_opt._base.groups import no_match
from keras_opt._base.rule import (
    LearningRate,
    Rule,
    Slot,
    SlotValues,
    StepInfo,
    Value,
    argument,
    ops,
)
from keras_opt._kernels.matrices import orthogonalized
from keras_opt._rules.adam import adam_step, track_moments
from keras_opt._types import Config, Variable

# Keras's attention layers give these kernels the shape [inputs, heads, width].
_SPLIT_INTO_HEADS = re.compile(r"(^|/)(query|key|value)/kernel$")


def _patterns(name: str, value: object) -> list[str]:
    listed = value if isinstance(value, list | tuple) else [value]
    return [_checks.pattern(name, pattern) for pattern in listed]


@keras.saving.register_keras_serializable("keras_opt")
class FusedMuon(Rule):
    """Muon for matrices and AdamW for the rest, with the numbers of `torch.optim`.

    For a kernel of shape [inputs, outputs]:

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g       or m, without nesterov
        x /= max(norm(x), ns_epsilon)
        A = x @ x.T;  x = muon_a * x + (muon_b * A + muon_c * A @ A) @ x        ns_steps times
        w -= rate * (weight_decay * w + sqrt(max(1, outputs / inputs)) * x)

    A kernel of more axes is folded into a matrix whose outputs are the last axis, as a
    convolution's are. The `query`, `key` and `value` kernels of attention fold after their first.
    Vectors, embeddings and anything named `bias` follow AdamW, and so should an output head: name
    it in `exclude_layers`. A group may set two more things. `muon` says whether its variables
    follow Muon, and `input_axes` how many of their first axes are inputs. A group's `weight_decay`
    holds for those under AdamW too.

    The rule is partly fused: the products are the framework's own. They run in bfloat16, as
    torch's do, if the device is fast at it and the matrix has at least 128 values a side.

    >>> w = keras.Variable([[1.0, 0.0], [0.0, 1.0]], name="kernel")
    >>> ko.FusedMuon(0.25, weight_decay=0.0).apply([np.array([[9.0, 0.0], [0.0, 1.0]])], [w])
    >>> w.numpy().astype(float).round(1).tolist()
    [[0.8, 0.0], [0.0, 0.8]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        momentum: The decay of `m`.
        nesterov: Whether the step looks one momentum step ahead.
        weight_decay: The decay of the matrices, apart from the gradient.
        ns_steps: How many Newton-Schulz steps orthogonalize `x`.
        muon_a: The first coefficient of such a step.
        muon_b: The second.
        muon_c: The third.
        ns_epsilon: The least that `x` is divided by.
        adjust_lr: "original" scales the step as above. "match_rms_adamw" scales it by
            `0.2 * sqrt(max(inputs, outputs))`, so that AdamW's rate and decay carry over.
        exclude_layers: Regular expressions. A variable whose path has one follows AdamW.
        exclude_embeddings: Whether a variable with "embedding" in its path follows AdamW.
        adam_lr_ratio: AdamW's rate, as a multiple of `learning_rate`.
        adam_beta_1: The decay of AdamW's first moment.
        adam_beta_2: The decay of its second moment.
        epsilon: Added to the root of its corrected second moment.
        adam_weight_decay: Its decay of the weights.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether a 16-bit variable has a float32 master.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        4 bytes a parameter for a matrix, or 1.03 with "int8". Twice as much for the rest.

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024); Liu et al.,
        "Muon is Scalable for LLM Training" (2025).
    """

    learning_rate: LearningRate = argument(1e-3)
    momentum: float = argument(0.95, "[0, 1)")
    nesterov: bool = argument(True)
    weight_decay: float = argument(0.1)
    ns_steps: int = argument(5, "[0, 99]")
    muon_a: float = argument(3.4445, "(-inf, inf)")
    muon_b: float = argument(-4.775, "(-inf, inf)")
    muon_c: float = argument(2.0315, "(-inf, inf)")
    ns_epsilon: float = argument(1e-7, "(0, inf)")
    adjust_lr: str = argument("original", ("original", "match_rms_adamw"))
    exclude_layers: Sequence[str] | None = argument(None, _patterns, fixed=True)
    exclude_embeddings: bool = argument(True, fixed=True)
    adam_lr_ratio: float = argument(1.0)
    adam_beta_1: float = argument(0.9, "[0, 1)")
    adam_beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    adam_weight_decay: float = argument(0.01)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        second = {} if self._is_matrix() else {"v": Slot(small="positive")}
        return {"m": Slot(small="signed"), **second}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        if not self._is_matrix():
            rate = h.rate * self.adam_lr_ratio
            track_moments(s, g, self.adam_beta_1, self.adam_beta_2)
            c1, c2 = h.bias_correction(self.adam_beta_1), h.bias_correction(self.adam_beta_2)
            return w - rate * h.decay * w - adam_step(rate, s.m, s.v, c1, c2, self.epsilon)

        s.m = self.momentum * s.m + (1 - self.momentum) * g
        x = self.momentum * s.m + (1 - self.momentum) * g if self.nesterov else s.m
        inputs, outputs = self._folded(h.shape)
        iteration = self.ns_steps, (self.muon_a, self.muon_b, self.muon_c), self.ns_epsilon
        x = ops.whole(orthogonalized, x, inputs, *iteration, batched=True)
        if self.adjust_lr == "original":
            scale = math.sqrt(max(1, outputs / max(inputs, 1)))
        else:
            scale = 0.2 * math.sqrt(max(inputs, outputs))
        return w - h.rate * h.decay * w - h.rate * scale * x

    # Which variables are matrices. A variable's kind is its usual count of input axes, negative if
    # it is excluded, and 0 if it cannot be a matrix.

    def _kinds_of(self, variables: Sequence[Variable]) -> list[int]:
        def kind_of(variable: Variable) -> int:
            rank, path = len(variable.shape), variable.path
            if rank < 2 or variable.name == "bias":
                return 0
            axes = 1 if _SPLIT_INTO_HEADS.search(path) else rank - 1
            is_embedding = self.exclude_embeddings and "embedding" in path.lower()
            is_listed = any(re.search(pattern, path) for pattern in self.exclude_layers or ())
            return -axes if is_embedding or is_listed else axes

        return [kind_of(variable) for variable in variables]

    def _is_matrix(self) -> bool:
        kind = self._variable_kind
        return kind != 0 and self._group.get("muon", kind > 0)

    def _folded(self, shape: tuple[int, ...]) -> tuple[int, int]:
        axes = self._group.get("input_axes", abs(self._variable_kind))
        if axes >= len(shape):
            raise ValueError(
                f"A group's `input_axes` of {axes} leaves no outputs in a variable of shape "
                f"{shape}. Lower it, or narrow that group's pattern."
            )
        return math.prod(shape[:axes]), math.prod(shape[axes:])

    def _decay(self) -> float:
        is_by_group = "weight_decay" in self._group and "adam_weight_decay" not in self._group
        return self.weight_decay if self._is_matrix() or is_by_group else self.adam_weight_decay

    def _group_options(self) -> dict[str, Check]:
        options = super()._group_options()
        del options["exclude_layers"], options["exclude_embeddings"]
        return options | {"muon": _checks.flag, "input_axes": _checks.integer}

    def _check_paths(self, variables: Sequence[Variable]) -> None:
        # No error, since the layer may be frozen.
        for pattern in self.exclude_layers or ():
            if not any(re.search(pattern, variable.path) for variable in variables):
                warnings.warn(str(no_match("exclude_layers", pattern, variables)), stacklevel=2)

    # The saved kinds hold only for the exclusions that gave them, and a config may be edited.

    def _own_config(self) -> Config:
        config = super()._own_config()
        if "matched" in config:
            config["matched"]["exclusions"] = _exclusions(config)
        return config

    @classmethod
    def _from_own_config(cls, config: Config) -> Self:
        if (matched := config.get("matched")) and matched["exclusions"] != _exclusions(config):
            config["matched"] = {**matched, "shapes": None}
        return super()._from_own_config(config)


def _exclusions(config: Config) -> str:
    layers = _patterns("exclude_layers", config.get("exclude_layers") or [])
    return json.dumps([layers, bool(config.get("exclude_embeddings", True))])
