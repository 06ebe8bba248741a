"""One optimizer for the tables, another for the rest."""

import dataclasses
import gc
import types
from collections.abc import Iterator, Mapping
from typing import Any, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._arguments.declarations import (
    REQUIRED,
    Argument,
    inner_optimizer,
    number_in,
    optimizer_or_name,
)
from keras_opt._optimizer import Wrapper, argument, saved_as
from keras_opt._optimizer.nesting import Nesting, inside, is_stock_scaler
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._step import tables
from keras_opt._step.plan import Enclosure, JointClip, Partition
from keras_opt._types import Config, KerasOptimizer, Variable

# Prefix of the attribute that holds a table's optimizer. Keras uses the attribute's name for that
# optimizer's part of a saved file.
_OF_TABLE = "table_"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ByTable(Mapping[str, KerasOptimizer]):
    """Optimizers by table name. Not a dict, since Keras would save a dict's entries by position."""

    optimizers: dict[str, KerasOptimizer]

    def __getitem__(self, name: str) -> KerasOptimizer:
        return self.optimizers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.optimizers)

    def __len__(self) -> int:
        return len(self.optimizers)

    def __repr__(self) -> str:
        return repr(self.optimizers)


def _one_or_one_for_each(name: str, value: object) -> object:
    if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
        return optimizer_or_name(name, value)
    return _ByTable(
        {key: optimizer_or_name(f"{name}[{key!r}]", value[key]) for key in sorted(value)}
    )


@saved_as("SparseDense")
class SparseDense(Wrapper):
    """Trains the tables of keras_opt's embedding layers with `sparse`, and the rest with `dense`.

        g *= min(1, global_clipnorm / norm(the gradients of both))

    The two optimizers are available as `.sparse` and `.dense`. They must have the same
    `gradient_accumulation_steps` and `loss_scale_factor`. Reading `learning_rate` gives the rate of
    `dense`. Setting it changes both rates, and keeps the ratio that they were created with.

    >>> optimizer = ko.SparseDense(ko.RowwiseAdagrad(0.5), ko.FusedAdam(0.25))
    >>> optimizer.learning_rate = 0.125
    >>> float(optimizer.sparse.learning_rate.numpy())
    0.25

    Args:
        sparse: The optimizer for the tables, usually a row-wise rule. It can also be a dict with an
            optimizer for each table. The key is the table's name in `EmbeddingTables`, or the name
            of its `SparseEmbedding` layer.
        dense: The optimizer of the other variables.
        global_clipnorm: If set, clips the global norm of all gradients, sparse and dense together,
            before each optimizer's own clipping. A step that is not finite is then skipped.
        name: The optimizer's name.

    State:
        None beyond that of the inner optimizers.
    """

    sparse: Any = Argument(REQUIRED, _one_or_one_for_each, is_fixed=True)
    dense: KerasOptimizer = inner_optimizer()
    global_clipnorm: float | None = argument(None, number_in("(0, inf)"))

    def _declare_state(self) -> None:
        self._state.add_number("gradient_norm", "float32")
        *rates, dense = map(_settable_rate, inside(self))
        ratios = [rate / dense if rate is not None and dense else None for rate in rates]
        # In a namespace, out of reach of Keras's attribute tracking.
        self._rates = types.SimpleNamespace(ratios=ratios)

    def _sharing(self) -> dict[str, list[str]]:
        """Maps each optimizer's attribute name to its tables, when `sparse` is a dict."""
        tables_by_id: dict[int, list[str]] = {}
        for name, optimizer in self.sparse.items():
            tables_by_id.setdefault(id(optimizer), []).append(name)
        return {_OF_TABLE + names[0]: names for names in tables_by_id.values()}

    def _inner_optimizers(self) -> dict[str, KerasOptimizer]:
        if not isinstance(self.sparse, _ByTable):
            return {"sparse": self.sparse, "dense": self.dense}
        by_table = {name: self.sparse[own[0]] for name, own in self._sharing().items()}
        return by_table | {"dense": self.dense}

    def _check_combination(self) -> None:
        nesting = Nesting(self).optimizers
        if len(set(map(id, nesting))) < len(nesting):
            raise ValueError(
                "`sparse` and `dense` must not be, or hold, the same optimizer. Make one for each."
            )
        held = (inner for state in Nesting(self).levels for inner in inside(state.optimizer))
        ends = [optimizer for optimizer in held if not isinstance(optimizer, Wrapper)]
        for name in ("gradient_accumulation_steps", "loss_scale_factor"):
            if len(values := {getattr(end, name) for end in ends}) > 1:
                raise ValueError(
                    f"`sparse` and `dense` must have the same `{name}`, as they share each step. "
                    f"Received: {' and '.join(sorted(map(str, values)))}."
                )
        for stock in (end for end in ends if not isinstance(end, Optimizer)):
            if is_stock_scaler(stock):
                raise ValueError(
                    "A LossScaleOptimizer inside SparseDense would unscale only the gradients of "
                    "the optimizer that it wraps. Use keras_opt.FP16Optimizer instead."
                )
            if self.global_clipnorm and stock.gradient_accumulation_steps:
                raise ValueError(
                    "`global_clipnorm` cannot clip the gradients that the stock optimizer "
                    f"'{stock.name}' accumulates internally. Replace it with a keras_opt rule such "
                    "as keras_opt.FusedAdam, or set clipping on `sparse` and `dense` separately."
                )

    def _shares(self, variables: list[Variable]) -> list[list[Variable]]:
        found = [variable for variable in variables if tables.is_table(variable)]
        # `build` is not told of the model, so any frozen table may be the model's. Under `fit`,
        # the link checks that it is.
        if not found:
            gc.collect()  # or the table of a model that is gone could count
        frozen = tables.frozen()
        if not found and not frozen:
            raise tables.none_found()
        others = [variable for variable in variables if not tables.is_table(variable)]
        if not isinstance(self.sparse, _ByTable):
            return [found, others]
        names = [str(tables.name_of(table)) for table in (*found, *frozen)]
        for name in self.sparse:
            _checks.known("table in `sparse`:", name, names)
        if missing := [name for name in names[: len(found)] if name not in self.sparse]:
            raise ValueError(
                f"`sparse` has no optimizer for the table {_checks.listed(missing)}. Add it to the "
                "dict; several names may have the same optimizer."
            )
        sharing = self._sharing().values()
        return [*([v for v in found if tables.name_of(v) in own] for own in sharing), others]

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        if self.global_clipnorm and not enclosure.joint_clip:  # an outer SparseDense's limit wins
            enclosure = dataclasses.replace(enclosure, joint_clip=JointClip(self.global_clipnorm))
        return Wrapper._partitions(self, enclosure)

    @property
    def learning_rate(self) -> Any:
        return self.dense.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        if None in self._rates.ratios or callable(learning_rate):
            raise TypeError(
                "SparseDense can set both learning rates at once only if both are numbers and the "
                "rate of `dense` is not 0, because it keeps their ratio. Set "
                "`optimizer.sparse.learning_rate` and `optimizer.dense.learning_rate` separately."
            )
        self.dense.learning_rate = learning_rate
        for inner, ratio in zip(inside(self)[:-1], self._rates.ratios, strict=True):
            inner.learning_rate = learning_rate * ratio

    def get_config(self) -> Config:
        config, ratios = Wrapper.get_config(self), self._rates.ratios
        if not isinstance(self.sparse, _ByTable):
            return config | {"rate_ratio": ratios[0]}
        parts = zip(self._sharing().values(), inside(self), ratios, strict=False)
        by_table = [
            {"tables": names, "optimizer": _keras.serialized(inner), "rate_ratio": ratio}
            for names, inner, ratio in parts
        ]
        return config | {"sparse": by_table}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        config = cls._arguments_in(config, custom_objects)
        ratios = [config.pop("rate_ratio", None)]
        if isinstance(parts := config["sparse"], list):
            ratios = [part["rate_ratio"] for part in parts]
            config["sparse"] = {name: x["optimizer"] for x in parts for name in x["tables"]}
        optimizer = cls(**config)
        if None not in ratios:
            optimizer._rates.ratios = ratios
        return optimizer


def _settable_rate(optimizer: KerasOptimizer) -> float | None:
    rate = getattr(optimizer, "learning_rate", None)
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None
