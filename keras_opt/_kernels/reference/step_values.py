"""The scalars of one variable's update, for the keras.ops and Pallas paths."""

import dataclasses
from collections.abc import Callable, Sequence

from keras_opt._backend import ops
from keras_opt._trace.tracer import log_of
from keras_opt._types import Scalar, Tensor


@dataclasses.dataclass
class StepValues:
    """The inputs of a trace other than the weights, the gradient and the slots."""

    t: Scalar
    rate: Scalar
    decay: Scalar
    dtype: str  # of the arithmetic
    index: Scalar  # the variable's index, which seeds its rounding noise
    width: int  # of its rows
    bias_correction: Callable[[float], Scalar]  # from beta to 1 - beta^t
    precomputed_numbers: Sequence[Scalar] = ()
    precomputed_tensors: Sequence[Tensor] = ()
    schedules: Sequence[Scalar] = ()
    offset: Scalar = 0  # the position of a shard's first element in the whole variable


def bias_correction(steps: Tensor, dtype: str, beta: float) -> Tensor:
    # Through expm1, as 1 - 0.999**t would keep only four digits in float32.
    t = ops.cast(ops.maximum(steps, 1), dtype)
    return -ops.expm1(t * log_of(beta))
