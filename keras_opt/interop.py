"""Converts optimizer state to and from the checkpoints of torch's optimizers."""

from keras_opt._interop.loading import load_torch_state
from keras_opt._interop.saving import to_torch_state

__all__ = ["load_torch_state", "to_torch_state"]
