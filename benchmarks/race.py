"""How soon `presets.from_scratch` reaches the held-out loss at which a baseline ends.

    KERAS_BACKEND=jax python -m benchmarks.race [WORKLOAD ...] [--width 3] [--baseline adam]

The tuned baseline is AdamW with a warm-up, a linear decay and clipping. On the first seed, its rate
doubles or halves until both neighbours are worse, for two values of `beta_1`. The better of those
two over all seeds sets the target. The preset gets whole runs of a share of the baseline's steps,
and the shortest that reaches the target counts. Losses are kept in a file, so a race can resume.
Only the last stage, which times steps of the two in turn, needs an idle machine.
"""

import argparse
import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path

import keras

import keras_opt as ko
from benchmarks.figures import TUNED_ON
from benchmarks.fit_steps import fit_sampler
from benchmarks.timing import interleave
from benchmarks.workloads import WORKLOADS, Workload

SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0)
NEVER = 2.0  # the share of a preset that does not get there
HELD_OUT_BATCHES, TIMED_STEPS = 30, 20
LOG = Path("build/bench/race.jsonl")
PRESET, ADAM = ("preset",), ("adam",)

Setting = tuple  # one of those two, or AdamW's rate and `beta_1`


def optimizer_for(setting: Setting, model: keras.Model, steps: int) -> keras.Optimizer | str:
    if setting in (PRESET, ADAM):
        return ko.presets.from_scratch(model, steps) if setting == PRESET else "adam"
    rate, beta_1 = setting
    schedule = ko.schedules.WarmupStableDecay(rate, steps, warmup=0.1, decay=0.9)
    return ko.FusedAdam(
        schedule, beta_1, 0.95, weight_decay=0.01, global_clipnorm=1.0, groups=[ko.no_decay()]
    )


def kept(log: Path, key: list, train: Callable[[], float]) -> float:
    """The loss that the log has under `key`, or else that of a new run."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    for *saved, loss in map(json.loads, log.read_text().splitlines()):
        if saved == key:
            return loss
    loss = train()
    with log.open("a") as file:
        print(json.dumps([*key, loss := loss if math.isfinite(loss) else math.inf]), file=file)
    return loss


def best_rate(loss: Callable[..., float], rate: float) -> float:
    while (best := min((rate, rate / 2, rate * 2), key=loss)) != rate:
        rate = best
    return rate


@dataclasses.dataclass(frozen=True)
class Race:
    name: str
    workload: Workload
    width: int
    seeds: tuple[int, ...]
    log: Path

    def compiled(self, setting: Setting, steps: int, seed: int) -> keras.Model:
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        model = self.workload.model(self.width)
        model.compile(optimizer_for(setting, model, steps), self.workload.loss)
        return model

    def loss(self, setting: Setting, seed: int, share: float = 1.0) -> float:
        steps, batch = round(share * self.workload.steps), self.workload.batch_size
        key = [self.name, self.width, batch, steps, seed, *setting]

        def train() -> float:
            model, draw = self.compiled(setting, steps, seed), self.workload.draw
            model.fit(*draw(steps * batch, seed + 1, False), batch, shuffle=False, verbose=0)
            return model.evaluate(
                *draw(HELD_OUT_BATCHES * max(batch, 32), 0, True), batch, verbose=0
            )

        return kept(self.log, key, train)

    def mean_loss(self, setting: Setting, share: float = 1.0) -> float:
        return statistics.mean(self.loss(setting, seed, share) for seed in self.seeds)

    def tuned(self) -> Setting:
        rate, found = 0.016, []
        for beta_1 in (0.8, 0.9):
            rate = best_rate(lambda x, beta=beta_1: self.loss((x, beta), self.seeds[0]), rate)
            found.append((rate, beta_1))
        return min(found, key=self.mean_loss)

    def least_share(self, target: float, first: float) -> float:
        @functools.cache
        def reaches(i: int) -> bool:
            return self.mean_loss(PRESET, SHARES[i]) <= target

        i = SHARES.index(first)
        while i > 0 and reaches(i) and reaches(i - 1):
            i -= 1
        return next((SHARES[k] for k in range(i, len(SHARES)) if reaches(k)), NEVER)

    def step_ratio(self, baseline: Setting) -> float:
        batch = self.workload.batch_size
        x, y = self.workload.draw(TIMED_STEPS * batch, 1, False)
        settings = {"preset": PRESET, "baseline": baseline}
        samplers = {
            name: fit_sampler(self.compiled(each, 10**4, 0), x, y, batch)
            for name, each in settings.items()
        }
        times = interleave(samplers, rounds=5, allowance=3.0)
        return times["preset"] / times["baseline"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--baseline", nargs="+", choices=("tuned", "adam"), default=["tuned"])
    parser.add_argument("--length", type=float, default=1, help="multiplies the baseline's steps")
    parser.add_argument("--width", type=int, default=1, help="multiplies the hidden sizes")
    parser.add_argument("--batch", type=float, default=1, help="multiplies the batch's size")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--untimed", action="store_true", help="leave the last stage out")
    parser.add_argument(
        "--log",
        type=Path,
        default=LOG,
        help="delete it after changing the preset",
    )
    arguments = parser.parse_args()

    shares: dict[str, float] = {}
    for name in arguments.workloads:
        workload = WORKLOADS[name]()
        steps, batch = workload.steps * arguments.length, workload.batch_size * arguments.batch
        workload = workload._replace(steps=round(steps), batch_size=round(batch))
        race = Race(name, workload, arguments.width, tuple(arguments.seeds), arguments.log)
        for kind in arguments.baseline:
            baseline = race.tuned() if kind == "tuned" else ADAM
            target = race.mean_loss(baseline)
            share = race.least_share(target, first=0.6 if kind == "tuned" else 0.15)
            figures = {
                "workload": name,
                "baseline": baseline,
                "loss": round(target, 4),
                "steps": share,
            }
            if kind == "tuned" and not arguments.untimed:
                figures["time"] = round(share * race.step_ratio(baseline), 2)
            print(json.dumps(figures), flush=True)
            shares |= {f"{name} {kind} {x}": figures[x] for x in ("steps", "time") if x in figures}
    for share in ("steps", "time"):
        if all(own := [shares.get(f"{name} tuned {share}") for name in TUNED_ON]):
            shares[f"mean tuned {share}"] = statistics.geometric_mean(own)
    print(json.dumps(shares))


if __name__ == "__main__":
    main()
