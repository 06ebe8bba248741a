"""Writes down each call that the kernels would get, with what the reference path makes of it.

The scenarios run on torch's keras.ops, with no native library loaded. replay.cc reads the file.
"""

import collections
import struct
import sys
import types
from collections.abc import Sequence
from typing import Any, BinaryIO
from unittest import mock

import torch

from keras_opt._backend import tensors
from keras_opt._kernels import native, reference
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import StepInputs, Update
from tests.gpu.scenarios import SCENARIOS

# In the order of ko::DType, from 1.
DTYPES = [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]

KERNELS = {"measure", "keep", "accumulate", "adam", "amsgrad", "lazy_adam", "partial_rowwise_adam"}
KERNELS |= {"rowwise_adagrad", "ema_in_place"}
KERNELS |= {f"ensemble_{mode}" for mode in ("counter", "iteration", "table")}

# A binding that hands its arguments back, or keeps them.
BINDING = types.SimpleNamespace(
    VARIABLES_PER_CALL=None, measure=lambda *arguments: arguments, update=mock.Mock()
)

ON_CUDA = native.NativePasses(on_cuda=True)
reference_measure, reference_update = reference.measure, reference.update


def bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def idle_copies(update: Update, step: StepInputs) -> set[int]:
    """The wrappers' copies that this pass has no reason to touch."""
    accesses = [access for action in step.actions for access in action.accesses]
    return {
        id(copy)
        for parameter in update.parameters
        for copy, access in zip(update.copies_of(parameter), accesses, strict=True)
        if not any(access)
    }


class Recorder:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.scenario = ""
        self.counts: collections.Counter[str] = collections.Counter()

    def measure(self, parameters: Sequence[Parameter], gradients: Sequence[Any], dtype: str) -> Any:
        program, inputs, *_ = ON_CUDA.measure(parameters, gradients, dtype)
        result = reference_measure(parameters, gradients, dtype)
        self._write("", program, [(torch.full_like(result, -1), result, False)], inputs)
        return result

    def update(self, update: Update, step: StepInputs) -> None:
        ON_CUDA.update(update, step)
        rule, program, state, inputs = BINDING.update.call_args.args
        before = [tensors.read(variable).clone() for variable in state]
        reference_update(update, step)
        idle = idle_copies(update, step)
        changes = [(x, tensors.read(v), id(v) in idle) for x, v in zip(before, state, strict=True)]
        self._write(rule, program, changes, inputs)

    def _write(self, rule: str, program: list[float], state: list[Any], inputs: list[Any]) -> None:
        self.counts[rule or "measure"] += 1
        self._bytes(f"call {self.counts.total()}, {rule or 'measure'} in {self.scenario}".encode())
        self._bytes(rule.encode())
        self._bytes(struct.pack(f"{len(program)}d", *program))
        self._integers(len(state), len(state) + len(inputs))
        for given, expected, is_idle in [*state, *((x, None, False) for x in inputs)]:
            rows = len(given) if given.ndim else 1
            self._integers(given.numel(), rows, DTYPES.index(given.dtype) + 1, is_idle)
            self._bytes(bytes_of(given))
            self._bytes(b"" if expected is None else bytes_of(expected))

    def _integers(self, *values: int) -> None:
        self.file.write(struct.pack(f"{len(values)}q", *values))

    def _bytes(self, data: bytes) -> None:
        self._integers(len(data))
        self.file.write(data)


def main(path: str) -> None:
    torch.set_num_threads(1)
    with open(path, "wb") as file:
        recorder = Recorder(file)
        with (
            mock.patch.object(native, "native", BINDING),
            mock.patch.multiple(reference, measure=recorder.measure, update=recorder.update),
            # As on a GPU, Python learns no value, so skipped steps reach the kernels too.
            mock.patch.object(tensors, "known", lambda tensor: tensor),
        ):
            for recorder.scenario, scenario in SCENARIOS.items():
                scenario.run()
    if missing := KERNELS - set(recorder.counts):
        sys.exit(f"No scenario reaches {sorted(missing)}.")
    print(f"Recorded {recorder.counts.total()} calls of {len(SCENARIOS)} scenarios.")


if __name__ == "__main__":
    main(*sys.argv[1:])
