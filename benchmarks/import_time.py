"""Time `import keras`, then `import keras_opt`, in new processes, and print median seconds as JSON.

KERAS_BACKEND=jax python -m benchmarks.import_time
"""

import json
import statistics
import subprocess
import sys

PROGRAM = """
import time
start = time.perf_counter()
import keras
between = time.perf_counter()
import keras_opt
print(between - start, time.perf_counter() - between)
"""


def seconds() -> list[float]:
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    return [float(word) for word in printed.split()]


if __name__ == "__main__":
    seconds()  # Builds the kernels, and fills the caches.
    keras, ours = map(statistics.median, zip(*(seconds() for _ in range(3)), strict=True))
    print(json.dumps({"ours": ours, "keras": keras}))
