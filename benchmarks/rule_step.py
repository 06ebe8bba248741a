"""Time one step of each dense rule on 25M values beside its peers. Prints milliseconds as JSON.

    KERAS_BACKEND=torch python -m benchmarks.rule_step lion adan

`torch` is torch.optim's fastest form, `optax` runs under jit with donation, and `keras` is the
stock class. `best_peer` is the fastest of those, but for a fused one of torch's, which stands apart
as `torch_fused`. `interpreted` is ours as it runs without a compiler. `first_use` is the seconds
that an empty cache adds to building the rule. `state` is the bytes kept for each value of a matrix.
"""

import argparse
import gc
import json
import math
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
from benchmarks.timing import OtherLoad, interleave, warm_steps
from examples import own_rules
from keras_opt._backend.common import cpu_multiplies_bfloat16
from keras_opt._build import loader

SHAPES = SIZES["big"]
FUSED_IN_TORCH = ("SGD", "Adagrad")


class Contest(NamedTuple):
    ours: type
    floats_moved: int  # for each value, reads and writes together; 0 if arithmetic sets the pace
    optax: str
    torch: str = ""
    keras: str = ""
    arguments: tuple[tuple[str, float], ...] = ()


CONTESTS = {
    "sgd": Contest(ko.FusedSGD, 5, "sgd", "SGD", "SGD", (("momentum", 0.9),)),
    "rmsprop": Contest(ko.FusedRMSprop, 5, "rmsprop", "RMSprop", "RMSprop"),
    "adagrad": Contest(ko.FusedAdagrad, 5, "adagrad", "Adagrad", "Adagrad"),
    "lion": Contest(ko.FusedLion, 5, "lion", keras="Lion"),
    "radam": Contest(ko.RAdam, 7, "radam", "RAdam"),
    "adabelief": Contest(ko.AdaBelief, 7, "adabelief"),
    "ademamix": Contest(ko.AdEMAMix, 9, "contrib.ademamix"),
    "adan": Contest(ko.Adan, 11, "adan"),
    "lamb": Contest(ko.FusedLamb, 11, "lamb", keras="Lamb"),
    "prodigy": Contest(ko.Prodigy, 13, "contrib.prodigy"),
    "schedule_free": Contest(
        ko.ScheduleFreeAdamW, 7, "contrib.schedule_free_adamw", keras="ScheduleFreeAdamW"
    ),
    "adafactor": Contest(ko.FusedAdafactor, 6, "adafactor", "Adafactor", "Adafactor"),
    "muon": Contest(ko.FusedMuon, 0, "contrib.muon", "Muon", "Muon"),
    "nadam": Contest(own_rules.NAdam, 7, "nadam", "NAdam", "Nadam"),
    "adadelta": Contest(own_rules.Adadelta, 7, "adadelta", "Adadelta", "Adadelta"),
    "lars": Contest(own_rules.LARS, 7, "lars"),
}


def torchs_muon() -> Step:
    """It takes only matrices."""
    parameters = torch_parameters(SHAPES)
    muon = torch.optim.Muon([p for p in parameters if p.ndim == 2])
    adamw = torch.optim.AdamW([p for p in parameters if p.ndim < 2], fused=True)
    return lambda: (muon.step(), adamw.step())


def peers(contest: Contest) -> dict[str, Step]:
    import optax

    arguments = dict(contest.arguments)
    transform = operator.attrgetter(contest.optax)(optax)(1e-3, **arguments)
    steps = {"optax": jitted_optax(transform, SHAPES)}
    if contest.keras:
        stock = getattr(keras.optimizers, contest.keras)(1e-3, **arguments)
        steps["keras"] = keras_step(stock, SHAPES)
    if contest.torch == "Muon":
        if cpu_multiplies_bfloat16():  # or its step takes minutes
            steps["torch"] = torchs_muon()
    elif contest.torch:
        is_fused = contest.torch in FUSED_IN_TORCH
        arguments["fused" if is_fused else "foreach"] = True
        optimizer = getattr(torch.optim, contest.torch)(torch_parameters(SHAPES), 1e-3, **arguments)
        steps["torch_fused" if is_fused else "torch"] = optimizer.step
    return steps


def ours(contest: Contest, **more: object) -> keras.optimizers.Optimizer:
    return contest.ours(1e-3, **dict(contest.arguments), **more)


def interpreted(step: Step) -> Step:
    def run() -> None:
        loader.core().ko_interpret_all(True)
        step()
        loader.core().ko_interpret_all(False)

    return run


def first_use(contest: Contest) -> float:
    """With decay on one of two variables, so that two sets of loops are compiled."""
    variables = [keras.Variable([[1.0]], name="kernel"), keras.Variable([1.0], name="bias")]
    seconds = []
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, KERAS_OPT_CACHE=cache):
        for _ in range(2):
            start = time.perf_counter()
            ours(contest, groups=[ko.Group("kernel", weight_decay=0.1)]).build(variables)
            seconds.append(time.perf_counter() - start)
        assert len(os.listdir(cache)) >= 2
    return seconds[0] - seconds[1]


def state_bytes(contest: Contest) -> float:
    """Muon's with `state_dtype="int8"`."""
    matrices = [keras.Variable("zeros", shape, name="kernel") for shape in SHAPES if len(shape) > 1]
    optimizer = ours(contest, state_dtype="int8" if contest.ours is ko.FusedMuon else "float32")
    optimizer.build(matrices)
    values = sum(math.prod(matrix.shape) for matrix in matrices)
    return sum(ko.memory_report(optimizer).values()) / values


def measure(contest: Contest, rounds: int) -> dict[str, float]:
    added = first_use(contest)
    others, step = peers(contest), keras_step(ours(contest), SHAPES)
    steps = {"ours": step, **others}
    if contest.floats_moved:
        floor = adding_in_place(contest.floats_moved, SHAPES)
        steps |= {"interpreted": interpreted(step), "floor": floor}
    for each in steps.values():
        each()  # Compiles, which must not use up a contender's allowance.
    times = interleave({name: warm_steps(each) for name, each in steps.items()}, rounds, 1.5)
    best_peer = min(times[name] for name in others if name != "torch_fused")
    return {**times, "best_peer": best_peer, "first_use": added, "state": state_bytes(contest)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rules", nargs="+", choices=CONTESTS)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    load, found = OtherLoad(), {}
    for rule in arguments.rules:
        found |= {f"{rule} {x}": t for x, t in measure(CONTESTS[rule], arguments.rounds).items()}
        gc.collect()  # optimizers hold cycles
    print(json.dumps({**found, "other_load": round(load.cores(), 2)}))


if __name__ == "__main__":
    main()
