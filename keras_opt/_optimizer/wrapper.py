"""The base of the optimizers that hold other optimizers, ours or stock."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._arguments.declarations import REQUIRED, argument, keyword_only
from keras_opt._arguments.schedules import as_scalar, is_schedule
from keras_opt._backend import ops, tensors
from keras_opt._kernels.actions import Action, Blend
from keras_opt._kernels.formats import NARROW, wide_dtype
from keras_opt._kernels.scalars import dtype_of, is_known, real
from keras_opt._optimizer.configurable import cannot_change, check_depth
from keras_opt._optimizer.nesting import Nesting, inside, is_stock_scaler, state_of
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._state.state import State
from keras_opt._state.stock import Stock
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Enclosure, Partition, WrapperPlan
from keras_opt._types import Config, Flag, KerasOptimizer, LearningRate, Scalar, Tensor, Variable

_KERAS_SETTINGS = {
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "gradient_accumulation_steps",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
}
_NEED_STATE = ("gradient_accumulation_steps", "use_ema")


class Wrapper(Optimizer):
    """A subclass declares `inner_optimizer` and its other arguments.

    One that keeps copies of the weights declares them in `_declare_state`, and implements
    `_decide`. Its `_state.calls` counts updates.
    """

    _action: ClassVar[type[Action]] = Blend  # what `_decide` returns

    name: str = keyword_only(argument(None, _checks.anything))

    # What subclasses supply.

    def _inner_optimizers(self) -> dict[str, KerasOptimizer]:
        """The optimizers directly inside, by their attribute. The last has the learning rate."""
        return {"inner_optimizer": self.inner_optimizer}

    def _shares(self, variables: list[Variable]) -> list[list[Variable]]:
        """The variables of each inner optimizer."""
        return [variables]

    def _decide(self, is_update: Flag, counters: Counters, dtype: str) -> Action:
        """Counts the call if it is an update, and returns what this step does to the copies."""
        raise NotImplementedError

    def _needs_seed(self, counters: Counters) -> Flag:
        """Whether the copies must be initialized with the weights from before the next update."""
        return False

    def _repair(self) -> None:
        """Called when a step was cut short at a point where its copies may have changed."""

    # The optimizers inside.

    def _take_arguments(self, values: dict[str, Any]) -> None:
        Optimizer._take_arguments(self, values)
        for name in _KERAS_SETTINGS - self._arguments.keys():
            self.__dict__.pop(
                name, None
            )  # set by Keras's constructor; it would hide the inner value
        self.__dict__.update(held := self._inner_optimizers())
        self._state.inner = {name: state_of(inner) or inner for name, inner in held.items()}
        nesting = Nesting(self)
        check_depth(_depth(self))
        for inner in (each for each in held.values() if isinstance(each, Optimizer)):
            if type(inner).apply is not Optimizer.apply:
                raise TypeError(
                    f"{type(inner).__name__} overrides `apply`, which a keras_opt wrapper never "
                    "calls: the whole nesting is one step. Override `apply` of the outermost "
                    "optimizer instead."
                )
        ours = [state.optimizer for state in nesting.levels if state.kind == "FP16Optimizer"]
        scalers = [type(x).__name__ for x in (*ours, *filter(is_stock_scaler, nesting.stock))]
        if len(scalers) > 1:
            raise ValueError(
                "A nesting can have only one loss scaler, or the loss would be scaled twice. "
                f"Received: {' and '.join(scalers)}. Keep one."
            )
        if scalers and (factor := self.loss_scale_factor):
            raise ValueError(
                f"`loss_scale_factor={factor}` inside {scalers[0]} would scale the loss twice. "
                "Leave `loss_scale_factor` out."
            )
        for state in (each for each in self._state.inner.values() if isinstance(each, State)):
            state.holders.add(self._state)
        if scalers:
            _keras.pass_for_a_loss_scaler(self)

    def __setattr__(self, name: str, value: object) -> None:
        """Forwards a setting of an inner optimizer to that optimizer."""
        is_own = name.startswith("_") or name in self._arguments or hasattr(type(self), name)
        is_forwarded = name in _KERAS_SETTINGS or self._is_built_in()
        is_setting = "_is_constructed" in vars(self) and is_forwarded and not is_own
        if not (takers := _having_setting(self, name) if is_setting else []):
            Optimizer.__setattr__(self, name, value)
        for inner in (each for each in takers if not state_of(each)):
            if inner.built and name in _NEED_STATE and value != getattr(inner, name):
                raise cannot_change(f"`{name}`")
            self._state.compiled.discard(name)
        for inner in takers:
            setattr(inner, name, value)

    def __getattr__(self, name: str) -> Any:
        if "_is_constructed" in vars(self) and not name.startswith("_"):
            for inner in reversed(_having_setting(self, name)):
                return getattr(inner, name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    @property
    def learning_rate(self) -> LearningRate:
        return inside(self)[-1].learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: LearningRate) -> None:
        inside(self)[-1].learning_rate = learning_rate

    @property
    def iterations(self) -> Tensor:
        self._finish_loading()
        return inside(self)[-1].iterations

    def _value_of(self, argument: str, dtype: str = "float32") -> Any:
        """A float argument in this call. A schedule is read where the learning rate's was."""
        if not is_schedule(value := getattr(self, argument)):
            return value
        innermost: Any = Nesting(self).optimizers[-1]
        if Nesting(self).levels[-1] is state_of(innermost):
            count = innermost._schedule_count()
        else:  # a stock optimizer has advanced its counter by now
            count = ops.maximum(tensors.read(_keras.call_counter(innermost)) - 1, 0)
        scalar: Scalar = tensors.known(as_scalar(value(count)))
        return scalar if is_known(scalar) else real(scalar, dtype)

    @property
    def optimizers(self) -> Sequence[KerasOptimizer]:
        """The optimizers of an inner MultiOptimizer, for Keras's callbacks. Absent otherwise."""
        return self.inner_optimizer.optimizers

    @property
    def loss_scale_factor(self) -> float | None:
        factors = (inner.loss_scale_factor for inner in inside(self))
        return next((factor for factor in factors if factor), None)

    @loss_scale_factor.setter
    def loss_scale_factor(self, factor: float | None) -> None:
        if "_is_constructed" not in vars(self):  # Keras's constructor sets it, too early
            return
        # LossScaleOptimizer and MultiOptimizer set it on what they wrap, and do the scaling.
        if isinstance(self, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                f"'{self.name}' already has a loss scaler, and a nesting can have only one. Do not "
                "set its `loss_scale_factor`, and do not put it inside a LossScaleOptimizer or "
                "MultiOptimizer. To combine it with a MultiOptimizer, wrap the scaler around that."
            )
        for inner in inside(self):
            inner.loss_scale_factor = factor

    def _scaled(self, loss: Tensor) -> Tensor:
        if not Nesting(self).scaler:
            return inside(self)[-1].scale_loss(loss)
        # Scale in float32: a scaled float16 loss can overflow even when its gradients do not.
        dtype = wide_dtype(dtype_of(loss := tensors.as_tensor(loss)))
        return ops.cast(loss, dtype) * ops.cast(self.loss_scale, dtype)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for inner in inside(self):
            inner.exclude_from_weight_decay(var_list, var_names)

    def get_config(self) -> Config:
        held = {
            x: _keras.serialized(inner)
            for x, inner in self._inner_optimizers().items()
            if x in self._arguments
        }
        return Optimizer.get_config(self) | held

    # Building.

    def _check_variables(self, variables: list[Variable], scaler: State | None) -> None:
        for inner, share in zip(inside(self), self._shares(variables), strict=True):
            is_new = not self.built and inner.built
            if is_new and set(map(id, _keras.built_variables(inner))) != set(map(id, share)):
                raise ValueError(
                    f"The inner optimizer '{inner.name}' was built for other variables than those "
                    f"that '{self.name}' is given. Use a new inner optimizer, and keep the state "
                    "with `keras_opt.carry_state`."
                )
            if isinstance(inner, Optimizer):
                inner._check_variables(share, scaler)
            if scaler and not isinstance(inner, Wrapper):
                _check_masters(scaler, inner, share)

    def _create_state(self, variables: list[Variable], scaler: State | None) -> None:
        state = self._state
        for (name, inner), share in zip(
            self._inner_optimizers().items(), self._shares(variables), strict=True
        ):
            if not isinstance(inner, Optimizer):
                state.stock[name] = Stock(inner, share, functools.partial(_master, scaler, inner))
            elif not inner.built:
                inner._build(share, scaler)
            state.parameters += (state.stock.get(name) or inner._state).parameters  # type: ignore[attr-defined]
        state.add_copies(list(state.copies))

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        state, partitions = self._state, list[Partition]()
        if state.copies:
            keys = (id(parameter.variable) for parameter in state.parameters)
            copies = {key: tuple(state.owned(role)[key] for role in state.copies) for key in keys}
            own = WrapperPlan(self._action, copies, self._decide, self._needs_seed, self._repair)
            enclosure = enclosure.with_innermost(own)
        for name, inner in self._inner_optimizers().items():
            stock = state.stock.get(name)
            partitions += [stock.partition(enclosure)] if stock else inner._partitions(enclosure)  # type: ignore[attr-defined]
        return partitions


def _depth(optimizer: KerasOptimizer) -> int:
    return max((1 + _depth(inner) for inner in inside(optimizer)), default=0)


def _having_setting(wrapper: KerasOptimizer, name: str) -> list[KerasOptimizer]:
    """The outermost optimizers inside `wrapper` whose constructor takes `name`."""
    found = []
    for inner in inside(wrapper):
        if isinstance(inner, Optimizer):
            declared = inner._arguments.get(name)
            has_it = declared and name != "name" and declared.default is not REQUIRED
        else:
            is_number = isinstance(vars(inner).get(name, ()), numbers.Real | np.generic | None)
            has_it = is_number and name != "built" and not inside(inner)
        found += [inner] if has_it else _having_setting(inner, name)
    return found


def _master(scaler: State | None, stock: KerasOptimizer, variable: Variable) -> Variable | None:
    """A loss scaler keeps the master weights that a stock optimizer lacks."""
    if scaler is None or variable.dtype not in NARROW:
        return None
    master = scaler.add_for(variable, "master", len(scaler.owned("master")), "masters", "float32")
    _keras.impersonate(master, variable, stock)
    return master


def _check_masters(scaler: State, optimizer: KerasOptimizer, variables: list[Variable]) -> None:
    """Raises if `optimizer`, a rule or a stock one, cannot train `variables` under `scaler`."""
    narrow = [v for v in variables if v.dtype in NARROW and not v.overwrite_with_gradient]
    if not (narrow and scaler.scaler):
        return
    if state := state_of(optimizer):
        is_too_late = not scaler.scaler.allows_masters() and bool(state.owned("master"))
    elif not scaler.scaler.allows_masters():
        raise ValueError(
            f"With memory_efficient=True, stock optimizer '{optimizer.name}' would keep its "
            f"state for '{narrow[0].path}' in {narrow[0].dtype}. Use keras_opt.FusedAdam, or "
            "memory_efficient=False."
        )
    else:
        is_too_late = any(v is narrow[0] for v in _keras.built_variables(optimizer))
    if is_too_late:
        raise ValueError(
            f"The optimizer '{optimizer.name}' is built already, so FP16Optimizer can no "
            "longer add or remove its master weights. Wrap an optimizer that is not built yet."
        )
