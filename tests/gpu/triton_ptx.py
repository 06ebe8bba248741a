"""The PTX that Triton makes of the Pallas kernels, on the simulated GPU. See `make gpu-check`.

Pallas's own interpreter cannot show what the lowering changes, such as the meaning of a maximum.
"""

import ctypes
import dataclasses
import functools
import re
import tempfile
from pathlib import Path as File

import jax
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend.jax import pallas
from keras_opt._backend.paths import Path
from keras_opt._kernels.selection import selector
from tests import test_reference_cases as recorded
from tests.backends import test_pallas
from tests.gpu import ptx
from tests.gpu.xla import H100, absent_gpu
from tests.support import assert_close, reference_path, tensor, variable

MACHINE = ctypes.CDLL(File(__file__).parents[2] / "build/gpu/simulation/libmachine.so")
THREADS = 4 * 32
LISTINGS = {}


def compiled(kernel, inputs, state):
    sharding = jax.sharding.SingleDeviceSharding(absent_gpu(H100))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), (inputs, state)
    )
    call = jax.jit(functools.partial(pallas._call, kernel), donate_argnums=1)
    with tempfile.TemporaryDirectory() as folder:
        call.lower(*shapes).compile({"xla_dump_to": folder, "xla_gpu_autotune_level": 0})
        (text,) = (x for x in map(File.read_text, File(folder).glob("*.ptx")) if "keras_opt" in x)
    return ptx.listing(text)


def run(listing, blocks, inputs, state):
    inputs, state = ([*map(np.array, each)] for each in (inputs, state))
    addresses = [x.ctypes.data for x in (*inputs, *state, *state)]  # the results alias the state
    assert int(re.match(r"kernel \S+ (\d+)", listing)[1]) >= 8 * len(addresses)
    arguments = (ctypes.c_uint64 * len(addresses))(*addresses)
    MACHINE.run_listing(listing.encode(), arguments, min(blocks, pallas._MOST_PROGRAMS), THREADS)
    return state


@dataclasses.dataclass(frozen=True)
class Simulated(pallas.Pallas):
    launches: list = dataclasses.field(default_factory=list, compare=False)

    def launch(self, key, blocks, body, inputs, state):
        kernel = pallas._Kernel(key, blocks, False, body)
        signature = key, blocks, *((x.shape, x.dtype) for x in (*inputs, *state))
        if signature not in LISTINGS:
            LISTINGS[signature] = compiled(kernel, inputs, state)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in state]
        self.launches.append(key)
        return jax.pure_callback(
            functools.partial(run, LISTINGS[signature], blocks), shapes, inputs, state
        )


@pytest.fixture(autouse=True)
def simulated():
    with selector.using(Path("Pallas", pallas=(own := Simulated()))):
        yield
    assert own.launches


@pytest.mark.parametrize("path", test_pallas.CASES, ids=lambda path: path.stem)
def test_reproduces_the_original_software(path):
    recorded.test_reproduces_the_original_software(path)


@pytest.mark.parametrize("name", ["stack", "int8", "dithered", "adagrad", "ema_in_place"])
def test_small_formats_and_wrappers_match_keras_ops(name):
    got = test_pallas.trained(name)
    with reference_path():
        assert_close(got, test_pallas.trained(name))


def test_clipping_keeps_a_nan():
    weights = variable(np.ones(4))
    ko.FusedSGD(0.5, clipvalue=1.0).apply([tensor([np.nan, 2, -2, 0])], [weights])
    assert_close([weights], [np.array([np.nan, 0.5, 1.5, 1])])
