"""Time a whole `fit` step of a model with many tables, and print median milliseconds as JSON.

    KERAS_BACKEND=jax python -m benchmarks.many_tables {26,100,first_step,jagged,accumulation}

The tables are 32 wide, with from 10 to 500,000 rows. Each has one feature: 1,024 sum-pooled bags of
1 to 8 ids. `Dense(64)` and `Dense(1)` follow. Tables get row-wise Adagrad, and the rest Adam.

26, 100       so many tables: ours on a packed `TableDataset`, in order and shuffled, and on padded
              arrays; FBGEMM in a bare torch loop; the dense layers alone. The 100 have at most
              50,000 rows, and batches of 256
first_step    from `fit` to the end of the first step, with 1 table and with 100
jagged        one table, on `Bags` that average 10 ids with a longest of 200, and on 10 ids each
accumulation  one table of 256 MiB: a call that only accumulates, and an ordinary step
"""

import functools
import importlib.util
import statistics
import time
from typing import Any

import keras
import numpy as np

import keras_opt as ko
from benchmarks import command
from benchmarks.fit_steps import UNTIMED_STEPS, StepEnds, durations, fit_sampler
from benchmarks.timing import Sampler, interleave

WIDTH, BAG, HIDDEN, BATCH, STEPS, ROUNDS = 32, 8, 64, 1024, 12, 9
TABLE_RATE, HEAD_RATE = 0.01, 1e-3
TARGETS = np.random.default_rng(0).standard_normal((STEPS * BATCH, 1), "float32")


def table_sizes(count: int, most_rows: int = 500_000) -> dict[str, int]:
    return {f"f{i}": int(rows) for i, rows in enumerate(np.geomspace(most_rows, 10, count))}


def padded_ids(sizes: dict[str, int], batch: int = BATCH) -> dict[str, np.ndarray]:
    random, shape = np.random.default_rng(0), (STEPS * batch, BAG)

    def ids(rows: int) -> np.ndarray:
        is_used = np.arange(BAG) < random.integers(1, BAG + 1, (shape[0], 1))
        return np.where(is_used, random.integers(rows, size=shape, dtype="int32"), -1)

    return {name: ids(rows) for name, rows in sizes.items()}


def new_tables(sizes: dict[str, int], width: int = WIDTH) -> ko.layers.EmbeddingTables:
    tables = {name: ko.Table(rows, width) for name, rows in sizes.items()}
    features = {name: ko.Feature(name, "sum") for name in sizes}
    return ko.layers.EmbeddingTables(tables, features, output="concat")


def inputs_for(x: dict[str, np.ndarray]) -> dict[str, keras.KerasTensor]:
    return {name: keras.Input(a.shape[1:], dtype=a.dtype, name=name) for name, a in x.items()}


def with_head(inputs: Any, joined: keras.KerasTensor, optimizer: Any) -> keras.Model:
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dense(HIDDEN, "relu")(joined)))
    model.compile(optimizer, "mse")
    return model


def our_model(tables: ko.layers.EmbeddingTables, inputs: Any, **shared: Any) -> keras.Model:
    halves = ko.RowwiseAdagrad(TABLE_RATE, **shared), ko.FusedAdam(HEAD_RATE, **shared)
    return with_head(inputs, tables(inputs), ko.SparseDense(*halves))


def dataset_sampler(
    tables: ko.layers.EmbeddingTables, x: dict[str, Any], batch: int = BATCH, **options: bool
) -> Sampler:
    data = ko.TableDataset(tables, x, TARGETS[: STEPS * batch], batch, **options)
    model = our_model(tables, data.inputs())

    def sample() -> list[float]:
        ends = StepEnds()
        model.fit(data, shuffle=False, verbose=0, callbacks=[ends])
        return durations(ends.times)

    sample()
    return sample


def head_sampler(tables: int, batch: int) -> Sampler:
    rows, x = keras.Input((tables * WIDTH,)), np.ones((STEPS * batch, tables * WIDTH), "float32")
    return fit_sampler(with_head(rows, rows, ko.FusedAdam(HEAD_RATE)), x, TARGETS[: len(x)], batch)


def fbgemm_sampler(sizes: dict[str, int], x: dict[str, np.ndarray], batch: int) -> Sampler:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    on_cpu = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, WIDTH, *on_cpu) for rows in sizes.values()],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=TABLE_RATE,
    )
    first = torch.nn.Linear(len(sizes) * WIDTH, HIDDEN)
    head = torch.nn.Sequential(first, torch.nn.ReLU(), torch.nn.Linear(HIDDEN, 1))
    optimizer = torch.optim.Adam(head.parameters(), HEAD_RATE, fused=True)
    batches = []
    for start in range(0, STEPS * batch, batch):
        bags = np.concatenate([ids[start : start + batch] for ids in x.values()])
        offsets = np.cumsum([0, *np.sum(bags >= 0, axis=1)])
        parts = bags[bags >= 0].astype("int64"), offsets, TARGETS[start : start + batch]
        batches.append(tuple(map(torch.from_numpy, parts)))

    def sample() -> list[float]:
        ends = []
        for ids, offsets, targets in batches:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(head(tables(ids, offsets)), targets).backward()
            optimizer.step()
            ends.append(time.perf_counter())
        return durations(ends)

    return sample


def peers(count: int, most_rows: int, batch: int) -> dict[str, float]:
    sizes = table_sizes(count, most_rows)
    x, y = padded_ids(sizes, batch), TARGETS[: STEPS * batch]
    samplers = {
        "ours": dataset_sampler(new_tables(sizes), x, batch, packed=True),
        "shuffled": dataset_sampler(new_tables(sizes), x, batch, packed=True, shuffle=True),
        "arrays": fit_sampler(our_model(new_tables(sizes), inputs_for(x)), x, y, batch),
        "no_table": head_sampler(count, batch),
    }
    if importlib.util.find_spec("fbgemm_gpu"):
        samplers["fbgemm"] = fbgemm_sampler(sizes, x, batch)
    return interleave(samplers, ROUNDS, allowance=4.0)


def first_step() -> dict[str, float]:
    def sampler(count: int) -> Sampler:
        sizes = table_sizes(count)
        x = {name: ids[:BATCH] for name, ids in padded_ids(sizes).items()}

        def sample() -> list[float]:
            model, ends = our_model(new_tables(sizes), inputs_for(x)), StepEnds()
            start = time.perf_counter()
            model.fit(x, TARGETS[:BATCH], BATCH, verbose=0, callbacks=[ends])
            return [ends.times[0] - start]

        return sample

    sampler(2)()  # the framework's own start is no part of either
    return interleave({"1": sampler(1), "100": sampler(100)}, 3, allowance=30.0)


def jagged() -> dict[str, float]:
    random, sizes = np.random.default_rng(0), table_sizes(1)
    lengths = np.minimum(random.geometric(1 / 9.8, len(TARGETS)), 200)
    lengths[::BATCH] = 200
    bags = ko.Bags(random.integers(sizes["f0"], size=lengths.sum()), lengths)
    even = random.integers(sizes["f0"], size=(len(TARGETS), 10))
    forms = {"jagged": bags, "even": even}
    samplers = {name: dataset_sampler(new_tables(sizes), {"f0": x}) for name, x in forms.items()}
    return interleave(samplers, 2 * ROUNDS, allowance=4.0)


def accumulation() -> dict[str, float]:
    sizes, period = {"f0": 2**20}, 4
    x = padded_ids(sizes)

    def sampler(**shared: int) -> Sampler:
        model = our_model(new_tables(sizes, 64), inputs_for(x), **shared)
        # Whole runs of `STEPS` keep each call at its place in the period.
        model.fit(x, TARGETS, BATCH, verbose=0)
        return functools.partial(timed_fit, model)

    def timed_fit(model: keras.Model) -> list[float]:
        ends = StepEnds()
        model.fit(x, TARGETS, BATCH, shuffle=False, verbose=0, callbacks=[ends])
        return durations(ends.times)

    accumulating = sampler(gradient_accumulation_steps=period)

    def calls(updates: bool) -> list[float]:
        numbered = enumerate(accumulating(), UNTIMED_STEPS + 1)
        return [statistics.mean(t for k, t in numbered if (k % period == 0) == updates)]

    samplers = {"accumulates": lambda: calls(False), "updates": lambda: calls(True)}
    return interleave({"ordinary": sampler(), **samplers}, 2 * ROUNDS, allowance=4.0)


if __name__ == "__main__":
    sizes = {
        "26": functools.partial(peers, 26, 500_000, BATCH),
        "100": functools.partial(peers, 100, 50_000, 256),
    }
    command.run(__doc__, **sizes, first_step=first_step, jagged=jagged, accumulation=accumulation)
