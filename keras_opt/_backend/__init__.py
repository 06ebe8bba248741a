"""Framework-specific code for what keras.ops cannot do. Only the backend in use is imported.

Each backend has the same six modules with the same functions. The JAX versions document them.
  tensors        reading and writing variables, and control flow in a step
  sparse         lookups and sparse gradients
  storage        creating and editing a variable without copying it
  native         the binding to the kernels
  data_parallel  the devices that split a batch: their summed gradients, and `shard_state`
  stock          the step of a stock optimizer inside a wrapper

Three more modules apply to one backend each.
  shards         JAX: updates variables that are split over devices, one shard at a time
  checkpoints    TensorFlow: exposes the optimizer's state to `tf.train.Checkpoint`
  joining        torch, whose `fit` is eager: concatenates small variables to save op calls
"""

from typing import TYPE_CHECKING, Any

try:
    import keras
except ModuleNotFoundError as error:
    if error.name not in ("tensorflow", "torch", "jax"):
        raise
    # Keras defaults to TensorFlow, even if only another framework is installed.
    raise ModuleNotFoundError(
        f"Keras is set to the {error.name!r} backend, which is not installed. Install it, or set "
        "KERAS_BACKEND to the one that you have: 'tensorflow', 'torch' or 'jax'.",
        name=error.name,
    ) from error

NAME: str = keras.backend.backend()
joining: Any = None

if TYPE_CHECKING or NAME == "jax":
    from keras_opt._backend import no_checkpoints as checkpoints
    from keras_opt._backend.jax import (
        data_parallel,
        native,
        shards,
        sparse,
        stock,
        storage,
        tensors,
    )
elif NAME == "torch":
    from keras_opt._backend import no_checkpoints as checkpoints
    from keras_opt._backend import unsharded as shards
    from keras_opt._backend.torch import (
        data_parallel,
        joining,
        native,
        sparse,
        stock,
        storage,
        tensors,
    )
elif NAME == "tensorflow":
    from keras_opt._backend import unsharded as shards
    from keras_opt._backend.tensorflow import (
        checkpoints,
        data_parallel,
        native,
        sparse,
        stock,
        storage,
        tensors,
    )
else:
    raise ImportError(
        f"keras_opt cannot train on the {NAME!r} backend. "
        "Set KERAS_BACKEND to 'tensorflow', 'torch' or 'jax'."
    )

ops = tensors.ops

__all__ = [
    "NAME",
    "checkpoints",
    "data_parallel",
    "joining",
    "native",
    "ops",
    "shards",
    "sparse",
    "stock",
    "storage",
    "tensors",
]
