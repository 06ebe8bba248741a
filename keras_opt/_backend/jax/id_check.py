"""Warns of bad ids and lengths in a compiled step, which cannot raise."""

import atexit
import ctypes
import functools
import warnings
import zlib

import jax
import numpy as np
from jax import Array as Tensor

from keras_opt._backend.id_errors import Check
from keras_opt._backend.jax import native
from keras_opt._build import loader

_TARGET = "keras_opt_check_ids"

# Keyed by a checksum, which is the same in every process, so JAX's compilation cache still hits.
_checks: dict[int, tuple[Check, ...]] = {}


def reported(problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]) -> list[Tensor]:
    """Returns `results`, tied to a report of `problem`. JAX drops the report if none is used."""
    by_callback = functools.partial(_by_callback, checks)
    if not native.is_open():
        return by_callback(problem, results)
    _connect()
    by_core = functools.partial(_by_core, checks)
    return jax.lax.platform_dependent(
        problem, results, cpu=by_core, cuda=by_core, default=by_callback
    )


def report_late() -> None:
    """Warns about the problems that a GPU has sent since each lookup's last call."""
    if native.is_open():
        loader.core().ko_report_bad_ids()


def _shapes_of(results: list[Tensor]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]


def _by_core(checks: tuple[Check, ...], problem: Tensor, results: list[Tensor]) -> list[Tensor]:
    """See custom_ops/core/id_check.cc."""
    lookup = zlib.crc32(repr(checks).encode())
    _checks[lookup] = checks
    aliases = {i + 1: i for i in range(len(results))}
    call = jax.ffi.ffi_call(
        _TARGET, _shapes_of(results), input_output_aliases=aliases, vmap_method="sequential"
    )
    return list(call(problem, *results, lookup=np.int64(lookup)))


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int32, ctypes.c_int32, ctypes.c_char_p)
def _on_problem(lookup: int, number: int, value: int, failure: bytes | None) -> None:
    if failure is None:
        _checks[lookup][number - 1].warn(value)
    else:
        warnings.warn(
            f"keras_opt cannot report ids that are out of range for '{_checks[lookup][-1].name}', "
            f"as {failure.decode()}. They look up zeros and change no row.",
            RuntimeWarning,
            stacklevel=1,
        )


@functools.cache
def _connect() -> None:
    loader.core().ko_on_bad_id(_on_problem)
    atexit.register(report_late)  # for the last batch of a `predict`
    native.register(_TARGET, "cpu")
    native.register(_TARGET, "CUDA")


def _by_callback(checks: tuple[Check, ...], problem: Tensor, results: list[Tensor]) -> list[Tensor]:
    """Reports through a Python callback, where the core is not available.

    This is the fallback because JAX's compilation cache does not store steps that have a callback.
    """

    def warn(problem: np.ndarray, results: list[np.ndarray]) -> list[np.ndarray]:
        if problem[0]:  # under vmap, both branches of a conditional run
            checks[int(problem[0]) - 1].warn(int(problem[1]))
        return results

    # A pure callback costs nothing until its branch is taken; one with effects slows every step.
    report = functools.partial(
        jax.pure_callback, warn, _shapes_of(results), vmap_method="sequential"
    )
    return jax.lax.cond(problem[0] > 0, report, lambda _, same: same, problem, results)
