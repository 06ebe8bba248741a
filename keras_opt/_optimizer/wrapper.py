"""The base of the optimizers that hold other optimizers, ours or stock."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._arguments.declarations import REQUIRED, Place, argument, is_optimizer, placed
from keras_opt._backend import ops, tensors
from keras_opt._kernels.actions import Action, Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._optimizer.configurable import warn_that_it_is_fixed
from keras_opt._optimizer.optimizer import Optimizer, is_stock_scaler
from keras_opt._state.stock import Stock, unwrapped
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Enclosure, Partition, WrapperPlan
from keras_opt._types import Config, Flag, KerasOptimizer, Tensor, Variable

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
    """A subclass declares the optimizers that it holds, and its other arguments.

    A wrapper that keeps copies of the weights also sets `_copy_names` and implements `_decide`. Its
    `_state.calls` counts updates.
    """

    _advice_on_unknown_arguments = (
        "The learning rate, clipping, decay and accumulation are arguments of the optimizer "
        "inside it."
    )
    _copy_names: ClassVar[tuple[str, ...]] = ()
    _copy_category: ClassVar[str] = "averages"  # in the memory report
    _action: ClassVar[type[Action]] = Blend

    name: str = placed(Place.LAST, argument(None, _checks.anything))

    def _take_arguments(self, values: dict[str, Any]) -> None:
        Optimizer._take_arguments(self, values)
        for name in _KERAS_SETTINGS - self._arguments.keys():
            del self.__dict__[name]  # set by Keras's constructor; it would hide the inner value
        self._adopt_inner()

    def _use_new_arguments(self) -> None:
        if not self.built:  # until then an inner optimizer can be replaced
            self._adopt_inner()
        Optimizer._use_new_arguments(self)

    def _adopt_inner(self) -> None:
        self._check_single_scaler()
        for inner in self._inner():
            if isinstance(inner, Optimizer):
                _warn_if_apply_is_overridden(inner)
                inner._state.holders.add(self)
        if any(map(_is_scaler, self._nesting())):
            _keras.pass_for_a_loss_scaler(self)

    def _check_single_scaler(self) -> None:
        scalers = list(filter(_is_scaler, self._nesting()))
        if len(scalers) > 1:
            raise ValueError(
                "A nesting can have only one loss scaler, or the loss would be scaled twice. "
                f"Received: {' and '.join(type(scaler).__name__ for scaler in scalers)}. Keep one."
            )
        if scalers and (factor := self.loss_scale_factor):
            raise ValueError(
                f"`loss_scale_factor={factor}` inside {type(scalers[0]).__name__} would scale the "
                "loss twice. Leave `loss_scale_factor` out."
            )

    # What subclasses supply.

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

    def _samples_in_copies(self) -> Sequence[int]:
        """Each copy as a multiple of the weights, for a variable whose value has never changed."""
        return (1,)

    # The optimizers inside.

    def _inner_names(self) -> list[str]:
        return [name for name, each in self._arguments.items() if each.check is is_optimizer]

    def _inner(self) -> Sequence[KerasOptimizer]:
        return [getattr(self, name) for name in self._inner_names()]

    def _setting_names(self) -> set[str]:
        ours = (name for optimizer in self._ours() for name in optimizer._arguments)
        return {"learning_rate", *_KERAS_SETTINGS, *ours}

    def _set_other(self, name: str, value: object) -> None:
        """Forwards a setting of an inner optimizer to that optimizer."""
        # A subclass may keep attributes of its own under any name but Keras's.
        is_forwarded = name in _KERAS_SETTINGS or type(self).__module__ == "keras_opt"
        takers = self._having_setting(name) if is_forwarded else []
        if not takers:
            Optimizer._set_other(self, name, value)
        for inner in takers:
            if isinstance(inner, Optimizer):
                setattr(inner, name, value)
            elif inner.built and name in _NEED_STATE and value != getattr(inner, name):
                warn_that_it_is_fixed(name, getattr(inner, name))
            else:
                setattr(inner, name, value)
                self._warn_if_compiled(name)

    def _having_setting(self, name: str) -> list[KerasOptimizer]:
        """The optimizers inside that take `name`, looking through Keras's wrappers."""
        candidates = (each for inner in self._inner() for each in unwrapped(inner))
        return [each for each in candidates if _has_setting(each, name)]

    def __getattr__(self, name: str) -> Any:
        if "_is_constructed" in vars(self) and not name.startswith("_"):
            for inner in reversed(self._having_setting(name)):
                return getattr(inner, name)
        return object.__getattribute__(self, name)  # raises the usual AttributeError

    @property
    def learning_rate(self) -> Any:
        return self._inner()[-1].learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self._inner()[-1].learning_rate = learning_rate

    @property
    def iterations(self) -> Tensor:
        return self._inner()[-1].iterations

    def _schedule_count(self) -> Tensor:
        """The step at which the learning rate's schedule was read in the current call.

        A stock optimizer has already advanced its counter by now, so 1 is subtracted.
        """
        inner = self._inner()[-1]
        if isinstance(inner, Optimizer):
            return inner._schedule_count()
        return ops.maximum(tensors.read(_keras.call_counter(unwrapped(inner)[-1])) - 1, 0)

    @property
    def optimizers(self) -> Sequence[KerasOptimizer]:
        """The optimizers of an inner MultiOptimizer, for Keras's callbacks. Absent otherwise."""
        return self.inner_optimizer.optimizers

    @property
    def loss_scale_factor(self) -> float | None:
        factors = (inner.loss_scale_factor for inner in self._inner())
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
        for inner in self._inner():
            inner.loss_scale_factor = factor

    def scale_loss(self, loss: Tensor) -> Tensor:
        if scaler := self._scaler():
            return scaler._scaled(loss)
        return self._inner()[-1].scale_loss(loss)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for inner in self._inner():
            inner.exclude_from_weight_decay(var_list, var_names)

    # Building.

    def _check_variables(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        for inner, share in zip(self._inner(), self._shares(variables), strict=True):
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
                scaler._check_masters(inner, share)

    def _create_state(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        state = self._state
        for name, share in zip(self._inner_names(), self._shares(variables), strict=True):
            inner = getattr(self, name)
            if not isinstance(inner, Optimizer):
                self._state.stock[name] = Stock(
                    inner, share, scaler._master_for if scaler else None
                )
            elif not inner.built:
                inner._build(share, scaler)
            state.parameters += (self._state.stock.get(name) or inner._state).parameters
        for i, parameter in enumerate(state.parameters):
            for name in self._copy_names:
                state.add_for(
                    parameter.variable,
                    name,
                    i,
                    self._copy_category,
                    parameter.wide_dtype,
                    sharding=parameter.sharding,
                )

    def _build(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        Optimizer._build(self, variables, scaler)
        for name, stock in self._state.stock.items():
            stock.track_in(self, name)
        self._publish_ema()

    def _publish_ema(self) -> None:
        if hasattr(self, "inner_optimizer"):
            _keras.forward_ema(self, self.inner_optimizer)

    def _copies(self) -> dict[int, tuple[Variable, ...]]:
        """Each variable's copies in the order of `_copy_names`, by the variable's id."""
        owned = [self._state.owned(name) for name in self._copy_names]
        keys = [id(parameter.variable) for parameter in self._state.parameters]
        return {key: tuple(copies[key] for copies in owned) for key in keys}

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        if self._copy_names:
            own = WrapperPlan(
                self._action, self._copies(), self._decide, self._needs_seed, self._repair
            )
            enclosure = enclosure.with_innermost(own)
        partitions = []
        for name in self._inner_names():
            if stock := self._state.stock.get(name):
                partitions.append(stock.partition(enclosure))
            else:
                partitions += getattr(self, name)._partitions(enclosure)
        return partitions

    def _start_afresh(self, parameters: Sequence[Parameter]) -> None:
        if self._copy_names and parameters:
            copies, counts = self._copies(), self._samples_in_copies()
            for parameter in parameters:
                for copy, count in zip(copies[id(parameter.variable)], counts, strict=True):
                    tensors.assign(copy, parameter.current() * count)

    def _multiples_of_weights(self) -> dict[str, int]:
        return {"master": 1, **dict(zip(self._copy_names, self._samples_in_copies(), strict=False))}

    def _take_over(self, old: Self) -> None:
        self._state.take_over(old._state)
        # A new variable was frozen, so every sample so far would have been its present value.
        known = self._state.origins_in(old._state)
        self._start_afresh([p for p in self._state.parameters if id(p.variable) not in known])

    def _finalize(self) -> None:
        for stock in self._state.stock.values():
            stock.finalize()

    # Saving.

    def _own_config(self) -> Config:
        inner = {name: _keras.serialized(getattr(self, name)) for name in self._inner_names()}
        return Optimizer._own_config(self) | inner


def _has_setting(optimizer: KerasOptimizer, name: str) -> bool:
    """Whether `name` is a constructor's argument of `optimizer`, or of one inside it."""
    if not isinstance(optimizer, Optimizer):
        is_own = name in vars(optimizer) and name not in ("name", "built", "inner_optimizer")
        return is_own and isinstance(getattr(optimizer, name), numbers.Real | np.generic | None)
    if declared := optimizer._arguments.get(name):
        return name != "name" and declared.default is not REQUIRED
    return isinstance(optimizer, Wrapper) and bool(optimizer._having_setting(name))


def _warn_if_apply_is_overridden(inner: Optimizer) -> None:
    if type(inner).apply is not Optimizer.apply and not inner._state.holders:
        warnings.warn(
            f"{type(inner).__name__} overrides `apply`, which a keras_opt wrapper never calls: the "
            "whole nesting is one step. Override `apply` of the outermost optimizer instead.",
            stacklevel=2,
        )


def _is_scaler(optimizer: KerasOptimizer) -> bool:
    return optimizer._is_scaler if isinstance(optimizer, Optimizer) else is_stock_scaler(optimizer)
