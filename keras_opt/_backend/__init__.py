"""Framework-specific code for what keras.ops cannot do. Only the backend in use is imported.

Each backend has a module for each part of `protocols.py`. Five more apply to one backend each.
  shards         JAX: updates variables that are split over devices, one shard at a time
  checkpoints    TensorFlow: exposes the optimizer's state to `tf.train.Checkpoint`
  joining        torch, whose `fit` is eager: concatenates small variables to save op calls
  backward       torch, likewise: hears of each gradient as it is made, for `release_gradients`
  modules        torch: describes the parameters of a wrapped module, for the matrix rules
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

from keras_opt._backend.protocols import DataParallel, Native, Sparse, Stock, Storage, Tensors

NAME: str = keras.backend.backend()
FIT_IS_STATELESS = NAME == "jax"  # whether `fit` hands the optimizer values, and not variables
tensors: Tensors
sparse: Sparse
storage: Storage
native: Native[Any]
data_parallel: DataParallel
stock: Stock

if NAME == "jax":
    from keras_opt._backend.jax.data_parallel import data_parallel
    from keras_opt._backend.jax.native import native
    from keras_opt._backend.jax.sparse import sparse
    from keras_opt._backend.jax.stock import stock
    from keras_opt._backend.jax.storage import storage
    from keras_opt._backend.jax.tensors import tensors
elif NAME == "torch":
    from keras_opt._backend.torch.data_parallel import data_parallel
    from keras_opt._backend.torch.native import native
    from keras_opt._backend.torch.sparse import sparse
    from keras_opt._backend.torch.stock import stock
    from keras_opt._backend.torch.storage import storage
    from keras_opt._backend.torch.tensors import tensors
elif NAME == "tensorflow":
    from keras_opt._backend.tensorflow.data_parallel import data_parallel
    from keras_opt._backend.tensorflow.native import native
    from keras_opt._backend.tensorflow.sparse import sparse
    from keras_opt._backend.tensorflow.stock import stock
    from keras_opt._backend.tensorflow.storage import storage
    from keras_opt._backend.tensorflow.tensors import tensors
else:
    raise ImportError(
        f"keras_opt cannot train on the {NAME!r} backend. "
        "Set KERAS_BACKEND to 'tensorflow', 'torch' or 'jax'."
    )

if TYPE_CHECKING or NAME == "jax":
    from keras_opt._backend.jax import shards
else:
    from keras_opt._backend import unsharded as shards
if TYPE_CHECKING or NAME != "tensorflow":
    from keras_opt._backend import no_checkpoints as checkpoints
else:
    from keras_opt._backend.tensorflow import checkpoints
if TYPE_CHECKING or NAME == "torch":
    from keras_opt._backend.torch import backward, joining, modules
else:
    backward = joining = modules = None

ops = tensors.ops

__all__ = [
    "NAME",
    "backward",
    "checkpoints",
    "data_parallel",
    "joining",
    "modules",
    "native",
    "ops",
    "shards",
    "sparse",
    "stock",
    "storage",
    "tensors",
]
