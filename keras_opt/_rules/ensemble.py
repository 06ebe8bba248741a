"""Row-wise Adagrad with a slow copy that is averaged and swapped in from time to time."""

import dataclasses
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._backend import ops, tensors
from keras_opt._core.averaging import Average
from keras_opt._core.passes import Formula, Hyper, Member, Slot, State, Sweep
from keras_opt._core.scalars import Flag, dtype_of, either, is_known, real, select
from keras_opt._keras import Tensor
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad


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

    _kind = "EnsembleRowwiseAdagrad"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        epsilon: float = 1e-8,
        weight_decay: float | None = 0.0,
        weight_decay_mode: str = "decouple",
        max_norm: float | None = None,
        initial_accumulator_value: float = 0.0,
        stochastic_rounding: bool = True,
        momentum: float = 0.9,
        step_ema: int = 10000,
        step_swap: int = 10000,
        step_start: int = 0,
        step_mode: str = "iteration",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            epsilon,
            weight_decay,
            weight_decay_mode,
            max_norm,
            initial_accumulator_value,
            stochastic_rounding,
            **kwargs,
        )
        self.momentum = _checks.number("momentum", momentum, "[0, 1]")
        self.step_ema = _checks.integer("step_ema", step_ema)
        self.step_swap = _checks.integer("step_swap", step_swap)
        self.step_start = _checks.integer("step_start", step_start, lowest=None)
        self.step_mode = _checks.choice("step_mode", step_mode, ("iteration", "counter", "table"))
        self._parts.average = Average(self, self._slow_copies)

    def _step(
        self, w: Tensor, g: Tensor, state: State, h: Hyper, c: Tensor, blends: Flag, swaps: Flag
    ) -> tuple[Tensor, State]:
        moved, (a, s) = self._adagrad(w, g, state[:2], h)
        s = ops.where(blends, (1 - c) * moved + c * s + (self.momentum - c) * (w - moved), s)
        return ops.where(swaps, s, moved), (a, s)

    def _by_counter(self, w: Tensor, g: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        n = state[2]
        c = select(n > self.step_start, self.momentum, 0.0, h.dtype)
        blends, swaps = (n + 1) % self.step_ema == 0, (n + 1) % self.step_swap == 0
        w, (a, s) = self._step(w, g, state, h, c, blends, swaps)
        return w, (a, s, n + 1)

    def _by_iteration(self, w: Tensor, g: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        e, p = state[2:]
        t = h.t if is_known(h.t) else ops.cast(h.t, dtype_of(e))
        mu = tensors.constant(self.momentum, h.dtype, w)
        c = select(e > self.step_start, ops.power(mu, real(t - e, h.dtype) / self.step_ema), 0.0)
        blends, swaps = t - e >= self.step_ema, t - p >= self.step_swap
        w, (a, s) = self._step(w, g, state, h, c, blends, swaps)
        return w, (a, s, select(blends, t, e), select(swaps, t, p))

    def _table_events(self, h: Hyper) -> tuple[Flag, Flag]:
        k = h.t + 1
        return k % self.step_ema == 0, k % self.step_swap == 0

    def _sweep(self, w: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        (a, s), (blends, swaps) = state, self._table_events(h)
        c = select(h.t + 1 > self.step_start, self.momentum, 0.0, h.dtype)
        s = select(blends, c * s + (1 - c) * w, s)
        return select(swaps, s, w), (a, s)

    def _formula(self) -> Formula:
        adagrad, mode = super()._formula(), self.step_mode
        update, clocks = {
            "counter": (self._by_counter, "n"),
            "iteration": (self._by_iteration, "ep"),
            "table": (self._adagrad, ""),
        }[mode]
        schedule = self.momentum, self.step_ema, self.step_swap, self.step_start
        after = Sweep(lambda h: either(*self._table_events(h)), self._sweep)
        return dataclasses.replace(
            adagrad,
            kernel=f"ensemble_{mode}",
            update=update,
            arguments=(*adagrad.arguments, *schedule),
            slots=(*adagrad.slots, Slot("slow"), *(Slot(name, "row", "int") for name in clocks)),
            before=Sweep(lambda h: h.t == 1, lambda w, state, h: (w, (state[0], w, *state[2:]))),
            after=after if mode == "table" else None,
        )

    def _slow_copies(self) -> list[tuple[Member, Tensor | None]]:
        pairs = zip(self._state.members, tensors.fetch(self._state.steps), strict=True)
        return [(member, tensors.read(member.slots[1]) if t else None) for member, t in pairs]

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        # Or the next swap would undo an outer wrapper's average.
        for member in self._state.members:
            if id(member.variable) in kept:
                tensors.assign(member.slots[1], kept[id(member.variable)])

    def _rule_config(self) -> dict[str, Any]:
        names = ("momentum", "step_ema", "step_swap", "step_start", "step_mode")
        return {**super()._rule_config(), **{name: getattr(self, name) for name in names}}
