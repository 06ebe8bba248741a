"""Chooses a fused path or keras.ops for each device, and records the reason for a fallback."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from keras_opt import _checks
from keras_opt._backend import native, tensors
from keras_opt._backend.paths import Device, Obstacle, Path
from keras_opt._build import cache, compiler, loader
from keras_opt._kernels import check, pallas, reference
from keras_opt._kernels.differentiable import DifferentiablePasses
from keras_opt._kernels.native import NativePasses, cuda
from keras_opt._kernels.sharded import variables as sharded
from keras_opt._kernels.update import Passes, Update
from keras_opt._types import Variable

_SILENCE = "KERAS_OPT_KERNELS=reference selects keras.ops without this message."


@dataclasses.dataclass(frozen=True)
class Choice:
    path: Path | None  # None means keras.ops
    reasons: Sequence[str] = ()  # why each preferred path was rejected
    is_alarming: bool = False  # whether to warn, or to raise under KERAS_OPT_KERNELS=fused


class Selector:
    def __init__(self) -> None:
        setting = os.environ.get("KERAS_OPT_KERNELS") or "auto"
        self.mode = _checks.choice("KERAS_OPT_KERNELS", setting, ("auto", "fused", "reference"))
        self.problem: str | None = None  # why the core is not loaded
        self.has_paths = self.mode != "reference"
        self.obstacles_met: list[str] = []
        self.is_switched_off = False
        self._told: set[str] = set()
        self._passed: set[tuple[Device, str, object]] = set()
        self._failed: dict[tuple[Device, str], Choice] = {}
        self._this_thread = threading.local()
        if self.mode == "reference":
            self.problem = "KERAS_OPT_KERNELS=reference"
            return
        try:
            loader.core()
            loader.load(native.library(), native.open_library)
        except (compiler.BuildError, OSError) as error:
            self.problem = str(error)
            self.has_paths = native.may_need_no_core()
            if not self.has_paths:
                self.tell(Choice(None, [self.problem], is_alarming=True))

    def choose(
        self,
        variables: Sequence[Variable],
        updates: Sequence[Update] = (),
        needs_core: bool = False,
    ) -> Choice:
        """Chooses the first path that can run `updates` on `variables` in the current trace."""
        if self.problem and not self.has_paths:
            return Choice(None, [self.problem])
        if forced := getattr(self._this_thread, "choice", None):
            return forced
        device = native.device_of(variables)
        if isinstance(device, Obstacle):
            return Choice(None, [device.reason], not device.is_documented)
        passed_over: list[Choice] = []
        for path in native.paths(device):
            if path.pallas and needs_core:
                continue
            if limit := _limit_of_pallas(updates) if path.pallas else self.problem:
                passed_over.append(Choice(None, [limit]))
            elif failure := self._failure(path, device, updates):
                passed_over.append(failure)
            else:
                reasons = [choice.reasons[0] for choice in passed_over]
                return Choice(path, reasons, any(choice.is_alarming for choice in passed_over))
        return Choice(None, [choice.reasons[0] for choice in passed_over], is_alarming=True)

    def passes(self, path: Path | None, is_sharded: bool = False) -> Passes:
        """The code that runs a step on `path`."""
        if path is None:
            return reference
        fused: Passes = NativePasses(path.on_cuda, native.KEEPS_EAGER_CALLS)
        if path.pallas:
            fused = pallas.PallasPasses(path.pallas)
        elif is_sharded:
            fused = sharded.ShardedPasses(NativePasses(path.on_cuda), self._note_obstacle)
        return DifferentiablePasses(fused) if tensors.DIFFERENTIATES_STEPS else fused

    def _failure(self, path: Path, device: Device, updates: Sequence[Update]) -> Choice | None:
        """Opens `path` and checks any new kernels. Returns why it cannot be used, or None.

        One failure rules the path out on that device for the rest of the process.
        """
        key = device, path.name
        if key not in self._failed and (path.open or path.needs_check):
            cases = {case.key: case for case in (check.BASIC, *check.cases_of(updates))}
            untried = [case for k, case in cases.items() if (*key, k) not in self._passed]
            try:
                if untried:
                    _outside_any_trace(lambda: self._try(path, device, untried))
                if path.on_cuda:  # a check that is cached has loaded nothing
                    cuda.load(cuda.needed_by(updates))
            except Exception as error:  # each framework raises its own exception types
                self._failed[key] = _explained(path, error)
        return self._failed.get(key)

    def _try(self, path: Path, device: Device, cases: Sequence[check.Case]) -> None:
        if path.open:
            path.open()
        for case in cases:
            if path.needs_check:
                self._check(path, device, case)
            self._passed.add((device, path.name, case.key))

    def _check(self, path: Path, device: Device, case: check.Case) -> None:
        """Checks `path` against keras.ops. That takes seconds, so success is cached on disk."""
        mark = None
        if path.identity:
            rests_on = path.name, str(device), path.identity(), check.code_digest()
            mark = f"passed-{cache.digest(*rests_on, case.key)}"
        if not mark or cache.read(mark) is None:
            check.check(self.passes(path), device, case)
            if case == check.BASIC and not path.pallas:
                check.check_lookup(device)
            if case == check.BASIC and path.on_cuda and native.TRAINS_EAGERLY:
                check.check_tally(device)
            if mark:
                cache.write(mark, b"")

    @contextlib.contextmanager
    def using(self, path: Path | None) -> Iterator[None]:
        """Forces `path`, without checking it, on optimizers that this thread builds inside."""
        before = getattr(self._this_thread, "choice", None)
        self._this_thread.choice = Choice(path)
        try:
            yield
        finally:
            self._this_thread.choice = before

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """Steps in this context run on keras.ops, so that one process can compare the two."""
        before, self.is_switched_off = self.is_switched_off, True
        try:
            yield
        finally:
            self.is_switched_off = before

    def _note_obstacle(self, reason: str) -> None:
        if reason not in self.obstacles_met:
            self.obstacles_met.append(reason)

    def tell(self, choice: Choice) -> None:
        """Records why a fallback was chosen. If it is alarming, warns once or raises."""
        reason = "; ".join(choice.reasons)
        if reason and not choice.path:
            self._note_obstacle(reason)
        if not choice.is_alarming or reason in self._told:
            return
        instead = f"its {choice.path.name}" if choice.path else "keras.ops"
        if self.mode == "fused":
            raise RuntimeError(
                f"KERAS_OPT_KERNELS=fused, but keras_opt cannot use its native kernels: {reason}. "
                f"With KERAS_OPT_KERNELS=auto it runs on {instead} instead."
            )
        self._told.add(reason)
        if not choice.path:
            instead += ", which gives the same numbers more slowly"
        warnings.warn(
            f"keras_opt cannot use its native kernels: {reason}. It runs on {instead}. {_SILENCE}",
            RuntimeWarning,
            stacklevel=2,
        )


def _limit_of_pallas(updates: Sequence[Update]) -> str | None:
    """The reason why Pallas cannot run `updates`, or None if it can."""
    if any(sharded.is_split(parameter) for update in updates for parameter in update.parameters):
        return "Pallas cannot update a variable that is split over devices"
    if any(parameter.sharding for update in updates for parameter in update.parameters):
        return "Pallas cannot update state that `shard_state` has divided"
    return next(filter(None, map(pallas.beyond_reach, updates)), None)


def _outside_any_trace(action: Callable[[], None]) -> None:
    """Runs `action` in a new thread, which has no active trace, strategy, stream or scope."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(action).result()


def _explained(path: Path, error: Exception) -> Choice:
    if isinstance(error, compiler.BuildError):
        return Choice(None, [str(error)])
    first_line = str(error).strip().partition("\n")[0][:300]
    is_wrong = isinstance(error, check.WrongNumbers)
    fault = "gives wrong numbers" if is_wrong else "does not run"
    reason = (
        f"its {path.name} {fault} here ({first_line}). Upgrade the framework and the driver, "
        "point KERAS_OPT_CACHE at an empty folder, and report this if it persists"
    )
    return Choice(None, [reason], is_alarming=is_wrong)


selector = Selector()
