"""What the inputs of an `EmbeddingTables` layer mean. It is settled once, and saved."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from keras_opt import _checks
from keras_opt._tables.specs import Feature, Table
from keras_opt._types import Config

# What a table's ids are.
ROWS = "rows"  # its own row numbers. That is settled once it has been trained on them
INTEGERS = "integers"  # hashed, and text that spells an integer counts as that integer
TEXT = "text"  # hashed, and an integer counts as its digits
HASHED = "hashed"  # one of those two, which the first ids will settle
_KINDS = (ROWS, INTEGERS, TEXT, HASHED)

# How a batch holds a feature.
ONE_ID, PADDED, BAGS, WEIGHTED_BAGS = _FORMS = "one id", "padded", "bags", "weighted bags"


class Form(NamedTuple):
    kind: str
    length: int | None = None  # of a padded list, if it is fixed


@dataclasses.dataclass(eq=False)
class Meaning:
    """A layer shares it with its datasets. Keras's attribute tracking does not look inside it."""

    tables: dict[str, Table]
    features: dict[str, Feature]
    ids: dict[str, str] = dataclasses.field(default_factory=dict)  # by table
    forms: dict[str, Form] = dataclasses.field(default_factory=dict)  # by feature
    seen: dict[str, str] = dataclasses.field(default_factory=dict)  # a hashed table's first ids
    seed: int | None = None  # of the first dataset without one of its own that `fit` shuffled
    has_masks: bool = True  # False for a model that was saved before padding gave a mask
    # The first model that is built on the layer has the last word on these two.
    is_packed: bool | None = None
    _bound: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self.ids = {name: INTEGERS for name, x in self.tables.items() if x.hashed} | self.ids

    def chosen(self, features: Iterable[str] | None) -> list[str]:
        """Checks names of features. None means all."""
        names = (
            self.features
            if features is None
            else [features]
            if isinstance(features, str)
            else features
        )
        return list(dict.fromkeys(_checks.known("feature", name, self.features) for name in names))

    def is_hashed(self, table: str) -> bool:
        return self.ids.get(table, ROWS) != ROWS

    def settle_ids(self, table: str, kind: str) -> None:
        self.ids[table] = kind
        self.tables[table] = dataclasses.replace(self.tables[table], hashed=kind != ROWS)

    def bind(self, feature: str, form: Form) -> None:
        """Notes the form of a model's input, which every dataset then takes."""
        if feature not in self._bound:
            self._bound.add(feature)
            self.forms[feature] = form

    def row_map(self, table: str) -> tuple[str, int] | None:
        """All that the row of an id depends on, or None if the id is the row."""
        return (self.ids[table], self.tables[table].rows) if self.is_hashed(table) else None

    def record(self) -> Config:
        forms = {name: list(form) for name, form in self.forms.items()}
        return {
            "ids": dict(self.ids),
            "forms": forms,
            "has_masks": self.has_masks,
            "seed": self.seed,
        }

    def record_of_old_file(self, tables: Iterable[str]) -> Config:
        """Such a file's tables hashed ids as they came, so the data must say what they are."""
        return {
            "ids": {x: self.seen.get(x, HASHED) for x in tables if self.is_hashed(x)},
            "forms": {},
        }

    def take_record(self, record: Mapping[str, Any]) -> None:
        """The saved ids prevail, as they are what the weights were trained with."""
        ids = {x: _checks.choice("ids", kind, _KINDS) for x, kind in record["ids"].items()}
        forms = {
            name: Form(_checks.choice("form", kind, _FORMS), n and _checks.integer("length", n))
            for name, (kind, n) in record["forms"].items()
            if name in self.features
        }
        for table in ids.keys() & self.tables.keys():
            if ids[table] == ROWS and self.is_hashed(table):
                raise ValueError(
                    f"The table '{table}' is hashed, but the saved one was trained on row numbers. "
                    "Leave `hashed` out."
                )
        for table in ids.keys() & self.tables.keys():
            self.settle_ids(table, ids[table])
        self.forms = forms | self.forms
        if record.get("seed") is not None:
            self.seed = _checks.integer("seed", record["seed"], "[0, inf)")
