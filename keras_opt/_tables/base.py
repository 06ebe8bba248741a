"""The base class of the embedding layers."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import keras

from keras_opt import _checks
from keras_opt._backend import sparse
from keras_opt._saving.format import check_version
from keras_opt._tables.stored import SERVING, StoredTable, serving_mode
from keras_opt._types import Config

_FORMAT_VERSION = 3  # the file format version in which these layers last changed


@dataclasses.dataclass(eq=False)
class Held:
    """A layer's tables by name, kept where Keras and TensorFlow do not track attributes."""

    serving: str | None = None
    tables: dict[str, StoredTable] = dataclasses.field(default_factory=dict)
    plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # of recent eager calls

    @classmethod
    def for_new_layer(cls, arguments: Config) -> "Held":
        """Removes `serving` from the constructor's `arguments`. Only a served layer has it."""
        saved = _checks.choice("serving", arguments.pop("serving", None), SERVING)
        return cls(serving_mode.get() or saved)


class TableLayer(keras.layers.Layer):
    _held: Held

    def _is_plain(self) -> bool:
        """Whether lookups read the table variables in `_held` directly."""
        return True

    def _is_hashed(self, table: str) -> bool:
        return False

    def _note_rows(self, table: str, rows: int) -> None:
        """Records the new number of rows after a table has grown."""
        raise NotImplementedError

    @property
    def metrics(self) -> list[keras.Metric]:
        # A compiled step cannot always report an out-of-range id itself. Keras reads `metrics`
        # after each epoch, so this is a chance to warn about such ids.
        sparse.warn_of_dropped_ids()
        return super().metrics

    def get_config(self) -> Config:
        serving = {"serving": self._held.serving} if self._held.serving else {}
        return {**super().get_config(), **serving, "format_version": _FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = dict(config)
        check_version(config.pop("format_version", _FORMAT_VERSION), "config")
        return super().from_config(config)
