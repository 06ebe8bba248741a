"""Draws what a `Monitor` has sampled. Only `Monitor.plot` imports this, and so matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

Samples = Sequence[Mapping[str, Any]]

_CURVES = {
    "loss": "loss, mean so far in the epoch",
    "learning_rate": "learning rate",
    "gradient_norm": "gradient norm",
}
_MAPS = {
    "layer_gradient_norms": "gradient norm of each layer",
    "layer_updates": "update relative to the weights",
}
_MOST_LABELS = 60


def figure(samples: Samples) -> Figure:
    curves = {x: names for x in _CURVES if (names := _names_ending_in(x, samples))}
    maps = {x: layers for x in _MAPS if (layers := [*{y: 0 for each in samples for y in each[x]}])}
    rows = min(max(map(len, maps.values()), default=0), _MOST_LABELS)
    height = 1.5 + 0.16 * rows
    drawn = plt.figure(figsize=(12, 3 + height), layout="constrained")
    top, bottom = drawn.subfigures(2, 1, height_ratios=(3, height))
    for k, (ending, names) in enumerate(curves.items(), 1):
        _draw_curves(top.add_subplot(1, len(curves), k, title=_CURVES[ending]), samples, names)
    for k, (name, layers) in enumerate(maps.items(), 1):
        _draw_map(bottom.add_subplot(1, len(maps), k, title=_MAPS[name]), samples, name, layers)
    return drawn


def _names_ending_in(ending: str, samples: Samples) -> list[str]:
    """Several optimizers, or several losses, each have a name of their own."""
    return [*{name: 0 for sample in samples for name in sample if name.endswith(ending)}]


def _draw_curves(axes: Axes, samples: Samples, names: Sequence[str]) -> None:
    for name in names:
        points = [(sample["batch"], sample[name]) for sample in samples if name in sample]
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else None, label=name)
    axes.set_xlabel("batch")
    if len(names) > 1:
        axes.legend()


def _draw_map(axes: Axes, samples: Samples, name: str, layers: Sequence[str]) -> None:
    """A row for each layer. A cell is blank where there is no positive number."""
    values = np.array([[sample[name].get(layer, 0.0) for sample in samples] for layer in layers])
    shown = np.ma.masked_where(~(np.isfinite(values) & (values > 0)), values)
    if shown.count():
        edges = [0, *(sample["batch"] for sample in samples)]
        mesh = axes.pcolormesh(edges, np.arange(len(layers) + 1) - 0.5, shown, norm=LogNorm())
        axes.figure.colorbar(mesh, ax=axes)
    every = -(-len(layers) // _MOST_LABELS)
    axes.set_yticks(range(0, len(layers), every), layers[::every], fontsize=8, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("batch")
