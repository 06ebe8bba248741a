"""Muon, which updates matrices by their orthogonalized momentum, and other variables by AdamW."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, Self

from keras_opt import _checks
from keras_opt._arguments.declarations import number_in
from keras_opt._arguments.groups import no_match
from keras_opt._arguments.layouts import HEAD, MATRIX, TABLE, UNKNOWN, VECTOR, Layout
from keras_opt._arguments.schedules import Check
from keras_opt._optimizer import LearningRate, argument, saved_as
from keras_opt._optimizer.matrix_rule import MatrixRule
from keras_opt._rules.adam import adam_step, track_moments
from keras_opt._rules.folding import Folding
from keras_opt._rules.orthogonalizing import POLAR_EXPRESS, Iteration, direction, evened_direction
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.values import Shape
from keras_opt._types import Config, Variable

_ANY_NUMBER = number_in("(-inf, inf)")  # and no schedule: the iteration takes constants


def _patterns(name: str, value: object) -> list[str]:
    listed = value if isinstance(value, list | tuple) else [value]
    return [_checks.pattern(name, pattern) for pattern in listed]


@saved_as("FusedMuon")
class FusedMuon(MatrixRule):
    """Muon for matrices and AdamW for the other variables. Matches `torch.optim`.

    For a kernel of shape [inputs, outputs]:

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g       or m, without nesterov
        x /= max(norm(x), ns_epsilon)
        A = x @ x.T;  x = muon_a * x + (muon_b * A + muon_c * A @ A) @ x        ns_steps times
        w -= rate * (weight_decay * w + sqrt(max(1, outputs / inputs)) * x)

    It reads each kernel's axes from its layer: see "Which variables are matrices" in
    docs/choosing.md. Vectors, tables, LoRA's adapters and the output head use AdamW. `summary()`
    shows what each variable gets.

    With `balance`, `x` is first divided by the fourth roots of the gradient's relative mean
    squares, by input and by output. With `normuon`, the result is evened out over its outputs:

        n = 0.95 * n + 0.05 * mean(x * x, over the inputs)
        y = x / (sqrt(n) + 1e-10);  x = y * norm(x) / norm(y)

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
        exclude_embeddings: Whether an embedding table uses AdamW.
        adam_lr_ratio: AdamW's rate, as a multiple of `learning_rate`.
        adam_beta_1: The decay of AdamW's first moment.
        adam_beta_2: The decay of AdamW's second moment.
        epsilon: Added to the square root of AdamW's bias-corrected second moment.
        adam_weight_decay: Decoupled weight decay for the variables that use AdamW.
        polar_express: Whether each Newton-Schulz step has its own coefficients, which reach smaller
            singular values, in place of `muon_a`, `muon_b` and `muon_c`.
        normuon: Whether to even the step out over its outputs, as NorMuon does.
        balance: Whether to give rare inputs and outputs more weight before orthogonalizing.
        adam_width: If set, a kernel under AdamW with more inputs than this, such as a wide output
            head, has its rate lowered in proportion.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter under Muon, or 1.03 with "int8". Twice as much under AdamW.

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024); Liu et al.,
        "Muon is Scalable for LLM Training" (2025); Amsel et al., "The Polar Express" (2025), with
        nanochat's coefficients; Li et al., "NorMuon" (2025).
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
    polar_express: bool = argument(False)
    normuon: bool = argument(False, fixed=True)
    balance: bool = argument(False, fixed=True)
    adam_width: int | None = argument(None, _checks.integer)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        if not self._is_matrix():
            return {"m": Slot(small="signed"), "v": Slot(small="positive")}
        return {"m": Slot(small="signed"), **self._statistics(self._folding(shape))}

    def _statistics(self, folding: Folding) -> dict[str, Slot]:
        """One vector for each matrix holds them all: by input, by output, and of the result."""
        length = (folding.inputs + folding.outputs) * self.balance + folding.outputs * self.normuon
        return {"squares": Slot(shape=(folding.count, length))} if length else {}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        if not self._is_matrix():
            rate = h.rate * self.adam_lr_ratio * self._narrowness(h.shape)
            track_moments(s, g, self.adam_beta_1, self.adam_beta_2)
            c1, c2 = h.bias_correction(self.adam_beta_1), h.bias_correction(self.adam_beta_2)
            return w - rate * h.decay * w - adam_step(rate, s.m, s.v, c1, c2, self.epsilon)

        s.m = self.momentum * s.m + (1 - self.momentum) * g
        x = self.momentum * s.m + (1 - self.momentum) * g if self.nesterov else s.m
        folding = self._folding(h.shape)
        how = folding, self._iteration()
        if self._statistics(folding):
            x, s.squares = ops.whole(
                evened_direction,
                x,
                g,
                s.squares,
                *how,
                self.balance,
                self.normuon,
                like=(x, s.squares),
                batched=True,
            )
        else:
            x = ops.whole(direction, x, *how, batched=True)
        if self.adjust_lr == "original":
            scale = math.sqrt(max(1, folding.outputs / max(folding.inputs, 1)))
        else:
            scale = 0.2 * math.sqrt(max(folding.inputs, folding.outputs))
        return w - h.rate * h.decay * w - h.rate * scale * x

    def _iteration(self) -> Iteration:
        if self.polar_express:
            return Iteration(POLAR_EXPRESS[: self.ns_steps], self.ns_epsilon, margin=1.01)
        return Iteration(
            ((self.muon_a, self.muon_b, self.muon_c),) * self.ns_steps, self.ns_epsilon
        )

    def _check_arguments(self) -> None:
        if self.polar_express and self.ns_steps > len(POLAR_EXPRESS):
            raise ValueError(
                f"`polar_express` has coefficients for {len(POLAR_EXPRESS)} steps. Lower "
                f"`ns_steps`. Received: ns_steps={self.ns_steps}."
            )

    # Choosing between Muon and AdamW.

    def _variants_of(self, variables: Sequence[Variable]) -> Sequence[Layout]:
        patterns = self.exclude_layers or ()
        return [
            layout._replace(is_excluded=any(re.search(x, variable.path) for x in patterns))
            for variable, layout in zip(variables, super()._variants_of(variables), strict=True)
        ]

    def _is_matrix(self) -> bool:
        if not isinstance(layout := self._variant, Layout) or layout.role == VECTOR:
            return False
        is_told = layout.role == UNKNOWN and "input_axes" in self._group
        is_wanted = layout.role == TABLE and not self.exclude_embeddings
        by_default = (layout.role == MATRIX or is_told or is_wanted) and not layout.is_excluded
        return self._group.get("muon", by_default)

    def _folding(self, shape: Shape) -> Folding:
        layout = self._layout(shape)
        return Folding.of(
            layout if layout.inputs else Layout.split_at(len(shape) - 1, len(shape)), shape
        )

    def _narrowness(self, shape: Shape) -> float:
        """Under AdamW a kernel's outputs move in proportion to its number of inputs."""
        layout = self._layout(shape)
        if not (self.adam_width and layout.role in (MATRIX, HEAD, UNKNOWN)):
            return 1.0
        inputs = Folding.of(layout, shape).inputs if layout.inputs else shape[-2]
        return min(1.0, self.adam_width / max(inputs, 1))

    def _treatment(self, shape: Shape) -> str:
        if self._is_matrix():
            return f"Muon on {self._folding(shape)}"
        role = self._layout(shape).role
        return f"AdamW ({'excluded' if role == MATRIX else role})"

    def _decay(self) -> float:
        is_by_group = "weight_decay" in self._group and "adam_weight_decay" not in self._group
        return self.weight_decay if self._is_matrix() or is_by_group else self.adam_weight_decay

    def _group_options(self) -> dict[str, Check]:
        options = super()._group_options()
        del options["exclude_layers"], options["exclude_embeddings"]
        return options | {"muon": _checks.flag}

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
        elif matched and matched["shapes"]:
            rows = zip(matched["outcomes"], matched["shapes"], strict=True)
            outcomes = [[*x[:2], _as_layout(x[2], len(shape))] for x, shape in rows]
            config = config | {"matched": {**matched, "outcomes": outcomes}}
        return super().from_config(config, custom_objects)


def _as_layout(saved: Any, rank: int) -> Any:
    """Format 2 has the number of input axes: negated under AdamW, and 0 for a vector."""
    if not isinstance(saved, int):
        return saved
    return (
        Layout.split_at(abs(saved), rank, MATRIX if saved > 0 else UNKNOWN)
        if saved
        else Layout(VECTOR)
    )


def _exclusions(config: Config) -> str:
    layers = _patterns("exclude_layers", config.get("exclude_layers") or [])
    return json.dumps([layers, bool(config.get("exclude_embeddings", True))])
