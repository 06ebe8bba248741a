"""A call that updates variables during the backward pass, a bucket at a time.

Each bucket is a step of its own over a piece of a partition. It works out the rate and the
wrappers' actions from the counts before the call, and writes only its variables' own counts.
`finish` takes the step for all that is left, and writes the other counts. So each variable is
visited once, as in any other call.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence

from keras_opt._backend import backward, tensors
from keras_opt._kernels.update import Gradient
from keras_opt._step import buckets, step
from keras_opt._step.counters import Counters
from keras_opt._step.interrupts import uninterrupted
from keras_opt._step.plan import Partition, Plan
from keras_opt._step.rule_step import RuleStep
from keras_opt._types import Flag, Tensor


def values_at_once(partition: Partition) -> int:
    """Gradients wait until they have so many values. The largest one needs its room anyway."""
    least = buckets.most_values(partition.variables[0])
    return min(max(least, *(parameter.size for parameter in partition.parameters)), 4 * least)


class _Progress:
    """How far the call has come with one partition."""

    def __init__(self, partition: Partition) -> None:
        assert partition.rule
        self._partition = partition
        self._rate = functools.cache(partition.rule.learning_rate)
        self._schedules = functools.cache(partition.rule.schedules)
        self.done: set[int] = set()
        self.waiting: dict[int, Tensor] = {}  # gradients, by the index of their variable
        self.room = self.most = values_at_once(partition)
        self.squares: Tensor | None = None

    def piece(self, members: frozenset[int]) -> Partition:
        piece = self._partition.piece(members)
        assert piece.rule
        piece.rule = dataclasses.replace(
            piece.rule, learning_rate=self._rate, schedules=self._schedules
        )
        piece.measured_before = self.squares
        return piece

    def rest(self) -> Partition:
        return self.piece(frozenset(range(len(self._partition.parameters))) - self.done)


class ReleasedCall:
    def __init__(self, plan: Plan, static_scale: float, on_close: Callable[[], None]) -> None:
        """Call it as a backward pass starts. `on_close` is called when the call is over."""
        self.plan, self._static_scale, self._on_close = plan, static_scale, on_close
        self.backward_pass, self.is_backward_over = backward.current_pass(), False
        self._progress = {
            k: _Progress(partition)
            for k, partition in enumerate(plan.partitions)
            if partition.rule and partition.rule.releases and partition.parameters
        }
        # For each position in the plan, the partition and the variable's index in it.
        self._places = {
            plan.shares[k][i]: (k, i)
            for k in self._progress
            for i in range(len(plan.partitions[k].parameters))
        }
        self._stop = backward.listen([(x, plan.variables[x]) for x in self._places], self)

    @property
    def has_updated(self) -> bool:
        return any(progress.done for progress in self._progress.values())

    def take(self, position: int, gradient: Tensor) -> bool:
        if not tensors.is_plain_gradient(gradient, self.plan.shapes[position]):
            return False  # such as a table's rows, which `apply` gets
        k, i = self._places[position]
        progress = self._progress[k]
        progress.waiting[i] = gradient
        progress.room -= self.plan.partitions[k].parameters[i].size
        if progress.room <= 0:
            self._update(progress)
        return True

    def end_backward(self) -> None:
        self._stop()
        for progress in (each for each in self._progress.values() if each.waiting):
            self._update(progress)
        self.is_backward_over = True

    @tensors.step_function
    def _update(self, progress: _Progress) -> None:
        waiting, progress.waiting, progress.room = progress.waiting, {}, progress.most
        piece, counters = progress.piece(frozenset(waiting)), Counters()
        piece.overwritten = ()
        gradients: list[Gradient] = [waiting.get(i) for i in range(len(piece.parameters))]
        with uninterrupted():
            own = RuleStep(piece, gradients, counters, self.plan.dtype)
            own.admit(True, 1 / self._static_scale)
            step.clip([own])
            is_sampled = self.plan.probe and self.plan.probe.is_switched_on
            if own.is_measured or (is_sampled and own.is_update is not False):
                progress.squares = own.measurement().squares
            (actions,) = step.decide_actions([own], counters, self.plan.dtype)
            own.update_early(actions)
            own.finish(actions)
            counters.write(only_vectors=True)
            progress.done.update(waiting)

    def finish(self, gradients: Sequence[Gradient]) -> Flag:
        """`gradients` are in the plan's order, and None for the variables that are done."""
        for position, (k, i) in self._places.items():
            if i in self._progress[k].done and gradients[position] is not None:
                self.close()
                raise ValueError(
                    f"With `release_gradients`, '{self.plan.variables[position].path}' was updated "
                    "during the backward pass, so `apply` cannot take another gradient for it. "
                    "Call `apply` right after that pass, with each variable's `.grad` as it is."
                )
        self._stop()
        rest, own = copy.copy(self.plan), self._progress
        rest.partitions = [own[k].rest() if k in own else x for k, x in enumerate(rest.partitions)]
        self._on_close()
        return step.run(rest, list(gradients), self._static_scale)

    def close(self) -> None:
        """Ends the call as if the variables that are not done had no gradient."""
        if self.has_updated:
            with uninterrupted():
                tensors.step_function(self.finish)([None] * len(self.plan.variables))
        else:
            self._stop()
            self._on_close()

    def close_if_failed(self) -> None:
        if not self.is_backward_over and backward.current_pass() is None:
            self.close()


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"`release_gradients` updates each variable as soon as its gradient exists, but {reason}, "
        "or leave `release_gradients` out."
    )
