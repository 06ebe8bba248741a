"""Row-wise Adagrad that keeps a target network in the second half of each row."""

import math
import re
from collections.abc import Sequence

from keras_opt import _checks
from keras_opt._arguments import groups
from keras_opt._arguments.schedules import Check
from keras_opt._optimizer import argument, saved_as
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad
from keras_opt._step import tables as marks
from keras_opt._trace import StepInfo, Sweep
from keras_opt._trace.values import Condition
from keras_opt._types import Variable


@saved_as("EMAInPlaceRowwiseAdagrad")
class EMAInPlaceRowwiseAdagrad(RowwiseAdagrad):
    """`RowwiseAdagrad` for rows with a fast half `F` and a slow half `S`, as in FBGEMM.

    After update `t`, if `step_ema` divides `t + 1` and `t + 1 >= step_start`, every row is blended:

        S += coef_ema * (F - S)

    A blend is a pass over the whole table. It applies to the tables of `FastSlowEmbedding` layers,
    to each `Table` with `slow_half=True`, and to the variables that `tables` matches. Other
    variables get plain row-wise Adagrad. It is an error if there is no such table, or if one has an
    odd width.

    The Adagrad step works on the whole row, so its mean, weight decay and `max_norm` cover both
    halves. `averaged()` does not swap in `S`: read it through the layer.

    >>> table = keras.Variable([[1.0, 0.0]], name="table")
    >>> optimizer = ko.EMAInPlaceRowwiseAdagrad(step_ema=1, coef_ema=0.5, tables="table")
    >>> optimizer.apply([np.zeros((1, 2))], [table])
    >>> table.numpy().tolist()
    [[1.0, 0.5]]

    Args:
        step_ema: The number of updates between blends.
        step_start: The first step at which a blend may happen.
        coef_ema: The weight of the fast half in a blend.
        tables: A regular expression. Variables whose path matches are also split into two halves.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`. It
            also takes the arguments of `RowwiseAdagrad`, which come first in the signature.

    State:
        4 bytes per row. The slow half is part of the table.
    """

    step_ema: int = argument(10, "[1, inf)")
    step_start: int = argument(0, "(-inf, inf)")
    coef_ema: float = argument(0.6, "[0, 1]")
    tables: str | None = argument(None, _checks.pattern, fixed=True)

    def _group_options(self) -> dict[str, Check]:
        options = super()._group_options()
        del options["tables"]
        return options

    def _sweep_after(self) -> Sweep | None:
        def is_due(h: StepInfo) -> Condition:
            return ((h.t + 1) % self.step_ema == 0) & (h.t + 1 >= self.step_start)

        if not self._variant:  # the variable has no slow half
            return None
        return Sweep(
            is_due, lambda slow, fast, s, h: slow + self.coef_ema * (fast - slow), is_on_halves=True
        )

    def _is_named(self, variable: Variable) -> bool:
        return self.tables is not None and bool(re.search(self.tables, variable.path))

    def _check_paths(self, variables: Sequence[Variable]) -> None:
        if self.tables is not None and not any(map(self._is_named, variables)):
            raise groups.no_match("tables", self.tables, variables)
        if not any(self._variants_of(variables)):
            raise ValueError(
                "EMAInPlaceRowwiseAdagrad found no table to split. Use a "
                "keras_opt.layers.FastSlowEmbedding layer, or name a variable with `tables`."
            )

    def _variants_of(self, variables: Sequence[Variable]) -> Sequence[bool]:
        return list(map(self._is_split, variables))

    def _is_split(self, variable: Variable) -> bool:
        is_split = self._is_named(variable) or marks.is_split(variable)
        if is_split and (width := math.prod(variable.shape[1:])) % 2:
            raise ValueError(
                f"The table '{variable.path}' has the odd width {width}, so it has no fast and "
                "slow half. Give it an even width, or use keras_opt.layers.FastSlowEmbedding."
            )
        return is_split
