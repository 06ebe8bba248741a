"""What `benchmarks.run` measures, and the bar that each figure must meet on each backend."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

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
        """The figure, or None if the peer did not run."""
        if self.peer is None:
            return output[self.ours]
        return output[self.ours] / output[self.peer] if self.peer in output else None

    def meets_bar(self, value: float, backend: str) -> bool:
        return RELATIONS[self.relation](value, self.bars[backend])


@dataclass(frozen=True)
class Job:
    """One process: a module of this package with its arguments, and the figures it gives."""

    command: str
    title: str
    unit: str
    figures: tuple[Figure, ...]


def everywhere(bar: float) -> dict[str, float]:
    return dict.fromkeys(BACKENDS, bar)


def step_job(work: str, size: str, torch_bars: Mapping[str, float]) -> Job:
    # Small steps on JAX and TensorFlow mostly time the call from Python, as stock Keras does.
    stock_bars = {"jax": 1.0, "tensorflow": 1.0} if size == "many" else {}
    tensors = {"big": "80 tensors, 25M values", "many": "300 tensors, 109k values"}[size]
    figures = (
        Figure("ours / torch fused", "ours", "torch_fused", torch_bars),
        Figure("ours / stock Keras", "ours", "keras", stock_bars),
        Figure("ours / optax", "ours", "optax"),
        Figure("ours / memory floor", "ours", "floor"),
    )
    return Job(f"step_time {work} {size}", f"{work}, {tensors}", "ms", figures)


EMBEDDING_PEERS = (
    Figure("ours / FBGEMM", "ours", "fbgemm", {"torch": 1.25, "jax": 1.0, "tensorflow": 1.25}),
    Figure("ours / stock Keras", "ours", "keras"),
    Figure("ours / stock Keras on 100 rows", "ours", "keras_overhead"),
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

PARTS = {
    "adam": (
        step_job("adam", "big", {"torch": 1.1, "jax": 1.15, "tensorflow": 1.25}),
        step_job("adam", "many", {"torch": 0.8}),
    ),
    "stack": (
        step_job("stack", "big", everywhere(0.7)),
        step_job("stack", "many", {"torch": 0.5}),
    ),
    "embedding": (Job("embedding_step peers", "embedding step, 1M rows", "ms", EMBEDDING_PEERS),),
    "scaling": (Job("embedding_step scaling", "embedding step", "ms", EMBEDDING_SCALING),),
    "memory": (
        Job("memory dense", "dense step", "MB", DENSE_MEMORY),
        Job("memory table", "table of 10M rows", "MB", TABLE_MEMORY),
    ),
    "growth": (
        Job("growth variables", "stack, time for each variable", "µs", MANY_VARIABLES),
        Job("growth steps", "stack, long run", "MB", MANY_STEPS),
    ),
    "huge": (Job("huge_table", "table of over 2^31 elements", "", HUGE_TABLE),),
}
