"""Accesses slices of the arrays in Keras's weight files, whose stores only copy them whole."""

from typing import Any

import numpy as np
from keras.src.saving import saving_lib

_UNFINISHED = "unfinished"


def _is_one_file(store: Any) -> bool:
    return type(store) is saving_lib.H5IOStore


def new_dataset(store: Any, key: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Creates an HDF5 dataset to write rows into, or returns None for other kinds of store."""
    if not _is_one_file(store):
        return None
    if not store._h5_entry_initialized:
        store._create_h5_group(store._h5_entry_path)
    dataset = store._h5_entry_group.create_dataset(key, shape, np.dtype(dtype))
    dataset.attrs[_UNFINISHED] = True
    if dtype == "bfloat16":
        dataset.attrs["dtype"] = dtype
    return dataset


def finish(dataset: Any) -> None:
    """Until then `saved_array` refuses it, as rows that were never written would read as zeros."""
    del dataset.attrs[_UNFINISHED]


def saved_array(store: Any, key: str) -> Any:
    """A saved array to read with `rows_of`. Keras's checks for malicious files still apply."""
    if not _is_one_file(store):
        return store[key]
    dataset = saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)
    if _UNFINISHED in dataset.attrs:
        raise ValueError(f"The file was cut short while '{key}' was saved. Load an earlier one.")
    return dataset


def rows_of(saved: Any, rows: slice) -> np.ndarray:
    is_bfloat16 = getattr(saved, "attrs", {}).get("dtype") == "bfloat16"
    return saved[rows].view("bfloat16") if is_bfloat16 else saved[rows]


def is_hollow(saved: Any) -> bool:
    """Whether an array is far larger than compression could explain. Keras allows gigabytes."""
    is_dataset = hasattr(saved, "id")
    return is_dataset and saved.nbytes > 2**20 + 1100 * saved.id.get_storage_size()


def saved_name(store: Any) -> str | None:
    """The name of the object whose part of the file is open, if the store records it."""
    is_hdf5 = isinstance(store, saving_lib.H5IOStore)
    name = getattr(store._h5_entry_group, "attrs", {}).get("name") if is_hdf5 else None
    return name if isinstance(name, str) else None
