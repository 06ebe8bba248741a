"""The callbacks that `fit` gets without being asked, and the order of ours in the list."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.callbacks import Callback

from keras_opt import _keras
from keras_opt._arguments.schedules import is_schedule
from keras_opt._arguments.warmup_stable_decay import WarmupStableDecay
from keras_opt._callbacks.monitor import Monitor
from keras_opt._callbacks.use_average import UseAverage
from keras_opt._optimizer import skips
from keras_opt._optimizer.nesting import Nesting
from keras_opt._optimizer.settings import schedule_count
from keras_opt._state.state import State
from keras_opt._tools.training_inputs import Sample

# With only these, nobody looks at the weights between two epochs.
_BLIND = (
    keras.callbacks.CSVLogger,
    keras.callbacks.History,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.ReduceLROnPlateau,
    Monitor,
)


def prepare(model: keras.Model, nesting: Nesting) -> None:
    """A loaded state may hold the training weights, and Keras builds too late for those."""
    if (
        nesting.awaits_build
        and model.built
        and getattr(model, "optimizer", None) is nesting.outermost
    ):
        model.optimizer.build(model.trainable_variables)
    nesting.prepare()


def can_skip(nesting: Nesting) -> bool:
    is_scaler = (isinstance(x, keras.optimizers.LossScaleOptimizer) for x in nesting.optimizers)
    return any(is_scaler) or nesting.skips_nonfinite


def _planned_runs(nesting: Nesting) -> Iterator[tuple[State, WarmupStableDecay]]:
    """The rules whose rate is a schedule with an end."""
    rates = ((x, _keras.rate_source(x.optimizer)) for x in nesting.states if x.matcher)
    return ((state, rate) for state, rate in rates if isinstance(rate, WarmupStableDecay))


def _ended_schedules(nesting: Nesting) -> Iterator[tuple[WarmupStableDecay, int]]:
    for state, schedule in _planned_runs(nesting):
        if model := state.model():
            _keras.sync_state(model)
        if (count := schedule_count(state)) >= schedule.total_steps:
            yield schedule, count


def _past_the_end(schedule: WarmupStableDecay, count: int) -> str:
    return (
        f"The run has taken {count:,} steps, but its schedule ends at total_steps="
        f"{schedule.total_steps:,}, and stays at {schedule.final:.0%} of its peak rate. Set "
        "`total_steps` to the epochs times the batches in one. To go on from here, compile with a "
        "new optimizer."
    )


class _AroundEpochs(Callback):
    """Starts each from the training weights, and stops a run that skips a whole one."""

    def __init__(self, nestings: Sequence[Nesting]) -> None:
        super().__init__()
        self._nestings, self._has_warned = nestings, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for nesting in self._nestings:
            prepare(self.model, nesting)
            if can_skip(nesting):
                skips.check(nesting)
            for schedule, count in _ended_schedules(nesting):
                if not schedule.final:
                    raise ValueError(_past_the_end(schedule, count))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for schedule, count in (x for each in self._nestings for x in _ended_schedules(each)):
            # A few steps more come from a short last batch that was not counted.
            if (
                schedule.final < 0.1
                and count > 1.05 * schedule.total_steps
                and not self._has_warned
            ):
                self._has_warned = True
                warnings.warn(_past_the_end(schedule, count), stacklevel=2)
        for nesting in filter(can_skip, self._nestings):
            # While the loss is finite, a loss scale may still be on its way down.
            is_settling = not nesting.skips_nonfinite and math.isfinite(logs.get("loss", 0))
            skips.check(nesting, skips.MOST_IN_A_ROW if is_settling else 1)


class _BeforeBatches(Callback):
    """Follows what other callbacks have written, since a compiled step runs none of our Python."""

    def __init__(self, nestings: Sequence[Nesting]) -> None:
        super().__init__()
        self._nestings = [(nesting, state) for nesting in nestings for state in nesting.states]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        for nesting, state in self._nestings:
            state.compiled.discard_if_stale()
            if not state.is_ready:
                prepare(self.model, nesting)


class _UseAverageByDefault(UseAverage):
    only_in_use = True

    def __init__(self, nesting: Nesting, is_watched: bool) -> None:
        super().__init__(nesting.outermost)
        self._is_watched = is_watched

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_watched:
            super().on_epoch_end(epoch, logs)


def _check_rate_is_not_scheduled(model: keras.Model, given: Sequence[Callback]) -> None:
    """Or the run would fail only at its first plateau."""
    has_own = any(_planned_runs(Nesting(getattr(model, "optimizer", None))))
    if has_own and any(isinstance(each, keras.callbacks.ReduceLROnPlateau) for each in given):
        raise ValueError(
            "A preset, or WarmupStableDecay, lowers the rate by itself, and ReduceLROnPlateau "
            "cannot change it. Leave that callback out."
        )


def for_fit(
    model: keras.Model, nestings: Sequence[Nesting], given: Sequence[Callback], sample: Sample
) -> list[Callback]:
    _check_rate_is_not_scheduled(model, given)
    uses = [each for each in given if isinstance(each, UseAverage)]
    chosen = {id(use.optimizer or getattr(model, "optimizer", None)) for use in uses}
    is_watched = any(type(each) not in _BLIND for each in given)
    uses += (
        _UseAverageByDefault(nesting, is_watched)
        for nesting in nestings
        if nesting.averages_in_use and chosen.isdisjoint(map(id, nesting.optimizers))
    )
    for use in uses:
        use.sample = sample
    first = [_AroundEpochs(nestings)] if nestings else []
    rules = (state for nesting in nestings for state in nesting.states if state.matcher)
    rates = (_keras.rate_source(rule.optimizer) for rule in rules)
    may_change = is_watched or any(callable(rate) and not is_schedule(rate) for rate in rates)
    last = [_BeforeBatches(nestings)] if nestings and may_change else []
    return [*first, *in_order([*uses, *(each for each in given if each not in uses)]), *last]


def in_order(callbacks: Sequence[Callback]) -> list[Callback]:
    """Other callbacks must see the averaged weights, and the figures in the logs."""
    return sorted(callbacks, key=lambda each: not isinstance(each, UseAverage | Monitor))


@contextlib.contextmanager
def saving_averages(callbacks: Sequence[Callback]) -> Iterator[None]:
    """A checkpoint in the middle of an epoch gets the average, as validation does."""
    with contextlib.ExitStack() as stack:
        for checkpoint in (x for x in callbacks if isinstance(x, keras.callbacks.ModelCheckpoint)):
            for use in (x for x in callbacks if isinstance(x, UseAverage)):
                if checkpoint.save_freq != "epoch":
                    around = use.on_test_begin, use.on_test_end
                    stack.enter_context(_keras.around_saving(checkpoint, *around))
        yield
