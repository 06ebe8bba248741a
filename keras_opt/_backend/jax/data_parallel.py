"""The devices along a mesh's batch axis, which split each batch and may split the state.

On JAX a *share* is one global array of all devices' chunks, sharded so that each holds its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import keras
from jax import Array as Tensor
from jax.sharding import NamedSharding, PartitionSpec
from keras import Variable

from keras_opt._backend.jax import shards
from keras_opt._backend.sparse_rows import Rows


@dataclasses.dataclass(frozen=True)
class Devices:
    WORKS_IN_PLACE: ClassVar[bool] = False

    mesh: keras.distribution.DeviceMesh
    axis: str

    @property
    def count(self) -> int:
        return self.mesh.shape[self.mesh.axis_names.index(self.axis)]

    @property
    def layout(self) -> Any:
        """The layout of a variable that holds a share."""
        return keras.distribution.TensorLayout([self.axis], self.mesh)

    def share_length(self, chunk_size: int) -> int:
        return self.count * chunk_size

    def _placed(self, value: Any, *axes: str) -> Any:
        sharding = NamedSharding(self.mesh.backend_mesh, PartitionSpec(*axes))
        return jax.lax.with_sharding_constraint(value, sharding)

    def share_of(self, flat: Tensor, chunk_size: int) -> Tensor:
        return self._placed(jnp.pad(flat, (0, self.count * chunk_size - len(flat))), self.axis)

    def gathered(self, shares: Sequence[Tensor]) -> Sequence[Tensor]:
        """Replicates each share on every device. The padding is not removed."""
        return self._placed(shares)

    def total(self, share: Tensor) -> Tensor:
        """Sums the devices' chunks. Each chunk must have a first axis of length 1."""
        return share.sum(axis=0)

    def run(self, body: Callable[..., list[Tensor]], *shares: Any) -> list[Tensor]:
        """Calls `body` on each device, with the device's index and its chunks. Returns shares."""
        spec = PartitionSpec(self.axis)
        return jax.shard_map(
            lambda *chunks: body(jax.lax.axis_index(self.axis), *chunks),
            mesh=self.mesh.backend_mesh,
            in_specs=spec,
            out_specs=spec,
            check_vma=False,
        )(*shares)


def devices() -> Devices | None:
    """The data-parallel devices, or None if batches are not split over several."""
    distribution = keras.distribution.distribution()
    if distribution is None or distribution.batch_dim_name is None:
        return None
    found = Devices(distribution.device_mesh, distribution.batch_dim_name)
    return found if found.count > 1 else None


def sum_over_replicas(gradients: list[Any], variables: list[Variable]) -> list[Any]:
    """Returns the gradients of the global batch.

    JAX's gradients already cover it, but sparse rows still have to be replicated on every device.
    """
    return [
        shards.on_every_device(g, variable) if type(g) is Rows else g
        for g, variable in zip(gradients, variables, strict=True)
    ]
