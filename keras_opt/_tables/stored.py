"""One table of a layer: its variables, for training or serving, and how they are saved."""

import contextvars
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_opt._backend import ops, sparse, storage, tensors
from keras_opt._keras import files
from keras_opt._kernels.lookup.bags import Output
from keras_opt._state import chunks
from keras_opt._tables import lookup
from keras_opt._tables.initializing import TableInitializer
from keras_opt._types import Tensor, Variable

# None means training. A served layer uses plain ops, and stores its rows as floats or as int8.
SERVING = (None, "float", "int8")
# `for_serving` sets this while it copies a model. The new layers are made from configs, so it
# cannot pass them an argument.
serving_mode: contextvars.ContextVar[str | None] = contextvars.ContextVar("mode", default=None)

Store: TypeAlias = MutableMapping[str, object]  # a layer's part of a weights file

_LEVELS = 127
_SCALES_SUFFIX = ".tops"  # appended to a table's key in a file, to give the key of its row scales


class StoredTable:
    """The variables of one table.

    An int8 row decodes as `values / 127 * row_scales`. A row's scale is its largest magnitude,
    rounded up to a float16.
    """

    def __init__(
        self,
        add_weight: Callable[..., Variable],
        serving: str | None,
        initializer: TableInitializer,
        **arguments: Any,
    ) -> None:
        """`arguments` are those of `add_weight`."""
        self.initializer, self.row_scales = initializer, None
        self.decoded_too_early: list[Tensor] = []  # while `for_serving` had not yet filled it
        # A mixed policy would cast the whole table; the rows are cast after the lookup instead.
        arguments |= {"autocast": False, "initializer": "zeros" if serving else initializer}
        if serving:
            arguments |= {"trainable": False, "regularizer": None, "constraint": None}
        self.values = add_weight(**arguments | ({"dtype": "int8"} if serving == "int8" else {}))
        if serving == "int8":
            own = {"shape": arguments["shape"][:1], "name": f"{arguments['name']}_tops"}
            self.row_scales = add_weight(**arguments | own | {"dtype": "float16"})

    def read_rows(self, ids: Tensor) -> Tensor:
        rows = sparse.read_rows(self.values, ids)
        if self.row_scales is None:
            return rows
        row_scales = ops.cast(sparse.read_rows(self.row_scales, ids), "float32")
        return ops.cast(rows, "float32") * (row_scales / _LEVELS)[:, None]

    def whole(self) -> Any:
        """The variable, or what an int8 one stands for. Its codes alone would give wrong scores."""
        if self.row_scales is None:
            return self.values
        values, scales = (
            ops.cast(tensors.read(x), "float32") for x in (self.values, self.row_scales)
        )
        decoded = values * (scales / _LEVELS)[:, None]
        if serving_mode.get():
            self.decoded_too_early.append(decoded)
        return decoded

    def fill(self, all_chunks: Iterable[np.ndarray]) -> None:
        """Overwrites the table with float rows, given in the chunks of `chunks.ranges`."""
        for rows, chunk in zip(chunks.ranges(self.values.shape), all_chunks, strict=True):
            parts = [chunk] if self.row_scales is None else _quantized(chunk, self.values.path)
            variables = [self.values] if self.row_scales is None else [self.values, self.row_scales]
            for variable, part in zip(variables, parts, strict=True):
                part = keras.ops.convert_to_tensor(part, variable.dtype)
                storage.overwrite_rows(variable, chunks.as_ids(rows), part)

    def as_floats(self) -> Iterable[np.ndarray]:
        for rows in chunks.ranges(self.values.shape):
            yield keras.ops.convert_to_numpy(self.read_rows(tensors.as_tensor(chunks.as_ids(rows))))

    def save(self, store: Store, key: str) -> None:
        chunks.save(store, key, self.values)
        if self.row_scales is not None:
            store[key + _SCALES_SUFFIX] = self.row_scales

    def check_fit(self, store: Store, key: str) -> None:
        saved, shape = tuple(files.saved_array(store, key).shape), tuple(self.values.shape)
        if saved != shape:
            advice = "Give it the file's shape"
            if saved[1:] == shape[1:] and saved[0] < shape[0]:
                advice += ", load, and then grow it with `keras_opt.resize_table`"
            raise ValueError(
                f"The table '{self.values.path}' has shape {shape}, but the file's has {saved}. "
                f"{advice}."
            )

    def load(self, store: Store, key: str) -> None:
        saved, has_scales = files.saved_array(store, key), key + _SCALES_SUFFIX in store
        if has_scales == (self.row_scales is not None):
            chunks.load(saved, self.values)
            if self.row_scales is not None:
                tensors.assign(self.row_scales, store[key + _SCALES_SUFFIX])
            return
        cuts = [slice(rows.start, rows.stop) for rows in chunks.ranges(self.values.shape)]
        if has_scales:
            factors = np.asarray(store[key + _SCALES_SUFFIX], "float32")[:, None] / _LEVELS
            self.fill(files.rows_of(saved, cut) * factors[cut] for cut in cuts)
        else:
            self.fill(files.rows_of(saved, cut) for cut in cuts)


def tables_in(store: Store) -> list[str]:
    return [key for key in store.keys() if not key.endswith(_SCALES_SUFFIX)]  # noqa: SIM118


def _quantized(rows: np.ndarray, path: str) -> list[np.ndarray]:
    rows = rows.astype("float32")
    largest = np.abs(rows).max(axis=1)
    if not np.all(largest <= np.finfo("float16").max):
        raise ValueError(
            f"The table '{path}' has a value that is not finite, or is beyond 65504, so it cannot "
            "be quantized to int8. Leave `quantize` out."
        )
    row_scales = largest.astype("float16")
    row_scales = np.where(
        row_scales < largest, np.nextafter(row_scales, np.float16(np.inf)), row_scales
    )
    levels = rows * _LEVELS / np.where(row_scales > 0, row_scales, 1)[:, None]
    return [np.rint(levels).astype("int8"), row_scales]


def look_up(
    outputs: Sequence[Output], tables: Mapping[str, StoredTable], serving: str | None
) -> list[Tensor]:
    if not serving:
        return lookup.look_up(outputs)
    by_id = {id(table.values): table for table in tables.values()}
    return lookup.look_up_plainly(
        outputs, lambda table, ids: by_id[id(table)].read_rows(ids), reports=False
    )
