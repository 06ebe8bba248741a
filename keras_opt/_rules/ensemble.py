"""Row-wise Adagrad with a slow copy that is averaged and swapped in from time to time."""

import warnings
from collections.abc import Sequence

import keras

from keras_opt._backend import ops, tensors
from keras_opt._base.arguments import argument
from keras_opt._base.averaging import Averages
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.row_formula import HandwrittenKernel, RowFormula, RowState, Sweep
from keras_opt._kernels.scalars import both, dtype_of, either, is_known, never, real, select
from keras_opt._kernels.slots import RowSlot, Slot
from keras_opt._kernels.step_values import StepValues
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad
from keras_opt._types import Flag, Tensor


@keras.saving.register_keras_serializable("keras_opt")
class EnsembleRowwiseAdagrad(RowwiseAdagrad):
    """`RowwiseAdagrad` with a slow copy `s` of each variable, after FBGEMM's ensemble optimizer.

    Every `step_ema` steps `s` is blended with the weights, and every `step_swap` steps the weights
    take `s`. Until `step_start` a blend forgets the old `s`, so that early swaps cause no bump in
    the loss. `averaged()` shows `s`. Unlike FBGEMM's, it starts at the weights and not at zero.

    After the Adagrad step, which took `delta` off the row:

        s = c * s + (1 - c) * w + (momentum - c) * delta        on a blend
        w = s                                                   on a swap

    `step_mode` sets the clock. `e` and `p` are the `t` of the row's last blend and last swap, and
    `n` counts the earlier updates that touched it. Where its condition fails, `c` is 0.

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
    [[1.0], [1.0]]

    Args:
        momentum: The weight of the old `s` in a blend.
        step_ema: The steps between blends.
        step_swap: The steps between swaps.
        step_start: The step up to which blends forget the old `s`.
        step_mode: What a step is. "iteration": an update of the variable; a row catches up when it
            is next touched. "counter": an update that touches the row. "table": an update of the
            variable, and all rows are blended or swapped at once, which sweeps the table.
        **kwargs: As for `RowwiseAdagrad`, whose arguments come first.

    State:
        4 bytes a parameter and 4 a row. "counter" adds one clock a row and "iteration" two; a clock
        is 4 bytes, or 8 on TensorFlow.
    """

    momentum: float = argument(0.9, "[0, 1]")
    step_ema: int = argument(10000, "[1, inf)")
    step_swap: int = argument(10000, "[1, inf)")
    step_start: int = argument(0, "(-inf, inf)")
    step_mode: str = argument("iteration", ("iteration", "counter", "table"))

    def _set_up(self) -> None:
        self._state.keep_average(self._slow_copies, self._warn_of_rows_never_blended)

    def _step(
        self,
        w: Tensor,
        g: Tensor,
        state: RowState,
        h: StepValues,
        c: Tensor,
        blends: Flag,
        swaps: Flag,
    ) -> tuple[Tensor, RowState]:
        moved, (a, s) = self._adagrad(w, g, state[:2], h)
        s = ops.where(blends, (1 - c) * moved + c * s + (self.momentum - c) * (w - moved), s)
        return ops.where(swaps, s, moved), (a, s)

    def _by_counter(
        self, w: Tensor, g: Tensor, state: RowState, h: StepValues
    ) -> tuple[Tensor, RowState]:
        n = state[2]
        c = select(n > self.step_start, self.momentum, 0.0, h.dtype)
        blends, swaps = (n + 1) % self.step_ema == 0, (n + 1) % self.step_swap == 0
        w, (a, s) = self._step(w, g, state, h, c, blends, swaps)
        return w, (a, s, n + 1)

    def _by_iteration(
        self, w: Tensor, g: Tensor, state: RowState, h: StepValues
    ) -> tuple[Tensor, RowState]:
        e, p = state[2:]
        t = h.t if is_known(h.t) else ops.cast(h.t, dtype_of(e))
        mu = tensors.constant(self.momentum, h.dtype, w)
        c = select(e > self.step_start, ops.power(mu, real(t - e, h.dtype) / self.step_ema), 0.0)
        blends, swaps = t - e >= self.step_ema, t - p >= self.step_swap
        w, (a, s) = self._step(w, g, state, h, c, blends, swaps)
        return w, (a, s, select(blends, t, e), select(swaps, t, p))

    def _table_events(self, h: StepValues) -> tuple[Flag, Flag]:
        k = h.t + 1
        return k % self.step_ema == 0, k % self.step_swap == 0

    def _sweep(self, w: Tensor, state: RowState, h: StepValues) -> tuple[Tensor, RowState]:
        (a, s), (blends, swaps) = state, self._table_events(h)
        c = select(h.t + 1 > self.step_start, self.momentum, 0.0, h.dtype)
        s = select(blends, c * s + (1 - c) * w, s)
        return select(swaps, s, w), (a, s)

    def _row_formula(self) -> RowFormula:
        adagrad, mode = super()._row_formula(), self.step_mode
        update, clocks = {
            "counter": (self._by_counter, ("n",)),
            "iteration": (self._by_iteration, ("e", "p")),
            "table": (self._adagrad, ()),
        }[mode]
        schedule = self.momentum, self.step_ema, self.step_swap, self.step_start
        whole_table = Sweep(lambda h: either(*self._table_events(h)), self._sweep)
        return RowFormula(
            HandwrittenKernel(f"ensemble_{mode}", (*adagrad.kernel.arguments, *schedule)),
            update,
            {**adagrad.slots, "slow": Slot(), **dict.fromkeys(clocks, RowSlot(is_count=True))},
            # The slow copy starts at the weights.
            before=Sweep(lambda h: h.t == 1, lambda w, state, h: (w, (state[0], w, *state[2:]))),
            after=whole_table if mode == "table" else None,
            periods=(self.step_ema, self.step_swap),
        )

    def _slow_copies(self) -> Averages:
        slow, steps = self._state.owned("slow"), tensors.fetch(self._state["steps"])
        return [
            tensors.read(slow[id(parameter.variable)]) if t else None
            for parameter, t in zip(self._state.parameters, steps, strict=True)
        ]

    def _warn_of_rows_never_blended(self) -> None:
        steps = tensors.fetch(self._state["steps"])
        for parameter, t in zip(self._state.parameters, steps, strict=True):
            a, _, *clocks = (tensors.read(slot.values) for slot in parameter.slots)
            if self.step_mode == "table":
                is_unblended = t + 1 < self.step_ema
            else:
                is_unblended = clocks[0] < (self.step_ema if self.step_mode == "counter" else 1)
            is_lost = both(a != self.initial_accumulator_value, is_unblended)
            if not never(is_lost) and bool(ops.any(is_lost)):
                warnings.warn(
                    f"Some trained rows of '{parameter.variable.path}' have never been blended "
                    "into the slow copy, so the average holds their initial values. Lower "
                    f"`step_ema`, which is {self.step_ema}, or use the training weights.",
                    stacklevel=2,
                )

    def _start_afresh(self, parameters: Sequence[Parameter]) -> None:
        super()._start_afresh(parameters)
        self._forget_old_weights({id(p.variable): p.current() for p in parameters})

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        # Or the next swap would undo an outer wrapper's average.
        for key, slow in self._state.owned("slow").items():
            if key in kept:
                tensors.assign(slow, kept[key])
