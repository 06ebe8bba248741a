"""Deals a dataset's batches among the processes that train one model."""

from typing import NamedTuple

import keras

from keras_opt._backend import data_parallel


class Share(NamedTuple):
    """A process takes every `ranks`-th batch of a pass, starting at `rank`."""

    rank: int = 0
    ranks: int = 1
    stride: int = 1  # a Keras distribution asks each process for only one index in so many


def share_of(method: str, digest: int, seed: int) -> tuple[Share, int]:
    """Also returns the seed that all use. `digest` stands for this process's examples."""
    distribution = keras.distribution.distribution()
    if distribution and not getattr(distribution, "auto_shard_dataset", False):
        return Share(), seed
    stride = getattr(distribution, "num_data_shards", 1)
    if method == "predict":  # each process gets all rows
        return Share(stride=stride), seed
    if (met := data_parallel.from_all_processes((digest, seed))) is None:
        return Share(distribution.data_shard_id if stride > 1 else 0, stride, stride), seed
    rank, (digests, seeds) = met[0], zip(*met[1], strict=True)
    if len(set(digests)) == 1:
        return Share(rank, len(digests), stride), seeds[0]
    if stride > 1:
        raise ValueError(
            "The processes have different examples or batch sizes, so each would train on only a "
            "part of its own. Give them the same `TableDataset`, or make the distribution with "
            "`auto_shard_dataset=False`."
        )
    return Share(), seed
