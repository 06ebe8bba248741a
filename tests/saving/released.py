"""What release 0.1.0 (17c21f6) computed. `python -m tests.saving.released` prints it.

`tests/saved/v1/released.pins` was printed by that release. Add runs, but change none.
"""

import hashlib
import itertools
import json

import keras

import keras_opt as ko
from tests.runs import numbers
from tests.support import snapshot, tensor, to_numpy, variable

SHAPES = ((3, 100), (7,))  # more than one block of the kernel, and part of one
STEPS, OVERFLOWING = 6, 3

ARGUMENTS = {
    "plain": {},
    "adamw": {"weight_decay": 0.1, "groups": [ko.Group("w1", weight_decay=0.0)]},
    "l2_amsgrad": {"weight_decay": 0.1, "adam_w_mode": False, "amsgrad": True, "clipvalue": 0.5},
    "uncorrected": {"bias_correction": False, "beta_1": 0.0, "gradient_accumulation_steps": 2},
    "no_masters": {"master_weights": False, "global_clipnorm": 1.0, "use_ema": True},
}
NESTINGS = {
    "alone": lambda rule: rule,
    "stack": lambda rule: ko.FP16Optimizer(
        ko.ModelAverage(ko.ExponentialAverage(ko.Lookahead(rule, k=2), 0.8, False), 0.15, 2, 2), 4.0
    ),
}
DTYPES = ("float32", "bfloat16", "float16", "float64")
STATE_DTYPES = ("float32", "bfloat16", "int8")
ADAM_RUNS = ["-".join(run) for run in itertools.product(ARGUMENTS, NESTINGS, DTYPES, STATE_DTYPES)]


def adam_digest(run):
    """A hash of the names and bytes of all weights and state at the end of a short run."""
    arguments, nesting, dtype, state_dtype = run.split("-")
    weights = [variable(numbers(i, shape), dtype, f"w{i}") for i, shape in enumerate(SHAPES)]
    optimizer = NESTINGS[nesting](
        ko.FusedAdam(0.05, state_dtype=state_dtype, skip_nonfinite=False, **ARGUMENTS[arguments])
    )
    for step in range(STEPS):
        scale = to_numpy(optimizer.loss_scale)
        scale = float("inf") if nesting == "stack" and step == OVERFLOWING else scale
        grads = [tensor(numbers(step + 2, shape) * scale, dtype) for shape in SHAPES]
        optimizer.apply([grads[0], None if step == 1 else grads[1]], weights)
    digest = hashlib.sha256()
    state = [*weights, *optimizer.variables]
    for each, value in zip(state, snapshot(state), strict=True):
        # Widened, since TensorFlow's counts have 64 bits and the other backends' have 32.
        digest.update(each.name.encode() + value.astype("float64").tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    assert keras.backend.backend() == "torch", "Only torch has float64 without a global switch."
    print(json.dumps({run: adam_digest(run) for run in ADAM_RUNS}, indent=2))
