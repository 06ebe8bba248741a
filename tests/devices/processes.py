"""Process groups of torch, for the files that several processes run together."""

import contextlib
import itertools
import os
from pathlib import Path

import torch.distributed as dist

from tests.devices.training import BATCH, OneDevice

RANK, FOLDER = int(os.environ["TEST_RANK"]), Path(os.environ["TEST_FOLDER"])
# Kept to the end: freeing a group holds the GIL and waits for its threads, which may need the GIL.
_groups = []
_meetings = itertools.count()


@contextlib.contextmanager
def in_groups_of(size):
    """Outside this context `fit` trains alone, which gives the numbers to expect."""
    meeting = (FOLDER / f"meeting_{next(_meetings)}_{RANK // size}").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=RANK % size, world_size=size)
    _groups.append(dist.group.WORLD)
    yield
    dist.barrier()
    dist.destroy_process_group()


def own_part(array, size=2):
    """Of each batch."""
    rest = array.shape[1:]
    return array.reshape(-1, size, BATCH // size, *rest)[:, RANK % size].reshape(-1, *rest)


class Processes(OneDevice):
    def fit(self, model, x, y):
        size = dist.get_world_size()
        model.fit(own_part(x, size), own_part(y, size), BATCH // size, shuffle=False, verbose=0)

    def copies(self, variable):
        copies = [variable.value.detach().clone() for _ in range(dist.get_world_size())]
        dist.all_gather(copies, variable.value.detach())
        return [each.numpy() for each in copies]
