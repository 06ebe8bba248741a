"""Callbacks that show an average to validation, and an optimizer's figures to the logs."""

from keras_opt._callbacks.monitor import Monitor
from keras_opt._callbacks.use_average import UseAverage

__all__ = ["Monitor", "UseAverage"]

for _name in __all__:
    globals()[_name].__module__ = __name__
