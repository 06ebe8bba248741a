"""The base class of all our optimizers: the methods of a Keras optimizer, over a `Nesting`."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import sparse, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._keras import callers
from keras_opt._kernels.parameter import Parameter
from keras_opt._optimizer import release, skips, summary, variable_lists
from keras_opt._optimizer.configurable import Configurable
from keras_opt._optimizer.nesting import Nesting, inside, is_stock_scaler, releases
from keras_opt._saving import adapters, checkpoints, loading
from keras_opt._saving.restore import Lacking, restore
from keras_opt._saving.snapshot import Snapshot
from keras_opt._state import slot_values
from keras_opt._state.averaging import Average, swapped_in
from keras_opt._state.state import Entry, State
from keras_opt._state.watch import own_writes
from keras_opt._step import step, tables
from keras_opt._step.gradients import SparseRows, gather
from keras_opt._step.interrupts import uninterrupted
from keras_opt._step.plan import Enclosure, Partition, Plan
from keras_opt._step.release import refusal
from keras_opt._types import Store, Tensor, Variable

_NO_GRADIENT = (
    "No variable has a gradient, so this step trains nothing. Check that the loss depends on the "
    "variables, through operations that have gradients."
)


class Optimizer(Configurable):
    """A rule, or a wrapper around other optimizers."""

    # What subclasses supply. `scaler` is the nesting's loss scaler, which decides about masters.

    def _check_variables(self, variables: list[Variable], scaler: State | None) -> None:
        """Raises the errors that building would raise, before any state is created."""
        raise NotImplementedError

    def _create_state(self, variables: list[Variable], scaler: State | None) -> None:
        raise NotImplementedError

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        """This optimizer's partitions. `enclosure` describes the wrappers around it."""
        raise NotImplementedError

    # Building.

    @tensors.step_function
    def build(self, variables: Sequence[Variable]) -> None:
        nesting = Nesting(self)
        if not self.built:
            variables = variable_lists.as_trainable(variables, self._state.foreign)
            nesting.check_arguments()
            self._check_variables(variables, nesting.scaler)
            for state in nesting.levels:
                if state.matcher:
                    state.matcher.check_all_apply(variables, checks_exclusions=not state.is_twin)
            self._build(variables, nesting.scaler)
            nesting.plan().choose_paths()
            adapters.revive(variables)
            if not any(state.average and state.average.backups for state in nesting.states):
                nesting.prepare()  # so that a compiler which reads `apply` need not read this
        elif variable_lists.is_reordered(
            variables := list(variables), _keras.built_variables(self)
        ):
            self._take_order(variables)  # for `apply` calls that pass only gradients
            nesting.replan()

    def _build(self, variables: list[Variable], scaler: State | None) -> None:
        if variables:
            self._state.move_beside(variables[0])
        self._create_state(variables, scaler)
        if self._state.beside is not None:
            for error in Nesting(self).errors:
                error.move_beside(self._state.beside)
        self._take_order(variables)
        tables.note_user(variables, self)
        self._state.watch_writes()
        checkpoints.track(self._state, replan=self._plan_after_checkpoint)

    def _take_order(self, variables: list[Variable]) -> None:
        _keras.mark_built(self, variables)
        # `SwapEMAWeights` looks only one level deep, so a wrapper shows the averages inside it.
        if hasattr(vars(self).get("inner_optimizer"), _keras.EMA):
            _keras.publish_ema(self, _keras.stock_slots(self.inner_optimizer, _keras.EMA))
        elif "ema" in self._state.copies:
            _keras.publish_ema(self, self._state.owned("ema"))

    def _plan_after_checkpoint(self) -> None:
        """A step that is already traced runs no Python, so it cannot wait for the next use."""
        for state in self._state.with_holders():
            if state.compiled:
                Nesting(state.optimizer).plan()

    def _finish_loading(self) -> None:
        self._state.finish_pending()

    @property
    def variables(self) -> list[Variable]:
        """All of the optimizer's state variables, including those of inner optimizers."""
        self._finish_loading()
        if not self._state.is_ready:  # a stateless step starts from what this returns
            Nesting(self).follow_writes()
        inner = (variable for each in inside(self) for variable in each.variables)
        found = _keras.tracked_variables(self)
        found += (
            variable for variable in inner if not isinstance(variable, _keras.ObservedVariable)
        )
        found += self._state.probe.stateless_variables if self._state.probe else ()
        return found + [error.status for error in Nesting(self).errors]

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
        if self._state.beside is None:
            self._take_step(grads, variables)
        else:
            with tensors.on_device_of(self._state.beside):  # for schedules, and gradients as arrays
                self._take_step(grads, variables)

    def _take_step(self, grads: list[Any], variables: list[Any] | None) -> None:
        state = self._state
        if state.released:
            state.released.close_if_failed()
        released = state.released
        plan = released.plan if released else self._plan()
        for error in plan.errors:
            if error.forbids_steps:
                raise error.error()
        grads = variable_lists.in_plan_order(plan, grads, variables)
        if grads and all(g is None for g in grads) and not (released and released.has_updated):
            if state.is_in_fit:
                raise ValueError(_NO_GRADIENT)
            warnings.warn(_NO_GRADIENT, stacklevel=3)
        if not (state.is_ready or released or _keras.stateless_scope()):
            Nesting(self).prepare()
        is_traced = tensors.is_traced(tensors.read(state.calls))
        if is_traced and not tensors.RETRACES_BY_ITSELF:
            self._note_compiled_step()
        is_plain = tensors.is_plain_gradient
        examined: list[Any] = []
        for i, (gradient, shape) in enumerate(zip(grads, plan.shapes, strict=True)):
            if gradient is not None and not is_plain(gradient, shape):
                grads[i] = own = gather(gradient, plan.variables[i])
                # The framework's own rows have sound values, which a backward pass makes last.
                parts = 2 if isinstance(gradient, SparseRows) else 1
                examined += own[:parts] if isinstance(own, Rows) else [own]
        # A graph checks some gradients only when it runs, and no state may change before that.
        with tensors.after(examined):
            if is_traced:
                step.run(plan, grads, self.loss_scale_factor or 1.0)
                return
            with uninterrupted(), own_writes:
                scale = self.loss_scale_factor or 1.0
                is_taken = released.finish(grads) if released else step.run(plan, grads, scale)
        if is_taken is False and not (state.is_in_fit or _keras.stateless_scope()):
            skips.check(Nesting(self))

    def _note_compiled_step(self) -> None:
        model = self._state.model() if self._state.is_in_fit else None
        model = model if model and callers.is_compiled_by_trainer(model) else None
        for state in Nesting(self).levels:
            state.compiled.note(model, is_stateless=bool(_keras.stateless_scope()))

    def _plan(self) -> Plan:
        state = self._state
        return state.plan if state.is_ready and state.plan else Nesting(self).plan()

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
        weights, state = self._weights_of_caller(), self.variables
        variable_lists.check_values("optimizer_variables", optimizer_variables, state)
        variable_lists.check_values("trainable_variables", trainable_variables, weights)
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip([*weights, *state], values, strict=True))):
            self.apply(grads, None if weights is self._plan().variables else weights)
            return [tensors.read(v) for v in weights], [tensors.read(v) for v in state]

    def _weights_of_caller(self) -> Sequence[Variable]:
        """JAX's `fit` passes values in its model's order, whatever the order of the build was."""
        built, model = self._plan().variables, self._state.is_in_fit and self._state.model()
        is_reordered = model and variable_lists.is_reordered(model.trainable_variables, built)
        return model.trainable_variables if model and is_reordered else built

    def stateless_scale_loss(self, optimizer_variables: Sequence[Tensor], loss: Tensor) -> Tensor:
        """`scale_loss` as a pure function, for a step under `jax.jit`."""
        state = self.variables
        variable_lists.check_values("optimizer_variables", optimizer_variables, state)
        with keras.StatelessScope(list(zip(state, optimizer_variables, strict=True))):
            return self.scale_loss(loss)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Called when `fit` ends. Raises any error that a compiled step could only record."""
        nesting = Nesting(self)
        if callers.is_in_fit() and not self._state.is_in_fit:
            raise _keras.changed("a `fit` that goes through `keras.Model.fit`")
        if any(vars(optimizer).get("use_ema") for optimizer in nesting.optimizers):
            nesting.prepare()  # that average replaces the training weights, and not one of ours
        with own_writes:
            for state in nesting.levels:
                _overwrite_with_ema(state)
                for stock in state.stock.values():
                    stock.finalize()
        sparse.warn_of_dropped_ids()
        for error in nesting.errors:
            error.raise_if_failed()

    # Loss scaling.

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss to take the gradients of. `release_gradients` acts in its backward pass."""
        scaled, plan = self._scaled(loss), self._state.plan
        is_released = plan.releases if plan else any(map(releases, Nesting(self).levels))
        if is_released and type(self).apply is not Optimizer.apply:
            raise refusal(
                f"{type(self).__name__} overrides `apply`. Use `clipnorm` or a rule of your own"
            )
        return release.armed(Nesting(self), scaled) if is_released else scaled

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.loss_scale_factor is None else loss * self.loss_scale_factor

    @property
    def loss_scale(self) -> Tensor:
        """The current factor by which the loss is multiplied."""
        self._finish_loading()
        nesting = Nesting(self)
        if nesting.scaler:
            if tensors.would_be_frozen(scale := tensors.read(nesting.scaler["scale"])):
                raise RuntimeError(
                    "Under `jax.jit`, `scale_loss` and `loss_scale` would compile the current "
                    "scale in as a constant. Pass the optimizer's state into the function, and "
                    "call `optimizer.stateless_scale_loss(state, loss)`."
                )
            return tensors.copy(scale)
        for optimizer in filter(is_stock_scaler, nesting.stock):
            return keras.ops.convert_to_tensor(optimizer.scale_loss(1.0))
        return keras.ops.convert_to_tensor(float(self.loss_scale_factor or 1))

    @property
    def skipped_steps(self) -> Tensor:
        """How many calls were skipped because their gradients were not finite."""
        self._finish_loading()
        if counts := Nesting(self).skip_counts:
            return tensors.copy(tensors.read(counts[0]))
        return keras.ops.convert_to_tensor(0)

    @property
    def gradient_norm(self) -> Tensor | None:
        """The global norm of the last update's gradients, after unscaling and before clipping.

        Measuring it costs a pass over the gradients, so it is None unless the optimizer, or one
        inside it, clips by norm, is an `FP16Optimizer` or has `skip_nonfinite`. Failing those,
        it is the last norm that a `Monitor` has sampled.
        """
        if (norm := Nesting(self).norm) is not None:
            return tensors.copy(tensors.read(norm))
        sampled = self._state.sampled_norm
        return None if sampled is None else tensors.as_tensor(sampled)

    def summary(self, print_fn: Callable[[str], object] | None = None) -> None:
        """Prints a table of the variables, grouped by rule, rate, weight decay and state.

        Below it are the bytes of state, and the expected peak of weights, gradients and state in a
        step. The optimizer must be built.
        """
        (print_fn or print)(summary.text(Nesting(self)))

    # One variable's state.

    def state_of(self, variable: Variable) -> dict[str, Any]:
        """Returns a copy of the rule's state for `variable`, as a dict by slot name.

        "steps" is the variable's count of updates. The slots are float32 NumPy arrays however they
        are stored, except that per-row step counters are integers.
        """
        return slot_values.read(*self._rule_of(variable))

    def set_state_of(self, variable: Variable, state: Mapping[str, Any]) -> None:
        """Sets the entries in `state`, named as in `state_of`. Other entries are not changed."""
        rule, parameter = self._rule_of(variable)
        entries = slot_values.entries_for(rule, [(parameter, state)])
        restore([(rule, Snapshot(entries))], lacking=Lacking.KEEP)

    def _rule_of(self, variable: Variable) -> tuple[State, Parameter]:
        plan = (nesting := Nesting(self)).plan()
        nesting.follow_writes()
        if id(variable) in plan.positions:
            variable = plan.variables[plan.positions[id(variable)]]
        for state in (each for each in nesting.levels if not each.inner):
            for parameter in (each for each in state.parameters if each.variable is variable):
                return state, parameter
        name = getattr(variable, "path", None) or type(variable).__name__
        raise ValueError(
            f"No keras_opt rule in '{self.name}' trains '{name}'. Pass a variable that it was "
            "built with. A stock optimizer has its state in its own `variables`."
        )

    # Averages.

    def _averages(self) -> list[Average]:
        nesting = Nesting(self)
        if not nesting.averages:
            raise ValueError(
                f"The optimizer '{self.name}' keeps no average. Wrap it in ExponentialAverage, "
                "StochasticWeightAverage or ModelAverage, or use a rule with an average of its "
                "own, such as ScheduleFreeAdamW. For that of `use_ema`, use Keras's SwapEMAWeights."
            )
        return nesting.built_averages()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context manager inside which the variables hold the averaged weights.

        If there are several averages, it uses the outermost. The training weights are restored on
        exit, even after an exception.
        """
        model = self._state.model()
        return swapped_in(self._averages(), _keras.statistics_of(model) if model else ())

    def assign_average(self) -> None:
        """Permanently replaces the weights with the average, the outermost if there are several."""
        averages = self._averages()
        with uninterrupted():
            for average in averages:
                average.keep()
                Nesting(self).restart(average.parameters, only_pulling=True)
            for state in Nesting(self).states:
                state.writes.clear()

    # Saving.

    def save_own_variables(self, store: Store) -> None:
        if self._state.average or not self._state.holders:  # Keras saves the outermost first
            Nesting(self).settle()
        self._finish_loading()
        Nesting(self).follow_writes()
        loading.save(self._state, store)

    def load_own_variables(self, store: Store) -> None:
        loading.receive((nesting := Nesting(self)).states, nesting.stock, store)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets `variables`, in their order."""
        (nesting := Nesting(self)).plan()
        shapes = [tuple(variable.shape) for variable in self.variables]
        given = [tuple(np.shape(weight)) for weight in weights]
        if given != shapes:
            raise ValueError(
                "`weights` must hold one value for each of `optimizer.variables`, with shapes "
                f"{shapes}. Received: shapes {given}."
            )
        pairs = zip(self.variables, weights, strict=True)
        converted = [(v, keras.ops.convert_to_tensor(weight, v.dtype)) for v, weight in pairs]
        entries = {id(x.variable): x for state in nesting.states for x in state.entries.values()}
        with uninterrupted():
            for variable, weight in converted:
                entries.get(id(variable), Entry(variable, "")).assign(weight)
        for state in nesting.states:
            for parameter in state.parameters:
                state.writes.note_copies_assigned(id(parameter.variable))


def _overwrite_with_ema(state: State) -> None:
    """As Keras does when `fit` ends. On JAX the variables are empty if its first step failed."""
    if "ema" in state.copies and state.parameters and _keras.storage(state.calls) is not None:
        calls = tensors.fetch(state.calls)
        if calls is None or calls >= (state.period or 1):
            for parameter in state.parameters:
                parameter.assign(tensors.read(state.owned("ema")[id(parameter.variable)]))
