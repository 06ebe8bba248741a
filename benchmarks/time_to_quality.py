"""How soon each rule reaches the held-out loss at which a tuned AdamW ends. Prints a table.

    KERAS_BACKEND=jax python -m benchmarks.time_to_quality transformer [RULE ...]

Every rule is tuned alike: its rate doubles or halves until both neighbours are worse, and with
--momentum so does one minus its momentum. A rule that beats AdamW then gets shorter runs, each with
a whole schedule of its own. A loss is the mean over the seeds. Runs are kept in a file, so the
search can be stopped, or shared between processes. Only the last stage, which times `fit` steps in
turn, needs an idle machine.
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


class Setting(NamedTuple):
    name: str
    rate: float
    momentum: float | None = None  # None leaves the rule's own

    @property
    def momentum_argument(self) -> dict[str, float]:
        rule, _, own = CONTENDERS[self.name]
        name = "beta_1" if hasattr(rule(), "beta_1") else "momentum"
        return {name: self.momentum or getattr(rule(**dict(own)), name)}

    def neighbours(self, tunes_momentum: bool) -> list["Setting"]:
        if not tunes_momentum:
            return [self._replace(rate=factor * self.rate) for factor in (2, 0.5)]
        (momentum,) = self.momentum_argument.values()
        others = (round(1 - factor * (1 - momentum), 4) for factor in (2, 0.5))
        return [self._replace(momentum=each) for each in others if each > 0]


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


def compiled(task: Task, setting: Setting, steps: int, seed: int) -> keras.Model:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    (rule, _, own), rate = CONTENDERS[setting.name], setting.rate
    arguments, warm_up = {"weight_decay": 0.01, "global_clipnorm": 1.0, **dict(own)}, steps // 10
    arguments |= setting.momentum_argument if setting.momentum else {}
    if rule is ko.ScheduleFreeAdamW:
        optimizer = rule(rate, warmup_steps=warm_up, **arguments)
    else:
        cosine = keras.optimizers.schedules.CosineDecay
        schedule = cosine(0.0, steps - warm_up, warmup_target=rate, warmup_steps=warm_up)
        optimizer = rule(schedule, **arguments)
    model = task.model()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def held_out_loss(task: Task, setting: Setting, steps: int, seed: int) -> float:
    model = compiled(task, setting, steps, seed)
    model.fit(*batches(steps, seed), batch_size=BATCH, shuffle=False, verbose=0)
    loss = model.evaluate(*batches(40, 0, held_out=True), batch_size=BATCH, verbose=0)
    return loss if math.isfinite(loss) else math.inf


@dataclasses.dataclass(frozen=True)
class Search:
    task: Task
    log: Path

    def run(self, setting: Setting, share: float = 1.0, seed: int = 0) -> float:
        steps = round(share * self.task.steps)
        for *key, loss in map(json.loads, self.log.read_text().splitlines()):
            if key == [*setting, steps, seed]:
                return loss
        loss = held_out_loss(self.task, setting, steps, seed)
        with self.log.open("a") as file:
            print(json.dumps([*setting, steps, seed, loss]), file=file)
        return loss

    def losses(self, setting: Setting, share: float = 1.0) -> list[float]:
        return [self.run(setting, share, seed) for seed in range(self.task.seeds)]

    def best(self, name: str, tunes_momentum: bool) -> Setting:
        """The rate is tuned first, and again if the momentum has moved."""
        setting = self._descend(Setting(name, CONTENDERS[name].first_rate), False)
        return self._descend(self._descend(setting, True), False) if tunes_momentum else setting

    def _descend(self, setting: Setting, tunes_momentum: bool) -> Setting:
        while True:
            others = setting.neighbours(tunes_momentum)
            better = next((each for each in others if self.run(each) < self.run(setting)), None)
            if better is None:
                return setting
            setting = better

    def least_share(self, setting: Setting, targets: list[float]) -> float | None:
        """The first seed finds where to look, and all seeds decide."""
        if statistics.mean(self.losses(setting)) > statistics.mean(targets):
            return None
        shares = [1.0]
        for share in SHARES[1:]:
            if self.run(setting, share) > max(targets):
                break
            shares.append(share)
        return next(
            share
            for share in reversed(shares)
            if statistics.mean(self.losses(setting, share)) <= statistics.mean(targets)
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
    parser.add_argument("--momentum", action="store_true", help="tune the momentum too")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    search = Search(TASKS[arguments.task], arguments.out / f"{arguments.task}.jsonl")
    search.log.touch()

    best, shares, figures = {}, {}, {}
    for name in dict.fromkeys([BASELINE, *arguments.rules]):
        best[name] = search.best(name, arguments.momentum)
        targets = search.losses(best[BASELINE])
        shares[name] = 1.0 if name == BASELINE else search.least_share(best[name], targets)
    if not arguments.untimed:
        models = {x: compiled(search.task, best[x], search.task.steps, 0) for x in best}
        times = interleave({name: timed_steps(models[name]) for name in best}, 7, math.inf)
        for name, share in shares.items():
            ratio = times[name] / times[BASELINE]
            figures |= {f"{name} step": ratio, **({f"{name} time": share * ratio} if share else {})}
    figures |= {f"{name} steps": share for name, share in shares.items() if share}

    print(
        "| rule | rate | momentum | loss | range | steps | time | one step |\n" + "|---" * 8 + "|"
    )
    for name, setting in best.items():
        losses = search.losses(setting)
        cells = [f"{setting.rate:g}", f"{setting.momentum or ''}"]
        cells += [f"{statistics.mean(losses):.3f}", f"{max(losses) - min(losses):.3f}"]
        keys = (f"{name} {figure}" for figure in ("steps", "time", "step"))
        cells += (f"{figures[key]:.2f}" if key in figures else "" for key in keys)
        print(f"| {name} | {' | '.join(cells)} |")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
