"""What `benchmarks.run` measures, and the bar that each figure must meet on each backend."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

BACKENDS = ("torch", "jax", "tensorflow")
RELATIONS = {"at most": operator.le, "under": operator.lt, "exactly": operator.eq}


@dataclass(frozen=True)
class Figure:
    """One number of a benchmark's output, divided by its `peer` from the same process."""

    label: str
    ours: str
    peer: str | None
    bars: Mapping[str, float] = field(default_factory=dict)
    relation: str = "at most"

    def value(self, output: Mapping[str, float]) -> float | None:
        """The figure, or None if one of the two did not run."""
        if self.peer is None:
            return output[self.ours]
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


def rule_job(rule: str, title: str, *figures: Figure) -> Job:
    shared = (
        against("floor", off_tensorflow(1.15, 1.35)),
        against("best_peer", off_tensorflow(0.9, 1.1)),
        *figures,
        Figure("interpreted / compiled", "interpreted", "ours"),
        Figure("first use, seconds more", "first_use", None, everywhere(2.0)),
    )
    return Job(f"rule_step {rule}", title, shared)


def further_job(rule: str, title: str, *figures: Figure) -> Job:
    first_use = Figure("first use, seconds more", "first_use", None)
    return Job(f"rule_step {rule}", title, (*figures, first_use))


def near_floor(rule: str, title: str, bars: Mapping[str, float]) -> Job:
    return further_job(rule, title, against("floor", bars), against("best_peer"))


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
        ("int8_state", "int8 state"),
        ("no_master", "bfloat16 weights, no master"),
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
    figures = [Figure(f"{name} / stock Keras", f"{name} ours", f"{name} keras", everywhere(bar))]
    if size == "big":
        bars = {} if name in ("Lamb", "Adafactor") else off_tensorflow(1.2, 1.4)
        figures.append(Figure(f"{name} / memory floor", f"{name} ours", f"{name} floor", bars))
    return figures


RELEASED: dict[str, Any] = {"release_gradients": True}
FRUGAL = {**RELEASED, "state_dtype": "int8", "master_weights": False}
ACCUMULATING = {**FRUGAL, "gradient_accumulation_steps": 2, "accumulation_dtype": "bfloat16"}
# Each setting's bar on torch, its rule, the weights' type and its arguments.
PEAKS: dict[str, tuple[float | None, str, str, dict[str, Any]]] = {
    "stock": (None, "stock", "float32", {}),
    "adamw": (None, "FusedAdam", "float32", {}),
    "released": (12.6, "FusedAdam", "float32", RELEASED),
    "int8": (None, "FusedAdam", "float32", {**RELEASED, "state_dtype": "int8"}),
    "frugal": (4.6, "FusedAdam", "bfloat16", FRUGAL),
    "accumulating": (6.6, "FusedAdam", "bfloat16", ACCUMULATING),
    "muon": (13.0, "FusedMuon", "float32", {}),
    "frugal_muon": (3.9, "FusedMuon", "bfloat16", FRUGAL),
}


PARTS = {
    "peaks": (
        *(
            Job(
                f"whole_step {name}",
                name,
                (Figure("peak, bytes a parameter", "peak", None, {"torch": bar} if bar else {}),),
            )
            for name, (bar, *_) in PEAKS.items()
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
            f"twin_step {size}", title, tuple(x for name in TWINS for x in twin_figures(name, size))
        )
        for size, title in (("big", "twins, large"), ("many", "twins, small"))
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
        rule_job("sgd", "SGD with momentum", NEAR_TORCHS_FUSED),
        rule_job("rmsprop", "RMSprop"),
        rule_job("adagrad", "Adagrad", NEAR_TORCHS_FUSED),
        rule_job("lion", "Lion"),
        rule_job("radam", "RAdam"),
        rule_job("adabelief", "AdaBelief"),
        rule_job("ademamix", "AdEMAMix"),
        rule_job("adan", "Adan"),
    ),
    "sums": (
        near_floor("lamb", "LAMB", off_tensorflow(1.2, 1.4)),
        near_floor("prodigy", "Prodigy", off_tensorflow(1.2, 1.4)),
        near_floor("schedule_free", "schedule-free AdamW", off_tensorflow(1.2, 1.4)),
    ),
    "matrices": (
        further_job(
            "adafactor",
            "Adafactor",
            against("floor"),
            against("best_peer", everywhere(0.5)),
            state_under(0.05, "state"),
        ),
        further_job(
            "muon --rounds 2",
            "Muon",
            against("best_peer", {**everywhere(1.0), "torch": 0.9}),
            state_under(1.1, "int8 state"),
        ),
    ),
    "own": tuple(
        near_floor(name.lower(), f"a user's {name}", everywhere(1.25))
        for name in ("NAdam", "Adadelta", "LARS")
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
        Job("memory files", "table of 256 MiB, memory", FILE_MEMORY),
    ),
    "scaling": (Job("embedding_step scaling", "embedding", EMBEDDING_SCALING),),
    "pretrained": (
        pretrained_job("step", "`fit` step", against("keras")),
        pretrained_job("first_step", "first step", NO_SLOWER_THAN_STOCK),
    ),
    # All backends run the same kernel, so one of them answers for the others. torch is very slow
    # in bfloat16 on a CPU without instructions for it.
    "quality": (pretrained_job("quality", "held-out loss", *QUALITY, backends=("jax",)),),
    "import": (
        Job(
            "import_time",
            "import",
            (Figure("ours / Keras", "ours", "keras", everywhere(0.1), "under"),),
        ),
    ),
    "memory": (
        Job("memory dense", "dense step", DENSE_MEMORY),
        Job("memory table", "table of 10M rows", TABLE_MEMORY),
    ),
    "growth": (
        Job("growth variables", "stack, time for each variable", MANY_VARIABLES),
        Job("growth steps", "stack, long run", MANY_STEPS),
    ),
    "huge": (Job("huge_table", "table of over 2^31 elements", HUGE_TABLE),),
}
