"""The layer that looks up many features in many tables at once."""

import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._keras import callers
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Padding
from keras_opt._kernels.lookup.reference_lookup import side_by_side
from keras_opt._kernels.scalars import dtype_of
from keras_opt._step import tables as marks
from keras_opt._tables import inputs as forms
from keras_opt._tables import lookup as lookups
from keras_opt._tables import packing, stored
from keras_opt._tables.base import Held, TableLayer
from keras_opt._tables.initializing import TableInitializer
from keras_opt._tables.meaning import Meaning
from keras_opt._tables.specs import Feature, Table
from keras_opt._types import Config, Tensor, Variable

_RECORD = ".meaning"  # the key in a weights file of the tables' names and their `Meaning`
_MOST_PLANS = 8  # training and evaluation, each with a short last batch, for two towers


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
    `Bags`. A padding id reads zeros, is left out of pooling and updates no row. An unpooled list
    carries a Keras mask. Tables are saved by name, so a weights file still loads after you add or
    remove a table. The layer takes rows, so hash raw ids with `TableDataset` or `rows_of`.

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
        bad_ids: What happens when an id is out of range. "raise" raises an error, or warns in a
            step that you compile. With "zeros" the id silently reads zeros, as it always does
            in an exported model.
        **kwargs: `name`, `dtype` and the other arguments of a Keras layer.

    Call arguments:
        inputs: A dict from feature names to ids, or a packed batch of a `TableDataset`.
        features: The names of the features to look up, such as those of one tower. None means all.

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
        specs = Meaning(_checked("tables", tables, Table), _checked("features", features, Feature))
        _check_names(specs)
        output = _checks.choice("output", output, ("dict", "concat"))
        bad_ids = _checks.choice("bad_ids", bad_ids, ("raise", "zeros"))
        held = Held.for_new_layer(kwargs)
        super().__init__(**{"autocast": False, **kwargs})
        self._meaning, self._held, self._output, self.bad_ids = specs, held, output, bad_ids
        _keras.leave_inputs_alone(self)
        self.build()

    @property
    def tables(self) -> dict[str, Table]:
        return dict(self._meaning.tables)

    @property
    def features(self) -> dict[str, Feature]:
        return dict(self._meaning.features)

    def table(self, name: str) -> Variable:
        """Returns the variable of the table with this name. An int8 table comes decoded."""
        return self._held.tables[_checks.known("table", name, self._meaning.tables)].whole()

    def rows_of(self, name: str, ids: object) -> np.ndarray:
        """Returns the rows that raw ids have in a table, as `TableDataset` gives them.

        Args:
            name: The name of a table, or of a feature that reads it.
            ids: One id or a column of them. A missing id gets -1.
        """
        from keras_opt._tables import reading  # late, as it imports pyarrow

        meaning = self._meaning
        _checks.known("table", name, {**meaning.tables, **meaning.features})
        table = name if name in meaning.tables else meaning.features[name].table
        converter = reading.Converter(
            meaning.tables, {}, dict(meaning.ids), self.bad_ids == "raise"
        )
        return reading.rows_of(converter, table, ids)

    def build(self, input_shape: object = None) -> None:
        if self.built:
            return
        for name, table in self._meaning.tables.items():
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

    def _is_hashed(self, table: str) -> bool:
        return self._meaning.is_hashed(table)

    def _note_rows(self, table: str, rows: int) -> None:
        self._meaning.tables[table] = dataclasses.replace(self._meaning.tables[table], rows=rows)
        self._held.plans = {}

    def __call__(
        self, inputs: Mapping[str, object], features: Sequence[str] | None = None, **kwargs: object
    ) -> Any:
        """Converts the inputs first, because Keras accepts only tensors and tuples of them."""
        if features is not None:
            kwargs["features"] = features = self._meaning.chosen(features)
        return super().__call__(self._as_tensors(inputs, features), **kwargs)

    @tensors.uncompiled
    def _as_tensors(
        self, inputs: Mapping[str, Any], chosen: Sequence[str] | None
    ) -> dict[str, forms.Ids]:
        meaning, raises = self._meaning, self.bad_ids == "raise"
        names = list(meaning.features) if chosen is None else chosen
        if not (isinstance(inputs, Mapping) and names):
            raise ValueError(
                f"'{self.name}' takes a dict with the ids of one or more of "
                f"{_checks.listed(meaning.features)}. Received: a {type(inputs).__name__}, for "
                f"{_checks.listed(names)}."
            )
        found: dict[str, forms.Ids] = {
            key: forms.as_tensor(inputs[key]) for key in packing.KEYS if key in inputs
        }
        if meaning.is_packed is None and forms.is_from_input(
            next(iter(found.values()), inputs.get(names[0]))
        ):
            meaning.is_packed = bool(found)
        if found and chosen is not None:
            inputs, found = packing.unpacked(meaning, {**inputs, **found}), {}
        elif found:
            inside = packing.names_in(meaning, found)
            names = [name for name in names if name not in inside]
        if missing := [name for name in names if name not in inputs]:
            raise ValueError(
                f"The input of '{self.name}' lacks the feature {_checks.listed(missing)}. It has "
                f"{_checks.listed(inputs)}. For an example with no id, pass -1. To look up only "
                "some features, name them in `features`."
            )
        for name in names:
            feature = meaning.features[name]
            table = self._held.tables[feature.table].values
            found[name] = forms.as_tensors(name, inputs[name], feature, table, raises)
            if form := forms.form_of_input(found[name]):
                meaning.bind(name, form)
        return found

    @tensors.uncompiled
    def call(
        self, inputs: dict[str, forms.Ids], features: Sequence[str] | None = None
    ) -> Tensor | dict[str, Tensor]:
        names, held = list(features or self._meaning.features), self._held
        columns = packing.split(self._meaning, inputs)
        key = None if held.serving else self._situation(inputs, names)
        if known := held.plans.get(key):
            prepared, ends = known
            matrices = prepared.look_up(forms.tensors_in(columns))
        else:
            outputs, ends = self._outputs(packing.named(self._meaning, columns), names)
            matrices = stored.look_up(outputs, held.tables, held.serving)
            is_plain = key and all(shape is None for _, shape in ends)
            if is_plain and (prepared := lookups.prepared(outputs, forms.tensors_in(columns))):
                held.plans = dict([*held.plans.items(), (key, (prepared, ends))][-_MOST_PLANS:])
        results = {
            name: self._finished(matrix, self._meaning.features[name], shape)
            for matrix, (name, shape) in zip(matrices, ends, strict=True)
        }
        return results if self._output == "dict" else side_by_side(list(results.values()))

    def _situation(self, inputs: dict[str, forms.Ids], names: list[str]) -> Hashable:
        """Eager calls that agree in this can skip the Python that runs for each feature."""
        tables = [each.values for each in self._held.tables.values()]
        found = lookups.situation(tables, forms.tensors_in(inputs))
        arity = (len(x) if isinstance(x, tuple) else 0 for x in inputs.values())
        return found and (found, self.bad_ids, *inputs, *arity, *names)

    def _outputs(
        self, inputs: dict[str, forms.Ids], names: list[str]
    ) -> tuple[list[list[Lookup]], list[tuple[str, forms.Axes | None]]]:
        """Also returns each output's first feature, and the leading shape to give it."""
        # With "concat", adjacent features of the same width are written straight into one matrix.
        outputs: list[list[Lookup]] = []
        ends = []
        last_key = None
        for name in names:
            feature = self._meaning.features[name]
            lookup, shape = self._lookup(name, feature, inputs[name])
            table = self._meaning.tables[feature.table]
            can_join = self._output == "concat" and shape is None and not table.slow_half
            key = (table.width, lookup.table.dtype == "float64") if can_join else None
            if key is None or key != last_key:
                outputs.append([])
                ends.append((name, shape))
            outputs[-1].append(lookup)
            last_key = key
        if self._output == "concat":
            forms.check_joinable({name: inputs[name] for name in names}, self._axes)
        return outputs, ends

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
        table = self._meaning.tables[feature.table]
        if table.slow_half:
            rows = rows[:, table.width :] if feature.slow else rows[:, : table.width]
        if shape is not None:
            rows = ops.reshape(rows, (*shape, table.width))
        return rows if dtype_of(rows) == self.compute_dtype else ops.cast(rows, self.compute_dtype)

    def _axes(self, name: str, given: forms.Ids) -> forms.Axes:
        """The leading axes of a feature's result."""
        if isinstance(given, tuple):
            return (given[1].shape[0],)
        is_pooled = self._meaning.features[name].combiner and len(given.shape) > 1
        return tuple(given.shape[:-1] if is_pooled else given.shape)

    def compute_output_spec(
        self, inputs: dict[str, forms.Ids], features: Sequence[str] | None = None
    ) -> object:
        meaning = self._meaning
        inputs = packing.unpacked(meaning, inputs)
        widths = {
            x: meaning.tables[meaning.features[x].table].width for x in features or meaning.features
        }
        if self._output == "dict":
            shapes = {name: (*self._axes(name, inputs[name]), x) for name, x in widths.items()}
            return {name: keras.KerasTensor(x, self.compute_dtype) for name, x in shapes.items()}
        axes = forms.check_joinable({name: inputs[name] for name in widths}, self._axes)
        return keras.KerasTensor((*axes, sum(widths.values())), self.compute_dtype)

    def compute_mask(self, inputs: dict[str, Any], previous_mask: object = None) -> object:
        """False at the padding of each unpooled list. Joined lists have padding where all do."""
        meaning = self._meaning
        masks = {
            name: keras.ops.greater_equal(ids, 0)
            for name, ids in inputs.items()
            if meaning.has_masks and name in meaning.features
            if not meaning.features[name].combiner and len(ids.shape) > 1
        }
        if not masks or self._output == "concat":
            return functools.reduce(keras.ops.logical_or, masks.values()) if masks else None
        names = (*inputs.keys() & meaning.features.keys(), *packing.names_in(meaning, inputs))
        return {name: masks.get(name) for name in names}

    def save_own_variables(self, store: stored.Store) -> None:
        record = {"tables": list(self._held.tables), **self._meaning.record()}
        store[_RECORD] = np.frombuffer(json.dumps(record).encode(), "uint8")
        for name, table in self._held.tables.items():
            table.save(store, name)

    def load_own_variables(self, store: stored.Store) -> None:
        tables, saved = self._held.tables, [x for x in stored.tables_in(store) if x != _RECORD]
        record = json.loads(np.asarray(store[_RECORD]).tobytes()) if _RECORD in store else None
        if record and (lost := [name for name in record["tables"] if name not in saved]):
            raise ValueError(f"The file was cut short, and lacks the table {_checks.listed(lost)}.")
        shared = [name for name in tables if name in saved]
        new, gone = [x for x in tables if x not in saved], [x for x in saved if x not in tables]
        load = callers.file_load()
        if not shared or (new and gone and not (load and load.skips_mismatches)):
            raise ValueError(
                f"The file has none of the tables {_checks.listed(new)} of '{self.name}'. It has "
                f"{_checks.listed(gone)} instead. Tables are matched by name, so give them the "
                "names that they were saved with. To load the others alone, pass "
                "`skip_mismatch=True`."
            )
        for name in shared:
            tables[name].check_fit(store, name)
        if new:
            message = (
                f"The file has no table {_checks.listed(new)}, so that table keeps its values."
            )
            warnings.warn(message, stacklevel=2)
        if gone:
            message = f"The file's table {_checks.listed(gone)} is not loaded: the layer has none."
            warnings.warn(message, stacklevel=2)
        self._meaning.take_record(record or self._meaning.record_of_old_file(shared))
        self._held.plans = {}
        for name in shared:
            tables[name].load(store, name)

    def get_config(self) -> Config:
        # Stored as lists, because a dict's order can be lost when a config is copied or saved.
        tables = [
            {"name": name, **vars(table), "initializer": _serialized(table.initializer)}
            for name, table in self._meaning.tables.items()
        ]
        features = [{"name": name, **vars(each)} for name, each in self._meaning.features.items()]
        own = {"tables": tables, "features": features, "output": self._output}
        return {
            **super().get_config(),
            **own,
            "bad_ids": self.bad_ids,
            "meaning": self._meaning.record(),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        def named(spec: type, entries: list[Config]) -> dict[str, Any]:
            return {x["name"]: spec(**{k: x[k] for k in x if k != "name"}) for x in entries}

        config = {
            **config,
            "tables": named(Table, config["tables"]),
            "features": named(Feature, config["features"]),
        }
        record = config.pop("meaning", None)
        layer = super().from_config(config)
        layer._meaning.has_masks = bool(record and record["has_masks"])
        if record:
            layer._meaning.take_record(record)
        return layer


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


def _check_names(specs: Meaning) -> None:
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
