"""fairseq's dynamic loss scale, and master weights for stock optimizers."""

from typing import Any

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._core.formats import NARROW, wide_dtype
from keras_opt._core.latch import Latch
from keras_opt._core.optimizer import Level
from keras_opt._core.scalars import (
    Flag,
    Scalar,
    advance,
    both,
    dtype_of,
    either,
    negated,
    real,
    select,
    value_of,
)
from keras_opt._core.wrapper import StockScaler, Wrapper
from keras_opt._keras import Tensor, Variable

_LARGEST_SCALE = float(np.finfo("float32").max)
_SMALLEST_SCALE = 1e-37  # its inverse must be finite, whatever `min_loss_scale` allows


@keras.saving.register_keras_serializable("keras_opt")
class FP16Optimizer(Wrapper, StockScaler):
    """Trains 16-bit and `mixed_float16` models with a dynamic loss scale, as fairseq does.

    The inner optimizer gets unscaled float32 gradients, and 16-bit variables get float32 masters.
    A call overflows if any gradient holds an inf or a NaN. Every level of the nesting skips it, so
    the place of this wrapper makes no difference.

        scale *= scale_factor       after every scale_window calls in a row without overflow
        scale /= scale_factor       on an overflow, if overflows / calls >= tolerance

    A scale that falls to `min_loss_scale` raises FloatingPointError, and the model keeps its last
    good weights.

    >>> w = keras.Variable([1.0], dtype="float16")
    >>> optimizer = ko.FP16Optimizer(ko.FusedAdam())
    >>> optimizer.apply([np.array([np.inf], "float16")], [w])
    >>> w.numpy().tolist(), float(optimizer.loss_scale), int(optimizer.skipped_steps)
    ([1.0], 64.0, 1)

    Args:
        inner_optimizer: Any Keras optimizer with no loss scale of its own.
        init_scale: The first scale.
        scale_factor: What the scale is multiplied or divided by.
        scale_window: The calls between two growths, accumulating ones included.
        tolerance: The share of overflows that lowers the scale. Calls are counted since it last
            moved, and overflows since it last fell.
        threshold: If set, overflows do not lower the scale below this.
        min_loss_scale: Training stops when the scale falls to this.
        memory_efficient: Whether the whole nesting does without masters. Tiny updates are then lost
            to rounding, and a stock optimizer cannot train 16-bit variables.
        name: The optimizer's name.

    State:
        4 bytes a parameter for the masters of a stock optimizer's 16-bit variables. `FusedAdam`
        keeps its own, and the row-wise rules have none.

    Reference:
        Micikevicius et al., "Mixed Precision Training" (2018).
    """

    _kind = "FP16Optimizer"
    _is_scaler = True

    def __init__(
        self,
        inner_optimizer: _keras.Optimizer,
        init_scale: float = 128.0,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        tolerance: float = 0.0,
        threshold: float | None = None,
        min_loss_scale: float = 1e-4,
        memory_efficient: bool = False,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        Wrapper.__init__(self, inner_optimizer, name, kwargs)
        self.init_scale = _checks.number("init_scale", init_scale, "(0, 1e38]")
        self.scale_factor = _checks.number("scale_factor", scale_factor, "(1, inf)")
        self.scale_window = _checks.integer("scale_window", scale_window)
        self.tolerance = _checks.number("tolerance", tolerance, "[0, 1]")
        self.threshold = _checks.positive_or_none("threshold", threshold)
        up_to_init_scale = f"[0, {self.init_scale}]"
        self.min_loss_scale = _checks.number("min_loss_scale", min_loss_scale, up_to_init_scale)
        self.memory_efficient = _checks.flag("memory_efficient", memory_efficient)

        store = self._parts.store
        # Here and not in `build`, since TensorFlow scales the first loss before it builds.
        self._loss_scale = store.add("scale", (), "float32", self.init_scale)
        self._skipped = store.add("skipped_steps", (), "int")
        self._age = store.add("calls_since_rescale", (), "int")
        self._clean = store.add("calls_since_overflow", (), "int")
        self._bad = store.add("overflows_since_lowering", (), "int")
        self._parts.norm = store.add("gradient_norm", (), "float32")
        self._scalar_count = len(store.variables)
        self._parts.scaler_latch = Latch(
            "failed",
            FloatingPointError,
            f"The loss scale fell to its minimum, {self.min_loss_scale}: the gradients keep "
            "overflowing. The model holds its last good weights. Look for inf or NaN in the data "
            "and the loss, lower the learning rate, or clip the gradients.",
        )

    def _scale(self) -> Scalar:
        return value_of(self._loss_scale)

    def _scaled(self, loss: Tensor) -> Tensor:
        # In float32: a float16 loss times the scale would overflow where its gradients do not.
        loss = tensors.as_tensor(loss)
        dtype = wide_dtype(dtype_of(loss))
        return ops.cast(loss, dtype) * ops.cast(tensors.copy(tensors.read(self._loss_scale)), dtype)

    def _judge(self, is_finite: Flag, is_admitted: Flag) -> Flag:
        passes, overflows = both(is_admitted, is_finite), both(is_admitted, negated(is_finite))
        advance(self._skipped, overflows)
        age, clean, bad = (value_of(count) for count in (self._age, self._clean, self._bad))
        age = select(is_admitted, age + 1, age)
        clean = select(overflows, 0, select(passes, clean + 1, clean))
        bad = select(overflows, bad + 1, bad)

        grows = both(passes, clean % self.scale_window == 0)
        shrinks = overflows
        if self.tolerance and overflows is not False:
            shrinks = both(overflows, real(bad) / real(age) >= self.tolerance)
        scale = self._scale()
        grown, shrunk = scale * self.scale_factor, scale / self.scale_factor
        if self.threshold:
            shrunk = select(shrunk < self.threshold, self.threshold, shrunk)
        moved = select(both(grows, grown <= _LARGEST_SCALE), grown, select(shrinks, shrunk, scale))
        fails = both(overflows, moved <= max(self.min_loss_scale, _SMALLEST_SCALE))

        tensors.write(self._loss_scale, select(fails, scale, moved))
        tensors.write(self._age, select(either(grows, shrinks), 0, age))
        tensors.write(self._clean, clean)
        tensors.write(self._bad, select(shrinks, 0, bad))
        return fails

    def _measures(self) -> bool:
        return True

    def _check_masters(self, optimizer: _keras.Optimizer, variables: list[Variable]) -> None:
        """Raises if `optimizer`, at the end of a chain, cannot train these with this scaler."""
        narrow = [v for v in variables if v.dtype in NARROW and not v.overwrite_with_gradient]
        if not narrow:
            return
        if isinstance(optimizer, Level):
            is_too_late = (
                self.memory_efficient and optimizer.built and optimizer._chains()[0].masters
            )
        elif self.memory_efficient:
            raise ValueError(
                f"With memory_efficient=True, stock optimizer '{optimizer.name}' would keep its "
                f"state for '{narrow[0].path}' in {narrow[0].dtype}. Use keras_opt.FusedAdam, or "
                "memory_efficient=False."
            )
        else:
            is_too_late = any(v is narrow[0] for v in _keras.built_variables(optimizer))
        if is_too_late:
            raise ValueError(
                f"The optimizer '{optimizer.name}' is built, so FP16Optimizer cannot decide "
                "whether it has master weights. Wrap one that is not built yet."
            )

    def _master_for(self, variable: Variable, stock: _keras.Optimizer) -> Variable | None:
        if variable.dtype not in NARROW:
            return None
        store = self._parts.store
        master = store.add_like(
            variable, f"master_{len(store.variables) - self._scalar_count}", "float32"
        )
        _keras.impersonate(master, variable, stock)
        return master

    def _wrapper_config(self) -> dict[str, Any]:
        names = ["init_scale", "scale_factor", "scale_window", "tolerance", "threshold"]
        return {
            name: getattr(self, name) for name in (*names, "min_loss_scale", "memory_efficient")
        }
