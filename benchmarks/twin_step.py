"""Time one step of each twin beside its stock class, and print median milliseconds as JSON.

    KERAS_BACKEND=torch python -m benchmarks.twin_step {big,many} [twin ...]

The sizes are those of `step_time`. On the big one each twin also has its memory floor.
"""

import argparse
import json

import keras

import keras_opt as ko
from benchmarks.figures import TWINS
from benchmarks.keras_steps import keras_step
from benchmarks.step_time import SIZES, adding_in_place
from benchmarks.timing import OtherLoad, interleave, warm_steps


def measure(name: str, size: str) -> dict[str, float]:
    kind, _, has_momentum = name.partition("+")
    arguments, shapes = {"momentum": 0.9} if has_momentum else {}, SIZES[size]
    steps = {
        "ours": keras_step(getattr(ko.optimizers, kind)(**arguments), shapes),
        "keras": keras_step(getattr(keras.optimizers, kind)(**arguments), shapes),
    }
    if size == "big":
        steps["floor"] = adding_in_place(TWINS[name], shapes)
    for step in steps.values():
        step()  # Compiles, which must not use up a contender's allowance.
    count = 1 if size == "big" else 10
    times = interleave({x: warm_steps(step, count) for x, step in steps.items()}, 11, 1.0)
    return {f"{name} {contender}": times[contender] for contender in steps}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("twins", nargs="*", default=list(TWINS))
    arguments, load = parser.parse_args(), OtherLoad()
    times = {x: t for name in arguments.twins for x, t in measure(name, arguments.size).items()}
    print(json.dumps({**times, "other_load": round(load.cores(), 2)}))


if __name__ == "__main__":
    main()
