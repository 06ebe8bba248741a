"""The devices along a mesh's batch axis, which split each batch and may split the state.

On JAX a *share* is one global array of all devices' chunks, sharded so that each holds its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import keras
from jax import Array as Tensor
from jax.sharding import NamedSharding, PartitionSpec
from keras import Variable

from keras_opt._backend.jax import shards
from keras_opt._backend.protocols import DataParallel
from keras_opt._backend.sparse_rows import Gradient, Rows


@dataclasses.dataclass(frozen=True)
class _Devices:
    WORKS_IN_PLACE: ClassVar[bool] = False

    mesh: keras.distribution.DeviceMesh
    axis: str

    @property
    def count(self) -> int:
        return self.mesh.shape[self.mesh.axis_names.index(self.axis)]

    @property
    def layout(self) -> object:
        return keras.distribution.TensorLayout([self.axis], self.mesh)

    def share_length(self, chunk_size: int) -> int:
        return self.count * chunk_size

    def _placed(self, value: Tensor, *axes: str) -> Tensor:
        sharding = NamedSharding(self.mesh.backend_mesh, PartitionSpec(*axes))
        return jax.lax.with_sharding_constraint(value, sharding)

    def share_of(self, flat: Tensor, chunk_size: int) -> Tensor:
        return self._placed(jnp.pad(flat, (0, self.count * chunk_size - len(flat))), self.axis)

    def gathered(self, shares: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._placed(shares)

    def total(self, share: Tensor) -> Tensor:
        return share.sum(axis=0)

    def run(self, body: Callable[..., list[Tensor]], *shares: object) -> list[Tensor]:
        spec = PartitionSpec(self.axis)
        return jax.shard_map(
            lambda *chunks: body(jax.lax.axis_index(self.axis), *chunks),
            mesh=self.mesh.backend_mesh,
            in_specs=spec,
            out_specs=spec,
            check_vma=False,
        )(*shares)


class JaxDataParallel(DataParallel):
    def devices(self) -> _Devices | None:
        distribution = keras.distribution.distribution()
        if distribution is None or distribution.batch_dim_name is None:
            return None
        found = _Devices(distribution.device_mesh, distribution.batch_dim_name)
        return found if found.count > 1 else None

    def sum_over_replicas(
        self, gradients: list[Gradient], variables: list[Variable]
    ) -> list[Gradient]:
        # JAX's gradients cover the global batch, but rows must be replicated on every device.
        return [
            shards.on_every_device(g, variable) if type(g) is Rows else g
            for g, variable in zip(gradients, variables, strict=True)
        ]


data_parallel = JaxDataParallel()
