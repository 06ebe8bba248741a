"""The bases of the levels that hold other optimizers, ours or stock."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._core.optimizer import KerasOptimizer, Level
from keras_opt._core.passes import Action, Controls, Member, Stage
from keras_opt._core.plan import Chain
from keras_opt._core.scalars import Flag
from keras_opt._keras import Tensor, Variable

StockScaler: Any = keras.optimizers.LossScaleOptimizer


@dataclasses.dataclass
class HolderState:
    stock_chains: dict[int, Chain] = dataclasses.field(
        default_factory=dict
    )  # by the optimizer's id
    members: list[Member] = dataclasses.field(default_factory=list)
    copies: dict[int, tuple[Variable, ...]] = dataclasses.field(default_factory=dict)  # likewise


class Holder(Level):
    """Shares its variables out among the optimizers inside it."""

    def __init__(self, inner: dict[str, Any], name: str | None, refused: dict[str, Any]) -> None:
        _checks.no_others(
            self,
            refused,
            "The learning rate, clipping, decay and accumulation are arguments of the optimizer "
            "inside it.",
        )
        for key, optimizer in inner.items():
            if not isinstance(optimizer, KerasOptimizer):
                raise ValueError(
                    f"`{key}` must be a Keras optimizer, such as keras_opt.FusedAdam(). "
                    f"Received: {key}={optimizer!r}."
                )
        Level.__init__(self, name=name)
        self._held = HolderState()
        for key, optimizer in inner.items():
            setattr(self, key, optimizer)
        self._is_complete = True
        self._check_scalers()

    def _shares(self, variables: list[Variable]) -> list[list[Variable]]:
        """The variables of each inner optimizer."""
        return [variables]

    def _check_scalers(self) -> None:
        scalers = [
            optimizer
            for optimizer in self._nesting()
            if getattr(optimizer, "_is_scaler", isinstance(optimizer, StockScaler))
        ]
        if len(scalers) > 1:
            raise ValueError(
                "A nesting can have only one loss scaler, or the loss would be scaled twice. "
                f"Received: {' and '.join(type(scaler).__name__ for scaler in scalers)}. Keep one."
            )
        if scalers and (factor := self.loss_scale_factor):
            raise ValueError(
                f"With a loss scaler in the nesting, loss_scale_factor={factor} would scale the "
                "loss twice. Leave `loss_scale_factor` out."
            )
        if scalers and not isinstance(self, StockScaler):
            cls: type = type(self)
            self.__class__ = _passing_for_a_scaler(cls)

    # What is forwarded.

    @property
    def loss_scale_factor(self) -> float | None:
        factors = (inner.loss_scale_factor for inner in self._inner())
        return next((factor for factor in factors if factor), None)

    @loss_scale_factor.setter
    def loss_scale_factor(self, factor: float | None) -> None:
        if "_is_complete" in vars(self):  # Keras's constructor sets it before there is an inner one
            # LossScaleOptimizer and MultiOptimizer set it on what they wrap, and do the scaling.
            if isinstance(self, StockScaler):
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

    @property
    def iterations(self) -> Tensor:
        return self._inner()[-1].iterations

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for inner in self._inner():
            inner.exclude_from_weight_decay(var_list, var_names)

    # Building.

    def _check_variables(self, variables: list[Variable], scaler: Any) -> None:
        for inner, share in zip(self._inner(), self._shares(variables), strict=True):
            is_new = not self.built and inner.built
            if is_new and set(map(id, _keras.built_variables(inner))) != set(map(id, share)):
                raise ValueError(
                    f"The inner optimizer '{inner.name}' was built for other variables than "
                    f"'{self.name}' is given. Use a new one, or `keras_opt.carry_state`."
                )
            if isinstance(inner, Level):
                inner._check_variables(share, scaler)
            if scaler and not isinstance(inner, Holder):
                scaler._check_masters(inner, share)

    def _build(self, variables: list[Variable], scaler: Any) -> None:
        for inner, share in zip(self._inner(), self._shares(variables), strict=True):
            if not isinstance(inner, Level):
                self._held.stock_chains[id(inner)] = _stock_chain(inner, share, scaler)
            elif not inner.built:
                inner._build_level(share, scaler)

    def _chains(self) -> list[Chain]:
        return [
            chain
            for inner in self._inner()
            for chain in (
                inner._chains()
                if isinstance(inner, Level)
                else [self._held.stock_chains[id(inner)]]
            )
        ]

    def _finalize(self) -> None:
        for chain in self._held.stock_chains.values():
            _finalize_stock(chain)

    def load_own_variables(self, store: Any) -> None:
        Level.load_own_variables(self, store)
        if self._parts.store.pending and not all(
            isinstance(i, Level) or i.built for i in self._inner()
        ):
            warnings.warn(
                f"The stock optimizer inside '{self.name}' is not built, so it cannot take its "
                "saved state. Call `model.optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )


def _stock_chain(stock: _keras.Optimizer, variables: list[Variable], scaler: Any) -> Chain:
    trained = [v for v in variables if not v.overwrite_with_gradient]
    members = [
        Member(i, v, scaler._master_for(v, stock) if scaler else None)
        for i, v in enumerate(trained)
    ]
    if not stock.built:
        stand_ins = {id(member.variable): member.weights[-1] for member in members}
        with tensors.creating_state(None), keras.name_scope(stock.name):
            stock.build([stand_ins.get(id(v), v) for v in variables])
        stock.built = True
    return Chain(None, stock, members, [v for v in variables if v.overwrite_with_gradient])


def _finalize_stock(chain: Chain) -> None:
    stock: Any = chain.stock
    masters = [m for m in chain.members if m.master is not None]
    # With `use_ema` it overwrites what it trains, and a master must pass that on.
    before = [tensors.copy(tensors.read(m.master)) for m in masters if _uses_ema(stock)]
    stock.finalize_variable_values(_keras.built_variables(stock))
    for member, old in zip(masters, before, strict=False):
        new = tensors.read(member.master)
        weights = ops.where(new == old, tensors.read(member.variable), ops.cast(new, member.dtype))
        tensors.assign(member.variable, weights)


def _uses_ema(stock: _keras.Optimizer) -> bool:
    return any(part.use_ema for part in getattr(stock, "optimizers", [stock]))


@functools.cache
def _passing_for_a_scaler(cls: type) -> type:
    """`compile` adds Keras's scaler around anything that is not an instance of it."""
    namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    twin = type(cls.__name__, (cls, StockScaler), namespace)
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    if package:  # it is saved under the original's name, which must still load the original
        for each in (twin, cls):
            keras.saving.register_keras_serializable(package, name)(each)
    return twin


class Wrapper(Holder):
    """A level around one optimizer."""

    def __init__(self, inner_optimizer: Any, name: str | None, refused: dict[str, Any]) -> None:
        Holder.__init__(self, {"inner_optimizer": inner_optimizer}, name, refused)

    def _inner(self) -> Sequence[_keras.Optimizer]:
        return (self.inner_optimizer,)

    def _build_level(self, variables: list[Variable], scaler: Any) -> None:
        Holder._build_level(self, variables, scaler)
        _keras.forward_ema(self, self.inner_optimizer)

    def _wrapper_config(self) -> dict[str, Any]:
        raise NotImplementedError

    def _own_config(self) -> dict[str, Any]:
        inner = _keras.serialized(self.inner_optimizer)
        return {"inner_optimizer": inner, **self._wrapper_config()}

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self.inner_optimizer.learning_rate = learning_rate

    @property
    def optimizers(self) -> Any:
        """Those of a MultiOptimizer inside, for Keras's callbacks; else absent."""
        return self.inner_optimizer.optimizers


class StageWrapper(Wrapper):
    """A clock, and an action on copies of the weights. Its call counter counts updates."""

    _action: ClassVar[Action] = Action.BLEND
    _copy_names: ClassVar[tuple[str, ...]]

    def _seed_is_due(self) -> Flag:
        return False

    def _tick(self, updates: Flag, dtype: str) -> Controls:
        raise NotImplementedError

    def _build(self, variables: list[Variable], scaler: Any) -> None:
        Wrapper._build(self, variables, scaler)
        held, store = self._held, self._parts.store
        held.members = [member for chain in Wrapper._chains(self) for member in chain.members]
        for i, member in enumerate(held.members):
            held.copies[id(member.variable)] = tuple(
                store.add_like(member.variable, f"{name}_{i}", member.wide)
                for name in self._copy_names
            )

    def _copies_of(self, member: Member) -> tuple[Variable, ...]:
        return self._held.copies[id(member.variable)]

    def _chains(self) -> list[Chain]:
        chains = []
        for chain in Wrapper._chains(self):
            stage = Stage(self._action, self, [self._copies_of(m) for m in chain.members])
            chains.append(dataclasses.replace(chain, stages=(*chain.stages, stage)))
        return chains
