"""What release 0.1.0 (17c21f6) computed and accepted. `python -m tests.saving.released` prints it.

`tests/saved/v1/released.pins` was printed by that release. Add runs, but change none.
"""

import hashlib
import inspect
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
    "adamw": {"weight_decay": 0.1, "groups": [{"match": "w1", "weight_decay": 0.0}]},
    "l2_amsgrad": {"weight_decay": 0.1, "adam_w_mode": False, "amsgrad": True, "clipvalue": 0.5},
    "uncorrected": {"bias_correction": False, "beta_1": 0.0, "gradient_accumulation_steps": 2},
    "no_masters": {"master_weights": False, "global_clipnorm": 1.0, "use_ema": True},
}
NESTINGS = {
    "alone": lambda rule: rule,
    "stack": lambda rule: ko.FP16Optimizer(
        ko.ModelAverage(ko.ExponentialAverage(ko.Lookahead(rule, k=2), 0.8), 0.15, 2, 2), 4.0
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
        ko.FusedAdam(0.05, state_dtype=state_dtype, **ARGUMENTS[arguments])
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


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]


def signatures(with_inherited=False):
    """The arguments of every public function and class, and of the methods that we define."""
    found = {}
    for module in (ko, ko.callbacks, ko.interop, ko.layers):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(item) or (inspect.isclass(item) and issubclass(item, tuple)):
                found[path] = _arguments(item)
            elif inspect.isclass(item):
                found[path], members = _arguments(item.__init__), _members(item, with_inherited)
                found |= {f"{path}.{key}": value for key, value in members.items()}
    return found


def _members(cls, with_inherited):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("keras_opt")]
    bases = cls.__mro__ if with_inherited else ours
    names = sorted({name for base in bases for name in vars(base) if not name.startswith("_")})
    members = {name: getattr(cls, name) for name in names}
    return {name: _arguments(m) if callable(m) else [] for name, m in members.items()}


def config_keys():
    rule = ko.FusedAdam
    made = [
        *(getattr(ko, name)() for name in ko.__all__ if name.endswith(("Adam", "Adagrad"))),
        *(getattr(ko, name)(rule()) for name in ko.__all__ if name.endswith("Average")),
        ko.Lookahead(rule()),
        ko.FP16Optimizer(rule()),
        ko.SparseDense(ko.RowwiseAdagrad(), rule()),
    ]
    return {type(each).__name__: sorted(each.get_config()) for each in made}


if __name__ == "__main__":
    assert keras.backend.backend() == "torch", "Only torch has float64 without a global switch."
    digests = {run: adam_digest(run) for run in ADAM_RUNS}
    pins = {"adam": digests, "signatures": signatures(), "config_keys": config_keys()}
    lines = [
        f'"{part}": {{\n' + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}"
        for part, rows in pins.items()
    ]
    print("{" + ",\n".join(lines) + "}")
