"""Row-wise Adagrad with a moving average of the weights, which periodically replaces them."""

from keras_opt._arguments.declarations import keyword_only
from keras_opt._arguments.schedules import Check
from keras_opt._backend import tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import select
from keras_opt._optimizer import argument, saved_as
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad
from keras_opt._state.averaging import Averages
from keras_opt._state.copies import Copy
from keras_opt._trace import RowSlot, Slot, SlotValues, StepInfo, Sweep, Value, ops
from keras_opt._trace.slots import LAST_COUNT, REWIND
from keras_opt._trace.values import Condition

# The integer slots that each `step_mode` keeps for every row.
_CLOCKS = {"iteration": ("e", "p"), "counter": ("n",), "table": ()}


def _since(clock: Value, t: Value) -> Value:
    """The steps from a row's `clock` to `t`, which may have gone back since."""
    steps = t - clock
    return ops.where(steps < 0, steps + REWIND, steps)


@saved_as("EnsembleRowwiseAdagrad")
class EnsembleRowwiseAdagrad(RowwiseAdagrad):
    """`RowwiseAdagrad` with a slow copy `s` of each variable, after FBGEMM's ensemble optimizer.

    Every `step_ema` steps the weights are blended into `s`, and every `step_swap` steps `s` is
    copied to the weights (a swap). Until `step_start`, a blend discards the old `s`, so that early
    swaps cause no bump in the loss. `s` starts at the weights, whereas FBGEMM starts it at zero.
    The average, which `fit` ends with, is `s` for the rows that were blended and `w` for the rest.

    After the Adagrad step has subtracted `delta` from a row:

        s = c * s + (1 - c) * w + (momentum - c) * delta        on a blend
        w = s                                                   on a swap

    `step_mode` sets how steps are counted. `e` and `p` are the values of `t` at the row's last
    blend and last swap, and `n` counts the earlier updates that touched the row. `c` is 0 unless
    the condition in the last line holds.

                    "iteration"                     "counter"               "table"
        rows        touched                         touched                 all, with delta = 0
        blend if    t - e >= step_ema               step_ema divides n + 1  step_ema divides t + 1
        swap if     t - p >= step_swap              likewise, step_swap     likewise, step_swap
        c           momentum^((t - e) / step_ema)   momentum                momentum
        ... if      e > step_start                  n > step_start          t + 1 > step_start

    >>> table = keras.Variable(np.ones((2, 1), "float32"))
    >>> optimizer = ko.EnsembleRowwiseAdagrad(0.5)
    >>> optimizer.apply([ko.SparseRows([1], [[2.0]])], [table])
    >>> with optimizer.averaged():
    ...     table.numpy().tolist()
    [[1.0], [0.5]]

    Args:
        momentum: The weight of the old `s` in a blend.
        step_ema: The number of steps between blends.
        step_swap: The number of steps between swaps.
        step_start: The step up to which a blend discards the old `s`.
        step_mode: What counts as a step. With "iteration", every update of the variable counts, and
            a row catches up when it is next touched. With "counter", only updates that touch the
            row count. With "table", every update counts, and all rows are blended or swapped at
            once, in a pass over the whole table.
        use_average: Whether `fit` validates, saves and ends with the average.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`. It
            also takes the arguments of `RowwiseAdagrad`, which come first in the signature.

    State:
        4 bytes per parameter and 4 per row. "counter" adds one integer per row and "iteration" adds
        two. Each takes 4 bytes, or 8 on TensorFlow.
    """

    momentum: float = argument(0.9, "[0, 1]")
    step_ema: int = argument(10000, "[1, inf)")
    step_swap: int = argument(10000, "[1, inf)")
    step_start: int = argument(0, "(-inf, inf)")
    step_mode: str = argument("iteration", ("iteration", "counter", "table"))
    use_average: bool = keyword_only(argument(True))

    def _declare_state(self) -> None:
        self._state.copies["slow"] = Copy("slow weights", pulls_weights=True)
        self._state.keep_average(self._slow_copies)

    def _group_options(self) -> dict[str, Check]:
        options = super()._group_options()
        del options["step_mode"]
        return options

    def _slots(self) -> dict[str, Slot]:
        clocks = dict.fromkeys(_CLOCKS[self.step_mode], RowSlot(is_count=True))
        return {**super()._slots(), "slow": Slot(), **clocks}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        moved = super()._update(w, g, s, h)
        if self.step_mode == "table":
            return moved
        if self.step_mode == "counter":
            c = ops.where(s.n > self.step_start, self.momentum, 0.0)
            s.n = ops.where(s.n < LAST_COUNT, s.n, s.n - REWIND) + 1
            blends, swaps = self._events_at(s.n)
        else:
            since_blend, since_swap = _since(s.e, h.t), _since(s.p, h.t)
            periods = since_blend / self.step_ema
            c = ops.where(s.e > self.step_start, self.momentum**periods, 0.0)
            blends, swaps = since_blend >= self.step_ema, since_swap >= self.step_swap
            s.e, s.p = ops.where(blends, h.t, s.e), ops.where(swaps, h.t, s.p)
        blended = (1 - c) * moved + c * s.slow + (self.momentum - c) * (w - moved)
        s.slow = ops.where(blends, blended, s.slow)
        return ops.where(swaps, s.slow, moved)

    def _events_at(self, count: Value) -> tuple[Condition, Condition]:
        """Returns whether a blend is due at step `count`, and whether a swap is."""
        return count % self.step_ema == 0, count % self.step_swap == 0

    def _sweep_before(self) -> Sweep:
        def start_at_the_weights(w: Value, _: Value, s: SlotValues, h: StepInfo) -> Value:
            s.slow = w
            return w

        return Sweep(lambda h: h.t == 1, start_at_the_weights)

    def _sweep_after(self) -> Sweep | None:
        def is_due(h: StepInfo) -> Condition:
            blends, swaps = self._events_at(h.t + 1)
            return blends | swaps

        def blend_and_swap(w: Value, _: Value, s: SlotValues, h: StepInfo) -> Value:
            blends, swaps = self._events_at(h.t + 1)
            c = ops.where(h.t + 1 > self.step_start, self.momentum, 0.0)
            s.slow = ops.where(blends, c * s.slow + (1 - c) * w, s.slow)
            return ops.where(swaps, s.slow, w)

        return Sweep(is_due, blend_and_swap) if self.step_mode == "table" else None

    def _slow_copies(self) -> Averages:
        """The slow copy of a row that was never blended holds nothing that was learned."""
        average = self._state.average
        assert average
        steps, values = tensors.fetch(self._state["steps"]), {}
        for parameter in self._state.started():
            _, slow, *clocks = (tensors.read(slot.values) for slot in parameter.slots)
            if self.step_mode == "table":
                is_blended = steps[parameter.index] + 1 >= self._step_ema_of(parameter)
            else:
                least = self._step_ema_of(parameter) if self.step_mode == "counter" else 1
                is_blended = tensors.ops.reshape(clocks[0] >= least, (-1, *[1] * (slow.ndim - 1)))
            chosen = select(is_blended, slow, average.training_weights(parameter))
            values[id(parameter.variable)] = tensors.ops.reshape(chosen, parameter.shape)
        return values

    def _step_ema_of(self, parameter: Parameter) -> int:
        return self._as_seen_by(self._matcher.memberships[parameter.index]).step_ema
