"""Stops a run whose every step is skipped."""

import math

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler, releases

# Where no epoch says how long a run is. A loss scale can halve about as often before it fits.
MOST_IN_A_ROW = 50


def check(nesting: Nesting, most: float = MOST_IN_A_ROW) -> None:
    """Raises if more than `most` calls were skipped since an earlier check saw an update."""
    counts = [count for part in nesting.parts for count in part.skip_counts]
    skips = max(map(tensors.fetch, counts), default=0)
    for scaler in (each for each in nesting.stock if is_stock_scaler(each)):
        skips = -math.log2(float(scaler.scale_loss(1.0)) or 1e-300)  # each halves the scale
    state, calls = nesting.states[0], tensors.fetch(_keras.call_counter(nesting.optimizers[-1]))
    if released := [each for each in nesting.states if releases(each) and "steps" in each]:
        calls = sum(tensors.fetch(released[0]["steps"]))  # its calls count even if all is skipped
    if not state.last_update or calls != state.last_update[0]:
        state.last_update = calls, skips
    if skips - state.last_update[1] > most:
        state.last_update = None
        raise FloatingPointError(
            f"'{nesting.outermost.name}' keeps skipping every step, because the gradients hold "
            "NaN or infinity. The model has its last good weights. Look for such values in the "
            "data and the loss, or lower the learning rate."
        )
