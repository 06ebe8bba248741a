"""fairseq's dynamic loss scale, and master weights for stock optimizers."""

from typing import Any

import keras

from keras_opt import _checks
from keras_opt._arguments.declarations import inner_optimizer
from keras_opt._arguments.schedules import first_value
from keras_opt._kernels.scalars import both, either, negated, never, real, select
from keras_opt._optimizer import Wrapper, argument, saved_as
from keras_opt._step.counters import Counters
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.plan import ScalerPlan
from keras_opt._types import Flag, KerasOptimizer

# Gradients in bfloat16 or float32 overflow too late to stop the scale from growing, and near 2^127
# its inverse is flushed to zero. This cap is far more than float16 needs, and leaves gradients of
# up to 2^88 finite.
_LARGEST_SCALE = 2.0**40
_SMALLEST_SCALE = 1e-37  # its inverse must be finite, whatever `min_loss_scale` allows


@saved_as("FP16Optimizer")
class FP16Optimizer(Wrapper, keras.optimizers.LossScaleOptimizer):
    """Trains 16-bit and `mixed_float16` models with a dynamic loss scale, as fairseq does.

    The inner optimizer gets unscaled float32 gradients, and 16-bit variables get float32 master
    weights. A call overflows if any gradient holds an inf or a NaN. Every optimizer in the nesting
    skips such a call, so it does not matter where in the nesting this wrapper is.

        scale *= scale_factor       after every scale_window calls in a row without overflow
        scale /= scale_factor       on an overflow, if overflows / calls >= tolerance

    The scale never exceeds 2^40. If it falls to `min_loss_scale`, the optimizer raises
    FloatingPointError, and the model keeps its last good weights.

    >>> w = keras.Variable([1.0], dtype="float16")
    >>> optimizer = ko.FP16Optimizer(ko.FusedAdam())
    >>> optimizer.apply([np.array([np.inf], "float16")], [w])
    >>> w.numpy().tolist(), float(optimizer.loss_scale), int(optimizer.skipped_steps)
    ([1.0], 16384.0, 1)

    Args:
        inner_optimizer: Any Keras optimizer with no loss scale of its own.
        init_scale: The initial loss scale. One above 2^40 is lowered to that.
        scale_factor: The factor by which the scale grows or shrinks.
        scale_window: The scale grows after this many calls in a row without an overflow. Calls that
            only accumulate gradients count too.
        tolerance: An overflow lowers the scale only if at least this fraction of calls has
            overflowed. Calls are counted since the scale last changed, and overflows since it was
            last lowered.
        threshold: If set, overflows do not lower the scale below this.
        min_loss_scale: Training stops with an error when the scale falls to this value.
        memory_efficient: If True, no optimizer in the nesting keeps master weights. Tiny updates
            are then lost to rounding, and a stock optimizer cannot train 16-bit variables.
        name: The optimizer's name.

    State:
        With a stock optimizer inside, 4 bytes per 16-bit parameter for the master weights.
        keras_opt's dense rules keep their own master weights, and the row-wise rules have none.

    Reference:
        Micikevicius et al., "Mixed Precision Training" (2018).
    """

    inner_optimizer: KerasOptimizer = inner_optimizer()
    init_scale: float = argument(2.0**15, "(0, 1e38]", fixed=True)
    scale_factor: float = argument(2.0, "(1, inf)")
    scale_window: int = argument(2000, "[1, inf)")
    tolerance: float = argument(0.0, "[0, 1]")
    threshold: float | None = argument(None, "(0, inf)")
    min_loss_scale: float = argument(1e-4)
    memory_efficient: bool = argument(False, fixed=True)

    def _check_combination(self) -> None:
        _checks.number(
            "min_loss_scale", first_value(self.min_loss_scale), f"[0, {self.init_scale}]"
        )

    def _take_arguments(self, values: dict[str, Any]) -> None:
        Wrapper._take_arguments(self, values)
        if "init_scale" in values and "scale" in self._state:
            self._state.entries["scale"].assign(self.init_scale)

    def _declare_state(self) -> None:
        state, first = self._state, min(self.init_scale, _LARGEST_SCALE)
        # Created here and not in `build`, since TensorFlow scales the first loss before it builds.
        self._loss_scale = state.add_number("scale", "float32", first, most=_LARGEST_SCALE)
        self._skipped = state.add_number("skipped_steps", "int")
        self._age = state.add_number("calls_since_rescale", "int")
        self._clean = state.add_number("calls_since_overflow", "int")
        self._bad = state.add_number("overflows_since_lowering", "int")
        state.add_number("gradient_norm", "float32")
        message = (
            "The loss scale fell to its minimum, `min_loss_scale`: the gradients keep "
            "overflowing. The model holds its last good weights. Look for inf or NaN in the data "
            "and the loss, lower the learning rate, or clip the gradients."
        )
        state.scaler = ScalerPlan(
            self._loss_scale,
            self._adjust_scale,
            DeferredError(self.name, "failed", FloatingPointError, message),
            (self._loss_scale, self._skipped, self._age, self._clean, self._bad),
            lambda: not self.memory_efficient,
        )

    def _adjust_scale(self, is_finite: Flag, is_admitted: Flag, counters: Counters) -> Flag:
        passes, overflows = both(is_admitted, is_finite), both(is_admitted, negated(is_finite))
        counters.advance(self._skipped, overflows)
        age = counters.advance(self._age, is_admitted)
        clean = select(overflows, 0, counters.advance(self._clean, passes, self.scale_window))
        bad = counters.advance(self._bad, overflows)

        grows = both(passes, clean % self.scale_window == 0)
        shrinks = overflows
        if self.tolerance and not never(overflows):
            shrinks = both(overflows, real(bad) / real(age) >= self._value_of("tolerance"))
        scale = counters.get(self._loss_scale)
        factor, threshold, least = map(
            self._value_of, ("scale_factor", "threshold", "min_loss_scale")
        )
        grown, shrunk = scale * factor, scale / factor
        if self.threshold:
            shrunk = select(shrunk < threshold, threshold, shrunk)
        moved = select(grows, grown, select(shrinks, shrunk, scale))
        moved = select(moved > _LARGEST_SCALE, _LARGEST_SCALE, moved)
        fails = both(overflows, moved <= select(least > _SMALLEST_SCALE, least, _SMALLEST_SCALE))

        counters.set(self._loss_scale, select(fails, scale, moved))
        counters.set(self._age, select(either(grows, shrinks), 0, age))
        counters.set(self._clean, clean)
        counters.set(self._bad, select(shrinks, 0, bad))
        return fails
