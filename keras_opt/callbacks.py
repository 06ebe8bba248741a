"""Callbacks that validate with averaged weights, and that log an optimizer's statistics."""

from keras_opt._callbacks.monitor import Monitor
from keras_opt._callbacks.use_average import UseAverage

__all__ = ["Monitor", "UseAverage"]
