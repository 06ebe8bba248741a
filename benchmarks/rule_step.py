"""Time one step of each dense rule on 25M values beside its peers. Prints milliseconds as JSON.

    KERAS_BACKEND=torch python -m benchmarks.rule_step lion

`torch` is torch.optim's fastest form, `optax` runs under jit with donation, and `keras` is the
stock class. `best_peer` is the fastest of those, but for a fused one of torch's, which stands apart
as `torch_fused`. `interpreted` is ours as it runs without a compiler. `first_use` is the seconds
that an empty cache adds to building the rule.
"""

import argparse
import json
import operator
import os
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import keras
import torch

import keras_opt as ko
from benchmarks.keras_steps import Step, keras_step
from benchmarks.step_time import SIZES, adding_in_place, jitted_optax, torch_parameters
from benchmarks.timing import interleave, warm_steps
from keras_opt._backend import loader

SHAPES = SIZES["big"]
FUSED_IN_TORCH = ("SGD", "Adagrad")


class Contest(NamedTuple):
    ours: str
    floats_moved: int  # for each value, reads and writes together
    optax: str
    torch: str = ""
    keras: str = ""
    arguments: tuple[tuple[str, float], ...] = ()


CONTESTS = {
    "sgd": Contest("FusedSGD", 5, "sgd", "SGD", "SGD", (("momentum", 0.9),)),
    "rmsprop": Contest("FusedRMSprop", 5, "rmsprop", "RMSprop", "RMSprop"),
    "adagrad": Contest("FusedAdagrad", 5, "adagrad", "Adagrad", "Adagrad"),
    "lion": Contest("FusedLion", 5, "lion", keras="Lion"),
    "radam": Contest("RAdam", 7, "radam", "RAdam"),
    "adabelief": Contest("AdaBelief", 7, "adabelief"),
    "ademamix": Contest("AdEMAMix", 9, "contrib.ademamix"),
    "adan": Contest("Adan", 11, "adan"),
}


def peers(contest: Contest) -> dict[str, Step]:
    import optax

    arguments = dict(contest.arguments)
    transform = operator.attrgetter(contest.optax)(optax)(1e-3, **arguments)
    steps = {"optax": jitted_optax(transform, SHAPES)}
    if contest.keras:
        stock = getattr(keras.optimizers, contest.keras)(1e-3, **arguments)
        steps["keras"] = keras_step(stock, SHAPES)
    if contest.torch:
        is_fused = contest.torch in FUSED_IN_TORCH
        arguments["fused" if is_fused else "foreach"] = True
        optimizer = getattr(torch.optim, contest.torch)(torch_parameters(SHAPES), 1e-3, **arguments)
        steps["torch_fused" if is_fused else "torch"] = optimizer.step
    return steps


def ours(contest: Contest, **more: object) -> keras.optimizers.Optimizer:
    return getattr(ko, contest.ours)(1e-3, **dict(contest.arguments), **more)


def interpreted(step: Step) -> Step:
    def run() -> None:
        loader.core().ko_interpret_all(True)
        step()
        loader.core().ko_interpret_all(False)

    return run


def first_use(contest: Contest) -> float:
    """With decay on one of two variables, so that two loops are compiled."""
    variables = [keras.Variable([1.0], name=name) for name in ("kernel", "bias")]
    seconds = []
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, KERAS_OPT_CACHE=cache):
        for _ in range(2):
            start = time.perf_counter()
            ours(contest, groups=[{"match": "kernel", "weight_decay": 0.1}]).build(variables)
            seconds.append(time.perf_counter() - start)
        assert len(os.listdir(cache)) == 2
    return seconds[0] - seconds[1]


def measure(contest: Contest, rounds: int) -> dict[str, float]:
    added = first_use(contest)
    others, step = peers(contest), keras_step(ours(contest), SHAPES)
    floor = adding_in_place(contest.floats_moved, SHAPES)
    steps = {"ours": step, "interpreted": interpreted(step), "floor": floor, **others}
    for each in steps.values():
        each()  # Compiles, which must not use up a contender's allowance.
    times = interleave({name: warm_steps(each) for name, each in steps.items()}, rounds, 1.5)
    best_peer = min(times[name] for name in others if name != "torch_fused")
    return {**times, "best_peer": best_peer, "first_use": added}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rule", choices=CONTESTS)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    print(json.dumps(measure(CONTESTS[arguments.rule], arguments.rounds)))


if __name__ == "__main__":
    main()
