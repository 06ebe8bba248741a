"""Batches for an `EmbeddingTables` layer, from columns in memory or in files."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeAlias

import keras
import numpy as np

from keras_opt import _checks
from keras_opt._tables import order, ranks
from keras_opt._tables.batches import Batches
from keras_opt._tables.embedding_tables import EmbeddingTables
from keras_opt._tables.examples import Examples, Key, Lists, joined
from keras_opt._tables.meaning import HASHED, ROWS, Meaning
from keras_opt._tables.specs import Bags
from keras_opt._tables.survey import Survey

Loaded: TypeAlias = tuple[Examples, np.ndarray | None]  # a window, and its order if it is shuffled


class TableDataset(keras.utils.PyDataset):
    """Makes batches for `fit`, `evaluate` and `predict` from a data frame, or from columns.

    A batch is a dict from column names to arrays, paired with the targets if `y` is given. The
    layer decides the form of each feature, so any second dataset fits the same model. A feature
    with a combiner becomes `Bags` of a fixed `capacity`, so that the step compiles once and no id
    is cut off. The lists of a feature without one are padded with -1. A missing id becomes -1, or
    an empty bag. Any other missing value is an error.

    >>> tables = ko.layers.EmbeddingTables(
    ...     {"tag": ko.Table(1000, 4, hashed=True)}, {"tags": ko.Feature("tag", combiner="mean")}
    ... )
    >>> x = {"tags": [["red", "new"], [], ["red"]], "price": [9.5, 3.0, 4.5]}
    >>> batch = ko.TableDataset(tables, x)[0]
    >>> batch["tags"].lengths.tolist(), batch["tags"].values[:4].tolist()
    ([2, 0, 1], [101, 784, 101, -1])

    Args:
        tables: The `EmbeddingTables` layer that the batches are for.
        x: A pandas, polars or Arrow table, or a dict of columns: arrays, lists, lists of lists,
            columns of those libraries, or `Bags`. An Arrow dataset is read in parts, and need not
            fit in memory. A column that is not a feature is passed through, and must be numeric.
        y: The targets: a column, the name of one to take out of `x`, or a dict or tuple of those.
        batch_size: The number of examples in a batch. The last batch may have fewer.
        shuffle: Whether training sees the examples in a new order in each pass. `evaluate` and
            `predict` keep the order of the rows.
        hashed: Names of features whose tables are to be hashed from now on, for tables that were
            not made with `hashed=True`.
        sample_weight: A weight for each example's loss, in the same form as `y`.
        seed: Decides the order of every pass. With None, `fit` keeps the seed that is saved with
            the layer. The first one comes from `keras.utils.set_random_seed`, or is 0 under a Keras
            distribution, whose processes must agree.
        capacity: The room for ids in a batch of `Bags`: a number, or a dict by feature. By default
            it is worked out from the data.
        drop_remainder: Whether to leave out a short last batch. `predict` never does.
        packed: Whether to hand Keras the features as a few tensors, and not each by itself.
        features: The names of the features in `x`, if it has only those of one tower.
        **kwargs: `workers`, and the other arguments of `keras.utils.PyDataset`.
    """

    def __init__(
        self,
        tables: EmbeddingTables,
        x: object,
        y: object = None,
        batch_size: int = 32,
        shuffle: bool = False,
        hashed: Iterable[str] = (),
        sample_weight: object = None,
        seed: int | None = None,
        capacity: int | Mapping[str, int] | None = None,
        drop_remainder: bool = False,
        packed: bool = False,
        features: Iterable[str] | None = None,
        **kwargs: object,
    ) -> None:
        from keras_opt._tables import reading  # late, as it imports pyarrow

        super().__init__(**kwargs)
        if not isinstance(tables, EmbeddingTables):
            raise ValueError(
                f"`tables` must be an EmbeddingTables layer. Received: a {type(tables).__name__}."
            )
        if y is None and sample_weight is not None:
            raise ValueError("`sample_weight` weighs the loss, so it needs the targets `y` too.")
        self.batch_size = _checks.integer("batch_size", batch_size)
        self.shuffle = _checks.flag("shuffle", shuffle)
        self.drop_remainder = _checks.flag("drop_remainder", drop_remainder)
        self.seed, self._has_own_seed = _seed(seed, self.shuffle), seed is not None
        meaning = tables._meaning
        own = {name: meaning.features[name] for name in meaning.chosen(features)}
        targets = {
            name: x for name, x in (("y", y), ("sample_weight", sample_weight)) if x is not None
        }
        converter = reading.Converter(
            dict(meaning.tables), own, _kinds(meaning, hashed), tables.bad_ids == "raise"
        )
        source = reading.Source(x, _by_key(targets), converter)
        self._sizes, self._count = source.sizes, sum(source.sizes)
        self._source = source if source.is_streamed else None
        survey = Survey(self.batch_size)
        for part in range(len(source.sizes)):
            survey.add(examples := source.read(part))
        self._in_memory: Examples = {} if source.is_streamed else examples
        if self.drop_remainder and self._count < self.batch_size:
            raise ValueError(
                f"`x` has {self._count} examples, so `drop_remainder` leaves no batch of "
                f"{self.batch_size}. Lower `batch_size`."
            )
        structure = {
            name: type(x) if isinstance(x, tuple) else dict if isinstance(x, Mapping) else None
            for name, x in targets.items()
        }
        self._batches = Batches(meaning, survey, structure, _checks.flag("packed", packed))
        self.capacity = self._room(_checked_capacity(capacity, own))
        self._batches.settle(converter.kinds, converter.listed)
        meaning.seen = converter.seen | meaning.seen

        self._digest, self._share = survey.digest, ranks.Share()
        self._start = 0  # this process's steps in all earlier passes
        self._is_run = self._mixes_batches = False
        self._in_proportion: str | None = None  # a feature whose room follows the batch's size
        self._windows: dict[tuple[int, order.Window], Loaded] = {}
        self._pass: tuple[int, list[order.Window], np.ndarray] | None = None

    def inputs(self) -> dict[str, keras.KerasTensor | Bags]:
        """Returns a `keras.Input` for each entry of a batch, for building a functional model."""
        return self._batches.inputs()

    def __len__(self) -> int:
        return self._steps * self._share.stride

    @property
    def _steps(self) -> int:
        """Of each process in a pass."""
        full, rest = divmod(self._count, self.batch_size * self._share.ranks)
        return full + bool(rest and not self.drop_remainder)

    def on_epoch_end(self) -> None:
        """Goes on to the next pass's order."""
        self._start += 0 if self._is_run else self._steps

    def __getitem__(self, index: int) -> object:
        step = self._start + range(len(self))[index] // self._share.stride
        number, step = divmod(step, self._steps)
        if self._pass is None or self._pass[0] != number:
            windows = order.windows_of(self._sizes, self._order_seed, number)
            self._pass = number, windows, self._spans(number)
        _, windows, spans = self._pass
        (first, last), parts = spans[step].tolist(), []
        for window in (x for x in windows if x.start < last and first < x.start + x.size):
            examples, shuffled = self._loaded(number, window)
            span = slice(max(first - window.start, 0), last - window.start)
            chosen = span if shuffled is None else shuffled[span]
            parts.append({key: column[chosen] for key, column in examples.items()})
        return self._batches.made_of(joined(parts), self._capacity_for(last - first))

    def _edges(self) -> np.ndarray:
        return order.edges(self._count, self.batch_size, self._steps * self._share.ranks)

    def _spans(self, number: int) -> np.ndarray:
        """Where in a pass each of this process's batches starts and ends."""
        spans = np.lib.stride_tricks.sliding_window_view(self._edges(), 2)
        if self._mixes_batches:
            spans = spans[order.batch_order(number, len(spans))]
        return spans[self._share.rank :: self._share.ranks]

    @property
    def _order_seed(self) -> int | None:
        return self.seed if self.shuffle else None

    def _loaded(self, number: int, window: order.Window) -> Loaded:
        key = number if self.shuffle else 0, window
        if (found := self._windows.get(key)) is None:
            self._windows = {}
            source = self._source
            examples = joined([*map(source.read, window.parts)]) if source else self._in_memory
            shuffled = (
                order.shuffled(self.seed, number, window, self._fits) if self.shuffle else None
            )
            self._windows = {key: (found := (examples, shuffled))}
        return found

    # The room for ids.

    def _lengths(self) -> dict[str, np.ndarray]:
        """Of the pooled features, if they are in memory."""
        columns = ((name, self._in_memory.get(Key("x", name))) for name in self._batches.pooled)
        return {name: column.lengths for name, column in columns if isinstance(column, Lists)}

    def _room(self, wanted: dict[str, int]) -> dict[str, int]:
        """Files get the room of the worst batch there could be."""
        needed: dict[str, float] = {
            name: self._batches.most_ids(name, self.batch_size) for name in self._batches.pooled
        }
        first = order.first_order(self._order_seed, self._count) if self._lengths() else None
        for name, lengths in self._lengths().items():
            assert first is not None
            least = int(order.ids_by_batch(lengths, first, self.batch_size).max())
            likely = min(needed[name], order.likely_most(lengths, self.batch_size))
            needed[name] = max(least, likely * self.shuffle)
            if wanted.get(name, least) < least:
                raise self._batches.overflow(name, least, wanted[name])
        return order.rounded_up(needed) | wanted

    def _capacity_for(self, examples: int) -> Mapping[str, int]:
        if (name := self._in_proportion) is None:
            return self.capacity
        return self.capacity | {name: self.capacity[name] // self.batch_size * examples}

    def _fits(self, shuffled: np.ndarray) -> bool:
        last = self._capacity_for(self._count % self.batch_size or self.batch_size)
        counts = {
            name: order.ids_by_batch(x, shuffled, self.batch_size)
            for name, x in self._lengths().items()
        }
        return all(
            x.max() <= self.capacity[name] and x[-1] <= last[name] for name, x in counts.items()
        )

    # What the link to the model uses.

    def _for_run(self, model: keras.Model, method: str, mixes_batches: bool = False) -> Self:
        """A copy for one call of `fit`, `evaluate` or `predict`."""
        run = copy.copy(self)
        run._batches = self._batches.for_model(model)
        run._is_run, run._start, run._pass, run._windows = True, 0, None, {}
        run._mixes_batches = mixes_batches and not (self.shuffle or self._source)
        run.shuffle &= method == "fit"
        run.drop_remainder &= method != "predict"
        run._share, run.seed = ranks.share_of(method, self._digest, self.seed)
        if not 0 < run._steps * run._share.ranks <= self._count:
            raise ValueError(
                f"{self._count} examples do not give {run._share.ranks} processes the same number "
                f"of batches of up to {self.batch_size}. Change `batch_size` or `drop_remainder`."
            )
        if run.shuffle and not self._has_own_seed:
            run.seed = self._batches.seed_of_run(run.seed)
        if (run.shuffle, run.seed) != (self.shuffle, self.seed):  # another order may need more
            run.capacity = {name: max(x, self.capacity[name]) for name, x in run._room({}).items()}
        if method == "fit":
            self._batches.note_training()
        if method != "predict" and (rest := int(np.diff(run._edges()).min())) < self.batch_size:
            run._weigh_by_examples(rest)
        return run

    def _weigh_by_examples(self, rest: int) -> None:
        """Keras weighs a batch's logged loss by the length of its first tensor, even of ids.

        `rest` is the number of examples in the smallest batch.
        """
        if (name := self._batches.first_if_bags()) is None:
            return
        in_last = self._batches.most_ids(name, rest)
        if (lengths := self._lengths().get(name)) is not None and self._share.ranks == 1:
            in_last = lengths[order.first_order(self._order_seed, self._count)[-rest:]].sum()
        each = math.ceil(max(self.capacity[name] / self.batch_size, in_last / rest))
        self._in_proportion, self.capacity = name, self.capacity | {name: each * self.batch_size}

    def _start_at(self, steps: int) -> None:
        self._start = steps


def _seed(seed: int | None, shuffle: bool) -> int:
    if seed is not None:
        return _checks.integer("seed", seed, "[0, inf)")
    return int(np.random.randint(2**31)) if shuffle and not keras.distribution.distribution() else 0


def _kinds(meaning: Meaning, hashed: Iterable[str]) -> dict[str, str]:
    """What each table's ids are, once those of the features in `hashed` are hashed."""
    kinds = dict(meaning.ids)
    for table in (meaning.features[name].table for name in meaning.chosen(hashed)):
        if kinds.setdefault(table, HASHED) == ROWS:
            raise ValueError(
                f"The table '{table}' was trained on row numbers, and hashing would give its ids "
                "other rows. Leave `hashed` out, or train a new table."
            )
    return kinds


def _by_key(targets: Mapping[str, Any]) -> dict[Key, object]:
    found: dict[Key, object] = {}
    for argument, given in targets.items():
        named = (
            given.items()
            if isinstance(given, Mapping)
            else enumerate(given)
            if isinstance(given, tuple)
            else [(None, given)]
        )
        found |= {Key(argument, name): column for name, column in named}
    return found


def _checked_capacity(capacity: Any, features: Mapping[str, Any]) -> dict[str, int]:
    pooled = [name for name, feature in features.items() if feature.combiner]
    given = (
        capacity
        if isinstance(capacity, Mapping)
        else dict.fromkeys(pooled * (capacity is not None), capacity)
    )
    return {
        _checks.known("pooled feature", name, pooled): _checks.integer("capacity", x)
        for name, x in given.items()
    }
