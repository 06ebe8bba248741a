"""What users do to a run, in random order and on random nestings, against NumPy.

For a long search, add `--hypothesis-profile=long`.
"""

import contextlib
import copy
import functools
import pickle
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import keras_opt as ko
from tests.models import Loop, PlainLookahead, draw, number, ours, overwrite, scaled
from tests.support import assert_close, assert_same, snapshot
from tests.test_properties import scaler_options, wrappers

# One shape for all, so that only the right match tells one variable's state from another's.
LAYERS = range(3)
SHAPES = [(4, 4)] * len(LAYERS)
X = np.eye(4, dtype="float32") / 16

seeds = st.integers(1, 10**6)
layers = st.sampled_from(LAYERS)
adam_options = st.fixed_dictionaries(
    {},
    optional={
        "amsgrad": st.just(True),
        "weight_decay": st.just(0.1),
        "global_clipnorm": st.just(2.0),
        "gradient_accumulation_steps": st.just(2),
        "use_ema": st.just(True),
    },
)


def new_model():
    """Each call gives the layers other names."""
    dense = [keras.layers.Dense(4, use_bias=False) for _ in LAYERS]
    model = keras.Sequential([keras.Input((4,)), *dense])
    model.set_weights(draw(0, SHAPES))
    return model


def outputs(weights):
    return functools.reduce(np.matmul, weights, X)


def kernels(model, chosen=LAYERS):
    return [model.layers[i].kernel for i in sorted(chosen)]


class Run(Loop):
    """Knows each variable by its layer. One that it does not train has stood still all along."""

    trained = None  # until the build

    @property
    def copies(self):
        copies = []
        for level in self.levels[:-1]:
            copies += level.copy, *getattr(level, "closed", ()), *getattr(level, "recent", ())
        return list(filter(None, copies))

    def forget(self, chosen):
        for i in chosen:
            self.rule.state.pop(i, None)
            self.rule.sums.pop(i, None)
            for each in filter(None, [self.rule.ema, *self.copies]):
                each[i] = self.weights[i].copy()

    def write(self, i, new, is_whole=False):
        """The copies go on from the elements that change."""
        changes, self.weights[i] = is_whole | (self.weights[i] != new), new
        for each in self.copies if self.trained is not None else ():
            each[i] = np.where(changes, new, each[i])

    def fit_one_batch(self):
        a, b, c = self.weights
        slope = 2 * outputs(self.weights) / X.size
        grads = X.T @ slope @ (b @ c).T, (X @ a).T @ slope @ c.T, (X @ a @ b).T @ slope
        self.train([[g if i in self.trained else None for i, g in enumerate(grads)]])

    def forget_untrained(self):
        if self.trained is not None:
            self.forget(set(LAYERS) - self.trained)


@contextlib.contextmanager
def told(is_expected):
    """The user gets a warning if, and only if, `is_expected`. None allows both."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    assert is_expected in (None, bool(messages)), messages


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.files = []
        self.waiting = None  # the run that was loaded, while its state waits for the build

    def teardown(self):
        self.folder.cleanup()

    @initialize(
        options=st.one_of(adam_options, adam_options, st.none()),
        outer=st.lists(wrappers, max_size=3),
        scaler=st.none() | st.tuples(st.integers(0, 3), scaler_options),
    )
    def start(self, options, outer, scaler):
        self.is_stock = options is None
        if scaler:
            outer.insert(scaler[0], ("FP16Optimizer", scaler[1]))
        if self.is_stock and not outer:
            outer = [("Lookahead", {"k": 2})]

        def nest(o, innermost=None):
            optimizer = innermost or (
                o.SGD(0.05, momentum=0.5) if self.is_stock else o.FusedAdam(0.05, **options)
            )
            for name, arguments in outer:
                optimizer = getattr(o, name)(optimizer, **arguments)
            return optimizer

        self.nest, self.options = nest, options
        self.model, self.run = new_model(), Run(nest, SHAPES)
        self.model.compile(nest(ours), "mse")

    @property
    def unfrozen(self):
        return {i for i in LAYERS if self.model.layers[i].trainable}

    def resume(self, saved, trained):
        """Goes on from `saved` with the weights as they are. Returns whether anything is lost."""
        before, self.run = self.run, copy.deepcopy(saved)
        self.run.weights, self.run.trained = before.weights, trained
        self.run.rule.options = before.rule.options
        if saved.trained is None:
            return None
        changed = {i for i in trained if not np.array_equal(saved.weights[i], before.weights[i])}
        self.run.forget(changed | (trained - saved.trained))
        is_lossy = bool(changed) or trained != saved.trained
        if is_lossy and self.is_stock:  # its entries have no names, so it takes only the count
            vars(self.run.rule).update(vars(before.rule), updates=saved.rule.updates)
        is_only_frozen = is_lossy and not (changed or trained - saved.trained)
        return (None if self.is_stock else False) if is_only_frozen else is_lossy

    def build(self):
        if self.run.trained is None:
            waiting, self.waiting = self.waiting, None
            self.run.trained = self.unfrozen
            with told(self.resume(waiting, self.unfrozen) if waiting else False):
                self.model.optimizer.build(self.model.trainable_variables)
            self.run.forget_untrained()

    @rule(seed=seeds, count=st.integers(1, 4), missing=st.none() | layers, spoils=st.booleans())
    def step(self, seed, count, missing, spoils):
        self.build()
        optimizer, chosen = self.model.optimizer, self.unfrozen & self.run.trained
        chosen = chosen - {missing} or chosen
        if strays := self.unfrozen - self.run.trained:
            with pytest.raises(ValueError, match="Unknown variable"):
                optimizer.apply(draw(seed, SHAPES)[: len(strays)], kernels(self.model, strays))
        for n in range(count if chosen else 0):
            grads = [g if i in chosen else None for i, g in enumerate(draw(seed + n, SHAPES))]
            if spoils and self.run.scaler and n == 1 and self.run.scaler.scale > 1:
                grads[min(chosen)][0, 0] = np.inf
            variables = kernels(self.model, chosen)
            given = [g for g in grads if g is not None]
            optimizer.apply(scaled(optimizer, given, variables), variables)
            self.run.train([grads])

    @rule(i=layers)
    def freeze_or_unfreeze(self, i):
        if self.unfrozen != {i}:
            self.model.layers[i].trainable = i not in self.unfrozen

    @rule(seed=seeds, i=layers, way=st.sampled_from(["set_weights", "assign", "load_weights"]))
    def write(self, seed, i, way, is_whole=False):
        new, layer = draw(seed, SHAPES)[i], self.model.layers[i]
        self.run.write(i, new, is_whole)
        if way == "set_weights":
            weights = self.model.get_weights()
            self.model.set_weights([*weights[:i], new, *weights[i + 1 :]])
        elif way == "assign":
            layer.kernel.assign(new)
        else:
            layer.load_own_variables({"0": new})
        if self.run.trained is not None:
            self.model.optimizer.variables  # noqa: B018, or two writes would count as one

    @rule(is_state_first=st.booleans())
    def restore_by_hand(self, is_state_first):
        self.build()
        optimizer = self.model.optimizer
        parts = [(self.model.weights, snapshot(self.model.weights))]
        parts.append((optimizer.variables, snapshot(optimizer.variables)))
        trained = kernels(self.model, self.run.trained)
        for _ in range(3):
            optimizer.apply(scaled(optimizer, draw(1, SHAPES)[: len(trained)], trained), trained)
        for variables, values in reversed(parts) if is_state_first else parts:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    @precondition(lambda self: not self.is_stock)
    @rule(name=st.sampled_from(["weight_decay", "beta_1"]), value=st.sampled_from([0.0, 0.5]))
    def change_a_setting(self, name, value):
        setattr(self.model.optimizer, name, value)
        self.options[name] = self.run.rule.options[name] = value

    @precondition(lambda self: self.is_stock or "use_ema" not in self.options)
    @rule(seed=seeds, from_checkpoint=st.booleans(), written=st.none() | layers)
    def fit(self, seed, from_checkpoint, written):
        self.build()
        if self.unfrozen != self.run.trained:
            return
        path, run, losses = Path(self.folder.name, "last.keras"), self.run, []
        options = {"epochs": 2, "shuffle": False, "verbose": 0, "validation_data": (X, 0 * X)}
        saves = keras.callbacks.ModelCheckpoint(path)
        history = self.model.fit(X, 0 * X, callbacks=[saves], **options).history
        for _ in range(2):
            run.fit_one_batch()
            run.forget_untrained()
            shown = run.average if run.averager else run.weights
            losses.append(np.mean(outputs(shown) ** 2))
        assert history["val_loss"] == pytest.approx(losses, rel=1e-3)
        if from_checkpoint:
            self.model = keras.saving.load_model(path)
        assert_close(kernels(self.model), shown)
        if written is not None:
            self.write(seed, written, "assign", is_whole=bool(run.averager))
        self.step(seed, 1, None, False)

    @rule(suffix=st.sampled_from([".keras", ".weights.h5"]))
    def save(self, suffix):
        path = Path(self.folder.name, f"{len(self.files)}{suffix}")
        if self.waiting:
            self.build()
        (self.model.save if suffix == ".keras" else self.model.save_weights)(path)
        self.files.append((path, copy.deepcopy(self.run), self.unfrozen))

    def take_model(self, load, saved, unfrozen):
        self.run, self.waiting = Run(self.nest, SHAPES), None
        overwrite(self.run.weights, saved.weights)
        with told(self.resume(saved, unfrozen)):
            self.model = load()
        for name in () if self.is_stock else ("weight_decay", "beta_1"):
            default = getattr(ko.FusedAdam(), name)
            assert getattr(self.model.optimizer, name) == saved.rule.options.get(name, default)
            setattr(self.model.optimizer, name, self.options.get(name, default))

    @precondition(lambda self: self.files)
    @rule(data=st.data(), whole_model=st.booleans())
    def load(self, data, whole_model):
        path, saved, unfrozen = data.draw(st.sampled_from(self.files))
        if whole_model and path.suffix == ".keras":
            self.take_model(lambda: keras.saving.load_model(path), saved, unfrozen)
            return
        if self.is_stock and saved.trained is None:
            return  # Keras warns, and a stock optimizer keeps its state
        overwrite(self.run.weights, saved.weights)
        trained = self.run.trained
        self.waiting = saved if trained is None and saved.trained is not None else None
        if self.waiting:
            self.wait_with(saved)
        with told(None if trained is None else self.resume(saved, trained)):
            self.model.load_weights(path)
        if trained is None and not self.waiting:
            self.resume(saved, None)

    def wait_with(self, saved):
        """Until the build there are only the counts."""
        weights, self.run = self.run.weights, copy.deepcopy(saved)
        self.run.weights, self.run.trained, self.run.rule.state = weights, None, {}

    @rule(seed=seeds, has_same_rule=st.booleans())
    def load_the_wrong_file(self, seed, has_same_rule):
        """It fits every level but the innermost. Keras keeps the weights that it has read."""
        innermost = ko.FusedLion()
        if has_same_rule and not self.is_stock:
            innermost = ko.FusedAdam(**self.options | {"amsgrad": not self.options.get("amsgrad")})
        self.build()
        other, path = new_model(), Path(self.folder.name, "wrong.weights.h5")
        other.compile(self.nest(ours, innermost), "mse")
        other.set_weights(draw(seed, SHAPES))
        for _ in range(2):
            other.optimizer.apply(draw(seed, SHAPES), other.weights)
        other.save_weights(path)
        weights, state = self.model.get_weights(), snapshot(self.model.optimizer.variables)
        with pytest.raises(ValueError, match="does not fit"):
            self.model.load_weights(path)
        assert_same(self.model.optimizer.variables, state)
        self.model.set_weights(weights)

    @precondition(lambda self: self.run.averager)
    @rule(keeps=st.booleans())
    def average(self, keeps):
        self.build()
        average, before = self.run.average, self.model.get_weights()
        with self.model.optimizer.averaged():
            assert_close(kernels(self.model), average)
        assert_same(self.model.get_weights(), before)
        if keeps:
            self.model.optimizer.assign_average()
            overwrite(self.run.weights, average)
            for level in self.run.levels:
                if isinstance(level, PlainLookahead) and level.copy:
                    overwrite(level.copy, average)

    @rule(carries=st.booleans())
    def recompile(self, carries):
        optimizer = self.nest(ours)
        if carries and not self.is_stock and self.unfrozen & (self.run.trained or set()):
            ko.carry_state(self.model.optimizer, optimizer, self.model.trainable_variables)
            self.run.trained = self.unfrozen
        else:
            weights, self.run, self.waiting = self.run.weights, Run(self.nest, SHAPES), None
            self.run.weights = weights
        self.model.compile(optimizer, "mse")

    @rule(whole_model=st.booleans())
    def pickle(self, whole_model):
        self.build()
        if whole_model:
            pickled = pickle.dumps(self.model)
            self.take_model(lambda: pickle.loads(pickled), self.run, self.unfrozen)
        else:
            self.model.compile(pickle.loads(pickle.dumps(self.model.optimizer)), "mse")
            self.waiting = copy.deepcopy(self.run)
            self.wait_with(self.waiting)

    @invariant()
    def agrees(self):
        optimizer, run = self.model.optimizer, self.run
        run.forget_untrained()
        assert_close(kernels(self.model), run.weights)
        assert number(optimizer.iterations) == run.rule.updates
        if run.scaler:
            assert number(optimizer.loss_scale) == run.scaler.scale
            assert number(optimizer.skipped_steps) == run.scaler.skipped
        if run.averager and run.trained is not None:
            with optimizer.averaged():
                assert_close(kernels(self.model), run.average)


@pytest.mark.slow
@pytest.mark.only(path="fused")
def test_no_history_differs_from_numpy_in_silence():
    # Shrinking would take minutes, and a history is short enough to read.
    options = settings(stateful_step_count=25, phases=[Phase.generate])
    run_state_machine_as_test(History, settings=options)
