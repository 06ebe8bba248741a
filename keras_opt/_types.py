"""Types for annotations. Keras ships none, so these describe the parts that we use."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias


class Tensor:
    """A tensor of the current backend. It is for annotations only and is never instantiated."""

    shape: tuple[int, ...]
    ndim: int
    dtype: object

    def _with_other(self, other: "Tensor | float") -> "Tensor":
        raise NotImplementedError

    def _alone(self) -> "Tensor":
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __float__(self) -> float:
        raise NotImplementedError

    def __getitem__(self, index: object) -> "Tensor":
        raise NotImplementedError

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _with_other
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _with_other
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = _with_other
    __lt__ = __le__ = __gt__ = __ge__ = _with_other
    __eq__ = __ne__ = _with_other  # type: ignore[assignment]
    __neg__ = __abs__ = __invert__ = _alone


class Variable(Protocol):
    """A `keras.Variable`."""

    name: str
    path: str
    shape: tuple[int, ...]
    ndim: int
    dtype: str
    value: Tensor
    trainable: bool
    overwrite_with_gradient: bool
    constraint: Callable[[Tensor], Tensor] | None

    def assign(self, value: object) -> Tensor: ...

    def numpy(self) -> Any: ...


# A step computes with Python numbers where reading a value is free, and with tensors elsewhere.
Scalar: TypeAlias = float | Tensor
Flag: TypeAlias = bool | Tensor

# A number, a `LearningRateSchedule`, or a callable of no arguments. A number is read back as a
# variable.
LearningRate: TypeAlias = Any
# A config, as `get_config` returns it.
Config: TypeAlias = dict[str, Any]


class KerasOptimizer(Protocol):
    """What we use of any `keras.optimizers.Optimizer`. `_keras` has its private names."""

    name: str
    built: bool
    learning_rate: LearningRate
    iterations: Tensor
    variables: list[Variable]
    weight_decay: float | None
    use_ema: bool
    gradient_accumulation_steps: int | None
    loss_scale_factor: float | None

    def build(self, variables: Sequence[Variable]) -> None: ...

    def add_variable(self, *arguments: object) -> Variable: ...

    def scale_loss(self, loss: Scalar) -> Tensor: ...

    def exclude_from_weight_decay(self, var_list: object, var_names: object) -> None: ...

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None: ...

    def load_own_variables(self, store: "Store") -> None: ...


class Store(Protocol):
    """The part of a file that Keras hands to one layer or optimizer."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, name: str, /) -> Any: ...

    def __setitem__(self, name: str, value: Any, /) -> None: ...
