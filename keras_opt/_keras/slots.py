"""Where Keras's optimizers keep the state that their twins call by the names on the left."""

from keras_opt._keras import stock_slots
from keras_opt._types import KerasOptimizer, Variable

_MOMENTS = {"m": "_momentums", "v": "_velocities"}
_ATTRIBUTES = {
    "Adam": {**_MOMENTS, "vmax": "_velocity_hats"},
    "AdamW": {**_MOMENTS, "vmax": "_velocity_hats"},
    "Adamax": {"m": "_m", "u": "_u"},
    "Nadam": {**_MOMENTS, "p": "_u_product"},
    "Lamb": _MOMENTS,
    "Lion": {"m": "_momentums"},
    "SGD": {"b": "momentums"},
    "RMSprop": {"v": "_velocities", "a": "_average_gradients", "b": "_momentums"},
    "Adagrad": {"s": "_accumulators"},
    "Adadelta": {"v": "_accumulated_grads", "d": "_accumulated_delta_vars"},
    "Adafactor": {"rows": "_r", "columns": "_c", "v": "_v"},
    "Ftrl": {"n": "_accumulators", "z": "_linears"},
}
# The slots that exist only if an argument is set.
ARGUMENT_FOR = {"vmax": "amsgrad", "a": "centered", "b": "momentum"}


def slots_of(stock: KerasOptimizer) -> dict[str, dict[int, Variable]]:
    """A built optimizer's slots by our names, each keyed by the id of the trained variable."""
    return {
        name: stock_slots(stock, attribute)
        for name, attribute in _ATTRIBUTES[type(stock).__name__].items()
        if name not in ARGUMENT_FOR or getattr(stock, ARGUMENT_FOR[name])
    }
