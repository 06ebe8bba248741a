"""Opens the native libraries, building those that are missing."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from keras_opt._build import compiler

_Loaded = TypeVar("_Loaded")

opened: list[Path] = []  # the libraries that this process has opened


@functools.cache
def core() -> ctypes.CDLL:
    """The C++ core. Its symbols are global, since the bindings call them."""
    return load(compiler.CORE, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))


def instruction_set() -> str:
    """The vector instructions that the core uses on this processor."""
    ask = core().ko_instruction_set
    ask.restype = ctypes.c_char_p
    return ask().decode()


def load(library: compiler.Library, open_library: Callable[[Path], _Loaded]) -> _Loaded:
    """Opens the first candidate file that loads. A damaged or incompatible file is rebuilt."""
    failure = None
    try:
        for path in compiler.candidates(library):
            try:
                result = open_library(path)
            except Exception as error:  # each framework raises its own exception type
                failure = error
            else:
                opened.append(path)
                return result
    except compiler.BuildError as error:
        if failure is None:
            raise
        raise compiler.BuildError(
            f"its {library.name} library does not load ({failure}), and a rebuild failed: {error}"
        ) from error
    raise compiler.BuildError(
        f"its {library.name} library does not load ({failure}). "
        "Upgrade the framework, or point CXX at the kind of compiler that it was built with"
    )
