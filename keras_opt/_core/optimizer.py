"""The base class: the one door through which every step comes, and saving."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import sparse, tensors
from keras_opt._backend.common import Rows
from keras_opt._core import step
from keras_opt._core.averaging import Average
from keras_opt._core.formats import FLOATS
from keras_opt._core.gradients import gather
from keras_opt._core.latch import Latch
from keras_opt._core.plan import Chain, Plan
from keras_opt._core.state import FORMAT_VERSION, Store, check_version
from keras_opt._keras import Tensor, Variable

# Keras's methods are called by name: a level may also have LossScaleOptimizer among its bases,
# only so that `compile` sees that the loss is scaled already.
KerasOptimizer: Any = keras.optimizers.Optimizer


@dataclasses.dataclass
class Parts:
    """What a level holds, out of reach of Keras's and TensorFlow's attribute tracking."""

    store: Store
    plan: Plan | None = None
    average: Average | None = None
    scaler_latch: Latch | None = None
    norm: Variable | None = None
    # The framework's own variables that were given in place of Keras's, by id.
    foreign: dict[int, tuple[Any, Variable]] = dataclasses.field(default_factory=dict)


class Level(KerasOptimizer):
    """An optimizer of ours: a rule, or a wrapper around other optimizers."""

    _kind: ClassVar[str]  # names the class in saved files; a user's subclass inherits it
    _is_scaler: ClassVar[bool] = False

    def __init__(self, **keras_arguments: Any) -> None:
        # A callable makes Keras create no variable for the rate.
        KerasOptimizer.__init__(self, learning_rate=_no_rate, **keras_arguments)
        self._parts = Parts(Store(self))

    # What subclasses supply.

    def _inner(self) -> Sequence[_keras.Optimizer]:
        return ()

    def _check_variables(self, variables: list[Variable], scaler: Any) -> None:
        """Raises what building would, so that a refused build leaves no state behind."""

    def _build(self, variables: list[Variable], scaler: "Level | None") -> None:
        raise NotImplementedError

    def _chains(self) -> list[Chain]:
        raise NotImplementedError

    def _own_config(self) -> dict[str, Any]:
        raise NotImplementedError

    def _measures(self) -> bool:
        return False

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        """Called when the average becomes the training weights, given by the variable's id."""

    # The nesting.

    def _nesting(self) -> Iterator[_keras.Optimizer]:
        """This level and all optimizers inside it, outer ones first."""
        yield self
        for inner in self._inner():
            yield from inner._nesting() if isinstance(inner, Level) else (inner,)

    def _levels(self) -> list["Level"]:
        return [level for level in self._nesting() if isinstance(level, Level)]

    def _scaler(self) -> Any:
        return next((level for level in self._levels() if level._is_scaler), None)

    def _latches(self) -> list[Latch]:
        parts = [level._parts for level in self._levels()]
        latches = [part.average.latch for part in parts if part.average]
        return latches + [part.scaler_latch for part in parts if part.scaler_latch is not None]

    def _norm(self) -> Variable | None:
        return next((level._parts.norm for level in self._levels() if level._measures()), None)

    def _averages(self) -> list[Average]:
        """The outermost average of each chain."""
        if self._parts.average:
            return [self._parts.average]
        return [a for inner in self._inner() if isinstance(inner, Level) for a in inner._averages()]

    # Building.

    @tensors.step_function
    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = [self._as_keras_variable(variable) for variable in variables]
        _check_trainable(variables)
        self._check_variables(variables, self._scaler())
        self._build_level(variables, self._scaler())
        for route in self._plan().routes:
            route.site.route()  # now, so that no step has to build or check a kernel

    def _as_keras_variable(self, variable: Any) -> Variable:
        if isinstance(variable, keras.Variable):
            return variable
        if id(variable) not in self._parts.foreign:
            with tensors.creating_state(None):
                wrapped = tensors.as_variable(variable)
            if wrapped is None:
                raise ValueError(
                    "Expected Keras variables, such as `model.trainable_variables`. "
                    f"Received: an object of type {type(variable).__name__}."
                )
            self._parts.foreign[id(variable)] = (variable, wrapped)
        return self._parts.foreign[id(variable)][1]

    def _build_level(self, variables: list[Variable], scaler: "Level | None") -> None:
        self._build(variables, scaler)
        _keras.mark_built(self, variables)
        self._plan()

    def _new_plan(self) -> Plan:
        for level in self._levels():
            if level._parts.store.pending:
                level._accept_parked(level._parts.store.load_pending())
        own_scaler = self._scaler()
        return Plan(
            _keras.built_variables(self),
            self._chains(),
            own_scaler,
            own_scaler._parts.scaler_latch if own_scaler else None,
            self._latches(),
            self._norm(),
            [v for v in _keras.tracked_variables(own_scaler) if v.ndim == 0] if own_scaler else [],
        )

    def _plan(self) -> Plan:
        """There is none, and so no step, for as long as loaded state does not fit."""
        if self._parts.plan is None:
            if not self.built:
                raise ValueError(
                    f"The optimizer '{self.name}' is not built yet. "
                    "Call `optimizer.build(model.trainable_variables)` first."
                )
            self._parts.plan = self._new_plan()
        return self._parts.plan

    @property
    def variables(self) -> list[Variable]:
        """All state, that of inner optimizers included."""
        found = _keras.tracked_variables(self)
        found += (v for inner in self._inner() for v in inner.variables if not isinstance(v, Latch))
        return found + self._latches()

    # Stepping.

    @tensors.step_function
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes one step. A gradient of None means that its variable took no part."""
        grads = list(grads)
        variables = None if trainable_variables is None else list(trainable_variables)
        if variables is not None:
            _check_count(len(grads), len(variables))
            if not variables:
                return
            if not self.built:
                self.build(variables)
        plan = self._plan()
        for latch in plan.latches:
            if latch.is_armed:
                raise latch.error(latch.message)
        if variables is None:
            _check_count(len(grads), len(plan.variables))
        else:
            grads = _in_plan_order(plan, grads, variables)
        is_plain, examined = tensors.is_plain_gradient, []
        for i, (gradient, shape) in enumerate(zip(grads, plan.shapes, strict=True)):
            if gradient is not None and not is_plain(gradient, shape):
                grads[i] = gather(gradient, plan.variables[i])
                examined.append(grads[i].ids if isinstance(grads[i], Rows) else grads[i])
        # A graph checks some of them only when it runs, and nothing may change before that.
        with tensors.after(examined):
            step.run(plan, grads, self.loss_scale_factor)

    @tensors.step_function
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> Tensor:
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self.iterations

    @tensors.step_function
    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Any],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """One step as a pure function. Returns the new weights and the new state."""
        weights, state = self._plan().variables, self.variables
        for name, given, own in (
            ("optimizer_variables", optimizer_variables, state),
            ("trainable_variables", trainable_variables, weights),
        ):
            if len(given) != len(own):
                raise ValueError(
                    f"`{name}` must hold one value for each of the {len(own)} variables that the "
                    f"optimizer was built with. Received: {len(given)} values."
                )
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip([*weights, *state], values, strict=True))):
            self.apply(grads)
            return [tensors.read(v) for v in weights], [tensors.read(v) for v in state]

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Called when `fit` ends. Raises what a compiled step had to leave unreported."""
        for level in self._levels():
            level._finalize()
        sparse.warn_of_dropped_ids()
        for latch in self._latches():
            latch.check()

    def _finalize(self) -> None:
        """This level's share of `finalize_variable_values`."""

    # Loss scaling.

    @property
    def loss_scale(self) -> Tensor:
        """What the loss is multiplied by now."""
        if scaler := self._scaler():
            return tensors.copy(tensors.read(scaler._parts.store.variables["scale"]))
        for level in self._nesting():
            if isinstance(level, keras.optimizers.LossScaleOptimizer) and not isinstance(
                level, Level
            ):
                return keras.ops.convert_to_tensor(level.scale_loss(1.0))
        return keras.ops.convert_to_tensor(float(self.loss_scale_factor or 1))

    @property
    def skipped_steps(self) -> Tensor:
        """How many calls `FP16Optimizer` has skipped because they overflowed."""
        if scaler := self._scaler():
            return tensors.copy(tensors.read(scaler._parts.store.variables["skipped_steps"]))
        return keras.ops.convert_to_tensor(0)

    @property
    def gradient_norm(self) -> Tensor | None:
        """The last update's global norm, unscaled and before clipping.

        None unless the nesting clips by norm or scales the loss, since it takes a pass to measure.
        """
        norm = self._norm()
        return None if norm is None else tensors.copy(tensors.read(norm))

    # Averages.

    def _required_averages(self) -> list[Average]:
        if averages := self._averages():
            if self.built or self._parts.store.pending:
                self._plan()  # a loaded average must not pass for one with no sample yet
            return averages if self.built else []
        raise ValueError(
            f"The optimizer '{self.name}' keeps no average. Wrap it in ExponentialAverage, "
            "StochasticWeightAverage or ModelAverage, or use EnsembleRowwiseAdagrad."
        )

    @contextlib.contextmanager
    def _showing(self, averages: Sequence[Average]) -> Iterator[None]:
        with contextlib.ExitStack() as on_exit:
            for average in averages:
                was_armed = average.latch.is_armed
                is_ours = average.show()
                on_exit.callback(average.latch.arm, was_armed)
                if is_ours:
                    on_exit.callback(average.hide)
                average.latch.arm(True)
            yield

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the variables hold the outermost average.

        The training weights come back on the way out, also after an exception.
        """
        return self._showing(self._required_averages())

    def assign_average(self) -> None:
        """Makes the outermost average the weights for good."""
        kept = {id(m.variable): w for a in self._required_averages() for m, w in a.keep()}
        for level in self._levels() if kept else ():
            level._forget_old_weights(kept)

    # Saving.

    def get_config(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "name": self.name, **self._own_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Level":
        config = dict(config)
        check_version(config.pop("format_version", FORMAT_VERSION), "config")
        for name, value in config.items():
            if isinstance(value, dict) and "class_name" in value:
                config[name] = keras.saving.deserialize_keras_object(value, custom_objects)
        return cls._from_arguments(config)

    @classmethod
    def _from_arguments(cls, config: dict[str, Any]) -> "Level":
        return cls(**config)

    def save_own_variables(self, store: Any) -> None:
        average = self._parts.average
        self._parts.store.save(store, average.parked_entries() if average else {})

    def load_own_variables(self, store: Any) -> None:
        self._accept_parked(self._parts.store.load(store))
        # A stock optimizer outside has loaded all of `variables`, as they were when it was saved.
        for latch in self._latches():
            latch.reset()

    def _accept_parked(self, entries: dict[str, np.ndarray]) -> None:
        if self._parts.average:
            with tensors.creating_state(None):
                self._parts.average.load_parked(entries)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets `variables`, in their order."""
        self._plan()
        shapes = [tuple(variable.shape) for variable in self.variables]
        given = [tuple(np.shape(weight)) for weight in weights]
        if given != shapes:
            raise ValueError(
                "`weights` must hold one value for each of `optimizer.variables`, with shapes "
                f"{shapes}. Received: shapes {given}."
            )
        for variable, weight in zip(self.variables, weights, strict=True):
            tensors.assign(variable, keras.ops.convert_to_tensor(weight, variable.dtype))


def parts_of(optimizer: Any) -> list[Level]:
    """The outermost optimizers of ours in `optimizer`, looking through Keras's own wrappers."""
    if isinstance(optimizer, Level):
        return [optimizer]
    if hasattr(optimizer, "inner_optimizer"):
        return parts_of(optimizer.inner_optimizer)
    return [part for inner in getattr(optimizer, "optimizers", ()) for part in parts_of(inner)]


def _no_rate() -> float:
    raise AttributeError("This optimizer has no learning rate of its own.")


def _check_count(gradients: int, variables: int) -> None:
    if gradients != variables:
        raise ValueError(
            f"Received {gradients} gradients for {variables} variables. "
            "Pass one for each, with None for a variable that took no part."
        )


def _listed_twice(variable: Variable) -> ValueError:
    return ValueError(f"The variable '{variable.path}' is listed twice. Add its gradients up.")


def _check_trainable(variables: list[Variable]) -> None:
    seen: set[int] = set()
    for variable in variables:
        if variable.dtype not in FLOATS:
            raise ValueError(
                f"The variable '{variable.path}' is {variable.dtype}, but only {', '.join(FLOATS)} "
                "can be trained. Make it with `trainable=False`."
            )
        if id(variable) in seen:
            raise _listed_twice(variable)
        seen.add(id(variable))


def _in_plan_order(plan: Plan, grads: list[Any], variables: list[Any]) -> list[Any]:
    positions = [plan.positions.get(id(variable), -1) for variable in variables]
    if positions == plan.all_positions:
        return grads
    ordered: dict[int, Any] = {}
    for position, gradient, variable in zip(positions, grads, variables, strict=True):
        if position < 0:
            name = getattr(variable, "path", None) or type(variable).__name__
            raise ValueError(
                f"Unknown variable: '{name}'. An optimizer updates only the variables that it was "
                "built with. Make a new one, and keep the state with `keras_opt.carry_state`."
            )
        if position in ordered:
            raise _listed_twice(plan.variables[position])
        ordered[position] = gradient
    return [ordered.get(position) for position in plan.all_positions]
