"""Runs the `on_*.py` files beside it, which must set up their devices before the framework starts.

Each of them covers both paths, so they belong to the fused suites alone.
"""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

HANG_SECONDS = 900


def free_ports(count):
    with contextlib.ExitStack() as on_exit:
        servers = [
            on_exit.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return " ".join(str(server.getsockname()[1]) for server in servers)


def run_together(name, folder, processes=1, **environment):
    """Returns the exit codes, and prints what the processes did."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-p",
        "no:cacheprovider",
        f"tests/devices/{name}",
    ]
    environment = {**os.environ, **environment, "TEST_FOLDER": str(folder)}
    logs = [folder / f"{rank}.log" for rank in range(processes)]
    with ThreadPoolExecutor(processes) as threads, contextlib.ExitStack() as on_exit:
        running = []
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [*command, f"--basetemp={folder / str(rank)}"],
                cwd=ROOT,
                env={**environment, "TEST_RANK": str(rank)},
                stdout=on_exit.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            on_exit.callback(process.kill)
            running.append(process)
        # After one has failed, the others would wait for it in a collective.
        with contextlib.suppress(TimeoutError):
            for done in as_completed([threads.submit(p.wait) for p in running], HANG_SECONDS):
                if done.result() != 0:
                    break
    for log in logs:
        print(log.read_text())
    return [process.returncode for process in running]


@pytest.mark.only("jax", path="fused")
def test_data_parallel_and_model_parallel(tmp_path):
    assert run_together("on_mesh.py", tmp_path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4") == [0]


@pytest.mark.only("tensorflow", path="fused")
def test_mirrored_strategy(tmp_path):
    assert run_together("on_mirrored.py", tmp_path, CUDA_VISIBLE_DEVICES="") == [0]


@pytest.mark.only("tensorflow", path="fused")
def test_multi_worker_mirrored_strategy(tmp_path):
    settings = {"CUDA_VISIBLE_DEVICES": "", "TEST_PORTS": free_ports(2)}
    assert run_together("on_workers.py", tmp_path, processes=2, **settings) == [0, 0]


@pytest.mark.only("torch", path="fused")
@pytest.mark.parametrize(("name", "processes"), [("on_ddp.py", 2), ("on_sharded_ddp.py", 4)])
def test_distributed_data_parallel(name, processes, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"KERAS_TORCH_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    assert run_together(name, tmp_path, processes, **settings) == [0] * processes
