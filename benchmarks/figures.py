"""What `benchmarks.run` measures, and the bar that each figure must meet on each backend."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

BACKENDS = ("torch", "jax", "tensorflow")
# The race's workloads. Keep the second kind out of any tuning of the preset.
TUNED_ON, HELD_OUT = ("text", "recurrent", "photos", "flights"), ("digits", "diamonds")
RELATIONS = {"at most": operator.le, "under": operator.lt, "exactly": operator.eq}


@dataclass(frozen=True)
class Figure:
    """One number of a benchmark's output, divided by its `peer` from the same process."""

    label: str
    ours: str
    peer: str | None
    bars: Mapping[str, float] = field(default_factory=dict)
    relation: str = "at most"
    work: str | None = None  # in place of its job's title

    def value(self, output: Mapping[str, float]) -> float | None:
        """The figure, or None if one of the two did not run."""
        if self.peer is None:
            return output.get(self.ours)
        both_ran = self.ours in output and self.peer in output
        return output[self.ours] / output[self.peer] if both_ran else None

    def meets_bar(self, value: float, backend: str) -> bool:
        return RELATIONS[self.relation](value, self.bars[backend])


@dataclass(frozen=True)
class Job:
    """One process: a module of this package with its arguments, and the figures it gives."""

    command: str
    title: str
    figures: tuple[Figure, ...]
    backends: tuple[str, ...] = BACKENDS
    path: str = "fused"
    needs_keras_hub: bool = False
    is_timed: bool = True  # if not, it may run beside another


def everywhere(bar: float) -> dict[str, float]:
    return dict.fromkeys(BACKENDS, bar)


def compiled(bar: float) -> dict[str, float]:
    return {"jax": bar, "tensorflow": bar}


def step_job(work: str, size: str, *figures: Figure, path: str = "fused") -> Job:
    contenders = dict.fromkeys(name for figure in figures for name in (figure.ours, figure.peer))
    title = f"{'AdamW' if work == 'adam' else work}, {'large' if size == 'big' else 'small'}"
    title += ", reference path" if path == "reference" else ""
    return Job(f"step_time {work} {size} {' '.join(contenders)}", title, figures, path=path)


def against(peer: str, bars: Mapping[str, float] | None = None) -> Figure:
    return Figure(f"ours / {PEERS[peer]}", "ours", peer, bars or {})


def pretrained_job(subject: str, title: str, *figures: Figure, **options: Any) -> Job:
    title = f"distilgpt2, {title}"
    return Job(f"pretrained {subject}", title, figures, needs_keras_hub=True, **options)


def rules_job(rules: Mapping[str, Sequence[Figure]], *options: str) -> Job:
    """The keys are titles, whose last word is the rule's name in `rule_step`."""
    names = {title: title.split()[-1].lower().replace("-", "_") for title in rules}
    figures = (
        replace(x, ours=f"{name} {x.ours}", peer=x.peer and f"{name} {x.peer}", work=title)
        for title, name in names.items()
        for x in rules[title]
    )
    return Job(" ".join(["rule_step", *names.values(), *options]), "", tuple(figures))


def near_floor(bars: Mapping[str, float]) -> list[Figure]:
    return [against("floor", bars), against("best_peer")]


def race_job(title: str, options: str, workloads: Sequence[str], bar: float | None) -> Job:
    baseline, bars = "adam" if "adam" in options else "tuned", {"jax": bar} if bar else {}
    figures = tuple(Figure(x, f"{x} {baseline} steps", None, bars) for x in workloads)
    command = f"race {' '.join(workloads)} --untimed {options}"
    return Job(command, title, figures, ("jax",), is_timed=False)


def state_under(bar: float, label: str) -> Figure:
    return Figure(f"{label}, bytes a value of a matrix", "state", None, everywhere(bar), "under")


def off_tensorflow(bar: float, on_tensorflow: float) -> dict[str, float]:
    return {**everywhere(bar), "tensorflow": on_tensorflow}


PEERS = {
    "torch_fused": "torch fused",
    "keras": "stock Keras",
    "optax": "optax",
    "floor": "memory floor",
    "empty_call": "empty call",
    "best_peer": "best other peer",
    "fbgemm": "FBGEMM",
    "keras_overhead": "stock Keras on 100 rows",
}
NO_SLOWER_THAN_STOCK = against("keras", everywhere(1.0))
NEAR_TORCHS_FUSED = against("torch_fused", off_tensorflow(1.05, 1.3))
BY_ELEMENT = (
    against("floor", off_tensorflow(1.15, 1.35)),
    against("best_peer", off_tensorflow(0.9, 1.1)),
)
INTERPRETED = Figure("interpreted / compiled", "interpreted", "ours")
FIRST_USE = Figure(
    "first use with an empty cache, seconds more", "first_use", None, everywhere(2.0)
)
CALL_OVERHEAD = Figure("empty call / memory floor", "empty_call", "floor")
SMALL_STATES = tuple(
    Figure(f"{dtype} state / float32 state", f"{dtype}_state", "ours", everywhere(1.0))
    for dtype in ("bfloat16", "int8")
)
LOOKAHEAD = Figure("with Lookahead / without", "lookahead", "ours", everywhere(1.15))
QUALITY = tuple(
    Figure(f"{label} / float32", name, "float32", everywhere(1.01))
    for name, label in (
        ("bfloat16_state", "bfloat16 state"),
        ("smallest", "bfloat16 weights, no master, int8 state"),
        ("leanest", "the same, released and accumulating in bfloat16"),
    )
)
AGAINST_FBGEMM = (
    against("fbgemm"),
    Figure("(ours - `fit` with no table) / FBGEMM", "added", "fbgemm", everywhere(0.6)),
)
MANY_TABLES = (
    Figure(
        "a packed `TableDataset` / FBGEMM",
        "ours",
        "fbgemm",
        {"torch": 1.0, "jax": 0.7, "tensorflow": 0.8},
    ),
    Figure("the same, shuffled / FBGEMM", "shuffled", "fbgemm"),
    Figure("a padded array for each feature / FBGEMM", "arrays", "fbgemm"),
    Figure("`fit` with no table / FBGEMM", "no_table", "fbgemm"),
)
ACCUMULATION = (
    Figure("a call that only accumulates / a step", "accumulates", "ordinary", everywhere(1.5)),
    Figure("the call that updates / a step", "updates", "ordinary"),
)
FILE_MEMORY = (
    Figure("peak of the build / table", "build", "table", everywhere(1.25)),
    Figure("peak of `save_weights` / table", "save", "table", everywhere(1.25)),
    Figure("peak of `load_weights` / table", "load", "table", everywhere(1.25)),
    Figure("peak of `save` to `.keras` / table", "archive", "table"),
)
EMBEDDING_PEERS = (
    *AGAINST_FBGEMM,
    Figure("`fit` with no table / FBGEMM", "no_table", "fbgemm"),
    against("keras"),
    against("keras_overhead"),
)
EMBEDDING_SCALING = (
    Figure("1M rows / 100k rows", "1M", "100k"),
    Figure("10M rows / 100k rows", "10M", "100k", everywhere(1.5)),
    Figure("256 ids: 1M rows / 1k rows", "small_batch_1M", "small_batch_1k", everywhere(3.0)),
)
DENSE_MEMORY = (
    Figure("peak added by adam / parameter", "adam", "parameter", everywhere(0.1), "under"),
    Figure("peak added by stack / parameter", "stack", "parameter", everywhere(0.1), "under"),
)
TABLE_MEMORY = (
    Figure("peak added by fit / table", "fit", "table", everywhere(0.1), "under"),
    Figure("RowwiseAdagrad state, bytes a row", "state_per_row", None, everywhere(4), "exactly"),
)
HUGE_TABLE = (Figure("last element's move / first's", "last", "first", everywhere(1), "exactly"),)
# A cost that is quadratic in the number of variables would give 10.
MANY_VARIABLES = tuple(
    Figure(f"{cost}: 3,000 variables / 300", f"{cost}_3000", f"{cost}_300", everywhere(1.5))
    for cost in ("build", "compile", "step")
)
MANY_STEPS = (Figure("resident after 20,000 steps / before", "late", "early", everywhere(1.005)),)

# The floats that each moves for a value, reads and writes together.
TWINS = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "Nadam", "Adadelta", "Ftrl"), 7),
    **dict.fromkeys(("SGD+momentum", "RMSprop", "Adagrad", "Lion"), 5),
    **{"SGD": 3, "Lamb": 11, "Adafactor": 6},
}


def twin_figures(name: str, size: str) -> list[Figure]:
    bar = 1.05 if size == "many" or name == "SGD" else 1.0
    work = f"`{name}`, {'large' if size == 'big' else 'small'}"
    figures = [
        Figure("ours / stock Keras", f"{name} ours", f"{name} keras", everywhere(bar), work=work)
    ]
    if size == "big":
        bars = {} if name in ("Lamb", "Adafactor") else off_tensorflow(1.2, 1.4)
        figures.append(
            Figure("ours / memory floor", f"{name} ours", f"{name} floor", bars, work=work)
        )
    return figures


RELEASED: dict[str, Any] = {"release_gradients": True}
FRUGAL = {**RELEASED, "state_dtype": "int8", "master_weights": False}
ACCUMULATING = {**FRUGAL, "gradient_accumulation_steps": 2, "accumulation_dtype": "bfloat16"}
# Each setting's title, its bar on torch, its rule, the weights' type and its arguments.
PEAKS: dict[str, tuple[str, float | None, str, str, dict[str, Any]]] = {
    "stock": ("stock `AdamW`", None, "stock", "float32", {}),
    "adamw": ("`FusedAdam` or the twin", None, "FusedAdam", "float32", {}),
    "released": ("and `release_gradients=True`", 12.6, "FusedAdam", "float32", RELEASED),
    "int8": (
        'and `state_dtype="int8"`',
        None,
        "FusedAdam",
        "float32",
        {**RELEASED, "state_dtype": "int8"},
    ),
    "frugal": ("and bfloat16 with `master_weights=False`", 4.6, "FusedAdam", "bfloat16", FRUGAL),
    "accumulating": ("and accumulation in bfloat16", 6.6, "FusedAdam", "bfloat16", ACCUMULATING),
    "muon": ("`FusedMuon`", 13.0, "FusedMuon", "float32", {}),
    "frugal_muon": (
        "and released, with int8 state, in bfloat16",
        3.9,
        "FusedMuon",
        "bfloat16",
        FRUGAL,
    ),
}


PARTS = {
    "peaks": (
        *(
            Job(
                f"whole_step {name}",
                title,
                (Figure("peak, bytes a parameter", "peak", None, {"torch": bar} if bar else {}),),
                is_timed=False,
            )
            for name, (title, bar, *_) in PEAKS.items()
        ),
        Job(
            "whole_step released_time",
            "`fit` step",
            (Figure("released / plain", "released", "plain", everywhere(1.05)),),
            backends=("torch",),
        ),
    ),
    "twins": tuple(
        Job(
            f"twin_step {size} {' '.join(names)}",
            "",
            tuple(x for name in names for x in twin_figures(name, size)),
        )
        for size, names in (("big", TWINS), ("many", ("Adam", "SGD", "Lamb")))
    ),
    "adam": (
        step_job(
            "adam",
            "big",
            against("torch_fused", everywhere(1.0)),
            against("floor"),
            CALL_OVERHEAD,
            against("keras"),
            against("optax"),
            *SMALL_STATES,
        ),
        step_job(
            "adam",
            "many",
            against("torch_fused", {"torch": 0.5}),
            against("empty_call", compiled(1.2)),
            against("keras", compiled(1.0)),
        ),
    ),
    "stack": (
        step_job(
            "stack",
            "big",
            against("torch_fused", everywhere(0.7)),
            against("floor", everywhere(1.15)),
            CALL_OVERHEAD,
            against("keras"),
            against("optax"),
        ),
        step_job("stack", "big", LOOKAHEAD),
        step_job(
            "stack", "many", against("torch_fused", {"torch": 0.5}), against("keras", compiled(1.0))
        ),
    ),
    "recipe": (
        step_job(
            "adam",
            "big",
            Figure("12 groups and 3 schedules / plain", "recipe", "ours", everywhere(1.1)),
        ),
    ),
    "rules": (
        rules_job(
            {
                **dict.fromkeys(("SGD", "Adagrad"), (*BY_ELEMENT, NEAR_TORCHS_FUSED)),
                **dict.fromkeys(("RMSprop", "Lion", "RAdam", "AdaBelief", "AdEMAMix"), BY_ELEMENT),
                "Adan": (*BY_ELEMENT, INTERPRETED, FIRST_USE),
            }
        ),
    ),
    "sums": (
        rules_job(
            {
                **{
                    x: near_floor(off_tensorflow(1.2, 1.4))
                    for x in ("LAMB", "Prodigy", "schedule-free")
                },
                **{f"a user's {x}": near_floor(everywhere(1.25)) for x in ("NAdam", "LARS")},
                "Adafactor": (against("best_peer", everywhere(0.5)), state_under(0.05, "state")),
                "Muon": (
                    against("best_peer", {**everywhere(1.0), "torch": 0.9}),
                    state_under(1.1, "int8 state"),
                ),
            }
        ),
    ),
    "race": (
        Job(
            "race",
            "",
            tuple(
                Figure(label, f"{name} tuned {share}", None, bars, work=f"{share} / tuned AdamW's")
                for share, bar in (("steps", 0.6), ("time", 0.75))
                for name, label, bars in (
                    *((x, x, {}) for x in TUNED_ON),
                    ("mean", "geometric mean of those four", {"torch": bar, "jax": bar}),
                    *((x, f"{x}, held out", {}) for x in HELD_OUT),
                )
            ),
            ("torch", "jax"),
        ),
    ),
    "other_races": (
        race_job('against plain `"adam"`', "--baseline adam", TUNED_ON + HELD_OUT, None),
        race_job("8 times the length", "--length 8", ("flights", "diamonds"), 0.7),
        race_job("3 times the width", "--width 3", ("flights", "diamonds"), 0.8),
        race_job("a quarter of the batch", "--batch 0.25", ("flights", "photos"), 0.8),
    ),
    "fine_tuning": tuple(
        Job(
            f"fine_tuning {name}",
            title,
            (Figure("held-out loss / tuned AdamW's", "preset", "tuned", {"torch": 1.01}),),
            ("torch",),
            needs_keras_hub=True,
            is_timed=False,
        )
        for name, title in (("minilm_lora", "MiniLM with LoRA"), ("distilgpt2", "distilgpt2"))
    ),
    "reference": tuple(
        step_job(work, size, NO_SLOWER_THAN_STOCK, path="reference")
        for work in ("adam", "stack")
        for size in ("big", "many")
    ),
    "embedding": (
        Job("embedding_step peers", "embedding, uniform ids", EMBEDDING_PEERS),
        Job("embedding_step peers --zipf --no-stock", "embedding, Zipf ids", AGAINST_FBGEMM),
    ),
    "tables": (
        Job("many_tables 26", "26 tables", MANY_TABLES),
        Job("many_tables 100", "100 tables", MANY_TABLES),
        Job(
            "many_tables first_step",
            "first step",
            (Figure("100 tables / 1", "100", "1", everywhere(3.0)),),
        ),
        Job(
            "many_tables jagged",
            "bags of 10 ids",
            (Figure("up to 200 as `Bags` / exactly 10", "jagged", "even", everywhere(1.3)),),
        ),
        Job("many_tables accumulation", "table of 256 MiB", ACCUMULATION),
        Job("memory files", "table of 256 MiB, memory", FILE_MEMORY, is_timed=False),
    ),
    "scaling": (Job("embedding_step scaling", "embedding", EMBEDDING_SCALING),),
    "pretrained": (
        pretrained_job("step", "`fit` step", against("keras")),
        pretrained_job("first_step", "first step", NO_SLOWER_THAN_STOCK),
    ),
    # All backends run the same kernel, so one of them answers for the others.
    "quality": (
        pretrained_job("quality", "held-out loss", *QUALITY, backends=("torch",), is_timed=False),
    ),
    "import": (
        Job(
            "import_time",
            "import",
            (Figure("ours / Keras", "ours", "keras", everywhere(0.1), "under"),),
        ),
    ),
    "memory": (
        Job("memory dense", "dense step", DENSE_MEMORY, is_timed=False),
        Job("memory table", "table of 10M rows", TABLE_MEMORY, is_timed=False),
    ),
    "growth": (
        Job("growth variables", "stack, time for each variable", MANY_VARIABLES),
        Job("growth steps", "stack, long run", MANY_STEPS, is_timed=False),
    ),
    "huge": (Job("huge_table", "table of over 2^31 elements", HUGE_TABLE),),
}
# The performance page has all but these, which run only when they are named.
ON_THE_PAGE = [part for part in PARTS if part not in ("pretrained", "growth", "huge")]
