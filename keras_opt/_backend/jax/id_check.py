"""Warns of an id that is out of range in a compiled step, which cannot raise."""

import atexit
import ctypes
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor

from keras_opt._backend import loader
from keras_opt._backend.common import DROPPED_NOTE, bad_id_message
from keras_opt._backend.jax import native

_TARGET = "keras_opt_check_ids"


def reported(extremes: Tensor, rows: int, table: str) -> Tensor:
    """Gives `extremes`, the lowest and highest id, back. Nothing is reported unless it is used."""
    by_callback = functools.partial(_by_callback, rows, table)
    if not native.is_open():
        return by_callback(extremes)
    _connect()
    by_core = functools.partial(_by_core, rows, table)
    return jax.lax.platform_dependent(extremes, cpu=by_core, cuda=by_core, default=by_callback)


def report_late() -> None:
    """What a GPU has sent since each table's last lookup."""
    if native.is_open():
        loader.core().ko_report_bad_ids()


def _warn(table: str, rows: int, bad_id: int) -> None:
    warnings.warn(bad_id_message(table, rows, bad_id) + DROPPED_NOTE, RuntimeWarning, stacklevel=1)


def _by_core(rows: int, table: str, extremes: Tensor) -> Tensor:
    """See custom_ops/core/id_check.cc."""
    result = jax.ShapeDtypeStruct(extremes.shape, extremes.dtype)
    call = jax.ffi.ffi_call(_TARGET, result, input_output_aliases={0: 0}, vmap_method="sequential")
    return call(extremes, table=table, rows=np.int64(rows))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
def _on_bad_id(table: bytes, rows: int, bad_id: int, problem: bytes | None) -> None:
    if problem is None:
        _warn(table.decode(), rows, bad_id)
    else:
        warnings.warn(
            f"keras_opt cannot report ids that are out of range for '{table.decode()}', as "
            f"{problem.decode()}. They look up zeros and change no row.",
            RuntimeWarning,
            stacklevel=1,
        )


@functools.cache
def _connect() -> None:
    loader.core().ko_on_bad_id(_on_bad_id)
    atexit.register(report_late)  # for the last batch of a `predict`
    native.register(_TARGET, "cpu")
    native.register(_TARGET, "CUDA")


def _by_callback(rows: int, table: str, extremes: Tensor) -> Tensor:
    """For want of the core. JAX's compilation cache keeps no step that has a callback."""

    def warn(extremes: Any) -> Any:
        lowest, highest = extremes
        if lowest < 0 or highest >= rows:  # under vmap, both branches of a conditional run
            _warn(table, rows, lowest if lowest < 0 else highest)
        return extremes

    # A pure callback costs nothing until its branch is taken; one with effects slows every step.
    result = jax.ShapeDtypeStruct(extremes.shape, extremes.dtype)
    report = functools.partial(jax.pure_callback, warn, result, vmap_method="sequential")
    is_bad = (extremes[0] < 0) | (extremes[1] >= rows)
    return jax.lax.cond(is_bad, report, jnp.asarray, extremes)
