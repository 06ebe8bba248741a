"""One optimizer for the tables, another for the rest."""

import dataclasses
from typing import Any, Self

import keras

from keras_opt._base.arguments import argument, inner_optimizer
from keras_opt._base.optimizer import Optimizer, is_stock_scaler
from keras_opt._base.wrapper import Wrapper
from keras_opt._keras import callers
from keras_opt._step import tables
from keras_opt._step.plan import Enclosure, JointClip, Partition
from keras_opt._types import Config, KerasOptimizer, Variable


@keras.saving.register_keras_serializable("keras_opt")
class SparseDense(Wrapper):
    """Gives the tables of keras_opt's embedding layers to `sparse`, and all else to `dense`.

        g *= min(1, global_clipnorm / norm(the gradients of both))

    The two are `.sparse` and `.dense`, and must agree in `gradient_accumulation_steps` and
    `loss_scale_factor`. `learning_rate` reads that of `dense`. Setting it keeps the ratio that the
    two were made with.

    >>> optimizer = ko.SparseDense(ko.RowwiseAdagrad(0.5), ko.FusedAdam(0.25))
    >>> optimizer.learning_rate = 0.125
    >>> float(optimizer.sparse.learning_rate.numpy())
    0.25

    Args:
        sparse: The optimizer of the tables, usually a row-wise rule.
        dense: The optimizer of the other variables.
        global_clipnorm: If set, clips one norm across both, before their own clipping.
        name: The optimizer's name.

    State:
        None beyond that of the two.
    """

    sparse: KerasOptimizer = inner_optimizer()
    dense: KerasOptimizer = inner_optimizer()
    global_clipnorm: float | None = argument(None, "(0, inf)")

    def _set_up(self) -> None:
        self._state.add_number("gradient_norm", "float32")
        rates = [_settable_rate(half) for half in (self.sparse, self.dense)]
        self._ratio = rates[0] / rates[1] if rates[0] is not None and rates[1] else None

    def _check_combination(self) -> None:
        nesting = list(self._nesting())
        if len(set(map(id, nesting))) < len(nesting):
            raise ValueError(
                "`sparse` and `dense` must not be, or hold, the same optimizer. Make one for each."
            )
        ends = [optimizer for optimizer in nesting if not isinstance(optimizer, Wrapper)]
        for name in ("gradient_accumulation_steps", "loss_scale_factor"):
            if len(values := {getattr(end, name) for end in ends}) > 1:
                raise ValueError(
                    f"`sparse` and `dense` must have the same `{name}`, as they share each step. "
                    f"Received: {' and '.join(sorted(map(str, values)))}."
                )
        for stock in (end for end in ends if not isinstance(end, Optimizer)):
            if is_stock_scaler(stock):
                raise ValueError(
                    "A LossScaleOptimizer would unscale only its own half of SparseDense. "
                    "Use keras_opt.FP16Optimizer instead."
                )
            if self.global_clipnorm and stock.gradient_accumulation_steps:
                raise ValueError(
                    f"`global_clipnorm` cannot see the sums that stock optimizer '{stock.name}' "
                    "accumulates. Use keras_opt.FusedAdam there, or clip in each half."
                )

    def _shares(self, variables: list[Variable]) -> list[list[Variable]]:
        found = [variable for variable in variables if tables.is_table(variable)]
        model = None if found else callers.model()
        if not found and not (model and any(map(tables.is_table, model.non_trainable_variables))):
            raise ValueError(
                "SparseDense found no trainable table for `sparse`. Use keras_opt.layers."
                "SparseEmbedding or FastSlowEmbedding in place of keras.layers.Embedding. If the "
                "tables are frozen, train with the `dense` optimizer alone."
            )
        return [found, [variable for variable in variables if not tables.is_table(variable)]]

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        if self.global_clipnorm and not enclosure.joint_clip:  # of two, the outer one applies
            enclosure = dataclasses.replace(enclosure, joint_clip=JointClip(self.global_clipnorm))
        return Wrapper._partitions(self, enclosure)

    def _measures_norm(self) -> bool:
        return bool(self.global_clipnorm)

    @property
    def learning_rate(self) -> Any:
        return self.dense.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        if self._ratio is None or callable(learning_rate):
            raise TypeError(
                "SparseDense can keep the ratio of two rates only if both are numbers, and that of "
                "`dense` is not 0. Set `optimizer.sparse.learning_rate` and `.dense.learning_rate`."
            )
        self.dense.learning_rate = learning_rate
        self.sparse.learning_rate = learning_rate * self._ratio

    def _own_config(self) -> Config:
        return Wrapper._own_config(self) | {"rate_ratio": self._ratio}

    @classmethod
    def _from_own_config(cls, config: Config) -> Self:
        ratio = config.pop("rate_ratio", None)
        optimizer = cls(**config)
        optimizer._ratio = optimizer._ratio if ratio is None else ratio
        return optimizer


def _settable_rate(optimizer: KerasOptimizer) -> float | None:
    rate = getattr(optimizer, "learning_rate", None)
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None
