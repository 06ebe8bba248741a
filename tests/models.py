"""A tiny model, its data, and plain NumPy loops that say what the optimizers must compute.

A *nest* is a function that builds an optimizer from a namespace, such as
`lambda o: o.Lookahead(o.FusedAdam(0.01))`. Given `ours` it returns the real optimizer, and given
`plain` the float64 loop, so that one line describes both sides of a comparison.

Nearly every test uses the same two shapes, because JAX compiles each operation once per shape.
"""

import functools
import inspect
import re
from types import SimpleNamespace

import keras
import numpy as np

import keras_opt as ko
from keras_opt._optimizer.nesting import Nesting
from tests.rules import formulas
from tests.support import assert_close, snapshot, tensor, to_numpy, variable

SHAPES = ((3, 4), (4,))
BATCH = 8


def draw(seed, shapes=SHAPES):
    """Arrays that every float type holds exactly, with magnitudes from 0.25 to 2."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(8, 64, s) * rng.choice([-1, 1], s) / 32) for s in shapes]


def gradients(count, shapes=SHAPES, start=1):
    return [draw(start + n, shapes) for n in range(count)]


def overflowing(value=np.inf):
    """Gradients whose very last element is not finite."""
    grads = draw(999)
    grads[-1][-1] = value
    return grads


def make_variables(dtype="float32", shapes=SHAPES):
    return [variable(w, dtype, f"w{i}") for i, w in enumerate(draw(0, shapes))]


def number(value):
    return float(value if isinstance(value, int | float) else to_numpy(value))


def scaled(optimizer, grads, variables):
    """The tensors that a backward pass through `scale_loss` would hand over."""
    scale = number(optimizer.loss_scale)
    return [
        None if g is None else tensor(np.multiply(g, scale), v.dtype)
        for g, v in zip(grads, variables, strict=True)
    ]


def train(optimizer, variables, steps):
    for grads in steps:
        optimizer.apply(scaled(optimizer, grads, variables), variables)


def averages(optimizer, variables):
    with optimizer.averaged():
        return snapshot(variables)


def training_weights(optimizer, variables):
    """What the next step starts from, even while the variables hold an average."""
    (nesting := Nesting(optimizer)).settle()
    found = (state.average for state in nesting.states if state.average)
    backups = {id(x.parameters[i].variable): w for x in found for i, w in x.backups.items()}
    return snapshot([backups.get(id(variable), variable) for variable in variables])


def levels(optimizer):
    """The optimizers of a nesting, outermost first."""
    inner = getattr(optimizer, "inner_optimizer", None)
    return [optimizer] if inner is None else [optimizer, *levels(inner)]


def assert_rounded(got, expected, dtype):
    """`got` is `expected` to the nearest value of `dtype`, after float32 arithmetic."""
    if dtype not in ("float16", "bfloat16"):
        assert_close(got, expected)
        return
    fraction_bits = 10 if dtype == "float16" else 7
    for a, b in zip(snapshot(got), expected, strict=True):
        half_step = np.ldexp(1.0, np.frexp(b)[1] - fraction_bits - 2)
        np.testing.assert_array_less(np.abs(a - b), half_step + 2e-6 + 2e-5 * np.abs(b))


class Zeros:
    """A variable's state, in which everything starts at 0."""

    def __getattr__(self, name):
        if name.startswith("__"):  # as `copy` asks for
            raise AttributeError(name)
        return 0


class PlainRule:
    """Accumulation, clipping, groups, constraints and `use_ema` around a formula."""

    def __init__(self, formula, learning_rate, **options):
        self.formula = formula
        self.learning_rate = learning_rate
        self.options = options
        self.paths = None
        self.constraints = {}
        self.calls = self.updates = 0
        self.sums, self.state, self.shared = {}, {}, Zeros()
        self.ema = None

    def step(self, weights, grads):
        """Change `weights` in place, and say whether this call was an update."""
        rate = self.learning_rate
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            rate = number(rate(self.calls))
        self.calls += 1
        period = self.options.get("gradient_accumulation_steps") or 1
        for i, g in enumerate(grads):
            if g is not None:
                self.sums[i] = self.sums.get(i, 0) + np.asarray(g) / period
        if self.calls % period:
            return False
        means, self.sums, moved = self.sums, {}, {}
        for i, g in self.clip(means).items():
            group = self.group(i)
            decay = group.get("weight_decay", self.options.get("weight_decay", 0.0))
            state = self.state.setdefault(i, Zeros())
            state.t, state.shared = state.t + 1, self.shared
            own_rate = rate * group.get("learning_rate_scale", 1)
            moved[i] = self.move(weights[i], g, state, own_rate, decay, self.options | group)
        totals = sum(next(x) for x in moved.values() if inspect.isgenerator(x))
        for i, new in moved.items():
            weights[i][...] = new.send(totals) if inspect.isgenerator(new) else new
            if i in self.constraints:
                weights[i][...] = self.constraints[i](weights[i])
        self.updates += 1
        if self.options.get("use_ema"):
            self.follow(weights)
        return True

    def move(self, w, g, state, rate, decay, options):
        taken = inspect.signature(self.formula).parameters
        return self.formula(
            w, g, state, rate, decay, **{k: options[k] for k in options if k in taken}
        )

    def group(self, i):
        path = self.paths[i] if self.paths else f"w{i}"
        groups = self.options.get("groups") or []
        own = [group for group in groups if re.search(*group.select.patterns, path)]
        return {name: value for group in reversed(own) for name, value in group.options.items()}

    def clip(self, grads):
        if limit := self.options.get("clipvalue"):
            return {i: np.clip(g, -limit, limit) for i, g in grads.items()}
        if limit := self.options.get("clipnorm"):
            return {i: g * limit / max(limit, norm([g])) for i, g in grads.items()}
        if limit := self.options.get("global_clipnorm"):
            return {i: g * limit / max(limit, norm(grads.values())) for i, g in grads.items()}
        return grads

    def follow(self, weights):
        keep = self.options.get("ema_momentum", 0.99)
        self.ema = blend(self.ema or weights, weights, 1 - keep)
        period = self.options.get("ema_overwrite_frequency")
        if period and self.updates % period == 0:
            overwrite(weights, self.ema)


class PlainWrapper:
    def __init__(self, inner_optimizer, **options):
        self.inner_optimizer = inner_optimizer
        self.option = options.get
        self.updates = self.samples = 0
        self.copy = None

    def step(self, weights, grads):
        before = [w.copy() for w in weights]
        if not self.inner_optimizer.step(weights, grads):
            return False
        self.updates += 1
        self.act(weights, before)
        return True


class PlainLookahead(PlainWrapper):
    def act(self, weights, before):
        if self.updates == 1:
            late = self.option("slow_start") == "after_first_step"
            self.copy = [w.copy() for w in weights] if late else before
        if self.updates % self.option("k", 5) == 0:
            self.copy = blend(self.copy, weights, self.option("alpha", 0.5))
            overwrite(weights, self.copy)


class PlainAverage(PlainWrapper):
    def average(self, weights):
        return self.copy or weights

    def act(self, weights, before):
        begun = self.updates > self.option("start_step", 0)
        if begun and self.updates % self.option("every", 1) == 0:
            self.copy = blend(self.copy or weights, weights, self.share())
            self.samples += 1


class PlainExponentialAverage(PlainAverage):
    def share(self):
        cap = (1 + self.samples) / (10 + self.samples) if self.option("warmup", True) else 1
        return 1 - min(self.option("decay", 0.999), cap)


class PlainStochasticWeightAverage(PlainAverage):
    def share(self):
        return 1 / (self.samples + 1)


class PlainModelAverage(PlainAverage):
    """Keeps the samples themselves, where the real one keeps sums."""

    closed = recent = ()

    def act(self, weights, before):
        self.recent = (*self.recent, [w.copy() for w in weights])
        grown = int(np.float32(self.updates) * np.float32(self.option("average_window_rate", 0.15)))
        window = min(self.option("max_average_window", 10000), grown)
        if len(self.recent) >= max(self.option("min_average_window", 1), window):
            self.closed, self.recent = self.recent, ()
        self.copy = [np.mean(w, axis=0) for w in zip(*self.closed, *self.recent, strict=True)]


class PlainScaler(PlainWrapper):
    """Takes unscaled gradients, and only keeps account of the scale."""

    def __init__(self, inner_optimizer, **options):
        super().__init__(inner_optimizer, **options)
        self.scale = self.option("init_scale", 128.0)
        self.skipped = self.age = self.clean = self.bad = 0

    def step(self, weights, grads):
        factor = self.option("scale_factor", 2.0)
        self.age += 1
        if all(np.isfinite(g).all() for g in grads if g is not None):
            self.clean += 1
            if self.clean % self.option("scale_window", 2000) == 0:
                self.scale, self.age = self.scale * factor, 0
            return self.inner_optimizer.step(weights, grads)
        self.skipped, self.bad, self.clean = self.skipped + 1, self.bad + 1, 0
        if self.bad / self.age >= self.option("tolerance", 0.0):
            self.scale = max(self.scale / factor, self.option("threshold") or 0)
            self.age = self.bad = 0
        return False


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(a)) for a in arrays))


def blend(old, new, share):
    return [np.array(a + share * (b - a)) for a, b in zip(old, new, strict=True)]


def overwrite(weights, values):
    for w, value in zip(weights, values, strict=True):
        w[...] = value


ours = SimpleNamespace(
    rule=lambda entry, **arguments: entry.make(**arguments),
    FusedAdam=ko.FusedAdam,
    SGD=keras.optimizers.SGD,
    Lookahead=ko.Lookahead,
    ExponentialAverage=ko.ExponentialAverage,
    StochasticWeightAverage=functools.partial(ko.StochasticWeightAverage, start_step=0),
    ModelAverage=ko.ModelAverage,
    # The tests' gradients are near 1, which the default scale would overflow in float16.
    FP16Optimizer=lambda inner, init_scale=128.0, **x: ko.FP16Optimizer(inner, init_scale, **x),
)
plain = SimpleNamespace(
    rule=lambda entry, **arguments: PlainRule(entry.formula, **entry.arguments | arguments),
    FusedAdam=functools.partial(PlainRule, formulas.adam),
    SGD=functools.partial(PlainRule, formulas.keras_sgd),
    Lookahead=PlainLookahead,
    ExponentialAverage=PlainExponentialAverage,
    StochasticWeightAverage=PlainStochasticWeightAverage,
    ModelAverage=PlainModelAverage,
    FP16Optimizer=PlainScaler,
)


def full_stack(o):
    """One of each kind of level, with windows short enough to close within a test."""
    rule = o.FusedAdam(0.05, weight_decay=0.1, global_clipnorm=1.0)
    return o.FP16Optimizer(o.ExponentialAverage(o.Lookahead(rule, k=3), decay=0.8), scale_window=4)


class Loop:
    """A nest in NumPy, with the weights that it trains."""

    def __init__(self, nest, shapes=SHAPES):
        self.levels = levels(nest(plain))
        self.rule = self.levels[-1]
        self.scaler = next((x for x in self.levels if isinstance(x, PlainScaler)), None)
        self.averager = next((x for x in self.levels if isinstance(x, PlainAverage)), None)
        self.weights = draw(0, shapes)
        self.ends_with_average = False

    @property
    def average(self):
        average, constraints = self.averager.average(self.weights), self.rule.constraints
        return [constraints.get(i, np.copy)(w) for i, w in enumerate(average)]

    def train(self, steps):
        for grads in steps:
            self.levels[0].step(self.weights, grads)
        self.ends_with_average = False
        return self

    def fit(self, x, y, epochs=1, batch_size=BATCH):
        """Train the model of `make_model` on its mean squared error."""
        for start in [*range(0, len(x), batch_size)] * epochs:
            rows = slice(start, start + batch_size)
            slope = 2 * (predict(self.weights, x[rows]) - y[rows]) / y[rows].size
            self.train([[x[rows].T @ slope, slope.sum(axis=0)]])
        self.ends_with_average = bool(self.averager)
        return self

    def check(self, optimizer, variables):
        """The real optimizer and its variables show everything that this loop does."""
        dtype = variables[0].dtype
        assert_rounded(variables, self.average if self.ends_with_average else self.weights, dtype)
        assert_rounded(training_weights(optimizer, variables), self.weights, dtype)
        assert number(optimizer.iterations) == self.rule.updates
        if self.averager:
            assert_rounded(averages(optimizer, variables), self.average, dtype)
        if self.scaler:
            assert number(optimizer.loss_scale) == self.scaler.scale
            assert number(optimizer.skipped_steps) == self.scaler.skipped


class Pair:
    """A real optimizer and its loop, fed the same gradients."""

    def __init__(self, nest, dtype="float32", shapes=SHAPES):
        self.optimizer = nest(ours)
        self.variables = make_variables(dtype, shapes)
        self.loop = Loop(nest, shapes)

    def train(self, steps):
        train(self.optimizer, self.variables, steps)
        self.loop.train(steps)
        return self

    def check(self):
        self.loop.check(self.optimizer, self.variables)


def make_model(optimizer=None, dtype=None, **compile_options):
    """A linear layer that starts at `draw(0)`, compiled if there is an optimizer."""
    inputs = keras.Input((3,))
    layer = keras.layers.Dense(4, kernel_initializer="zeros", dtype=dtype, name="dense")
    model = keras.Model(inputs, layer(inputs))
    for weight, value in zip(model.weights, draw(0), strict=True):
        weight.assign(tensor(value, weight.dtype))
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **compile_options)
    return model


def make_data(batches=4, spoiled=()):
    """Inputs and targets. The gradients of the `spoiled` batches are NaN."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batches * BATCH, 3)).astype("float32")
    y = rng.normal(size=(batches * BATCH, 4)).astype("float32")
    for batch in spoiled:
        y[batch * BATCH, 0] = np.nan
    return x, y


def fit(model, x, y, **options):
    return model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0, **options).history


def predict(weights, x):
    kernel, bias = weights
    return x @ kernel + bias


def mean_squared_error(weights, x, y):
    return np.mean((predict(weights, x) - y) ** 2)


def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return (x / 16).astype("float32"), y.astype("int32")


class Interrupted(Exception):
    pass


class Interrupt(keras.callbacks.Callback):
    """Stops `fit` as an epoch begins, the way a lost machine would."""

    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise Interrupted


class TorchAdam:
    """`torch.optim`'s Adam or AdamW, driven with NumPy arrays."""

    def __init__(self, weights, kind="AdamW", **options):
        import torch

        self.parameters = [
            torch.tensor(np.array(w, "float32"), requires_grad=True) for w in weights
        ]
        self.optimizer = getattr(torch.optim, kind)(self.parameters, **options)

    @property
    def weights(self):
        return [p.detach().numpy().copy() for p in self.parameters]

    def train(self, steps):
        for grads in steps:
            for p, g in zip(self.parameters, grads, strict=True):
                p.grad = None if g is None else p.new_tensor(np.array(g, "float32"))
            self.optimizer.step()
        return self
