"""Time the kernels on a GPU, and hold them against their bars.

    python -m benchmarks.gpu [--dry-run] [--small] [torch] [jax] [tensorflow]

Each backend runs in a process of its own. torch's fused AdamW is the peer of all three, so without
torch those two bars are left out. A dry run takes tiny sizes on the CPU: it shows that this script
works, and judges nothing.
"""

import argparse
import dataclasses
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tests.gpu.devices import backends_in_use

Step = Callable[[], object]
Times = dict[str, float]  # milliseconds

WIDTH = 64
ADAM_BYTES = 7 * 4  # it reads w, g, m and v, and writes all but g
# With no master, by state: the same for bfloat16 weights. An int8 block has a top of 2 bytes.
SMALL_BYTES = {"bfloat16": 7 * 2, "int8": 3 * 2 + 4 * (1 + 2 / 64)}


@dataclasses.dataclass(frozen=True)
class Sizes:
    tensors: int
    values_each: int
    table_rows: tuple[int, ...]  # even the smallest table is larger than the GPU's cache
    ids: int


FULL = Sizes(80, 12_500_000, (300_000, 3_000_000, 30_000_000), 65_536)
SMALL = Sizes(80, 2_500_000, (150_000, 1_500_000, 15_000_000), 65_536)  # for a GPU with 16 GB
TINY = Sizes(4, 50_000, (1_000, 10_000, 100_000), 256)


def milliseconds(step: Step, wait: Callable[[], None]) -> float:
    """Steps are queued in runs, as training does, so that the host's share can overlap."""
    samples = []
    for _ in range(6):
        wait()
        start = time.perf_counter()
        for _ in range(10):
            step()
        wait()
        samples.append((time.perf_counter() - start) * 100)
    return statistics.median(samples[1:])  # the first compiles


def torch_peer(work: str, sizes: Sizes, device: str) -> Step:
    import torch

    from benchmarks.torch_steps import fused_step

    weights = [torch.randn(sizes.values_each, device=device) for _ in range(sizes.tensors)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return fused_step(work, weights)


def our_step(
    optimizer: Any, shapes: list[tuple[int, ...]], gradients: list[Any], dtype: str = "float32"
) -> Step:
    import keras

    from benchmarks.keras_steps import donating_step, eager_step, graph_step

    variables = [keras.Variable("ones", shape, dtype) for shape in shapes]
    optimizer.build(variables)
    make = {"torch": eager_step, "tensorflow": graph_step, "jax": donating_step}
    return make[keras.backend.backend()](optimizer, gradients, variables)


def measure(sizes: Sizes, device: str) -> Times:
    """Times the backend of this process."""
    import keras

    import keras_opt as ko
    from benchmarks.keras_steps import our_optimizer
    from keras_opt._backend import native

    backend = keras.backend.backend()
    framework = sys.modules[backend]
    shapes = [(sizes.values_each,)] * sizes.tensors

    def wait() -> None:
        if backend == "tensorflow":
            framework.test.experimental.sync_devices()
        elif backend == "torch" and device == "cuda":
            framework.cuda.synchronize()  # JAX's steps wait by themselves

    def copy() -> Step:
        source = keras.ops.ones((sizes.tensors * sizes.values_each,))
        if backend == "jax":
            return lambda: (-source).block_until_ready()
        # TensorFlow would skip a plain copy.
        return source.clone if backend == "torch" else lambda: -source

    def dense(work: str) -> Step:
        return our_step(our_optimizer(work), shapes, [keras.random.normal(s) for s in shapes])

    def small(state: str) -> Step:
        optimizer = ko.FusedAdam(weight_decay=0.01, state_dtype=state, master_weights=False)
        gradients = [keras.random.normal(shape, dtype="bfloat16") for shape in shapes]
        return our_step(optimizer, shapes, gradients, "bfloat16")

    def row_wise(rows: int) -> Step:
        ids = keras.random.randint((sizes.ids,), 0, rows)
        gradient = ko.SparseRows(ids, keras.random.normal((sizes.ids, WIDTH)))
        return our_step(ko.RowwiseAdagrad(), [(rows, WIDTH)], [gradient])

    times = {}

    def take(name: str, make: Callable[..., Step], *arguments: Any) -> None:
        gc.collect()  # optimizers hold cycles, and the last one holds many gigabytes
        times[name] = milliseconds(make(*arguments), wait)

    take("copy", copy)
    for work in ("adam", "stack"):
        take(work, dense, work)
        if backend == "torch":
            take(f"torch's {work}", torch_peer, work, sizes, device)
    for state in SMALL_BYTES:
        take(f"{state} state", small, state)
    paths = native.paths(native.device_of([keras.Variable(0.0)]))
    if len(paths) > 1:  # on JAX, the native call behind Pallas
        with mock.patch.object(native, "paths", return_value=paths[1:]):
            take("adam, native", dense, "adam")
    for rows in sizes.table_rows:
        take(f"{rows} rows", row_wise, rows)
    return times


def bars(times: Times, all_times: dict[str, Times], sizes: Sizes) -> Iterator[tuple[str, bool]]:
    fastest_copy = min(other["copy"] for other in all_times.values())
    moved = {"adam": ADAM_BYTES} | {f"{state} state": x for state, x in SMALL_BYTES.items()}
    for name, size in moved.items():
        share = (size / times[name]) / (8 / fastest_copy)
        yield f"{name} runs at {share:.0%} of the copy bandwidth (85% or more)", share >= 0.85
    if peer := all_times.get("torch"):
        for work, title, limit in (("adam", "AdamW", 1.0), ("stack", "The full stack", 0.7)):
            ratio = times[work] / peer[f"torch's {work}"]
            yield f"{title} takes {ratio:.2f} of torch's time ({limit} or less)", ratio <= limit
    by_size = [times[f"{rows} rows"] for rows in sizes.table_rows]
    growth = max(by_size) / by_size[0]
    yield f"100 times the rows take {growth:.2f} times as long (1.5 or less)", growth <= 1.5


def in_own_process(backend: str, is_dry_run: bool, is_small: bool) -> Times | None:
    environment = {**os.environ, "KERAS_BACKEND": backend, "KERAS_OPT_KERNELS": "fused"}
    if is_dry_run:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "benchmarks.gpu", "--worker", *["--dry-run"] * is_dry_run]
    command += ["--small"] * is_small
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", help="by default, all that see a GPU")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sizes = TINY if options.dry_run else SMALL if options.small else FULL
    if options.worker:
        print(json.dumps(measure(sizes, "cpu" if options.dry_run else "cuda")))
        return 0

    backends = backends_in_use(options.backends, options.dry_run)
    outcomes = {
        backend: in_own_process(backend, options.dry_run, options.small) for backend in backends
    }
    all_times = {backend: times for backend, times in outcomes.items() if times}
    failed = [backend for backend in backends if backend not in all_times]
    values = sizes.tensors * sizes.values_each
    print(f"{values:,} float32 values; {sizes.ids:,} ids into tables of width {WIDTH}")
    for backend, times in all_times.items():
        print(f"{backend}: a copy moves {8 * values / times['copy'] / 1e6:,.0f} GB/s")
        for name, time_taken in times.items():
            print(f"  {name:<16}{time_taken:9.3f} ms")
        for claim, holds in bars(times, all_times, sizes):
            print(f"  {'dry run' if options.dry_run else 'met' if holds else 'MISSED':<8}{claim}")
            if not (holds or options.dry_run):
                failed.append(backend)
    if failed:
        print(f"Failed or missed a bar: {', '.join(dict.fromkeys(failed))}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
