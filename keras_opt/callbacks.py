"""Callbacks that validate with averaged weights, and that log an optimizer's statistics."""

from keras_opt._callbacks.monitor import Monitor
from keras_opt._callbacks.use_average import UseAverage

__all__ = ["Monitor", "UseAverage"]

for _name in __all__:
    globals()[_name].__module__ = __name__
