"""Has one CUDA kernel draw a step's conclusions from its gradient's norm.

It stands for `norms.py` and `counters.py` of `_step`, which take some fifty launches in eager code.
custom_ops/cuda/launch_tally.cc reads the call.
"""

from typing import NamedTuple

from keras_opt._backend import native
from keras_opt._backend.paths import Result
from keras_opt._kernels.scalars import dtype_of
from keras_opt._trace.slots import LAST_COUNT, REWIND
from keras_opt._types import Tensor


class Records(NamedTuple):
    """What a rule keeps of its steps."""

    calls: Tensor
    skipped: Tensor
    counts: Tensor  # of each variable's updates
    norm: Tensor


class Tally(NamedTuple):
    is_update: Tensor
    factor: Tensor  # these two are as in `StepInputs`
    steps: Tensor
    records: Records  # their new values


def tally(
    squares: Tensor, old: Records, unscale: float, limit: float, period: int, skips: bool
) -> Tally:
    """`limit` is that of the norm, or infinite. `period` is as in `Counters.advance`."""
    program = [len(old.counts), unscale, limit, min(period, 2**31 - 1), LAST_COUNT, REWIND, skips]
    results: list[Result] = [((), "bool"), ((), dtype_of(squares))]
    results += ((tuple(x.shape), dtype_of(x)) for x in (old.counts, *old))
    is_update, factor, steps, *new = native.make(
        "tally", [*map(float, program)], [squares, *old], results
    )
    return Tally(is_update, factor, steps, Records(*new))
