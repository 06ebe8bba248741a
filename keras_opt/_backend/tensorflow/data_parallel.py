"""Rejects `shard_state` under a TensorFlow strategy, which mirrors every variable."""

import tensorflow as tf


def devices() -> None:
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError(
            "`shard_state=True` is not supported under a TensorFlow strategy, which mirrors every "
            "variable. Leave it out, and save memory with `state_dtype`; or train on JAX or torch."
        )
