"""Helpers that build the `state_dict` of a torch optimizer. Used with any Keras backend."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def as_tensor(array: object) -> torch.Tensor:
    return torch.from_numpy(np.array(array, "float32", order="C"))


def param_group(optimizer: str, arguments: Mapping[str, object]) -> dict[str, Any]:
    """A `param_groups` entry with all keys that this version of torch expects, and no `params`."""
    made = getattr(torch.optim, optimizer)([torch.zeros(1, 1)], **arguments)
    return {**made.param_groups[0], "params": []}
