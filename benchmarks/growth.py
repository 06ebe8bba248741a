"""Check that no cost grows faster than it should, and print the measurements as JSON.

    KERAS_BACKEND=jax python -m benchmarks.growth {variables,groups,steps}

variables  microseconds for each variable to build the whole stack, to take its first step (which
           traces and compiles) and to take a later one, with 300 variables and with 3,000
groups     the same for building, stepping and loading with a group for each layer, and for loading
           with a layer frozen since the save
steps      resident bytes after 2,000 steps of the whole stack and after 20,000 more. Needs Linux.
"""

import functools
import gc
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable

import keras

import keras_opt as ko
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


def costs_with_groups(count: int, path: pathlib.Path) -> dict[str, float]:
    def new_model() -> keras.Model:
        model = keras.Model()
        model.blocks = [keras.layers.Dense(SHAPE[1], name=f"block{i}") for i in range(count // 2)]
        for block in model.blocks:
            block.build(SHAPE)
        model.built = True
        return model

    model = new_model()
    model.compile(optimizer := ko.FusedMuon(groups=ko.layerwise_decay(model.blocks, 0.999)))
    costs = {"build": seconds(lambda: optimizer.build(model.weights))}
    step = step_of(optimizer, [v.numpy() + 1 for v in model.weights], model.weights)
    costs["step"] = statistics.median(seconds(step) for _ in range(5))
    model.save_weights(path)
    for name in ("load", "load_frozen"):
        other = new_model()
        other.blocks[0].trainable = name == "load"
        other.compile(ko.FusedMuon.from_config(optimizer.get_config()))
        costs[name] = seconds(functools.partial(other.optimizer.build, other.trainable_variables))
        costs[name] += seconds(functools.partial(other.load_weights, path))
    return {f"{name}_{count}": 1e6 * cost / count for name, cost in costs.items()}


def measure_groups() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "run.weights.h5")
        _, few, many = (costs_with_groups(count, path) for count in (4, 300, 3000))
    return few | many


def measure_steps() -> dict[str, float]:
    step = keras_step(our_optimizer("stack"), [SHAPE] * 4)

    def resident_after(steps: int) -> int:
        for _ in range(steps):
            step()
        gc.collect()
        return resident_bytes("VmRSS")

    return {"early": resident_after(2000), "late": resident_after(20_000)}


if __name__ == "__main__":
    command.run(__doc__, variables=measure_variables, groups=measure_groups, steps=measure_steps)
