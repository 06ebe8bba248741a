"""Time `import keras`, then `import keras_opt`, in new processes, and print median seconds as JSON.

KERAS_BACKEND=jax python -m benchmarks.import_time
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import time
start = time.perf_counter()
import keras
between = time.perf_counter()
import keras_opt
print(between - start, time.perf_counter() - between)
"""


def seconds(bytecode_folder: str) -> list[float]:
    # Both packages get bytecode, as they do when installed. A checkout may have none.
    settings = {"PYTHONPYCACHEPREFIX": bytecode_folder, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", PROGRAM]
    printed = subprocess.check_output(command, env=os.environ | settings, text=True)
    return [float(word) for word in printed.split()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seconds(folder)  # Builds the kernels, and fills the caches.
        runs = [seconds(folder) for _ in range(3)]
    keras, ours = map(statistics.median, zip(*runs, strict=True))
    print(json.dumps({"ours": ours, "keras": keras}))
