"""Adam and AdamW with a step count per variable."""

from typing import Any

import keras

from keras_opt import _checks
from keras_opt._backend import ops
from keras_opt._core.passes import Formula, Hyper, Slot, State
from keras_opt._core.rule import Rule
from keras_opt._keras import Tensor


class AdamRule(Rule):
    """The arguments that the Adam family shares."""

    def _set_adam_arguments(self, beta_1: float, beta_2: float, epsilon: float) -> None:
        self.beta_1 = _checks.number("beta_1", beta_1, "[0, 1)")
        self.beta_2 = _checks.number("beta_2", beta_2, "[0, 1)")
        self.epsilon = _checks.number("epsilon", epsilon)

    def _rule_config(self) -> dict[str, Any]:
        return {"beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}


@keras.saving.register_keras_serializable("keras_opt")
class FusedAdam(AdamRule):
    """Adam or AdamW with torch's and DeepSpeed's numbers, in one pass over all variables.

    Each variable has its own count `t`, so one that starts late gets its own bias correction.
    `epsilon` comes after that correction, where Keras's own Adam adds it before.

        g += weight_decay * w                   unless adam_w_mode
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        w -= rate * weight_decay * w            if adam_w_mode
        w -= rate * (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon)

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedAdam(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the root of the corrected second moment.
        weight_decay: The decay of the weights.
        adam_w_mode: Whether decay is apart from the gradient (AdamW) or added to it (L2).
        bias_correction: Whether the moments are divided by `1 - beta^t`.
        amsgrad: Whether the largest `v` so far takes the place of `v`.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8". The smaller two
            are rounded stochastically.
        master_weights: Whether a 16-bit variable has a float32 master. If not, it is rounded
            stochastically, so that small updates still count on average.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        8 bytes a parameter; 4 with "bfloat16" and 2.06 with "int8"; half as much again with
        `amsgrad`. A master is 4 more.

    References:
        Kingma and Ba, "Adam" (2015); Loshchilov and Hutter, "Decoupled Weight Decay
        Regularization" (2019); Reddi et al., "On the Convergence of Adam and Beyond" (2018).
    """

    _kind = "FusedAdam"

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float | None = 0.0,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        amsgrad: bool = False,
        state_dtype: str = "float32",
        master_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, **kwargs)
        self._set_adam_arguments(beta_1, beta_2, epsilon)
        self.adam_w_mode = _checks.flag("adam_w_mode", adam_w_mode)
        self.bias_correction = _checks.flag("bias_correction", bias_correction)
        self.amsgrad = _checks.flag("amsgrad", amsgrad)
        self.state_dtype = _checks.choice(
            "state_dtype", state_dtype, ("float32", "bfloat16", "int8")
        )
        self.master_weights = _checks.flag("master_weights", master_weights)

    def _update(self, w: Tensor, g: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        m, v = state[:2]
        if h.decay and not self.adam_w_mode:
            g = g + h.decay * w
        m = self.beta_1 * m + (1 - self.beta_1) * g
        v = self.beta_2 * v + (1 - self.beta_2) * g * g
        s = ops.maximum(state[2], v) if self.amsgrad else v
        c1 = h.bias_correction(self.beta_1) if self.bias_correction else 1.0
        c2 = h.bias_correction(self.beta_2) if self.bias_correction else 1.0
        if h.decay and self.adam_w_mode:
            w = w - h.rate * h.decay * w
        root_c2 = c2**0.5  # moved onto the scalars, which spares each element a product
        w = w - h.rate / c1 * root_c2 * m / (ops.sqrt(s) + self.epsilon * root_c2)
        return w, (m, v, s)[: len(state)]

    def _formula(self) -> Formula:
        dtype: Any = "wide" if self.state_dtype == "float32" else self.state_dtype
        names = ("m", "v", "vmax") if self.amsgrad else ("m", "v")
        return Formula(
            "amsgrad" if self.amsgrad else "adam",
            self._update,
            (self.beta_1, self.beta_2, self.epsilon, self.adam_w_mode, self.bias_correction),
            [Slot(name, dtype=dtype, is_signed=name == "m") for name in names],
            dithers=not self.master_weights,
        )

    def _wants_masters(self) -> bool:
        return self.master_weights

    def _rule_config(self) -> dict[str, Any]:
        names = ("adam_w_mode", "bias_correction", "amsgrad", "state_dtype", "master_weights")
        return {**super()._rule_config(), **{name: getattr(self, name) for name in names}}
