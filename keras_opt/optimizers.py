"""A drop-in for `keras.optimizers`: `from keras_opt import optimizers`.

Keras's twelve classic optimizers are here as twins, with its arguments, defaults and formulas, and
fused. Each also takes the arguments of our rules, as keywords. Every other name is Keras's own.

>>> w = keras.Variable([1.0, 2.0])
>>> ko.optimizers.SGD(0.25).apply([np.array([3.0, -3.0])], [w])
>>> w.numpy().tolist()
[0.25, 2.75]
"""

import sys
import types
from typing import Any

import keras

from keras_opt._arguments.declarations import optimizer_for
from keras_opt._twins.adams import Adam, Adamax, AdamW, Lamb, Lion, Nadam
from keras_opt._twins.sgd import SGD
from keras_opt._twins.squares import Adadelta, Adafactor, Adagrad, Ftrl, RMSprop

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "Nadam",
    "RMSprop",
    "get",
]


def get(identifier: Any) -> Any:
    """As `keras.optimizers.get`, but a name, a config or a class of Keras's gives its twin.

    >>> type(ko.optimizers.get("adam")) is ko.optimizers.Adam
    True

    Args:
        identifier: A name such as "adam", a config, or an optimizer, which is returned as it is.
    """
    return optimizer_for(identifier)


_OF_KERAS = {
    name: value
    for name, value in vars(keras.optimizers).items()
    if name not in __all__ and not name.startswith("_")
}
globals().update(_OF_KERAS)
__all__ += _OF_KERAS
# For `from keras_opt.optimizers.schedules import CosineDecay`.
sys.modules.update(
    {f"{__name__}.{name}": x for name, x in _OF_KERAS.items() if isinstance(x, types.ModuleType)}
)


def __getattr__(name: str) -> Any:
    """Tells type checkers that there are more names than those above."""
    raise AttributeError(f"Neither keras_opt.optimizers nor keras.optimizers has `{name}`.")
