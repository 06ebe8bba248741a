"""Row-wise Adagrad that keeps a target network in the second half of each row."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._core import groups
from keras_opt._core import tables as marks
from keras_opt._core.passes import Formula, Hyper, State, Sweep
from keras_opt._core.scalars import Flag, both
from keras_opt._keras import Tensor, Variable
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad


@keras.saving.register_keras_serializable("keras_opt")
class EMAInPlaceRowwiseAdagrad(RowwiseAdagrad):
    """`RowwiseAdagrad` for tables whose rows have a fast half `F` and a slow half `S`, as FBGEMM's.

    After update `t`, if `step_ema` divides `t + 1` and `t + 1 >= step_start`, on all rows:

        S += coef_ema * (F - S)

    That sweeps the table. The tables are those of `FastSlowEmbedding` layers and the variables that
    `tables` matches; the others get plain row-wise Adagrad. Finding no table, or one of odd width,
    is an error. The Adagrad step is on the whole row, so its mean, decay and `max_norm` cover both
    halves. `averaged()` does not show `S`: read it through the layer.

    >>> table = keras.Variable([[1.0, 0.0]], name="table")
    >>> optimizer = ko.EMAInPlaceRowwiseAdagrad(step_ema=1, coef_ema=0.5, tables="table")
    >>> optimizer.apply([np.zeros((1, 2))], [table])
    >>> table.numpy().tolist()
    [[1.0, 0.5]]

    Args:
        step_ema: The updates between blends.
        step_start: No blend comes before this step.
        coef_ema: The weight of the fast half in a blend.
        tables: A pattern for the paths of more variables to split.
        **kwargs: As for `RowwiseAdagrad`, whose arguments come first.

    State:
        4 bytes a row. The slow half is part of the table.
    """

    _kind = "EMAInPlaceRowwiseAdagrad"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        epsilon: float = 1e-8,
        weight_decay: float | None = 0.0,
        weight_decay_mode: str = "decouple",
        max_norm: float | None = None,
        initial_accumulator_value: float = 0.0,
        stochastic_rounding: bool = True,
        step_ema: int = 10,
        step_start: int = 0,
        coef_ema: float = 0.6,
        tables: str | None = None,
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
        self.step_ema = _checks.integer("step_ema", step_ema)
        self.step_start = _checks.integer("step_start", step_start, lowest=None)
        self.coef_ema = _checks.number("coef_ema", coef_ema, "[0, 1]")
        self.tables = None if tables is None else _checks.pattern("tables", tables)

    def _is_due(self, h: Hyper) -> Flag:
        k = h.t + 1
        return both(h.is_split, both(k % self.step_ema == 0, k >= self.step_start))

    def _sweep(self, slow: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        (fast,) = state
        return slow + self.coef_ema * (fast - slow), state

    def _formula(self) -> Formula:
        adagrad = super()._formula()
        return dataclasses.replace(
            adagrad,
            kernel="ema_in_place",
            arguments=(*adagrad.arguments, self.step_ema, self.step_start, self.coef_ema),
            after=Sweep(self._is_due, self._sweep, is_on_halves=True),
        )

    def _split_tables(self, variables: Sequence[Variable]) -> list[bool]:
        named = [
            self.tables is not None and bool(re.search(self.tables, v.path)) for v in variables
        ]
        if self.tables is not None and not any(named):
            raise groups.no_match("tables", self.tables, variables)
        split = [
            is_named or marks.is_split(v) for is_named, v in zip(named, variables, strict=True)
        ]
        if not any(split):
            raise ValueError(
                "EMAInPlaceRowwiseAdagrad found no table to split. Use a "
                "keras_opt.layers.FastSlowEmbedding layer, or name a variable with `tables`."
            )
        for variable, is_split in zip(variables, split, strict=True):
            if is_split and (width := math.prod(variable.shape[1:])) % 2:
                raise ValueError(
                    f"The table '{variable.path}' has the odd width {width}, so it has no fast and "
                    "slow half. Give it an even width, or use keras_opt.layers.FastSlowEmbedding."
                )
        return split

    def _rule_config(self) -> dict[str, Any]:
        names = ("step_ema", "step_start", "coef_ema", "tables")
        return {**super()._rule_config(), **{name: getattr(self, name) for name in names}}
