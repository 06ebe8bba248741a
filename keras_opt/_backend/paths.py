"""Describes the fused paths that a backend offers, and the obstacles to using them."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeAlias

from keras_opt._types import Tensor

if TYPE_CHECKING:
    from keras_opt._backend.jax.pallas import Pallas

Device: TypeAlias = Hashable  # a device, in a backend's own terms
Encoded: TypeAlias = list[float]  # a call of the core, as its `program.h` decodes it
# The shape and type of a tensor that a kernel is to make. On TensorFlow a length may be a tensor.
Result: TypeAlias = tuple[tuple[int | Tensor, ...], str]

# The cases that the kernels cannot update one shard at a time.
SPLIT_WITHIN_ROWS = "tables of a row-wise rule whose columns are split over devices"
SPLIT_AND_DITHERED = (
    "split variables that have 8-bit state, or are rounded stochastically and not split by rows"
)
SPLIT_AND_WHOLE = "variables that are split over devices, under a rule that steps on whole tensors"


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why a step cannot use the kernels although they are loaded."""

    reason: str
    is_documented: bool = True  # if False, warn, or raise under KERAS_OPT_KERNELS=fused


SPLIT_OVER_DEVICES = Obstacle(
    "variables that are split over several devices, unless by a layout on JAX"
)


def no_kernel_for(device: str) -> Obstacle:
    if device.lower() in ("tpu", "xla"):
        return Obstacle("steps on a TPU, where XLA fuses them")
    return Obstacle(
        f"there is no kernel for the device {device!r}, but only for CPUs and NVIDIA's GPUs. A "
        "model that is mostly embedding tables may train faster on the CPU",
        is_documented=False,
    )


@dataclasses.dataclass(frozen=True)
class Path:
    """One fused way to run a step's passes on one device."""

    name: str
    open: Callable[[], object] | None = None  # loads the path's libraries, or raises
    needs_check: bool = False  # whether to check it against keras.ops before its first use
    pallas: "Pallas | None" = None  # the Pallas launcher, or None if the C++ core runs the passes
    on_cuda: bool = False  # whether the core launches kernels that NVRTC has compiled
    # Returns the versions and devices that the path depends on, as the cache key of a passed check.
    identity: Callable[[], object] | None = None
