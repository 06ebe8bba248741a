"""The row-wise rules as plain loops in float64: what the tests expect of the optimizers."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

DEFAULTS = {
    "beta_1": 0.9,
    "beta_2": 0.999,
    "epsilon": 1e-8,
    "weight_decay": 0.0,
    "weight_decay_mode": "decouple",
    "max_norm": None,
    "initial_accumulator_value": 0.0,
    "momentum": 0.9,
    "step_start": 0,
    "coef_ema": 0.6,
    "clipvalue": None,
    "clipnorm": None,
    "global_clipnorm": None,
    "loss_scale_factor": 1.0,
    "gradient_accumulation_steps": 1,
}


class Rows(NamedTuple):
    indices: np.ndarray
    values: np.ndarray


class Table:
    """One variable, seen as rows, with the state of every rule."""

    def __init__(self, value, options, is_split):
        self.shape = np.shape(value)
        self.w = np.array(value, "float64").reshape(self.shape[0] if self.shape else 1, -1)
        self.is_split = is_split
        self.t = 0
        self.m, self.v, self.s = np.zeros_like(self.w), np.zeros_like(self.w), self.w.copy()
        self.a = np.full(len(self.w), float(options.initial_accumulator_value))
        self.n, self.e, self.p = np.zeros((3, len(self.w)), int)
        self.forget_gradient()

    def forget_gradient(self):
        self.g, self.touched, self.takes_part = np.zeros_like(self.w), set(), False

    def add_gradient(self, gradient, factor):
        if gradient is None:
            return
        self.takes_part = True
        if isinstance(gradient, Rows):
            named = zip(*gradient, strict=True)
        else:
            dense = np.reshape(gradient, self.w.shape)
            named = [(i, row) for i, row in enumerate(dense) if row.any()]
        for i, row in named:
            self.g[i] += factor * np.ravel(row).astype("float64")
            self.touched.add(int(i))


def lazy_adam(x, i, o):
    x.m[i] = o.beta_1 * x.m[i] + (1 - o.beta_1) * x.g[i]
    x.v[i] = o.beta_2 * x.v[i] + (1 - o.beta_2) * x.g[i] ** 2
    rate = o.learning_rate * np.sqrt(1 - o.beta_2**x.t) / (1 - o.beta_1**x.t)
    x.w[i] -= rate * x.m[i] / (np.sqrt(x.v[i]) + o.epsilon)


def partial_rowwise_adam(x, i, o):
    x.m[i] = o.beta_1 * x.m[i] + (1 - o.beta_1) * x.g[i]
    x.v[i] = o.beta_2 * x.v[i] + (1 - o.beta_2) * np.mean(x.g[i] ** 2)
    m, v = x.m[i] / (1 - o.beta_1**x.t), x.v[i] / (1 - o.beta_2**x.t)
    x.w[i] -= o.learning_rate * (m / (np.sqrt(v) + o.epsilon) + o.weight_decay * x.w[i])


def rowwise_adagrad(x, i, o):
    decay = o.weight_decay * x.w[i]
    h, shrink = (x.g[i] + decay, 0) if o.weight_decay_mode == "l2" else (x.g[i], decay)
    x.a[i] += np.mean(h**2)
    x.w[i] -= o.learning_rate * (h / (np.sqrt(x.a[i]) + o.epsilon) + shrink)
    if o.max_norm is not None and np.linalg.norm(x.w[i]) > o.max_norm:
        x.w[i] *= o.max_norm / np.linalg.norm(x.w[i])


def ensemble_rowwise_adagrad(x, i, o):
    before = x.w[i].copy()
    rowwise_adagrad(x, i, o)
    if o.step_mode == "table":
        return
    if o.step_mode == "counter":
        c = o.momentum if x.n[i] > o.step_start else 0
        x.n[i] += 1
        blend, swap = x.n[i] % o.step_ema == 0, x.n[i] % o.step_swap == 0
    else:
        c = o.momentum ** ((x.t - x.e[i]) / o.step_ema) if x.e[i] > o.step_start else 0
        blend, swap = x.t - x.e[i] >= o.step_ema, x.t - x.p[i] >= o.step_swap
    if blend:
        x.s[i] = (1 - c) * x.w[i] + c * x.s[i] + (o.momentum - c) * (before - x.w[i])
        x.e[i] = x.t
    if swap:
        x.w[i] = x.s[i]
        x.p[i] = x.t


def ensemble_event(x, k, o):
    if o.step_mode != "table":
        return
    c = o.momentum if k > o.step_start else 0
    if k % o.step_ema == 0:
        x.s = c * x.s + (1 - c) * x.w
    if k % o.step_swap == 0:
        x.w = x.s.copy()


def slow_half_event(x, k, o):
    if x.is_split and k % o.step_ema == 0 and k >= o.step_start:
        fast, slow = np.hsplit(x.w, 2)
        slow += o.coef_ema * (fast - slow)


ROW_STEPS = {
    "LazyAdam": lazy_adam,
    "PartialRowwiseAdam": partial_rowwise_adam,
    "RowwiseAdagrad": rowwise_adagrad,
    "EnsembleRowwiseAdagrad": ensemble_rowwise_adagrad,
    "EMAInPlaceRowwiseAdagrad": rowwise_adagrad,
}
EVENTS = {"EnsembleRowwiseAdagrad": ensemble_event, "EMAInPlaceRowwiseAdagrad": slow_half_event}


def clip(tables, o):
    whole = np.sqrt(sum(np.sum(x.g**2) for x in tables))
    for x in tables:
        if o.clipvalue:
            x.g = np.clip(x.g, -o.clipvalue, o.clipvalue)
        if o.clipnorm:
            x.g *= o.clipnorm / max(o.clipnorm, np.linalg.norm(x.g))
        if o.global_clipnorm:
            x.g *= o.global_clipnorm / max(o.global_clipnorm, whole)


class NumpyRule:
    """The rule of that class name. The first of `values` is the table that has a slow half."""

    def __init__(self, name, values, **options):
        self.name = name
        self.options = SimpleNamespace(**DEFAULTS | options)
        self.tables = [Table(value, self.options, i == 0) for i, value in enumerate(values)]
        self.calls = 0

    @property
    def weights(self):
        return [x.w.reshape(x.shape).copy() for x in self.tables]

    @property
    def slow_copies(self):
        return [x.s.reshape(x.shape).copy() for x in self.tables]

    def apply(self, gradients):
        """Each gradient is `Rows`, a dense array or None."""
        o = self.options
        for x, gradient in zip(self.tables, gradients, strict=True):
            x.add_gradient(gradient, 1 / (o.loss_scale_factor * o.gradient_accumulation_steps))
        self.calls += 1
        if self.calls % o.gradient_accumulation_steps:
            return
        taking_part = [x for x in self.tables if x.takes_part]
        clip(taking_part, o)
        for x in taking_part:
            x.t += 1
            for i in x.touched:
                ROW_STEPS[self.name](x, i, o)
            if self.name in EVENTS:
                EVENTS[self.name](x, x.t + 1, o)
            x.forget_gradient()
