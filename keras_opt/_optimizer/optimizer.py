"""The base class of all our optimizers. Every step goes through its `apply`."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import checkpoints, sparse, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._keras import callers
from keras_opt._kernels.parameter import Parameter
from keras_opt._optimizer import summary, variable_lists
from keras_opt._optimizer.configurable import Configurable
from keras_opt._optimizer.summary import Treatment
from keras_opt._saving import format as saving
from keras_opt._saving import loading, state_tree
from keras_opt._state import slot_values
from keras_opt._state.averaging import Average, showing
from keras_opt._state.state import State
from keras_opt._step import step, tables
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.gradients import gather
from keras_opt._step.interrupts import uninterrupted
from keras_opt._step.plan import Enclosure, Partition, Plan, ScalerPlan
from keras_opt._types import KerasOptimizer, Tensor, Variable


class Optimizer(Configurable):
    """A rule, or a wrapper around other optimizers."""

    _is_scaler: ClassVar[bool] = False
    _keeps_slow_weights: ClassVar[bool] = False

    def _take_arguments(self, values: dict[str, Any]) -> None:
        self._state = State(self)
        Configurable._take_arguments(self, values)

    # What subclasses supply.

    def _inner(self) -> Sequence[KerasOptimizer]:
        return ()

    def _check_variables(self, variables: list[Variable], scaler: "Optimizer | None") -> None:
        """Raises the errors that building would raise, before any state is created."""

    def _create_state(self, variables: list[Variable], scaler: "Optimizer | None") -> None:
        """`scaler` is the nesting's loss scaler, which decides about master weights."""
        raise NotImplementedError

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        """This optimizer's partitions. `enclosure` describes the wrappers around it."""
        raise NotImplementedError

    def _scaler_plan(self) -> ScalerPlan:
        raise NotImplementedError

    def _schedule_count(self) -> Tensor:
        """The step at which its schedules are read."""
        raise NotImplementedError

    def _measures_norm(self) -> bool:
        return False

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        """Called when the average becomes the training weights. `kept` has them by variable id."""

    def _start_afresh(self, parameters: Sequence[Parameter]) -> None:
        """Resets its copies of these weights, as if the weights had never had other values."""

    def _multiples_of_weights(self) -> dict[str, int]:
        """Its copies of the weights, by role, each as a multiple of a weight that never changed."""
        return {"master": 1}

    def _note_new_shapes(self) -> None:
        """Called when a table and its state have grown."""
        for parameter in self._state.parameters:
            parameter.note_shape()

    def _slow_weights(self) -> dict[int, Tensor]:
        """Its slow weights, if it has any yet, by the id of their variable."""
        return {}

    def _note_places_in_file(self, places: Sequence[int | None]) -> None:
        """Called on loading with each variable's index in the file, or None if it is not there."""

    def _take_over(self, old: Self) -> None:
        """Copies the state of `old`, an optimizer of the same kind."""
        raise NotImplementedError

    def _finalize(self) -> None:
        """This optimizer's share of `finalize_variable_values`."""

    # The nesting.

    def _nesting(self) -> Iterator[KerasOptimizer]:
        """This optimizer and all inside it, outer ones first."""
        yield self
        for inner in self._inner():
            yield from inner._nesting() if isinstance(inner, Optimizer) else (inner,)

    def _ours(self) -> list["Optimizer"]:
        """The nesting without its stock optimizers."""
        return [optimizer for optimizer in self._nesting() if isinstance(optimizer, Optimizer)]

    def _scaler(self) -> "Optimizer | None":
        return next((optimizer for optimizer in self._ours() if optimizer._is_scaler), None)

    def _errors(self) -> list[DeferredError]:
        states = [optimizer._state for optimizer in self._ours()]
        of_averages = [state.average.error for state in states if state.average]
        return of_averages + [error for state in states for error in state.errors]

    def _norm(self) -> Variable | None:
        measuring = (optimizer for optimizer in self._ours() if optimizer._measures_norm())
        if self._state.always_measures:
            measuring = (each for each in self._ours() if "gradient_norm" in each._state)
        return next((optimizer._state["gradient_norm"] for optimizer in measuring), None)

    def _skip_counts(self) -> list[Variable]:
        """The skip counter of the loss scaler, or else those of the rules with `skip_nonfinite`."""
        scaler = self._scaler()
        states = [each._state for each in ([scaler] if scaler else self._ours())]
        return [state["skipped_steps"] for state in states if "skipped_steps" in state]

    def _averages(self) -> list[Average]:
        """The outermost average of each partition."""
        if self._state.average:
            return [self._state.average]
        inner = (optimizer for optimizer in self._inner() if isinstance(optimizer, Optimizer))
        return [average for optimizer in inner for average in optimizer._averages()]

    # Building.

    @tensors.step_function
    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            self._adopt_order(list(variables))
            return
        variables = variable_lists.as_trainable(variables, self._state.foreign)
        self._check_variables(variables, self._scaler())
        self._build(variables, self._scaler())
        self._plan().choose_paths()

    def _build(self, variables: list[Variable], scaler: "Optimizer | None") -> None:
        self._create_state(variables, scaler)
        _keras.mark_built(self, variables)
        tables.note_users(variables, [self])
        if model := callers.model():
            self._state.model = weakref.ref(model)
        with tensors.creating_state(None):
            if average := self._state.average:
                trained = [parameter.variable for parameter in self._state.parameters]
                checkpoints.track_parked(self, trained, average.parked_weights, average.load_parked)
            if self._state.is_for_variables:
                describe = functools.partial(saving.describe_owners, self._state)
                checkpoints.track_text(self, "owners", describe, self._expect_owners)

    def _expect_owners(self, owners: str) -> Callable[[], None]:
        """Records a checkpoint's fingerprints, and returns a function that checks them.

        Making a plan would check them too, but a step that is already traced makes no new plan.
        """
        unplanned = self._state.expect_owners(owners)

        def plan_again() -> None:
            for optimizer in unplanned:
                optimizer._plan()

        return plan_again

    def _adopt_order(self, variables: list[Variable]) -> None:
        """Records a new order of the variables, for `apply` calls that pass only gradients."""
        built = _keras.built_variables(self)
        is_reordered = sorted(map(id, built)) == sorted(map(id, variables))
        if is_reordered and list(map(id, built)) != list(map(id, variables)):
            _keras.mark_built(self, variables)
            self._publish_ema()
            self._use_new_arguments()

    def _publish_ema(self) -> None:
        """Exposes the `use_ema` averages to Keras's `SwapEMAWeights`, in the variables' order."""

    def _plan(self) -> Plan:
        """Returns the plan, making it if needed. Raises as long as loaded state does not fit."""
        if self._state.plan is None:
            if not self.built:
                raise ValueError(
                    f"The optimizer '{self.name}' is not built yet. "
                    "Call `optimizer.build(model.trainable_variables)` first."
                )
            loading.finish_pending(self._ours())
            self._state.plan = self._new_plan()
        return self._state.plan

    def _new_plan(self) -> Plan:
        scaler = self._scaler()
        return Plan(
            _keras.built_variables(self),
            self._partitions(Enclosure()),
            scaler._scaler_plan() if scaler else None,
            self._errors(),
            self._norm(),
            self._skip_counts(),
            self._state.always_measures,
        )

    def _use_new_arguments(self) -> None:
        holders = list(self._state.holders)
        if self.built:
            plan = self._new_plan()  # raises if the new arguments need different state
            if self._state.plan is not None:
                if not holders:
                    plan.choose_paths()
                self._state.plan = plan
        for holder in holders:
            holder._use_new_arguments()

    @property
    def variables(self) -> list[Variable]:
        """All of the optimizer's state variables, including those of inner optimizers."""
        variables = self._all_variables()
        purpose = None if tensors.is_compiling() else callers.purpose_of_variables()
        if purpose is callers.Purpose.TRAIN_ON_JAX and self.built and (model := callers.model()):
            # Check now: on JAX, an error inside the step would leave the donated weights deleted.
            variable_lists.check_trained_by(model, self._plan().variables)
        if purpose is None or purpose is callers.Purpose.TRAIN_ON_JAX:
            return variables
        averages = {o.name: o._state.average for o in self._ours() if o._state.average}
        restart = functools.partial(loading.restart_copies, self._ours())
        return state_tree.for_purpose(purpose, variables, averages, restart)

    def _all_variables(self) -> list[Variable]:
        statuses = [error.status for error in self._errors()]
        found = _keras.tracked_variables(self)
        found += (
            v for inner in self._inner() for v in inner.variables if not _keras.is_observed(v)
        )
        return found + statuses

    # Stepping.

    @tensors.step_function
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes one step. Pass None as the gradient of a variable that should not be updated."""
        grads = list(grads)
        variables = None if trainable_variables is None else list(trainable_variables)
        if variables is not None:
            variable_lists.check_count(grads, variables)
            if not variables:
                return
            if not self.built:
                self.build(variables)
        plan = self._plan()
        for error in plan.errors:
            if error.forbids_steps:
                raise error.error()
        grads = variable_lists.in_plan_order(plan, grads, variables)
        if grads and all(gradient is None for gradient in grads):
            warnings.warn(
                "No variable has a gradient, so this step trains nothing. Check that the loss "
                "depends on the variables, through operations that have gradients.",
                stacklevel=2,
            )
        is_traced = tensors.is_traced(tensors.read(self._state.calls))
        if is_traced and not tensors.RETRACES_BY_ITSELF:
            for optimizer in self._ours():
                optimizer._is_in_compiled_step = True
        is_plain = tensors.is_plain_gradient
        examined: list[Tensor] = []
        for i, (gradient, shape) in enumerate(zip(grads, plan.shapes, strict=True)):
            if gradient is not None and not is_plain(gradient, shape):
                grads[i] = gather(gradient, plan.variables[i])
                examined += grads[i][:2] if isinstance(grads[i], Rows) else [grads[i]]
        # A graph checks some gradients only when it runs, and no state may change before that.
        with tensors.after(examined), contextlib.nullcontext() if is_traced else uninterrupted():
            step.run(plan, grads, self.loss_scale_factor or 1.0)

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
        weights, state = self._weights_of_caller(), self._all_variables()
        variable_lists.check_values("optimizer_variables", optimizer_variables, state)
        variable_lists.check_values("trainable_variables", trainable_variables, weights)
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip([*weights, *state], values, strict=True))):
            self.apply(grads, None if weights is self._plan().variables else weights)
            return [tensors.read(v) for v in weights], [tensors.read(v) for v in state]

    def _weights_of_caller(self) -> Sequence[Variable]:
        """The variables whose values were passed to `stateless_apply`.

        JAX's `fit` passes the values of its model's trainable variables, even if the optimizer was
        built for another list.
        """
        built = self._plan().variables
        model = None if tensors.is_compiling() else callers.model("train_step")
        if model is None:
            return built
        if outermost_of_ours(model.optimizer) == [self] and len(model.trainable_variables) == len(
            built
        ):
            return model.trainable_variables
        variable_lists.check_trained_by(model, built)
        return built

    def stateless_scale_loss(self, optimizer_variables: Sequence[Tensor], loss: Tensor) -> Tensor:
        """`scale_loss` as a pure function, for a step under `jax.jit`."""
        state = self._all_variables()
        variable_lists.check_values("optimizer_variables", optimizer_variables, state)
        with keras.StatelessScope(list(zip(state, optimizer_variables, strict=True))):
            return self.scale_loss(loss)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Called when `fit` ends. Raises any error that a compiled step could only record."""
        for optimizer in self._ours():
            optimizer._finalize()
        sparse.warn_of_dropped_ids()
        for error in self._errors():
            error.raise_if_failed()

    # Loss scaling.

    @property
    def loss_scale(self) -> Tensor:
        """The current factor by which the loss is multiplied."""
        if scaler := self._scaler():
            return scaler._current_scale()
        for optimizer in self._nesting():
            if is_stock_scaler(optimizer):
                return keras.ops.convert_to_tensor(optimizer.scale_loss(1.0))
        return keras.ops.convert_to_tensor(float(self.loss_scale_factor or 1))

    @property
    def skipped_steps(self) -> Tensor:
        """How many calls `FP16Optimizer` or `skip_nonfinite` has skipped."""
        if counts := self._skip_counts():
            return tensors.copy(tensors.read(counts[0]))
        return keras.ops.convert_to_tensor(0)

    @property
    def gradient_norm(self) -> Tensor | None:
        """The global norm of the last update's gradients, after unscaling and before clipping.

        Measuring it costs a pass over the gradients, so it is None unless the optimizer, or one
        inside it, clips by norm, is an `FP16Optimizer` or has `skip_nonfinite`, or the `Monitor`
        callback is in use.
        """
        norm = self._norm()
        return None if norm is None else tensors.copy(tensors.read(norm))

    def summary(self, print_fn: Callable[[str], object] | None = None) -> None:
        """Prints a table of the variables, grouped by rule, rate, weight decay and state.

        The optimizer must be built.
        """
        (print_fn or print)(summary.text(self._plan(), self._ours()))

    def _treatment_of(self, parameter: Parameter) -> Treatment:
        """How a rule treats one of its own parameters, for `summary`."""
        raise NotImplementedError

    # One variable's state.

    def state_of(self, variable: Variable) -> dict[str, Any]:
        """Returns a copy of the rule's state for `variable`, as a dict by slot name.

        "steps" is the variable's count of updates. The slots are float32 NumPy arrays however they
        are stored, except that per-row step counters are integers.
        """
        return slot_values.read(*self._rule_of(variable))

    def set_state_of(self, variable: Variable, state: Mapping[str, Any]) -> None:
        """Sets the entries in `state`, named as in `state_of`. Other entries are not changed."""
        slot_values.write(*self._rule_of(variable), state)

    def _rule_of(self, variable: Variable) -> tuple[State, Parameter]:
        plan = self._plan()
        if id(variable) in plan.positions:
            variable = plan.variables[plan.positions[id(variable)]]
        states = (each._state for each in self._ours() if not each._inner())
        for state in states:
            for parameter in (each for each in state.parameters if each.variable is variable):
                return state, parameter
        name = getattr(variable, "path", None) or type(variable).__name__
        raise ValueError(
            f"No keras_opt rule in '{self.name}' trains '{name}'. Pass a variable that it was "
            "built with. A stock optimizer has its state in its own `variables`."
        )

    # Averages.

    def _required_averages(self) -> list[Average]:
        if averages := self._averages():
            if self.built or self._state.pending:
                self._plan()  # applies loaded state, or a loaded average would look empty
            return averages if self.built else []
        raise ValueError(
            f"The optimizer '{self.name}' keeps no average. Wrap it in ExponentialAverage, "
            "StochasticWeightAverage or ModelAverage, or use a rule with an average of its own, "
            "such as ScheduleFreeAdamW. For the average of `use_ema`, use Keras's SwapEMAWeights."
        )

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context manager inside which the variables hold the averaged weights.

        If there are several averages, it uses the outermost. The training weights are restored on
        exit, even after an exception.
        """
        return showing(self._required_averages(), self._state.model())

    def assign_average(self) -> None:
        """Permanently replaces the weights with the average, the outermost if there are several."""
        averages = self._required_averages()
        with uninterrupted():
            kept = {key: w for average in averages for key, w in average.keep().items()}
            for optimizer in self._ours() if kept else ():
                optimizer._forget_old_weights(kept)

    # Saving.

    def _identity(self) -> saving.Identity:
        inner = (
            getattr(each, "_kind", None)
            or f"{type(each).__name__}({len(each.variables)} variables)"
            for each in (self._inner() if self.built else ())
        )
        return saving.Identity(self._kind, self.built, ", ".join(inner))

    def save_own_variables(self, store: saving.File) -> None:
        saving.write(self._state, self._identity(), store)

    def load_own_variables(self, store: saving.File) -> None:
        loading.receive(self, list(self._nesting()), store)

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
        pairs = zip(self.variables, weights, strict=True)
        converted = [(v, keras.ops.convert_to_tensor(weight, v.dtype)) for v, weight in pairs]
        with uninterrupted():
            for variable, weight in converted:
                tensors.assign(variable, weight)
            if scaler := self._scaler():
                scaler._start_afresh(())


def is_stock_scaler(optimizer: KerasOptimizer) -> bool:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaler and not isinstance(optimizer, Optimizer)


def outermost_of_ours(optimizer: KerasOptimizer) -> list[Optimizer]:
    """The outermost optimizers of ours in `optimizer`, looking through Keras's own wrappers."""
    if isinstance(optimizer, Optimizer):
        return [optimizer]
    if hasattr(optimizer, "inner_optimizer"):
        return outermost_of_ours(optimizer.inner_optimizer)
    parts = getattr(optimizer, "optimizers", ())
    return [ours for part in parts for ours in outermost_of_ours(part)]


def all_of_ours(optimizer: KerasOptimizer) -> list[Optimizer]:
    return [ours for outermost in outermost_of_ours(optimizer) for ours in outermost._ours()]
