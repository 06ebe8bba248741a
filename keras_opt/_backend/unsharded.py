"""The `shards` module for TensorFlow and torch, where no variable is updated shard by shard."""

from keras_opt._types import Variable


def split_axes(variable: Variable) -> tuple[int, ...]:
    return ()
