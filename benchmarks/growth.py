"""Check that no cost grows faster than it should, and print the measurements as JSON.

    KERAS_BACKEND=jax python -m benchmarks.growth {variables,steps}

variables  microseconds for each variable to build the whole stack, to take its first step (which
           traces and compiles) and to take a later one, with 300 variables and with 3,000
steps      resident bytes after 2,000 steps of the whole stack and after 20,000 more. Needs Linux.
"""

import gc
import statistics
import time
from collections.abc import Callable

import keras

from benchmarks import command
from benchmarks.keras_steps import keras_step, our_optimizer, step_of, weights_and_gradients
from benchmarks.memory import resident_bytes
from benchmarks.timing import OtherLoad

SHAPE = (8, 8)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def costs_per_variable(count: int) -> dict[str, float]:
    weights, gradients = weights_and_gradients([SHAPE] * count)
    variables, optimizer = [keras.Variable(weight) for weight in weights], our_optimizer("stack")
    gc.collect()
    costs = {"build": seconds(lambda: optimizer.build(variables))}
    step = step_of(optimizer, gradients, variables)
    costs["compile"] = seconds(step)
    costs["step"] = statistics.median(seconds(step) for _ in range(15))
    return {f"{name}_{count}": 1e6 * cost / count for name, cost in costs.items()}


def measure_variables() -> dict[str, float]:
    costs_per_variable(3)  # Pays for imports and loading.
    load = OtherLoad()
    return {**costs_per_variable(300), **costs_per_variable(3000), "other_load": load.cores()}


def measure_steps() -> dict[str, float]:
    step = keras_step(our_optimizer("stack"), [SHAPE] * 4)

    def resident_after(steps: int) -> int:
        for _ in range(steps):
            step()
        gc.collect()
        return resident_bytes("VmRSS")

    return {"early": resident_after(2000), "late": resident_after(20_000)}


if __name__ == "__main__":
    command.run(__doc__, variables=measure_variables, steps=measure_steps)
