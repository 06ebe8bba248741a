"""What `fit`, `evaluate` and `predict` do for a `TableDataset`, and about ids out of range."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
from keras.callbacks import Callback

from keras_opt import _keras
from keras_opt._backend import id_errors, sparse, tensors
from keras_opt._optimizer.nesting import Nesting, optimizers_of
from keras_opt._step import tables
from keras_opt._tables.dataset import TableDataset


def _is_fresh(data: object) -> bool:
    return isinstance(data, TableDataset) and not data._is_run


def for_inference(model: keras.Model, method: str, arguments: dict[str, Any]) -> None:
    if _is_fresh(arguments.get("x")):
        arguments["x"] = arguments["x"]._for_run(model, method)


def for_fit(model: keras.Model, arguments: dict[str, Any]) -> list[Callback]:
    """Puts a copy of each dataset in `arguments`, and returns the callbacks that `fit` needs."""
    callbacks: list[Callback] = []
    if tables.exist() and any(map(tables.is_table, model.weights)):
        callbacks.append(_RaiseForIds())
    if _is_fresh(arguments.get("validation_data")):
        arguments["validation_data"] = arguments["validation_data"]._for_run(model, "evaluate")
    if _is_fresh(arguments.get("x")):
        data = arguments["x"]._for_run(model, "fit", bool(arguments.get("shuffle", True)))
        if steps := arguments.get("steps_per_epoch"):
            data.workers, data.use_multiprocessing = 1, False  # they start anew in every epoch
        arguments |= {"x": data, "shuffle": False}
        callbacks.append(_KeepOrder(data, steps))
    return callbacks


class _KeepOrder(Callback):
    """Starts where the optimizer's count says, so that a resumed run goes on in order."""

    def __init__(self, data: TableDataset, steps_per_epoch: int | None) -> None:
        super().__init__()
        self._data, self._in_a_pass = data, data._steps
        self._steps = min(steps_per_epoch or self._in_a_pass, self._in_a_pass)
        # Keras reads on from one epoch to the next, and starts again once it has read all batches.
        self._epochs_in_a_pass = math.ceil(self._in_a_pass / self._steps)
        self._first: tuple[int, int] | None = None  # the first epoch, and the steps before it

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        first_epoch, steps = self._first = self._first or (epoch, self._steps_before(epoch))
        passes = (epoch - first_epoch) // self._epochs_in_a_pass
        self._data._start_at(steps + passes * self._in_a_pass)

    def _steps_before(self, epoch: int) -> int:
        innermost = (Nesting(each).optimizers[-1] for each in optimizers_of(self.model).values())
        calls = max((tensors.fetch(_keras.call_counter(each)) for each in innermost), default=0)
        passes, epochs = divmod(epoch, self._epochs_in_a_pass)
        passes, steps = divmod(calls, self._in_a_pass) if calls else (passes, epochs * self._steps)
        if steps % self._steps:  # it stopped inside an epoch, or trained on other data
            passes, steps = passes + 1, 0
        return passes * self._in_a_pass + steps


def _raise_for_ids() -> None:
    sparse.warn_of_dropped_ids()
    id_errors.raise_held()


class _RaiseForIds(Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _raise_for_ids()


@contextlib.contextmanager
def raising_for_ids() -> Iterator[None]:
    """A compiled step cannot raise for an id out of range, so the call that ran it does."""
    if not tables.exist():
        yield
        return
    sparse.warn_of_dropped_ids()  # those of an earlier loop of the user's
    with id_errors.held_back():
        yield
        _raise_for_ids()
