"""The few things that keras.ops cannot do. Only the backend in use is imported.

Each backend has the same five modules with the same names; JAX's docstrings explain them.
  tensors        reading, writing and steering a step
  sparse         lookups and sparse gradients
  storage        making and editing a table without a copy of it
  native         the binding to the kernels
  data_parallel  the devices that `shard_state` divides state among
Only JAX splits variables over devices. There `shards` works on them one shard at a time.
Only TensorFlow has checkpoints of its own. There `checkpoints` shows them the state.
Only torch steps eagerly under `fit`. There `joining` lets small variables share their ops.
"""

from typing import TYPE_CHECKING, Any

try:
    import keras
except ModuleNotFoundError as error:
    if error.name not in ("tensorflow", "torch", "jax"):
        raise
    # Keras takes TensorFlow unless told otherwise, whichever framework is installed.
    raise ModuleNotFoundError(
        f"Keras is set to the {error.name!r} backend, which is not installed. Install it, or set "
        "KERAS_BACKEND to the one that you have: 'tensorflow', 'torch' or 'jax'.",
        name=error.name,
    ) from error

NAME: str = keras.backend.backend()
joining: Any = None

if TYPE_CHECKING or NAME == "jax":
    from keras_opt._backend import no_checkpoints as checkpoints
    from keras_opt._backend.jax import data_parallel, native, shards, sparse, storage, tensors
elif NAME == "torch":
    from keras_opt._backend import no_checkpoints as checkpoints
    from keras_opt._backend import unsharded as shards
    from keras_opt._backend.torch import data_parallel, joining, native, sparse, storage, tensors
elif NAME == "tensorflow":
    from keras_opt._backend import unsharded as shards
    from keras_opt._backend.tensorflow import (
        checkpoints,
        data_parallel,
        native,
        sparse,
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
    "storage",
    "tensors",
]
