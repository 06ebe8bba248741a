"""Each rule as its source states it, in plain NumPy, with the source's defaults.

A formula takes the weights, the gradient, the state `s`, the rate `r` and the decay `d`, and
returns the new weights. State starts at 0, and `s.t` counts the updates from 1. One that needs sums
over all variables yields its share of them, and is sent the totals.
"""

import numpy as np


def moments(s, g, beta_1, beta_2):
    """Adam's two, and their bias corrections."""
    s.m = beta_1 * s.m + (1 - beta_1) * g
    s.v = beta_2 * s.v + (1 - beta_2) * g**2
    return 1 - beta_1**s.t, 1 - beta_2**s.t


def careful(x, g):
    keep = x * g > 0
    return x * keep / max(np.mean(keep), 1e-3)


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
    cautious=False,
):
    w, g = (w * (1 - r * d), g) if adam_w_mode else (w, g + d * w)
    c1, c2 = moments(s, g, beta_1, beta_2)
    c1, c2 = (c1, c2) if bias_correction else (1, 1)
    s.peak = np.maximum(s.peak, s.v)
    m = careful(s.m, g) if cautious else s.m
    return w - r * (m / c1) / (np.sqrt((s.peak if amsgrad else s.v) / c2) + epsilon)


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


def lion(w, g, s, r, d, beta_1=0.9, beta_2=0.99, cautious=False):
    direction = np.sign(beta_1 * s.m + (1 - beta_1) * g)
    s.m = beta_2 * s.m + (1 - beta_2) * g
    return w * (1 - r * d) - r * (careful(direction, g) if cautious else direction)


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


def lamb(w, g, s, r, d, beta_1=0.9, beta_2=0.999, epsilon=1e-6):
    c1, c2 = moments(s, g, beta_1, beta_2)
    u = s.m / c1 / (np.sqrt(s.v / c2) + epsilon) + d * w
    size, length = np.linalg.norm(w), np.linalg.norm(u)
    return w - r * u * (size / length if size > 0 and length > 0 else 1)


def prodigy(
    w,
    g,
    s,
    r,
    d,
    beta_1=0.9,
    beta_2=0.999,
    beta_3=None,
    epsilon=1e-8,
    decoupled_weight_decay=True,
    bias_correction=False,
    safeguard_warmup=False,
    d0=1e-6,
    d_coef=1.0,
    growth_rate=None,
):
    beta_3 = np.sqrt(beta_2) if beta_3 is None else beta_3
    distance, top, numerator, k = s.shared.numbers or (d0, d0, 0, 1)
    a = distance * r * (np.sqrt(1 - beta_2**k) / (1 - beta_1**k) if bias_correction else 1)
    s.w0 = w.copy() if s.t == 1 else s.w0
    g = g if decoupled_weight_decay else g + d * w
    if r > 0:
        moments(s, distance * g, beta_1, beta_2)
        s.s = beta_3 * s.s + distance / d0 * (distance if safeguard_warmup else a) * g
    length, gain = yield np.array([np.abs(s.s).sum() * (r > 0), a * np.sum(g * (s.w0 - w))])
    if length == 0:
        yield w
    numerator = beta_3 * numerator + distance / d0 * gain
    guess = d_coef * numerator / length
    distance, top = max(distance, guess) if distance == d0 else distance, max(top, guess)
    distance = min(top, distance * (growth_rate or np.inf))
    s.shared.numbers = distance, top, numerator, k + 1
    w = w * (1 - a * d) if decoupled_weight_decay else w
    yield w - a * s.m / (np.sqrt(s.v) + distance * epsilon)


def schedule_free(
    w,
    g,
    s,
    r,
    d,
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-8,
    warmup_steps=0,
    weight_step_power=0.0,
    weight_lr_power=2.0,
):
    s.z = w.copy() if s.t == 1 else s.z
    a = r * min(1, s.t / warmup_steps) if warmup_steps else r
    s.top = max(s.top, a)
    p = s.t**weight_step_power * s.top**weight_lr_power
    s.total += p
    c = p / s.total if s.total else 0
    _, c2 = moments(s, g, 0, beta_2)
    u = g / (np.sqrt(s.v / c2) + epsilon) + d * w
    w, s.z = w + c * (s.z - w) + a * (beta_1 * (1 - c) - 1) * u, s.z - a * u
    s.average = w + (1 - 1 / beta_1) * (s.z - w)
    return w


def adafactor(
    w,
    g,
    s,
    r,
    d,
    beta_1=None,
    beta_2_decay=-0.8,
    epsilon_1=1e-30,
    epsilon_2=1e-3,
    clip_threshold=1.0,
    relative_step=True,
    scale_parameter=True,
):
    def rms(x):
        return np.sqrt(np.mean(x**2))

    a = min(r, s.t**-0.5) if relative_step else r
    a *= max(epsilon_2, rms(w)) if scale_parameter else 1
    b, q = 1 - s.t**beta_2_decay, g**2 + epsilon_1
    if g.ndim > 1:
        s.rows, s.columns = b * s.rows + (1 - b) * q.mean(-1), b * s.columns + (1 - b) * q.mean(-2)
        shares = s.rows / s.rows.mean(-1, keepdims=True)
        s.v = shares[..., :, None] * s.columns[..., None, :]
    else:
        s.v = b * s.v + (1 - b) * q
    u = g / np.sqrt(s.v)
    u = a * u / max(1, rms(u) / clip_threshold)
    if beta_1 is not None:
        u = s.m = beta_1 * s.m + (1 - beta_1) * u
    return w * (1 - a * d) - u


def muon(
    w,
    g,
    s,
    r,
    d,
    momentum=0.95,
    nesterov=True,
    ns_steps=5,
    muon_a=3.4445,
    muon_b=-4.775,
    muon_c=2.0315,
    ns_epsilon=1e-7,
    adjust_lr="original",
    adam_lr_ratio=1.0,
    adam_beta_1=0.9,
    adam_beta_2=0.999,
    epsilon=1e-8,
    adam_weight_decay=0.01,
):
    if g.ndim != 2:
        return adam(
            w, g, s, r * adam_lr_ratio, adam_weight_decay, adam_beta_1, adam_beta_2, epsilon
        )
    s.m = momentum * s.m + (1 - momentum) * g
    x = ((1 - momentum) * g + momentum * s.m if nesterov else s.m).reshape(-1, g.shape[-1])
    x = x / max(np.linalg.norm(x), ns_epsilon)
    for _ in range(ns_steps):
        gram = x @ x.T
        x = muon_a * x + (muon_b * gram + muon_c * gram @ gram) @ x
    inputs, outputs = x.shape
    k = max(1, outputs / inputs) ** 0.5 if adjust_lr == "original" else 0.2 * max(x.shape) ** 0.5
    return w * (1 - r * d) - r * k * x.reshape(w.shape)


def soap(
    w,
    g,
    s,
    r,
    d,
    beta_1=0.95,
    beta_2=0.95,
    shampoo_beta=None,
    epsilon=1e-8,
    precondition_frequency=10,
    max_precond_dim=10000,
    bias_correction=True,
):
    def through(x, matrices):
        for axis, matrix in matrices.items():
            x = np.moveaxis(np.tensordot(x, matrix, (axis, 0)), -1, axis)
        return x

    def back(x):
        return through(x, {axis: basis.T for axis, basis in s.bases.items()})

    beta, t = beta_2 if shampoo_beta is None else shampoo_beta, s.t - 1
    axes = [i for i, n in enumerate(g.shape) if g.ndim > 1 and n <= max_precond_dim]
    flat = {i: np.moveaxis(g, i, 0).reshape(g.shape[i], -1) for i in axes}
    s.grams = {i: (t and beta * s.grams[i]) + (1 - beta) * x @ x.T for i, x in flat.items()}
    if t == 0:
        s.bases = {i: np.linalg.eigh(gram)[1] for i, gram in s.grams.items()}
        return w
    moments(s, through(g, s.bases), beta_1, beta_2)
    correction = np.sqrt(1 - beta_2**t) / (1 - beta_1**t) if bias_correction else 1
    w = (w - r * correction * back(s.m / (np.sqrt(s.v) + epsilon))) * (1 - r * d)
    if t % precondition_frequency == 0:
        m = back(s.m)
        for i, basis in dict(s.bases).items():
            order = np.argsort(-np.diag(basis.T @ s.grams[i] @ basis))
            s.v, s.bases[i] = s.v.take(order, i), np.linalg.qr(s.grams[i] @ basis[:, order])[0]
        s.m = through(m, s.bases)
    return w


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


def sparse_sgd(w, g, s, r, d):
    return sgd(w, g, s, r, d)


def ftrl(
    w,
    g,
    s,
    r,
    d,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0.0,
    l2_regularization_strength=0.0,
    l2_shrinkage_regularization_strength=0.0,
    beta=0.0,
):
    w, before = w * (1 - r * d), (initial_accumulator_value + s.squares) ** -learning_rate_power
    s.squares = s.squares + g**2
    after = (initial_accumulator_value + s.squares) ** -learning_rate_power
    s.z = s.z + g + 2 * l2_shrinkage_regularization_strength * w - (after - before) / r * w
    shrunk = np.sign(s.z) * np.maximum(np.abs(s.z) - l1_regularization_strength, 0)
    return -shrunk / ((after + beta) / r + 2 * l2_regularization_strength)
