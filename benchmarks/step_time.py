"""Time one dense optimizer step beside its peers, and print median milliseconds as JSON.

    KERAS_BACKEND=torch python -m benchmarks.step_time {adam,stack} {big,many} ours torch_fused ...

adam   AdamW
stack  unscale, check for overflow, clip by the global norm, AdamW, average the weights
big    80 tensors with 25M values, where memory sets the pace
many   300 tensors with 109k values, where dispatch sets the pace
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence

import keras
import torch

import keras_opt as ko
from benchmarks.keras_steps import (
    AVERAGE_DECAY,
    CLIP_NORM,
    LOOKAHEAD_CYCLE,
    WEIGHT_DECAY,
    WORKS,
    Idle,
    Shapes,
    Step,
    keras_step,
    our_optimizer,
    stock_optimizer,
    weights_and_gradients,
)
from benchmarks.timing import interleave, warm_steps
from benchmarks.torch_steps import fused_step


def dense_layer(inputs: int, outputs: int) -> list[tuple[int, ...]]:
    return [(inputs, outputs), (outputs,)]


TRANSFORMER_BLOCK = [
    *dense_layer(512, 3 * 512),
    *dense_layer(512, 512),
    *dense_layer(512, 2048),
    *dense_layer(2048, 512),
    *[(512,)] * 2,
]
SIZES = {"big": 8 * TRANSFORMER_BLOCK, "many": 100 * [*dense_layer(32, 32), (32,)]}

# Adam reads w, g, m and v, and writes all but g. The stack reads g once more, for the norm,
# and reads and writes the average.
FLOATS_MOVED = {"adam": 7, "stack": 10}


def torch_parameters(shapes: Shapes) -> list[torch.nn.Parameter]:
    weights, gradients = weights_and_gradients(shapes)
    parameters = [torch.nn.Parameter(torch.from_numpy(weight)) for weight in weights]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = torch.from_numpy(gradient)
    return parameters


def optax_step(work: str, shapes: Shapes) -> Step:
    import optax

    transform = optax.adamw(1e-3, weight_decay=WEIGHT_DECAY)
    if work == "stack":
        clipped = optax.chain(optax.clip_by_global_norm(CLIP_NORM), transform)
        transform = optax.apply_if_finite(clipped, max_consecutive_errors=10)
    return jitted_optax(transform, shapes, has_average=work == "stack")


def jitted_optax(transform: object, shapes: Shapes, has_average: bool = False) -> Step:
    import jax
    import optax

    weights, gradients = jax.tree.map(jax.numpy.array, weights_and_gradients(shapes))
    averages = [weight.copy() for weight in weights] if has_average else None

    def pure(carried: tuple, gradients: list) -> tuple:
        weights, state, averages = carried
        changes, state = transform.update(gradients, state, weights)
        weights = optax.apply_updates(weights, changes)
        if averages is not None:
            averages = optax.incremental_update(weights, averages, 1 - AVERAGE_DECAY)
        return weights, state, averages

    update = jax.jit(pure, donate_argnums=0)
    carried = (weights, jax.tree.map(jax.numpy.copy, transform.init(weights)), averages)

    def step() -> None:
        nonlocal carried
        carried = jax.block_until_ready(update(carried, gradients))

    return step


def adding_in_place(floats_moved: int, shapes: Shapes) -> Step:
    """An in-place add, which moves three floats a value, over as many bytes as the step moves."""
    length = sum(map(math.prod, shapes)) * floats_moved // 3
    total, term = torch.rand(length), torch.rand(length)
    return lambda: total.add_(term)


def our_step(**options: object) -> Callable[[str, Shapes], Step]:
    return lambda work, shapes: keras_step(our_optimizer(work, **options), shapes)


def recipe_step(work: str, shapes: Shapes) -> Step:
    """Twelve groups, and schedules for the rate, the decay and `beta_1`."""
    falling = keras.optimizers.schedules.PolynomialDecay
    places: dict[int, int] = {}

    def in_part(i: int) -> Callable[[keras.Variable], bool]:
        return lambda variable: places.setdefault(id(variable), len(places)) % 11 == i

    groups = [
        ko.Group(lambda variable: variable.ndim == 1, weight_decay=0.0),
        *ko.layerwise_decay(map(in_part, range(11)), 0.9),
    ]
    rule = ko.FusedAdam(
        keras.optimizers.schedules.CosineDecay(1e-3, 1000),
        beta_1=falling(0.95, 1000, 0.85),
        weight_decay=falling(WEIGHT_DECAY, 1000, 0.1),
        groups=groups,
    )
    return keras_step(rule, shapes)


CONTENDERS = {
    "ours": our_step(),
    "bfloat16_state": our_step(state_dtype="bfloat16"),
    "int8_state": our_step(state_dtype="int8"),
    "lookahead": our_step(lookahead=True),
    "recipe": recipe_step,
    "keras": lambda work, shapes: keras_step(stock_optimizer(work), shapes),
    "empty_call": lambda work, shapes: keras_step(Idle(our_optimizer(work)), shapes),
    "torch_fused": lambda work, shapes: fused_step(work, torch_parameters(shapes)),
    "optax": optax_step,
    "floor": lambda work, shapes: adding_in_place(FLOATS_MOVED[work], shapes),
}
ONLY_ON = {"optax": ("jax",), "empty_call": ("jax", "tensorflow")}


def measure(work: str, size: str, names: Sequence[str], rounds: int) -> dict[str, float]:
    backend = keras.backend.backend()
    steps = {
        name: CONTENDERS[name](work, SIZES[size])
        for name in names
        if backend in ONLY_ON.get(name, (backend,))
    }
    for step in steps.values():
        step()  # Compiles, which must not use up a contender's allowance.
    # Lookahead works in one step of each cycle, which a median of single steps would hide.
    count = LOOKAHEAD_CYCLE if "lookahead" in steps else 1
    samplers = {name: warm_steps(step, count) for name, step in steps.items()}
    return interleave(samplers, rounds, allowance=2.0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    print(
        json.dumps(measure(arguments.work, arguments.size, arguments.contenders, arguments.rounds))
    )


if __name__ == "__main__":
    main()
