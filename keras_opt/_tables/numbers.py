"""Turns the cells of a column that is no feature, such as a price or a label, into an array."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_opt._tables.cells import Cells, is_list
from keras_opt._tables.ids import is_text
from keras_opt._tables.survey import float_dtype

_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*$"
_NOT_A_NUMBER = (
    "The column is not a feature of the layer, so it must hold numbers. Mend that value, or leave "
    "the column out."
)
_MISSING = "A missing number, or NaN, would turn the weights into NaN. Fill it in, or drop the row."


def numbers_of(cells: Cells) -> np.ndarray:
    shape = [] if cells.lengths is None else [_common(cells, cells.lengths)]
    count = len(cells.values if cells.lengths is None else cells.lengths)
    while is_list(cells.values):
        shape.append(_common(cells, pc.list_value_length(cells.values).fill_null(0).to_numpy()))
        lengths = np.full(count, np.prod(shape))
        cells = cells._replace(values=cells.values.flatten(), lengths=lengths)
    values = cells.values
    if is_text(values):
        values = pc.utf8_trim_whitespace(values)
        cells.refuse_any(pc.equal(values, ""), _MISSING)
        cells.refuse_any(pc.invert(pc.match_substring_regex(values, _NUMBER)), _NOT_A_NUMBER)
        is_whole = pc.all(pc.match_substring_regex(values, r"^-?\d{1,18}$")).as_py()
        values = values.cast(pa.int64() if is_whole else pa.float64())
    cells.refuse_any(values.is_null(nan_is_null=True), _MISSING)
    if pa.types.is_decimal(values.type) or not len(values):
        values = values.cast(pa.float64())
    array = values.to_numpy(zero_copy_only=False)
    if array.dtype.kind not in "biuf":
        cells.refuse_type(_NOT_A_NUMBER)
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = array.astype(float_dtype())
        cells.refuse_any(np.isinf(array), f"That is not finite in {array.dtype}. Clip or scale it.")
    return array.reshape(count, *shape)


def _common(cells: Cells, lengths: np.ndarray) -> int:
    if (is_odd := lengths != lengths[0]).any():
        row = cells.first_row + int(is_odd.argmax()) * len(cells.lengths) // len(lengths)  # type: ignore[arg-type]
        raise ValueError(
            f"Row {row} of {cells.name} has {lengths[is_odd][0]} values, where others have "
            f"{lengths[0]}. Only a feature's lists may differ in length."
        )
    return int(lengths[0])
