"""Time a whole training step on an embedding table, and print median milliseconds as JSON.

    KERAS_BACKEND=torch python -m benchmarks.embedding_step {peers,scaling}

A batch is 1024 bags of 8 ids, and the table is 64 wide.

peers    at one size: ours and stock Keras under `fit`, FBGEMM's row-wise Adagrad, and stock
         Keras on 100 rows, which shows what Keras costs whatever the table
scaling  ours at 100k, 1M and 10M rows; and, with 256 ids a batch and width 32, at 1k and 1M
"""

import argparse
import importlib.util
import json
import time

import keras
import numpy as np

from benchmarks.embedding_models import (
    BAG_SIZE,
    LEARNING_RATE,
    STEPS,
    Workload,
    our_model,
    stock_model,
)
from benchmarks.timing import Sampler, interleave

# The first steps of each run pay for setting up, and for cold caches.
UNTIMED_STEPS = 3

SCALING = {
    "100k": Workload(100_000),
    "1M": Workload(1_000_000),
    "10M": Workload(10_000_000),
    "small_batch_1k": Workload(1_000, width=32, bags=32),
    "small_batch_1M": Workload(1_000_000, width=32, bags=32),
}


def durations(step_ends: list[float]) -> list[float]:
    return np.diff(step_ends)[UNTIMED_STEPS - 1 :].tolist()


class StepEnds(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        # Reading the loss waits for a backend that runs ahead of Python.
        float(logs["loss"])
        self.times.append(time.perf_counter())


def fit_sampler(model: keras.Model, workload: Workload) -> Sampler:
    ids, targets = workload.data()

    def fit(steps: int) -> list[float]:
        ends, end = StepEnds(), steps * workload.bags
        model.fit(
            ids[:end], targets[:end], workload.bags, shuffle=False, verbose=0, callbacks=[ends]
        )
        return ends.times

    fit(1)  # Compiles, which must not use up the contender's allowance.
    return lambda: durations(fit(STEPS))


def fbgemm_sampler(workload: Workload) -> Sampler:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    on_cpu = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.rows, workload.width, *on_cpu)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
    )
    head = torch.nn.Linear(workload.width, 1)
    head_optimizer = torch.optim.Adagrad(head.parameters(), LEARNING_RATE)
    ids, targets = (torch.from_numpy(array).chunk(STEPS) for array in workload.data())
    bag_starts = BAG_SIZE * torch.arange(workload.bags + 1)

    def sample() -> list[float]:
        ends = []
        for batch, target in zip(ids, targets, strict=True):
            head_optimizer.zero_grad()
            predicted = head(table(batch.reshape(-1).long(), bag_starts))
            torch.nn.functional.mse_loss(predicted, target).backward()  # Also updates the table.
            head_optimizer.step()
            ends.append(time.perf_counter())
        return durations(ends)

    return sample


def peer_samplers(rows: int, with_stock: bool) -> dict[str, Sampler]:
    workload, tiny = Workload(rows), Workload(100)
    samplers = {
        "ours": fit_sampler(our_model(workload), workload),
        "keras_overhead": fit_sampler(stock_model(tiny), tiny),
    }
    if importlib.util.find_spec("fbgemm_gpu"):
        samplers["fbgemm"] = fbgemm_sampler(workload)
    if with_stock:
        samplers["keras"] = fit_sampler(stock_model(workload), workload)
    return samplers


def scaling_samplers() -> dict[str, Sampler]:
    return {name: fit_sampler(our_model(load), load) for name, load in SCALING.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("comparison", choices=("peers", "scaling"))
    parser.add_argument("--rows", type=int, default=1_000_000, help="the table's size, for peers")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock Keras's big table")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.comparison == "peers":
        samplers = peer_samplers(arguments.rows, with_stock=not arguments.no_stock)
    else:
        samplers = scaling_samplers()
    print(json.dumps(interleave(samplers, arguments.rounds, allowance=3.0)))


if __name__ == "__main__":
    main()
