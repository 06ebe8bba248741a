"""The model that the embedding benchmarks train: sum-pooled bags of ids, then `Dense(1)`."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np

import keras_opt as ko

BAG_SIZE = 8
STEPS = 8
LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Workload:
    rows: int
    width: int = 64
    bags: int = 1024
    is_zipf: bool = False

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Random ids and targets for `STEPS` batches."""
        rng = np.random.default_rng(0)
        samples = STEPS * self.bags
        ids = rng.integers(self.rows, size=(samples, BAG_SIZE), dtype="int32")
        if self.is_zipf:
            # The row of rank r comes up in proportion to 1 / r, and ranks are scattered.
            shares = 1 / rng.permutation(np.arange(1, self.rows + 1))
            ids = rng.choice(self.rows, ids.shape, p=shares / shares.sum()).astype("int32")
        return ids, rng.standard_normal((samples, 1), "float32")


def compiled_model(pool: Callable, optimizer: keras.optimizers.Optimizer) -> keras.Model:
    ids = keras.Input((BAG_SIZE,), dtype="int32")
    model = keras.Model(ids, keras.layers.Dense(1)(pool(ids)))
    model.compile(optimizer=optimizer, loss="mse")
    return model


def our_model(workload: Workload, initializer: str | None = None) -> keras.Model:
    # The values do not affect the time, and drawing gigabytes of random ones is slow.
    start = initializer or keras.initializers.Constant(0.01)
    table = ko.layers.SparseEmbedding(
        workload.rows, workload.width, embeddings_initializer=start, combiner="sum"
    )
    return compiled_model(table, ko.RowwiseAdagrad(LEARNING_RATE))


def stock_model(workload: Workload) -> keras.Model:
    table = keras.layers.Embedding(workload.rows, workload.width)
    optimizer = keras.optimizers.Adagrad(LEARNING_RATE)
    return compiled_model(lambda ids: keras.ops.sum(table(ids), axis=1), optimizer)


def head_model(workload: Workload) -> keras.Model:
    """No table, and the cheapest of stock optimizers."""
    return compiled_model(lambda ids: keras.ops.cast(ids, "float32"), keras.optimizers.SGD(0.0))
