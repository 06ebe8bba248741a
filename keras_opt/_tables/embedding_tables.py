"""The layer that looks up many features in many tables at once."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Padding
from keras_opt._kernels.lookup.reference_lookup import side_by_side
from keras_opt._kernels.scalars import dtype_of
from keras_opt._step import tables as marks
from keras_opt._tables import inputs as forms
from keras_opt._tables import stored
from keras_opt._tables.base import Held, TableLayer
from keras_opt._tables.initializing import TableInitializer
from keras_opt._tables.specs import Feature, Table
from keras_opt._types import Config, Tensor, Variable


@dataclasses.dataclass(eq=False)
class _Specs:
    """Hides the two dicts from Keras's attribute tracking, which would reorder and wrap them."""

    tables: dict[str, Table]
    features: dict[str, Feature]


@keras.saving.register_keras_serializable("keras_opt")
class EmbeddingTables(TableLayer):
    """Looks up all of a recommender's features in one call. Its tables are updated in one, too.

    The input is a dict from feature names to ids. Other entries are ignored. With a row-wise rule,
    a step updates only the rows that were looked up. Ids can have these forms, and in each of them
    -1 is padding:

        (batch,)        one row for each example
        (batch, n)      pooled by the feature's combiner; without one, a row for each id
        Bags            bags of any length, pooled by the combiner

    Lists of lists, `tf.RaggedTensor`, sparse tensors and torch's jagged tensors are treated as
    `Bags`. A padding id reads zeros, is left out of pooling and updates no row. Tables are saved by
    name, so a weights file still loads after you add or remove a table.

    >>> tables = ko.layers.EmbeddingTables(
    ...     {"item": ko.Table(100, 4, initializer="ones")},
    ...     {"seen": ko.Feature("item", combiner="sum"), "shown": ko.Feature("item")},
    ... )
    >>> rows = tables({"seen": np.array([[3, 0, -1]]), "shown": np.array([7])})
    >>> keras.ops.convert_to_numpy(rows["seen"]).tolist()
    [[2.0, 2.0, 2.0, 2.0]]

    Args:
        tables: A dict from names to `Table`. A name may contain letters, digits, "_" and "-".
        features: A dict from the names in the input to `Feature`.
        output: "dict" returns each feature's rows under its name. "concat" concatenates them along
            the last axis, in the order of `features`. The output has the layer's compute dtype.
        bad_ids: What happens when an id is out of range. "raise" raises an error, or warns if a
            compiled step cannot raise. With "zeros" the id silently reads zeros, as it always does
            in an exported model.
        **kwargs: `name`, `dtype` and the other arguments of a Keras layer.

    Call arguments:
        inputs: A dict from feature names to ids.

    State:
        `rows * width` values for each table, and twice that with a slow half.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature],
        output: str = "dict",
        bad_ids: str = "raise",
        **kwargs: object,
    ) -> None:
        specs = _Specs(_checked("tables", tables, Table), _checked("features", features, Feature))
        _check_names(specs)
        output = _checks.choice("output", output, ("dict", "concat"))
        bad_ids = _checks.choice("bad_ids", bad_ids, ("raise", "zeros"))
        held = Held.for_new_layer(kwargs)
        super().__init__(**{"autocast": False, **kwargs})
        self._specs, self._held, self._output, self.bad_ids = specs, held, output, bad_ids
        _keras.leave_inputs_alone(self)
        self.build()

    @property
    def tables(self) -> dict[str, Table]:
        return dict(self._specs.tables)

    @property
    def features(self) -> dict[str, Feature]:
        return dict(self._specs.features)

    def table(self, name: str) -> Variable:
        """Returns the variable of the table with this name."""
        return self._held.tables[_checks.known("table", name, self._specs.tables)].values

    def build(self, input_shape: object = None) -> None:
        if self.built:
            return
        for name, table in self._specs.tables.items():
            self._held.tables[name] = own = stored.StoredTable(
                self.add_weight,
                self._held.serving,
                TableInitializer(keras.initializers.get(table.initializer), table.slow_half),
                name=name,
                shape=(table.rows, table.width * (1 + table.slow_half)),
                dtype=table.dtype,
                trainable=table.trainable and self.trainable,
            )
            marks.mark(own.values, name, table.slow_half, masks_zero=False)

    def _note_rows(self, table: str, rows: int) -> None:
        self._specs.tables[table] = dataclasses.replace(self._specs.tables[table], rows=rows)

    def __call__(self, inputs: Mapping[str, object], **kwargs: object) -> Any:
        """Converts the inputs first, because Keras accepts only tensors and tuples of them."""
        return super().__call__(self._as_tensors(inputs), **kwargs)

    @tensors.uncompiled
    def _as_tensors(self, inputs: Mapping[str, object]) -> dict[str, forms.Ids]:
        features = self._specs.features
        if not isinstance(inputs, Mapping):
            raise ValueError(
                f"'{self.name}' takes a dict with the ids of {_checks.listed(features)}. "
                f"Received: a {type(inputs).__name__}."
            )
        if missing := [name for name in features if name not in inputs]:
            raise ValueError(
                f"The input of '{self.name}' lacks the feature {_checks.listed(missing)}. It has "
                f"{_checks.listed(inputs)}. For an example with no id, pass -1."
            )
        raises, tables = self.bad_ids == "raise", self._held.tables
        return {
            name: forms.as_tensors(
                name, inputs[name], feature, tables[feature.table].values, raises
            )
            for name, feature in features.items()
        }

    @tensors.uncompiled
    def call(self, inputs: dict[str, forms.Ids]) -> Tensor | dict[str, Tensor]:
        # With "concat", adjacent features of the same width are written straight into one matrix.
        outputs: list[list[Lookup]] = []
        shapes: list[forms.Axes | None] = []
        last_key = None
        for name, feature in self._specs.features.items():
            lookup, shape = self._lookup(name, feature, inputs[name])
            table = self._specs.tables[feature.table]
            can_join = self._output == "concat" and shape is None and not table.slow_half
            key = (table.width, lookup.table.dtype == "float64") if can_join else None
            if key is None or key != last_key:
                outputs.append([])
                shapes.append(shape)
            outputs[-1].append(lookup)
            last_key = key
        if self._output == "concat":
            forms.check_joinable({name: inputs[name] for name in self._specs.features}, self._axes)

        matrices = stored.look_up(outputs, self._held.tables, self._held.serving)
        results = {
            output[0].name: self._finished(matrix, self._specs.features[output[0].name], shape)
            for output, matrix, shape in zip(outputs, matrices, shapes, strict=True)
        }
        return results if self._output == "dict" else side_by_side(list(results.values()))

    def _lookup(
        self, name: str, feature: Feature, given: forms.Ids
    ) -> tuple[Lookup, forms.Axes | None]:
        """Returns the lookup, and the leading shape of its result (None if that is a matrix)."""
        table = self._held.tables[feature.table].values
        lengths = weights = shape = None
        if isinstance(given, tuple):
            ids, lengths = map(forms.as_integers, given[:2])
            weights = ops.cast(given[2], wide_dtype(table.dtype)) if len(given) == 3 else None
        else:
            ids, shape = forms.as_bags_of_one_size(forms.as_integers(given), bool(feature.combiner))
        combiner, raises = Combiner.named(feature.combiner), self.bad_ids == "raise"
        arguments = ids, lengths, weights, combiner, Padding.MINUS_ONE, not feature.slow, raises
        return Lookup(name, table, *arguments), shape

    def _finished(self, rows: Tensor, feature: Feature, shape: forms.Axes | None) -> Tensor:
        table = self._specs.tables[feature.table]
        if table.slow_half:
            rows = rows[:, table.width :] if feature.slow else rows[:, : table.width]
        if shape is not None:
            rows = ops.reshape(rows, (*shape, table.width))
        return rows if dtype_of(rows) == self.compute_dtype else ops.cast(rows, self.compute_dtype)

    def _axes(self, name: str, given: forms.Ids) -> forms.Axes:
        """The leading axes of a feature's result."""
        if isinstance(given, tuple):
            return (given[1].shape[0],)
        is_pooled = self._specs.features[name].combiner and len(given.shape) > 1
        return tuple(given.shape[:-1] if is_pooled else given.shape)

    def compute_output_spec(self, inputs: dict[str, forms.Ids]) -> object:
        shapes = {
            name: (*self._axes(name, inputs[name]), self._specs.tables[feature.table].width)
            for name, feature in self._specs.features.items()
        }
        if self._output == "dict":
            return {name: keras.KerasTensor(x, self.compute_dtype) for name, x in shapes.items()}
        axes = forms.check_joinable({name: inputs[name] for name in shapes}, self._axes)
        width = sum(self._specs.tables[each.table].width for each in self._specs.features.values())
        return keras.KerasTensor((*axes, width), self.compute_dtype)

    def save_own_variables(self, store: stored.Store) -> None:
        for name, table in self._held.tables.items():
            table.save(store, name)

    def load_own_variables(self, store: stored.Store) -> None:
        tables, saved = self._held.tables, stored.tables_in(store)
        shared = [name for name in tables if name in saved]
        if not shared:
            raise ValueError(
                f"The file has none of the tables {_checks.listed(tables)} of '{self.name}'. "
                f"It has {_checks.listed(saved)} instead. Tables are matched by name, so give "
                "them the names that they were saved with."
            )
        for name in shared:
            tables[name].check_fit(store, name)
        if new := [name for name in tables if name not in saved]:
            message = (
                f"The file has no table {_checks.listed(new)}, so that table keeps its values."
            )
            warnings.warn(message, stacklevel=2)
        if gone := [name for name in saved if name not in tables]:
            message = (
                f"The file's table {_checks.listed(gone)} is not in '{self.name}', so it is "
                "not loaded."
            )
            warnings.warn(message, stacklevel=2)
        for name in shared:
            tables[name].load(store, name)

    def get_config(self) -> Config:
        # Stored as lists, because a dict's order can be lost when a config is copied or saved.
        tables = [
            {"name": name, **vars(table), "initializer": _serialized(table.initializer)}
            for name, table in self._specs.tables.items()
        ]
        features = [{"name": name, **vars(each)} for name, each in self._specs.features.items()]
        own = {"tables": tables, "features": features, "output": self._output}
        return {**super().get_config(), **own, "bad_ids": self.bad_ids}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        def named(spec: type, entries: list[Config]) -> dict[str, Any]:
            return {x["name"]: spec(**{k: x[k] for k in x if k != "name"}) for x in entries}

        own = {"tables": named(Table, config["tables"])}
        return super().from_config(
            {**config, **own, "features": named(Feature, config["features"])}
        )


def _serialized(initializer: object) -> Config:
    return keras.initializers.serialize(keras.initializers.get(initializer))


def _checked(argument: str, given: Any, spec: type) -> dict[str, Any]:
    is_dict = isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
    if not (is_dict and given and all(isinstance(each, spec) for each in given.values())):
        raise ValueError(
            f"`{argument}` must be a dict from names to keras_opt.{spec.__name__}, with at least "
            f"one entry. Received: {argument}={given!r}."
        )
    return dict(given)


def _check_names(specs: _Specs) -> None:
    for name in specs.tables:
        if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
            raise ValueError(
                f"A table's name may use only letters, digits, '_' and '-'. Received: {name!r}."
            )
    for name, feature in specs.features.items():
        if feature.table not in specs.tables:
            raise ValueError(
                f"The feature '{name}' names the unknown table '{feature.table}'. "
                f"The tables are {_checks.listed(specs.tables)}."
            )
        if feature.slow and not specs.tables[feature.table].slow_half:
            raise ValueError(
                f"The feature '{name}' reads the slow half of '{feature.table}', which has none. "
                "Make that table with `slow_half=True`."
            )
