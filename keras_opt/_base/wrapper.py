"""The base of the optimizers that hold other optimizers, ours or stock."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._base import saving
from keras_opt._base.arguments import Place, argument, is_optimizer
from keras_opt._base.optimizer import Optimizer, is_stock_scaler
from keras_opt._base.stock import Stock
from keras_opt._kernels.actions import Action, Blend
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Enclosure, Partition, WrapperPlan
from keras_opt._types import Config, Flag, KerasOptimizer, Tensor, Variable


class Wrapper(Optimizer):
    """A subclass declares the optimizers that it holds, and its other arguments.

    One that keeps copies of the weights also names them, and gives `_decide`. Its `_state.calls`
    counts updates.
    """

    _advice_on_unknown_arguments = (
        "The learning rate, clipping, decay and accumulation are arguments of the optimizer "
        "inside it."
    )
    _copy_names: ClassVar[tuple[str, ...]] = ()
    _copy_category: ClassVar[str] = "averages"  # in the memory report
    _action: ClassVar[type[Action]] = Blend

    name: str = argument(None, _checks.anything, place=Place.LAST)

    def _take_arguments(self, values: dict[str, Any]) -> None:
        Optimizer._take_arguments(self, values)
        self._check_single_scaler()
        for inner in self._inner():
            if isinstance(inner, Optimizer):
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
        """Counts the call if it is an update, and returns what to do to the copies in it."""
        raise NotImplementedError

    def _needs_seed(self, counters: Counters) -> Flag:
        """Whether the copies must take the weights from before the next update."""
        return False

    def _samples_in_copies(self) -> Sequence[int]:
        """For a variable that has stood still all along, each copy as a multiple of its value."""
        return (1,)

    # The optimizers inside.

    def _inner_names(self) -> list[str]:
        return [name for name, each in self._arguments.items() if each.check is is_optimizer]

    def _inner(self) -> Sequence[KerasOptimizer]:
        return [getattr(self, name) for name in self._inner_names()]

    @property
    def learning_rate(self) -> Any:
        return self._inner()[-1].learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self._inner()[-1].learning_rate = learning_rate

    @property
    def iterations(self) -> Tensor:
        return self._inner()[-1].iterations

    @property
    def optimizers(self) -> Sequence[KerasOptimizer]:
        """Those of a MultiOptimizer inside, for Keras's callbacks; else absent."""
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
                f"'{self.name}' has a loss scaler, and a nesting can have only one. Do not set "
                "its `loss_scale_factor`, or put it in a LossScaleOptimizer or MultiOptimizer: "
                "put the scaler outside."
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
                    f"The inner optimizer '{inner.name}' was built for other variables than "
                    f"'{self.name}' is given. Use a new one, or `keras_opt.carry_state`."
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
                    parameter.variable, name, i, self._copy_category, parameter.wide_dtype
                )

    def _build(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        Optimizer._build(self, variables, scaler)
        if hasattr(self, "inner_optimizer"):
            _keras.forward_ema(self, self.inner_optimizer)

    def _copies(self) -> dict[int, tuple[Variable, ...]]:
        """By the id of the variable, in the order of `_copy_names`."""
        owned = [self._state.owned(name) for name in self._copy_names]
        keys = [id(parameter.variable) for parameter in self._state.parameters]
        return {key: tuple(copies[key] for copies in owned) for key in keys}

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        if self._copy_names:
            own = WrapperPlan(self._action, self._copies(), self._decide, self._needs_seed)
            enclosure = enclosure.with_innermost(own)
        partitions = []
        for name in self._inner_names():
            if stock := self._state.stock.get(name):
                partitions.append(stock.partition(enclosure))
            else:
                partitions += getattr(self, name)._partitions(enclosure)
        return partitions

    def _take_over(self, old: Self) -> None:
        self._state.take_over(old._state)
        known, copies = old._copies(), self._copies()
        for parameter in self._state.parameters if self._copy_names else ():
            if id(parameter.variable) not in known:
                # It was frozen, so every sample so far would have been its present value.
                own = copies[id(parameter.variable)]
                for copy, count in zip(own, self._samples_in_copies(), strict=True):
                    tensors.assign(copy, parameter.current() * count)

    def _finalize(self) -> None:
        for stock in self._state.stock.values():
            stock.finalize()

    # Saving.

    def _own_config(self) -> Config:
        inner = {name: _keras.serialized(getattr(self, name)) for name in self._inner_names()}
        return Optimizer._own_config(self) | inner

    def load_own_variables(self, store: saving.File) -> None:
        Optimizer.load_own_variables(self, store)
        can_wait = all(isinstance(inner, Optimizer) or inner.built for inner in self._inner())
        if self._state.pending and not can_wait:
            warnings.warn(
                f"The stock optimizer inside '{self.name}' is not built, so it cannot take its "
                "saved state. Call `model.optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )


def _is_scaler(optimizer: KerasOptimizer) -> bool:
    return optimizer._is_scaler if isinstance(optimizer, Optimizer) else is_stock_scaler(optimizer)
