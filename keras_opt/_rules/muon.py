"""Muon, which updates matrices by their orthogonalized momentum, and other variables by AdamW."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, Self

from keras_opt import _checks
from keras_opt._arguments.declarations import number_in
from keras_opt._arguments.groups import no_match
from keras_opt._arguments.schedules import Check
from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._rules.adam import adam_step, track_moments
from keras_opt._rules.matrices import orthogonalized
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._types import Config, Variable

# Keras's attention layers give these kernels the shape [inputs, heads, width].
_SPLIT_INTO_HEADS = re.compile(r"(^|/)(query|key|value)/kernel$")
_ANY_NUMBER = number_in("(-inf, inf)")  # and no schedule: the iteration takes constants


def _patterns(name: str, value: object) -> list[str]:
    listed = value if isinstance(value, list | tuple) else [value]
    return [_checks.pattern(name, pattern) for pattern in listed]


@saved_as("FusedMuon")
class FusedMuon(Rule):
    """Muon for matrices and AdamW for the other variables. Matches `torch.optim`.

    For a kernel of shape [inputs, outputs]:

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g       or m, without nesterov
        x /= max(norm(x), ns_epsilon)
        A = x @ x.T;  x = muon_a * x + (muon_b * A + muon_c * A @ A) @ x        ns_steps times
        w -= rate * (weight_decay * w + sqrt(max(1, outputs / inputs)) * x)

    A kernel with more than two axes is reshaped into a matrix. Its last axis is the outputs, as in
    a convolution. For the `query`, `key` and `value` kernels of attention, the first axis is the
    inputs and the others are the outputs.

    Vectors, embeddings and variables named `bias` use AdamW. An output head should too: name it in
    `exclude_layers`.

    A group takes two more options. `muon` says whether its variables use Muon, and `input_axes`
    says how many of their leading axes are inputs. A group's `weight_decay` also applies to its
    AdamW variables, unless the group sets `adam_weight_decay`.

    The rule is only partly fused: the framework computes the matrix products. They run in bfloat16,
    as in torch, if the device is fast at it and both sides of the matrix are at least 128 long.

    >>> w = keras.Variable([[1.0, 0.0], [0.0, 1.0]], name="kernel")
    >>> ko.FusedMuon(0.25, weight_decay=0.0).apply([np.array([[9.0, 0.0], [0.0, 1.0]])], [w])
    >>> w.numpy().astype(float).round(1).tolist()
    [[0.8, 0.0], [0.0, 0.8]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        momentum: The decay of `m`.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: Decoupled weight decay for the variables that use Muon.
        ns_steps: How many Newton-Schulz steps orthogonalize `x`.
        muon_a: The first coefficient of a Newton-Schulz step.
        muon_b: The second coefficient of a Newton-Schulz step.
        muon_c: The third coefficient of a Newton-Schulz step.
        ns_epsilon: The lower bound on the norm that `x` is divided by.
        adjust_lr: "original" scales the step as above. "match_rms_adamw" scales it by
            `0.2 * sqrt(max(inputs, outputs))`, so that AdamW's rate and decay carry over.
        exclude_layers: Regular expressions. A variable whose path matches one uses AdamW.
        exclude_embeddings: Whether a variable with "embedding" in its path uses AdamW.
        adam_lr_ratio: AdamW's rate, as a multiple of `learning_rate`.
        adam_beta_1: The decay of AdamW's first moment.
        adam_beta_2: The decay of AdamW's second moment.
        epsilon: Added to the square root of AdamW's bias-corrected second moment.
        adam_weight_decay: Decoupled weight decay for the variables that use AdamW.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter under Muon, or 1.03 with "int8". Twice as much under AdamW.

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024); Liu et al.,
        "Muon is Scalable for LLM Training" (2025).
    """

    learning_rate: LearningRate = argument(1e-3)
    momentum: float = argument(0.95, "[0, 1)")
    nesterov: bool = argument(True)
    weight_decay: float = argument(0.1)
    ns_steps: int = argument(5, "[0, 99]")
    muon_a: float = argument(3.4445, _ANY_NUMBER)
    muon_b: float = argument(-4.775, _ANY_NUMBER)
    muon_c: float = argument(2.0315, _ANY_NUMBER)
    ns_epsilon: float = argument(1e-7, number_in("(0, inf)"))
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

    # Choosing between Muon and AdamW. A variable's variant is its default number of input axes.
    # It is negated if the variable is excluded from Muon, and 0 if Muon cannot apply to it.

    def _variant_of(self, variable: Variable) -> int:
        rank, path = len(variable.shape), variable.path
        if rank < 2 or variable.name == "bias":
            return 0
        axes = 1 if _SPLIT_INTO_HEADS.search(path) else rank - 1
        is_embedding = self.exclude_embeddings and "embedding" in path.lower()
        is_listed = any(re.search(pattern, path) for pattern in self.exclude_layers or ())
        return -axes if is_embedding or is_listed else axes

    def _is_matrix(self) -> bool:
        return self._variant != 0 and self._group.get("muon", self._variant > 0)

    def _folded(self, shape: tuple[int, ...]) -> tuple[int, int]:
        axes = self._group.get("input_axes", abs(self._variant))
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
        for pattern in self.exclude_layers or ():
            if not any(re.search(pattern, variable.path) for variable in variables):
                raise no_match("exclude_layers", pattern, variables)

    # A config stores each variable's variant, which depends on the `exclude_*` arguments. Store
    # those too, and discard the variants if someone has edited the arguments in the config.

    def get_config(self) -> Config:
        config = super().get_config()
        if "matched" in config:
            config["matched"]["exclusions"] = _exclusions(config)
        return config

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        if (matched := config.get("matched")) and matched["exclusions"] != _exclusions(config):
            config = config | {"matched": {**matched, "shapes": None}}
        return super().from_config(config, custom_objects)


def _exclusions(config: Config) -> str:
    layers = _patterns("exclude_layers", config.get("exclude_layers") or [])
    return json.dumps([layers, bool(config.get("exclude_embeddings", True))])
