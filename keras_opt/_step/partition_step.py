"""One partition's share of one step. `step.run` moves all partitions forward together."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from keras_opt._kernels.actions import Action, Blend, is_busy
from keras_opt._kernels.scalars import never
from keras_opt._kernels.update import NO_RULE, Gradient, MasterUse, StepInputs, Update
from keras_opt._step import norms
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Partition
from keras_opt._types import Flag, Scalar, Tensor


class Measurement(NamedTuple):
    """The measured gradient of an update, from which `gradient_norm` is computed."""

    squares: Tensor | None
    unscale: Scalar
    is_update: Flag

    def squares_for(self, unscale: Scalar) -> Tensor | None:
        """The squares, rescaled to go with another partition's `unscale` factor."""
        if self.squares is None or unscale is self.unscale:
            return self.squares
        return self.squares * (self.unscale / unscale) ** 2


class PartitionStep(abc.ABC):
    """`step.run` calls the public methods in the order in which they are defined here."""

    def __init__(
        self, partition: Partition, gradients: list[Gradient], counters: Counters, dtype: str
    ) -> None:
        self.partition, self.counters, self.dtype = partition, counters, dtype
        self.passes = partition.passes()
        count = len(partition.parameters)
        self.gradients, self.overwrites = gradients[:count], gradients[count:]
        self.is_admitted: Flag = True  # the call is not skipped
        self.is_update: Flag = True  # the call is not skipped, and does not just accumulate
        self.unscale: Scalar = 1.0  # `gradients` times this are the unscaled gradients
        self.factors: Scalar = 1.0  # unscaling and clipping together
        self.is_measured = False
        self._squares: Tensor | None = None

    def squares(self) -> Tensor | None:
        """The sums of squares of `gradients`, computed at most once. None without gradients."""
        if not self.is_measured and any(g is not None for g in self.gradients):
            self._squares = self._measure()
        self.is_measured = True
        return self._squares

    def _measure(self) -> Tensor:
        return self.passes.measure(self.partition.parameters, self.gradients, self.dtype)

    def admit(self, is_admitted: Flag, unscale: Scalar) -> None:
        """Records whether the call runs or is skipped, and accumulates if the rule does so."""
        self.is_admitted = self.is_update = is_admitted
        self.unscale = self.factors = unscale

    def clip(self, squares: norms.Squares, limit: float) -> None:
        self.factors = norms.clipped(self.factors, squares, limit)

    def measurement(self) -> Measurement:
        squares, before = self.squares(), self.partition.measured_before
        if before is not None:
            squares = before if squares is None else before + squares
        return Measurement(squares, self.unscale, self.is_update)

    @abc.abstractmethod
    def begin(self) -> None:
        """Does the work that the wrappers' decisions depend on. After it, `is_update` is final."""

    @abc.abstractmethod
    def update_early(self, actions: Sequence[Action]) -> None:
        """Runs user code, such as constraints, so that it raises before any wrapper samples.

        There is one action for each of the partition's wrappers.
        """

    @abc.abstractmethod
    def finish(self, actions: Sequence[Action]) -> None:
        """Runs the remaining updates and the wrappers' actions."""

    def _run_wrappers(
        self, update: Update, actions: Sequence[Action], steps: Tensor, masters: MasterUse
    ) -> None:
        """Runs only the wrappers' actions over the variables of `update`, if any has work to do."""
        busy = [k for k, action in enumerate(actions) if not never(is_busy([action]))]
        if update.parameters and (busy or masters != MasterUse.NONE):
            parameters = [parameter.without_slots() for parameter in update.parameters]
            wrappers = [update.wrappers[k] for k in busy]
            no_gradients = [None] * len(self.partition.parameters)
            self.passes.update(
                Update(NO_RULE, parameters, wrappers, masters=masters),
                StepInputs(no_gradients, steps, self.dtype, actions=[actions[k] for k in busy]),
            )


def only_seeding(actions: Sequence[Action]) -> list[Action]:
    """Keeps only the initialization of the copies, for a pass that runs before the rule's."""
    return [Blend(seed=a.seed) if isinstance(a, Blend) else type(a)() for a in actions]


def without_seeding(actions: Sequence[Action]) -> list[Action]:
    """Drops the initialization of the copies, for a pass after the rule has changed the weights."""
    return [dataclasses.replace(a, seed=False) if isinstance(a, Blend) else a for a in actions]
