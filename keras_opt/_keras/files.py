"""Reaches the arrays in Keras's weight files, which its stores hand over only whole."""

from typing import Any

import numpy as np
from keras.src.saving import saving_lib


def _is_one_file(store: Any) -> bool:
    return type(store) is saving_lib.H5IOStore


def new_dataset(store: Any, key: str, shape: tuple[int, ...], dtype: str) -> Any:
    """An array in the file to assign rows to, or None if this kind of store has none."""
    if not _is_one_file(store):
        return None
    if not store._h5_entry_initialized:
        store._create_h5_group(store._h5_entry_path)
    dataset = store._h5_entry_group.create_dataset(key, shape, np.dtype(dtype))
    if dtype == "bfloat16":
        dataset.attrs["dtype"] = dtype
    return dataset


def saved_array(store: Any, key: str) -> Any:
    """Has a `shape`, and is read by `rows_of`. Keras's checks against hostile files apply."""
    if not _is_one_file(store):
        return store[key]
    return saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)


def rows_of(saved: Any, rows: slice) -> np.ndarray:
    is_bfloat16 = getattr(saved, "attrs", {}).get("dtype") == "bfloat16"
    return saved[rows].view("bfloat16") if is_bfloat16 else saved[rows]
