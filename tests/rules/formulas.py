"""Each rule as its source states it, in plain NumPy, with the source's defaults.

A formula takes the weights, the gradient, the state `s`, the rate `r` and the decay `d`, and
returns the new weights. State starts at 0, and `s.t` counts the updates from 1.
"""

import numpy as np


def moments(s, g, beta_1, beta_2):
    """Adam's two, and their bias corrections."""
    s.m = beta_1 * s.m + (1 - beta_1) * g
    s.v = beta_2 * s.v + (1 - beta_2) * g**2
    return 1 - beta_1**s.t, 1 - beta_2**s.t


def adam(
    w,
    g,
    s,
    r,
    d,
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-8,
    adam_w_mode=True,
    bias_correction=True,
    amsgrad=False,
):
    w, g = (w * (1 - r * d), g) if adam_w_mode else (w, g + d * w)
    c1, c2 = moments(s, g, beta_1, beta_2)
    c1, c2 = (c1, c2) if bias_correction else (1, 1)
    s.peak = np.maximum(s.peak, s.v)
    return w - r * (s.m / c1) / (np.sqrt((s.peak if amsgrad else s.v) / c2) + epsilon)


def keras_sgd(w, g, s, r, d, momentum=0.0):
    s.m = momentum * s.m - r * g
    return w + s.m


def sgd(w, g, s, r, d, momentum=0.0, dampening=0.0, nesterov=False):
    g = g + d * w
    s.b = g if s.t == 1 else momentum * s.b + (1 - dampening) * g
    return w - r * (g if momentum == 0 else g + momentum * s.b if nesterov else s.b)


def rmsprop(w, g, s, r, d, rho=0.99, momentum=0.0, epsilon=1e-8, centered=False):
    g = g + d * w
    s.v, s.a = rho * s.v + (1 - rho) * g**2, rho * s.a + (1 - rho) * g
    s.b = momentum * s.b + g / (np.sqrt(s.v - s.a**2 if centered else s.v) + epsilon)
    return w - r * s.b


def adagrad(w, g, s, r, d, learning_rate_decay=0.0, initial_accumulator_value=0.0, epsilon=1e-10):
    g = g + d * w
    s.squares = s.squares + g**2
    root = np.sqrt(initial_accumulator_value + s.squares)
    return w - r / (1 + (s.t - 1) * learning_rate_decay) * g / (root + epsilon)


def lion(w, g, s, r, d, beta_1=0.9, beta_2=0.99):
    direction = np.sign(beta_1 * s.m + (1 - beta_1) * g)
    s.m = beta_2 * s.m + (1 - beta_2) * g
    return w * (1 - r * d) - r * direction


def radam(w, g, s, r, d, beta_1=0.9, beta_2=0.999, epsilon=1e-8, decoupled_weight_decay=False):
    w, g = (w * (1 - r * d), g) if decoupled_weight_decay else (w, g + d * w)
    c1, c2 = moments(s, g, beta_1, beta_2)
    most = 2 / (1 - beta_2) - 1
    p = most - 2 * s.t * beta_2**s.t / c2
    if p <= 5:
        return w - r * s.m / c1
    rectifier = np.sqrt((p - 4) * (p - 2) * most / ((most - 4) * (most - 2) * p))
    return w - r * s.m / c1 * rectifier * np.sqrt(c2) / (np.sqrt(s.v) + epsilon)


def adabelief(w, g, s, r, d, beta_1=0.9, beta_2=0.999, epsilon=1e-16, epsilon_root=1e-16):
    s.m = beta_1 * s.m + (1 - beta_1) * g
    s.s = beta_2 * s.s + (1 - beta_2) * (g - s.m) ** 2 + epsilon_root
    c1, c2 = 1 - beta_1**s.t, 1 - beta_2**s.t
    return w - r * (s.m / c1 / (np.sqrt(s.s / c2) + epsilon) + d * w)


def ademamix(
    w,
    g,
    s,
    r,
    d,
    beta_1=0.9,
    beta_2=0.999,
    beta_3=0.9999,
    alpha=5.0,
    epsilon=1e-8,
    alpha_warmup_steps=0,
    beta_3_warmup_steps=0,
):
    if s.t < alpha_warmup_steps:
        alpha *= s.t / alpha_warmup_steps
    if s.t < beta_3_warmup_steps:
        f = s.t / beta_3_warmup_steps
        beta_3 = np.exp(1 / ((1 - f) / np.log(beta_1) + f / np.log(beta_3)))
    s.s = beta_3 * s.s + (1 - beta_3) * g
    c1, c2 = moments(s, g, beta_1, beta_2)
    return w - r * ((s.m / c1 + alpha * s.s) / (np.sqrt(s.v / c2) + epsilon) + d * w)


def adan(w, g, s, r, d, beta_1=0.98, beta_2=0.92, beta_3=0.99, epsilon=1e-8, no_prox=False):
    change, s.last = 0 if s.t == 1 else g - s.last, g
    s.m = beta_1 * s.m + (1 - beta_1) * g
    s.e = beta_2 * s.e + (1 - beta_2) * change
    s.n = beta_3 * s.n + (1 - beta_3) * (g + beta_2 * change) ** 2
    c1, c2, c3 = (1 - beta**s.t for beta in (beta_1, beta_2, beta_3))
    u = (s.m / c1 + beta_2 * s.e / c2) / (np.sqrt(s.n / c3) + epsilon)
    return w * (1 - r * d) - r * u if no_prox else (w - r * u) / (1 + r * d)


# The row-wise rules, for gradients that touch every row. tests/tables has the rest of them.


def row_mean(x):
    return np.mean(x, axis=tuple(range(1, x.ndim)), keepdims=True)


def lazy_adam(w, g, s, r, d, beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    c1, c2 = moments(s, g, beta_1, beta_2)
    return w - r * np.sqrt(c2) / c1 * s.m / (np.sqrt(s.v) + epsilon)


def partial_rowwise_adam(w, g, s, r, d, beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    c1, c2 = moments(s, g, beta_1, beta_2)
    return w - r * (s.m / c1 / (np.sqrt(row_mean(s.v) / c2) + epsilon) + d * w)


def rowwise_adagrad(w, g, s, r, d, epsilon=1e-8, initial_accumulator_value=0.0):
    s.a = s.a + row_mean(g**2)
    return w - r * g / (np.sqrt(initial_accumulator_value + s.a) + epsilon) - r * d * w
