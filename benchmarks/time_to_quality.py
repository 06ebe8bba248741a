"""How soon each rule reaches the held-out loss at which a tuned AdamW ends. Prints a table.

    KERAS_BACKEND=jax python -m benchmarks.time_to_quality transformer [RULE ...]

Every rule is tuned alike: its rate doubles or halves until both neighbours are worse. A rule that
beats AdamW then gets shorter runs, each with a whole schedule of its own. A loss is the mean over
the seeds. Runs are kept in a file, so the search can be stopped, or shared between processes.
Only the last stage, which times `fit` steps in turn, needs an idle machine.
"""

import argparse
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras

import keras_opt as ko
from benchmarks import text_models
from benchmarks.text_models import BATCH, batches
from benchmarks.timing import Sampler, interleave


class Task(NamedTuple):
    model: Callable[[], keras.Model]
    steps: int
    seeds: int


class Contender(NamedTuple):
    rule: type
    first_rate: float
    arguments: tuple[tuple[str, Any], ...] = ()


TASKS = {
    "transformer": Task(text_models.transformer, 1000, 3),
    "convolutions": Task(text_models.convolutions, 500, 1),
}
BASELINE = "AdamW"
_SHORT_MEMORY, _CAUTIOUS = ("beta_2", 0.95), ("cautious", True)
_SLOW_MOMENTUM = ("beta_3", 0.995), ("alpha_warmup_steps", 1000), ("beta_3_warmup_steps", 1000)
CONTENDERS = {
    BASELINE: Contender(ko.FusedAdam, 6e-3, (_SHORT_MEMORY,)),
    "Muon": Contender(ko.FusedMuon, 2e-2, (("exclude_layers", ["head"]),)),
    "SOAP": Contender(ko.SOAP, 1e-2),
    "cautious AdamW": Contender(ko.FusedAdam, 6e-3, (_SHORT_MEMORY, _CAUTIOUS)),
    "schedule-free AdamW": Contender(ko.ScheduleFreeAdamW, 1e-2),
    "Prodigy": Contender(ko.Prodigy, 2.0),
    "LAMB": Contender(ko.FusedLamb, 2e-2),
    "Adafactor": Contender(ko.FusedAdafactor, 4e-2, (("relative_step", False),)),
    "Lion": Contender(ko.FusedLion, 1e-3),
    "cautious Lion": Contender(ko.FusedLion, 1e-3, (_CAUTIOUS,)),
    "AdEMAMix": Contender(ko.AdEMAMix, 6e-3, _SLOW_MOMENTUM),
    "Adan": Contender(ko.Adan, 2e-2),
    "RAdam": Contender(ko.RAdam, 1.2e-2, (_SHORT_MEMORY, ("decoupled_weight_decay", True))),
    "AdaBelief": Contender(ko.AdaBelief, 6e-3, (_SHORT_MEMORY,)),
    "RMSprop": Contender(ko.FusedRMSprop, 3e-3, (("weight_decay", 0.0),)),
    "Adagrad": Contender(ko.FusedAdagrad, 8e-2, (("weight_decay", 0.0),)),
    "SGD": Contender(ko.FusedSGD, 0.5, (("momentum", 0.9), ("weight_decay", 0.0))),
}
SHARES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
TIMED_STEPS = 20  # two of SOAP's cycles


def compiled(task: Task, name: str, rate: float, steps: int, seed: int) -> keras.Model:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    rule, _, own = CONTENDERS[name]
    arguments, warm_up = {"weight_decay": 0.01, "global_clipnorm": 1.0, **dict(own)}, steps // 10
    if rule is ko.ScheduleFreeAdamW:
        optimizer = rule(rate, warmup_steps=warm_up, **arguments)
    else:
        cosine = keras.optimizers.schedules.CosineDecay
        schedule = cosine(0.0, steps - warm_up, warmup_target=rate, warmup_steps=warm_up)
        optimizer = rule(schedule, **arguments)
    model = task.model()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def held_out_loss(task: Task, name: str, rate: float, steps: int, seed: int) -> float:
    model = compiled(task, name, rate, steps, seed)
    model.fit(*batches(steps, seed), batch_size=BATCH, shuffle=False, verbose=0)
    if isinstance(model.optimizer, ko.ScheduleFreeAdamW):
        model.optimizer.assign_average()
    loss = model.evaluate(*batches(40, 0, held_out=True), batch_size=BATCH, verbose=0)
    return loss if math.isfinite(loss) else math.inf


@dataclasses.dataclass(frozen=True)
class Search:
    task: Task
    log: Path

    def run(self, name: str, rate: float, share: float, seed: int) -> float:
        key = [name, rate, round(share * self.task.steps), seed]
        for *other, loss in map(json.loads, self.log.read_text().splitlines()):
            if other == key:
                return loss
        loss = held_out_loss(self.task, *key)
        with self.log.open("a") as file:
            print(json.dumps([*key, loss]), file=file)
        return loss

    def losses(self, name: str, rate: float, share: float = 1.0) -> list[float]:
        return [self.run(name, rate, share, seed) for seed in range(self.task.seeds)]

    def best_rate(self, name: str) -> float:
        rate = CONTENDERS[name].first_rate
        while True:
            best = min((rate, 2 * rate, rate / 2), key=lambda x: self.run(name, x, 1.0, 0))
            if best == rate:
                return rate
            rate = best

    def least_share(self, name: str, rate: float, targets: list[float]) -> float | None:
        """The first seed finds where to look, and all seeds decide."""
        if statistics.mean(self.losses(name, rate)) > statistics.mean(targets):
            return None
        shares = [1.0]
        for share in SHARES[1:]:
            if self.run(name, rate, share, 0) > max(targets):
                break
            shares.append(share)
        return next(
            share
            for share in reversed(shares)
            if statistics.mean(self.losses(name, rate, share)) <= statistics.mean(targets)
        )


def timed_steps(model: keras.Model) -> Sampler:
    x, y = batches(1, 0)
    model.train_on_batch(x, y)

    def sample() -> list[float]:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: ends.append((float(logs["loss"]), time.time())[1])
        )
        data = batches(TIMED_STEPS + 1, 0)
        model.fit(*data, batch_size=BATCH, shuffle=False, verbose=0, callbacks=[clock])
        return [(max(ends) - min(ends)) / TIMED_STEPS]

    return sample


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("rules", nargs="*", default=list(CONTENDERS), metavar="RULE")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="holds the runs")
    parser.add_argument("--untimed", action="store_true", help="leave the last stage out")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    search = Search(TASKS[arguments.task], arguments.out / f"{arguments.task}.jsonl")
    search.log.touch()

    rates, shares, figures = {}, {}, {}
    for name in dict.fromkeys([BASELINE, *arguments.rules]):
        rates[name] = search.best_rate(name)
        targets = search.losses(BASELINE, rates[BASELINE])
        shares[name] = 1.0 if name == BASELINE else search.least_share(name, rates[name], targets)
    if not arguments.untimed:
        models = {x: compiled(search.task, x, rates[x], search.task.steps, 0) for x in rates}
        times = interleave({name: timed_steps(models[name]) for name in rates}, 7, math.inf)
        for name, share in shares.items():
            ratio = times[name] / times[BASELINE]
            figures |= {f"{name} step": ratio, **({f"{name} time": share * ratio} if share else {})}
    figures |= {f"{name} steps": share for name, share in shares.items() if share}

    print("| rule | rate | loss | range | steps | time | one step |\n" + "|---" * 7 + "|")
    for name, rate in rates.items():
        losses = search.losses(name, rate)
        cells = [f"{rate:g}", f"{statistics.mean(losses):.3f}", f"{max(losses) - min(losses):.3f}"]
        keys = (f"{name} {figure}" for figure in ("steps", "time", "step"))
        cells += (f"{figures[key]:.2f}" if key in figures else "" for key in keys)
        print(f"| {name} | {' | '.join(cells)} |")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
