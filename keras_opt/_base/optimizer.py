"""The base of all our optimizers, and `apply`, through which every step comes."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import sparse, tensors
from keras_opt._backend.common import Rows
from keras_opt._base import saving, variable_lists
from keras_opt._base.averaging import Average
from keras_opt._base.configurable import Configurable
from keras_opt._base.state import State
from keras_opt._step import step
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.gradients import gather
from keras_opt._step.plan import Enclosure, Partition, Plan, ScalerPlan
from keras_opt._types import KerasOptimizer, Tensor, Variable


class Optimizer(Configurable):
    """A rule, or a wrapper around other optimizers."""

    _is_scaler: ClassVar[bool] = False

    def _take_arguments(self, values: dict[str, Any]) -> None:
        self._state = State(self)
        Configurable._take_arguments(self, values)

    # What subclasses supply.

    def _inner(self) -> Sequence[KerasOptimizer]:
        return ()

    def _check_variables(self, variables: list[Variable], scaler: "Optimizer | None") -> None:
        """Raises what building would, so that a refused build leaves no state behind."""

    def _create_state(self, variables: list[Variable], scaler: "Optimizer | None") -> None:
        """`scaler` is the nesting's loss scaler, which decides about master weights."""
        raise NotImplementedError

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        """Those of this optimizer, with the wrappers outside it given by `enclosure`."""
        raise NotImplementedError

    def _scaler_plan(self) -> ScalerPlan:
        raise NotImplementedError

    def _measures_norm(self) -> bool:
        return False

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        """Called when the average becomes the training weights, given by the variable's id."""

    def _take_over(self, old: Self) -> None:
        """Goes on from the state of `old`, an optimizer of the same kind."""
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
        return next((optimizer._state["gradient_norm"] for optimizer in measuring), None)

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
            return
        variables = variable_lists.as_trainable(variables, self._state.foreign)
        self._check_variables(variables, self._scaler())
        self._build(variables, self._scaler())
        self._plan().choose_paths()

    def _build(self, variables: list[Variable], scaler: "Optimizer | None") -> None:
        self._create_state(variables, scaler)
        _keras.mark_built(self, variables)
        self._plan()

    def _plan(self) -> Plan:
        """There is none, and so no step, for as long as loaded state does not fit."""
        if self._state.plan is None:
            if not self.built:
                raise ValueError(
                    f"The optimizer '{self.name}' is not built yet. "
                    "Call `optimizer.build(model.trainable_variables)` first."
                )
            for optimizer in self._ours():
                saving.load_pending(optimizer._state, optimizer._identity())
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
        )

    def _use_new_arguments(self) -> None:
        holders = list(self._state.holders)
        if self._state.plan is not None:
            plan = self._new_plan()
            if not holders:
                plan.choose_paths()
            self._state.plan = plan
        for holder in holders:
            holder._use_new_arguments()

    @property
    def variables(self) -> list[Variable]:
        """All state, that of inner optimizers included."""
        statuses = [error.status for error in self._errors()]
        found = _keras.tracked_variables(self)
        found += (
            v for inner in self._inner() for v in inner.variables if not _keras.is_observed(v)
        )
        return found + statuses

    # Stepping.

    @tensors.step_function
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes one step. A gradient of None means that its variable took no part."""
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
        is_plain, examined = tensors.is_plain_gradient, []
        for i, (gradient, shape) in enumerate(zip(grads, plan.shapes, strict=True)):
            if gradient is not None and not is_plain(gradient, shape):
                grads[i] = gather(gradient, plan.variables[i])
                examined.append(grads[i].ids if isinstance(grads[i], Rows) else grads[i])
        # A graph checks some of them only when it runs, and nothing may change before that.
        with tensors.after(examined):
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
        weights, state = self._plan().variables, self.variables
        variable_lists.check_values("optimizer_variables", optimizer_variables, state)
        variable_lists.check_values("trainable_variables", trainable_variables, weights)
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip([*weights, *state], values, strict=True))):
            self.apply(grads)
            return [tensors.read(v) for v in weights], [tensors.read(v) for v in state]

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Called when `fit` ends. Raises what a compiled step had to leave unreported."""
        for optimizer in self._ours():
            optimizer._finalize()
        sparse.warn_of_dropped_ids()
        for error in self._errors():
            error.raise_if_failed()

    # Loss scaling.

    @property
    def loss_scale(self) -> Tensor:
        """What the loss is multiplied by now."""
        if scaler := self._scaler():
            return tensors.copy(tensors.read(scaler._state["scale"]))
        for optimizer in self._nesting():
            if is_stock_scaler(optimizer):
                return keras.ops.convert_to_tensor(optimizer.scale_loss(1.0))
        return keras.ops.convert_to_tensor(float(self.loss_scale_factor or 1))

    @property
    def skipped_steps(self) -> Tensor:
        """How many calls `FP16Optimizer` has skipped because they overflowed."""
        if scaler := self._scaler():
            return tensors.copy(tensors.read(scaler._state["skipped_steps"]))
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
            if self.built or self._state.pending:
                self._plan()  # a loaded average must not pass for one with no sample yet
            return averages if self.built else []
        raise ValueError(
            f"The optimizer '{self.name}' keeps no average. Wrap it in ExponentialAverage, "
            "StochasticWeightAverage or ModelAverage, or use EnsembleRowwiseAdagrad."
        )

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the variables hold the outermost average.

        The training weights come back on the way out, also after an exception.
        """
        return _showing(self._required_averages())

    def assign_average(self) -> None:
        """Makes the outermost average the weights for good."""
        kept = {key: w for each in self._required_averages() for key, w in each.keep().items()}
        for optimizer in self._ours() if kept else ():
            optimizer._forget_old_weights(kept)

    # Saving.

    def _identity(self) -> saving.Identity:
        inner = (
            getattr(each, "_kind", None)
            or f"{type(each).__name__}({len(each.variables)} variables)"
            for each in (self._inner() if self.built else ())
        )
        return saving.Identity(self.name, self._kind, self.built, ", ".join(inner))

    def save_own_variables(self, store: saving.File) -> None:
        saving.save(self._state, self._identity(), store)

    def load_own_variables(self, store: saving.File) -> None:
        saving.load(self._state, self._identity(), store)
        # A stock optimizer outside has loaded all of `variables`, as they were when it was saved.
        for error in self._errors():
            error.reset()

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


@contextlib.contextmanager
def _showing(averages: Sequence[Average]) -> Iterator[None]:
    with contextlib.ExitStack() as on_exit:
        for average in averages:
            was_forbidden = average.error.forbids_steps
            was_hidden = average.show()
            on_exit.callback(average.error.forbid_steps, was_forbidden)
            if was_hidden:
                on_exit.callback(average.hide)
            average.error.forbid_steps(True)
        yield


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
