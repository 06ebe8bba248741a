"""The processes of DistributedDataParallel. Under `shard_state`, a share is one process's chunk."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import torch
import torch.distributed as dist
from keras import Variable
from torch import Tensor

from keras_opt._backend.protocols import DataParallel
from keras_opt._backend.sparse_rows import Gradient

_BUCKET_VALUES = 2**23  # small tensors share one all-gather, of about this many values in total


@dataclasses.dataclass(frozen=True)
class _Devices:
    WORKS_IN_PLACE: ClassVar[bool] = True
    layout: ClassVar[None] = None

    group: dist.ProcessGroup | None
    count: int
    rank: int

    def share_length(self, chunk_size: int) -> int:
        return chunk_size

    def share_of(self, flat: Tensor, chunk_size: int) -> Tensor:
        own = flat.detach()[self.rank * chunk_size :][:chunk_size]
        return (
            own
            if len(own) == chunk_size
            else torch.cat([own, own.new_zeros(chunk_size - len(own))])
        )

    def gathered(self, shares: Sequence[Tensor]) -> Iterator[Tensor]:
        """All-gathers one bucket at a time, to avoid a second copy of all the weights."""
        ends = itertools.accumulate(self.count * len(share) for share in shares)
        keyed = [
            ((share.dtype, end // _BUCKET_VALUES), share)
            for share, end in zip(shares, ends, strict=True)
        ]
        for _, members in itertools.groupby(keyed, key=lambda pair: pair[0]):
            bucket = [share.detach() for _, share in members]
            own = torch.cat(bucket)
            received = own.new_empty((self.count, len(own)))
            # As bytes, since not every backend has a collective for every type.
            dist.all_gather(list(received.view(torch.uint8)), own.view(torch.uint8), self.group)
            yield from (part.reshape(-1) for part in received.split([*map(len, bucket)], dim=1))

    def total(self, share: Tensor) -> Tensor:
        total = share[0].clone()
        dist.all_reduce(total, group=self.group)
        return total

    def run(self, body: Callable[..., list[Tensor]], *shares: object) -> list[Tensor]:
        return body(self.rank, *shares)


class TorchDataParallel(DataParallel):
    def devices(self) -> _Devices | None:
        if not (dist.is_available() and dist.is_initialized()):
            return None
        group, distribution = None, keras.distribution.distribution()
        if distribution is not None:  # use the same process group as `fit`'s DDP wrapper
            group = distribution.device_mesh.backend_mesh.get_group(distribution.batch_dim_name)
        count = dist.get_world_size(group)
        return _Devices(group, count, dist.get_rank(group)) if count > 1 else None

    def from_all_processes(self, value: object) -> tuple[int, list[Any]] | None:
        if (devices := self.devices()) is None:
            return None
        values = [None] * devices.count
        dist.all_gather_object(values, value, devices.group)
        return devices.rank, values

    def sum_over_replicas(
        self, gradients: list[Gradient], variables: list[Variable]
    ) -> list[Gradient]:
        return gradients  # DistributedDataParallel and replicas.py have averaged them


data_parallel = TorchDataParallel()
