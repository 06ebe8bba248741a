"""Time a whole training step on an embedding table, and print median milliseconds as JSON.

    KERAS_BACKEND=torch python -m benchmarks.embedding_step {peers,scaling}

A batch is 1024 bags of 8 ids, and the table is 64 wide.

peers    at one size: ours and stock Keras under `fit`, FBGEMM's row-wise Adagrad, stock Keras
         on 100 rows, and the head with no table at all, which is what `fit` costs by itself
scaling  ours at 100k, 1M and 10M rows; and, with 256 ids a batch and width 32, at 1k and 1M
"""

import argparse
import importlib.util
import json
import time
from collections.abc import Callable

import keras

from benchmarks.embedding_models import (
    BAG_SIZE,
    LEARNING_RATE,
    STEPS,
    Workload,
    head_model,
    our_model,
    stock_model,
)
from benchmarks.fit_steps import durations, fit_sampler
from benchmarks.timing import Sampler, interleave

SCALING = {
    "100k": Workload(100_000),
    "1M": Workload(1_000_000),
    "10M": Workload(10_000_000),
    "small_batch_1k": Workload(1_000, width=32, bags=32),
    "small_batch_1M": Workload(1_000_000, width=32, bags=32),
}


def model_sampler(make_model: Callable[[Workload], keras.Model], workload: Workload) -> Sampler:
    return fit_sampler(make_model(workload), *workload.data(), workload.bags)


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


def peer_samplers(workload: Workload, with_stock: bool) -> dict[str, Sampler]:
    samplers = {
        "ours": model_sampler(our_model, workload),
        "keras_overhead": model_sampler(stock_model, Workload(100)),
        "no_table": model_sampler(head_model, workload),
    }
    if importlib.util.find_spec("fbgemm_gpu"):
        samplers["fbgemm"] = fbgemm_sampler(workload)
    if with_stock:
        samplers["keras"] = model_sampler(stock_model, workload)
    return samplers


def scaling_samplers() -> dict[str, Sampler]:
    return {name: model_sampler(our_model, load) for name, load in SCALING.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("comparison", choices=("peers", "scaling"))
    parser.add_argument("--rows", type=int, default=1_000_000, help="the table's size, for peers")
    parser.add_argument("--zipf", action="store_true", help="draw ids by Zipf's law, for peers")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock Keras's big table")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.comparison == "peers":
        samplers = peer_samplers(
            Workload(arguments.rows, is_zipf=arguments.zipf), with_stock=not arguments.no_stock
        )
    else:
        samplers = scaling_samplers()
    times = interleave(samplers, arguments.rounds, allowance=3.0)
    added = {"added": times["ours"] - times["no_table"]} if "no_table" in times else {}
    print(json.dumps(times | added))


if __name__ == "__main__":
    main()
