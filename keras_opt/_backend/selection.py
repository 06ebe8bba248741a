"""Chooses between the native kernels and keras.ops, and remembers why."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from keras_opt import _checks
from keras_opt._backend import compiler
from keras_opt._keras import Variable

_Loaded = TypeVar("_Loaded")
_SILENCE = "KERAS_OPT_KERNELS=reference selects keras.ops without this message."


class Kernels:
    def __init__(self, native: Any) -> None:
        setting = os.environ.get("KERAS_OPT_KERNELS") or "auto"
        self.mode = _checks.choice("KERAS_OPT_KERNELS", setting, ("auto", "fused", "reference"))
        self.native = native
        self.instruction_set = ""
        self.problem: str | None = None  # why nothing is loaded
        self.obstacles_met: list[str] = []
        self._is_switched_off = False
        if self.mode == "reference":
            self.problem = "KERAS_OPT_KERNELS=reference"
            return
        try:
            core = load(compiler.CORE, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))
            load(native.library(), native.open_library)
        except (compiler.BuildError, OSError) as error:
            self.problem = str(error)
            self._fall_back(self.problem)
        else:
            core.ko_instruction_set.restype = ctypes.c_char_p
            self.instruction_set = core.ko_instruction_set().decode()

    def serve(self, variables: Sequence[Variable]) -> bool:
        """Whether the kernels can update `variables` here and now: it depends on the trace."""
        if self.problem or self._is_switched_off:
            return False
        obstacle = self.native.obstacle(variables)
        if obstacle and obstacle.reason not in self.obstacles_met:
            if not obstacle.is_documented:
                self._fall_back(obstacle.reason)
            self.obstacles_met.append(obstacle.reason)
        return obstacle is None

    def is_switched_off(self) -> bool:
        return self._is_switched_off

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """Lets one process compare the two paths."""
        before, self._is_switched_off = self._is_switched_off, True
        try:
            yield
        finally:
            self._is_switched_off = before

    def _fall_back(self, reason: str) -> None:
        if self.mode == "fused":
            raise RuntimeError(
                f"KERAS_OPT_KERNELS=fused, but keras_opt cannot use its native kernels: {reason}. "
                "With KERAS_OPT_KERNELS=auto it runs on keras.ops instead."
            )
        warnings.warn(
            f"keras_opt cannot use its native kernels: {reason}. "
            f"It runs on keras.ops, which gives the same numbers more slowly. {_SILENCE}",
            RuntimeWarning,
            stacklevel=2,
        )


def load(library: compiler.Library, open_library: Callable[[Path], _Loaded]) -> _Loaded:
    """Opens the first candidate that works, so a damaged or foreign file is built anew."""
    failure = None
    for path in compiler.candidates(library):
        try:
            return open_library(path)
        except Exception as error:  # each framework has its own kind
            failure = error
    raise compiler.BuildError(
        f"its {library.name} library does not load ({failure}). "
        "Upgrade the framework, or point CXX at the kind of compiler that it was built with"
    )
