"""Chooses for each device between the kernels' routes and keras.ops, and remembers why."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from keras_opt import _checks
from keras_opt._backend import compiler
from keras_opt._backend.common import KernelRoute, Obstacle, WrongNumbers
from keras_opt._keras import Variable

Place = Any  # a device, in a backend's own hashable terms

_Loaded = TypeVar("_Loaded")
_SILENCE = "KERAS_OPT_KERNELS=reference selects keras.ops without this message."

opened: list[Path] = []  # the libraries of this process


@dataclasses.dataclass(frozen=True)
class Choice:
    route: KernelRoute | None  # None is keras.ops
    reasons: Sequence[str] = ()  # why the routes before it were passed over
    is_alarming: bool = False  # worth a warning, or an error under `fused`


class Kernels:
    # Raises unless a route gives keras.ops's numbers in a place, with the rule of a given kernel.
    # It takes optimizers, so the package's top level supplies it.
    check: Callable[[KernelRoute, Place, str], None]

    def __init__(self, native: Any) -> None:
        setting = os.environ.get("KERAS_OPT_KERNELS") or "auto"
        self.mode = _checks.choice("KERAS_OPT_KERNELS", setting, ("auto", "fused", "reference"))
        self.native = native
        self.instruction_set = ""
        self.problem: str | None = None  # why nothing is loaded
        self.obstacles_met: list[str] = []
        self._is_switched_off = False
        self._told: set[str] = set()
        self._passed: set[tuple[Place, str, str]] = set()
        self._failed: dict[tuple[Place, str], Choice] = {}
        self._this_thread = threading.local()
        if self.mode == "reference":
            self.problem = "KERAS_OPT_KERNELS=reference"
            return
        try:
            core = load(compiler.CORE, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))
            load(native.library(), native.open_library)
        except (compiler.BuildError, OSError) as error:
            self.problem = str(error)
            self.tell(Choice(None, [self.problem], is_alarming=True))
        else:
            core.ko_instruction_set.restype = ctypes.c_char_p
            self.instruction_set = core.ko_instruction_set().decode()

    def choose(
        self, variables: Sequence[Variable], kernel: str = "keep", beyond_pallas: str | None = None
    ) -> Choice:
        """The first route that can run `kernel` on `variables`, here and in the present trace."""
        if self.problem:
            return Choice(None, [self.problem])
        if forced := getattr(self._this_thread, "choice", None):
            return forced
        place = self.native.survey(variables)
        if isinstance(place, Obstacle):
            return Choice(None, [place.reason], not place.is_documented)
        passed_over: list[Choice] = []
        for route in self.native.routes(place):
            if route.pallas and beyond_pallas:
                passed_over.append(Choice(None, [beyond_pallas]))
            elif failure := self._failure(route, place, kernel):
                passed_over.append(failure)
            else:
                reasons = [choice.reasons[0] for choice in passed_over]
                return Choice(route, reasons, any(choice.is_alarming for choice in passed_over))
        return Choice(None, [choice.reasons[0] for choice in passed_over], is_alarming=True)

    def _failure(self, route: KernelRoute, place: Place, kernel: str) -> Choice | None:
        key = place, route.name
        is_open_question = key not in self._failed and (*key, kernel) not in self._passed
        if is_open_question and (route.open or route.needs_check):
            try:
                _outside_any_trace(lambda: self._try(route, place, kernel))
            except Exception as error:  # each framework has its own kinds
                self._failed[key] = _explained(route, error)
        return self._failed.get(key)

    def _try(self, route: KernelRoute, place: Place, kernel: str) -> None:
        if route.open:
            route.open()
        # The wrappers' pass comes first: its check is also that of measuring and of rows.
        for name in ("keep", kernel):
            if route.needs_check and (place, route.name, name) not in self._passed:
                self.check(route, place, name)
            self._passed.add((place, route.name, name))

    @contextlib.contextmanager
    def using(self, route: KernelRoute | None) -> Iterator[None]:
        """Optimizers that this thread builds in this context take `route`, unchecked."""
        before = getattr(self._this_thread, "choice", None)
        self._this_thread.choice = Choice(route)
        try:
            yield
        finally:
            self._this_thread.choice = before

    def is_switched_off(self) -> bool:
        """Whether keras.ops runs by request."""
        return self._is_switched_off or getattr(self._this_thread, "choice", None) == Choice(None)

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """Lets one process compare the two paths."""
        before, self._is_switched_off = self._is_switched_off, True
        try:
            yield
        finally:
            self._is_switched_off = before

    def tell(self, choice: Choice) -> None:
        """Notes why a choice is not the first, and warns of it once."""
        reason = "; ".join(choice.reasons)
        if reason and not choice.route and reason not in self.obstacles_met:
            self.obstacles_met.append(reason)
        if not choice.is_alarming or reason in self._told:
            return
        instead = f"its {choice.route.name}" if choice.route else "keras.ops"
        if self.mode == "fused":
            raise RuntimeError(
                f"KERAS_OPT_KERNELS=fused, but keras_opt cannot use its native kernels: {reason}. "
                f"With KERAS_OPT_KERNELS=auto it runs on {instead} instead."
            )
        self._told.add(reason)
        if not choice.route:
            instead += ", which gives the same numbers more slowly"
        warnings.warn(
            f"keras_opt cannot use its native kernels: {reason}. It runs on {instead}. {_SILENCE}",
            RuntimeWarning,
            stacklevel=2,
        )


class Site:
    """The route of one chain's variables. A step looks at the first alone, to see if they moved."""

    def __init__(
        self,
        kernels: Kernels,
        variables: Sequence[Variable],
        kernel: str,
        beyond_pallas: str | None,
    ) -> None:
        self._kernels, self._variables = kernels, variables
        self._needs = kernel, beyond_pallas
        self._is_chosen = False
        self._whereabouts: Any = None
        self._route: KernelRoute | None = None

    def route(self) -> KernelRoute | None:
        kernels = self._kernels
        if kernels.problem or kernels._is_switched_off or not self._variables:
            return None
        whereabouts = kernels.native.whereabouts(self._variables[0])
        if not self._is_chosen or (whereabouts is not None and whereabouts != self._whereabouts):
            choice = kernels.choose(self._variables, *self._needs)
            kernels.tell(choice)
            self._route, self._whereabouts, self._is_chosen = choice.route, whereabouts, True
        return self._route


def _outside_any_trace(action: Callable[[], None]) -> None:
    """Traces, strategies, streams and Keras's scopes all belong to a thread: a new one has none."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(action).result()


def _explained(route: KernelRoute, error: Exception) -> Choice:
    if isinstance(error, compiler.BuildError):
        return Choice(None, [str(error)])
    first_line = str(error).strip().partition("\n")[0][:300]
    is_wrong = isinstance(error, WrongNumbers)
    fault = "gives wrong numbers" if is_wrong else "does not run"
    reason = (
        f"its {route.name} {fault} here ({first_line}). Upgrade the framework and the driver, "
        f"delete {compiler.cache_folder()}, and report this if it stays"
    )
    return Choice(None, [reason], is_alarming=is_wrong)


@functools.cache
def load_cuda_core() -> ctypes.CDLL:
    return load(compiler.cuda_library(), lambda path: ctypes.CDLL(str(path)))


def load(library: compiler.Library, open_library: Callable[[Path], _Loaded]) -> _Loaded:
    """Opens the first candidate that works, so a damaged or foreign file is built anew."""
    failure = None
    try:
        for path in compiler.candidates(library):
            try:
                result = open_library(path)
            except Exception as error:  # each framework has its own kind
                failure = error
            else:
                opened.append(path)
                return result
    except compiler.BuildError as error:
        if failure is None:
            raise
        raise compiler.BuildError(
            f"its {library.name} library does not load ({failure}), and to build it anew, {error}"
        ) from error
    raise compiler.BuildError(
        f"its {library.name} library does not load ({failure}). "
        "Upgrade the framework, or point CXX at the kind of compiler that it was built with"
    )
