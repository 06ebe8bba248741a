"""Gives a dataset's examples the form that its layer, and the model around it, expect."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._tables import packing
from keras_opt._tables.examples import Examples, Key, Lists
from keras_opt._tables.meaning import (
    BAGS,
    HASHED,
    ONE_ID,
    PADDED,
    ROWS,
    WEIGHTED_BAGS,
    Form,
    Meaning,
)
from keras_opt._tables.specs import Bags
from keras_opt._tables.survey import Survey


class Batches:
    """It asks the layer's `Meaning` at each use, since a model may be built after the dataset."""

    def __init__(
        self, meaning: Meaning, survey: Survey, targets: Mapping[str, Any], packs: bool
    ) -> None:
        """`targets` has, for `y` and `sample_weight`, the type that holds their columns, if any."""
        self._meaning, self._survey, self._targets, self._packs = meaning, survey, targets, packs
        self._longest = {name: int(lengths[0]) for name, lengths in survey.longest.items()}
        self.pooled = [name for name in self._longest if meaning.features[name].combiner]
        self._taken: set[str] | None = None  # the entries that the model has an input for
        names = (
            key.name
            for key in (*survey.numbers, *(Key("x", x) for x in self._longest))
            if key.argument == "x"
        )
        self._tables = {meaning.features[str(x)].table for x in names if x in meaning.features}
        self._row_maps: dict[str, object] = {}

    def settle(self, kinds: Mapping[str, str], listed: Mapping[str, bool]) -> None:
        """Records what the layer did not know yet. It changes nothing if the data does not fit."""
        meaning = self._meaning
        forms = {
            name: meaning.forms.get(name) or self._first_form(name, listed.get(name, False))
            for name in self._longest
        }
        for name, form in forms.items():
            self._check_form(name, form)
        if self._is_packed and (
            missing := [
                x
                for x in meaning.features
                if x not in forms and Key("x", x) not in self._survey.numbers
            ]
        ):
            raise ValueError(
                f"A packed batch holds all features. `x` lacks {_checks.listed(missing)}."
            )
        meaning.forms |= forms
        for table, kind in kinds.items():
            meaning.settle_ids(table, kind)
        self._row_maps = {x: meaning.row_map(x) for x in self._tables if kinds.get(x) != HASHED}

    def _first_form(self, name: str, has_lists: bool) -> Form:
        feature = self._meaning.features[name]
        if feature.combiner:
            return Form(WEIGHTED_BAGS if name in self._survey.weighted else BAGS)
        return Form(PADDED, feature.max_length) if has_lists or feature.max_length else Form(ONE_ID)

    def _check_form(self, name: str, form: Form) -> None:
        if name in self._survey.weighted and form.kind != WEIGHTED_BAGS:
            raise ValueError(
                f"The column '{name}' has weights, but its feature takes none. Leave them out."
            )
        most = 1 if form.kind == ONE_ID else form.length
        if most is not None and self._longest[name] > most:
            raise ValueError(
                f"The column '{name}' has a list of {self._longest[name]} ids, but the model takes "
                f"{'one id' if most == 1 else most} for each example. Cut the lists, or give the "
                "Feature a `max_length` or a `combiner` before you build the model."
            )

    def _check(self) -> None:
        for name in self._longest:
            self._check_form(name, self._meaning.forms[name])
        for table, row_map in self._row_maps.items():
            if self._meaning.row_map(table) != row_map:
                raise ValueError(
                    f"The table '{table}' hashes its ids to other rows than when this TableDataset "
                    "was made, since it was resized, loaded or marked as hashed. Make the "
                    "dataset again."
                )

    def seed_of_run(self, first: int) -> int:
        self._meaning.seed = first if self._meaning.seed is None else self._meaning.seed
        return self._meaning.seed

    def note_training(self) -> None:
        for table in self._tables:
            self._meaning.ids.setdefault(table, ROWS)

    def for_model(self, model: keras.Model) -> Self:
        """Leaves out the columns that a functional model does not take."""
        self._check()
        own = copy.copy(self)
        if not (_keras.outputs_of_graph(model) and isinstance(inputs := model.input, dict)):
            return own
        own._taken = set(inputs)
        for key, numbers in self._survey.numbers.items():
            dtype = getattr(inputs.get(key.name), "dtype", "") if key.argument == "x" else ""
            if "int" in dtype and not numbers.fits_int32:
                raise ValueError(
                    f"The model's input for {key} is {dtype}, but the column has fractions, or "
                    "integers past 32 bits. Build the model with a float input for it."
                )
        return own

    @property
    def _is_packed(self) -> bool:
        return self._packs if self._meaning.is_packed is None else self._meaning.is_packed

    def most_ids(self, name: str, examples: int) -> int:
        return int(self._survey.longest[name][:examples].sum())

    def overflow(self, name: str, count: int, capacity: int) -> ValueError:
        return ValueError(
            f"A batch has {count} ids of '{name}', but its `capacity` is {capacity}. Raise that, "
            "or give the Feature a `max_length`."
        )

    def first_if_bags(self) -> str | None:
        """The entry of a batch that Keras sees first, if it is `Bags`."""
        kinds = {str(key.name): "" for key in self._survey.numbers if key.argument == "x"}
        for name in self._longest:
            kind = self._meaning.forms[name].kind
            is_packed = self._is_packed and kind in (ONE_ID, BAGS)
            kinds |= (
                {packing.IDS if kind == ONE_ID else packing.LENGTHS: ""}
                if is_packed
                else {name: kind}
            )
        first = min(name for name in kinds if self._taken is None or name in self._taken)
        return first if kinds[first] in (BAGS, WEIGHTED_BAGS) else None

    def inputs(self) -> dict[str, Any]:
        def input_for(name: str, shape: tuple[int | None, ...] = (), dtype: str = "int32") -> Any:
            return keras.Input(shape, dtype=dtype, name=name)

        found: dict[str, Any] = {}
        for name in self._longest:
            kind, length = self._meaning.forms[name]
            if self._is_packed and kind in (ONE_ID, BAGS):
                count = len(packing.members(self._meaning, kind))
                keys = [packing.IDS] if kind == ONE_ID else [packing.LENGTHS, packing.VALUES]
                found |= {key: input_for(key, (count,)) for key in keys if key not in found}
            elif kind in (ONE_ID, PADDED):
                found[name] = input_for(name, (length,) * (kind == PADDED))
            else:
                weights = (
                    input_for(f"{name}_weights", dtype="float32") if kind == WEIGHTED_BAGS else None
                )
                found[name] = Bags(
                    input_for(f"{name}_values"), input_for(f"{name}_lengths"), weights
                )
        for key, numbers in self._survey.numbers.items():
            if key.argument == "x":
                dtype = "int32" if key.name in self._meaning.features else numbers.input_dtype
                found[str(key.name)] = input_for(str(key.name), numbers.shape, dtype)
        return found

    def made_of(self, examples: Examples, capacity: Mapping[str, int]) -> object:
        if self._taken is None:
            self._check()
        found: dict[str, dict[Any, Any]] = {name: {} for name in ("x", *self._targets)}
        lists = {}
        for key, column in examples.items():
            if isinstance(column, Lists):
                lists[str(key.name)] = column
            else:
                dtype = self._survey.numbers[key].batch_dtype
                found[key.argument][key.name] = column.astype(dtype)
        x = self._features(lists, capacity) | found["x"]
        x = x if self._taken is None else {name: x[name] for name in x if name in self._taken}
        targets = [_as_given(found[name], kind) for name, kind in self._targets.items()]
        return (x, *targets) if targets else x

    def _features(self, lists: dict[str, Lists], capacity: Mapping[str, int]) -> dict[str, Any]:
        packed: dict[str, np.ndarray] = {}
        if self._is_packed:
            single, bags = (packing.members(self._meaning, kind) for kind in (ONE_ID, BAGS))
            room = max(map(capacity.__getitem__, bags), default=0)
            for name in bags:
                if (count := len(lists[name].values)) > room:
                    raise self.overflow(name, count, room)
            packed |= packing.of_ids([*map(lists.pop, single)])
            packed |= packing.of_bags([*map(lists.pop, bags)], room)
        return {name: self._feature(name, x, capacity) for name, x in lists.items()} | packed

    def _feature(self, name: str, lists: Lists, capacity: Mapping[str, int]) -> np.ndarray | Bags:
        kind, length = self._meaning.forms[name]
        if kind == ONE_ID:
            return lists.padded(1)[:, 0]
        if kind == PADDED:
            return lists.padded(length or max(self._longest[name], 1))
        if (count := len(lists.values)) > capacity[name]:
            raise self.overflow(name, count, capacity[name])
        values, weights = np.full(capacity[name], -1, "int32"), None
        values[:count] = lists.values
        if kind == WEIGHTED_BAGS:
            weights = np.zeros(capacity[name], "float32")
            weights[:count] = 1 if lists.weights is None else lists.weights
        return Bags(values, lists.lengths.copy(), weights)


def _as_given(columns: dict[Any, np.ndarray], kind: type | None) -> object:
    """A target's columns in a dict, in a tuple, or alone."""
    if kind is None:
        return columns[None]
    return columns if kind is dict else tuple(columns[i] for i in sorted(columns))
