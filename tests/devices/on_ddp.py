"""torch's DistributedDataParallel. Two processes run this file together."""

import contextlib

import keras
import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import keras_opt as ko
from tests.devices import training
from tests.devices.processes import RANK, Processes, in_groups_of, own_part
from tests.devices.training import (
    BAG,
    BATCH,
    PATHS,
    ROWS,
    WIDTH,
    each_case,
    on_one_device,
    stays_sparse,
)
from tests.support import assert_close, assert_same


@contextlib.contextmanager
def collective_sizes():
    """Fills a list with the element counts of what the processes send, DDP's buckets included."""
    sizes = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield sizes
    sent = [event for event in profile.events() if event.name.startswith("gloo:")]
    sizes += (int(np.prod(shape)) for event in sent for shape in event.input_shapes)


@stays_sparse
@each_case
def test_fit_equals_one_device(nesting, path, tmp_path):
    expected = on_one_device(nesting)
    with in_groups_of(2), PATHS[path]():
        model, _ = training.check_all(Processes(), nesting, expected, tmp_path)
        with collective_sizes() as sizes:
            Processes().fit(model, *training.batches(1))
    assert BATCH < max(sizes) < ROWS


@training.every_rule
def test_every_rule_equals_one_device(entry):
    alone = training.trained_with(training.OneDevice(), entry)
    with in_groups_of(2):
        training.check_rule(Processes(), entry, alone)


def test_the_manuals_loop_equals_one_device():
    (x, y), alone = training.batches(1), training.OneDevice().compiled(training.ours)
    training.OneDevice().fit(alone, x, y)
    names = {"model": training.new_model(), "optimizer": training.ours(), "torch": torch}
    names |= {"batches": [(own_part(x), own_part(y))], "loss": keras.losses.MeanSquaredError()}
    with in_groups_of(2):
        training.run_from_the_manual("DistributedDataParallel", **names)
    assert_close(names["model"].weights, alone.weights)


def bare_stock():
    return keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.05)


def test_an_optimizer_that_knows_nothing_of_rows_gets_the_mean():
    alone = training.OneDevice().compiled(bare_stock)
    training.OneDevice().fit(alone, *training.batches())
    with in_groups_of(2):
        model = Processes().compiled(bare_stock)
        Processes().fit(model, *training.batches())
    assert_close(training.everything(model), training.everything(alone))


@stays_sparse
def test_all_processes_start_from_the_tables_of_the_first():
    expected = on_one_device(training.ours)
    with in_groups_of(2):
        training.check_training(
            Processes(), training.ours, expected, lambda: training.new_model(seed=RANK)
        )


@stays_sparse
def test_fit_under_keras_data_parallel_equals_one_device():
    expected = on_one_device(training.ours)
    with in_groups_of(2), keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        training.check_training(Processes(), training.ours, expected)


def regularized_model():
    return training.new_model(embeddings_regularizer=keras.regularizers.L2(1e-3))


@pytest.mark.filterwarnings("ignore:The gradient of the table")
def test_a_regularized_table_is_reduced_densely():
    expected = on_one_device(training.ours, regularized_model)
    with in_groups_of(2):
        training.check_training(Processes(), training.ours, expected, regularized_model)


def model_of_tables():
    ids = keras.Input((BAG,), dtype="int32")
    vectors = ko.layers.SparseEmbedding(ROWS, WIDTH, combiner="sum", name="vectors")(ids)
    biases = ko.layers.SparseEmbedding(ROWS, 1, combiner="sum", name="biases")(ids)
    scores = keras.ops.sum(vectors, axis=1, keepdims=True) + biases
    return training.seeded(keras.Model(ids, scores), 0)


def only_rows():
    return ko.FP16Optimizer(ko.ExponentialAverage(ko.RowwiseAdagrad(0.1), 0.5))


def test_a_model_of_tables_alone_leaves_the_smallest_to_ddp():
    expected = on_one_device(only_rows, model_of_tables)
    with in_groups_of(2), pytest.warns(UserWarning, match="is dense") as caught:
        training.check_training(Processes(), only_rows, expected, model_of_tables)
    assert not [warning for warning in caught if "vectors" in str(warning.message)]


class Scorer(torch.nn.Module):
    """A user's own module around one of our layers. Each call says how the table is used."""

    def __init__(self):
        super().__init__()
        self.table = ko.layers.SparseEmbedding(ROWS, WIDTH, combiner="sum")
        self.table.build()
        training.seeded(self.table, 0)
        self.gain = torch.nn.Parameter(torch.linspace(1, 2, WIDTH))

    def forward(self, lookups, is_tied=False):
        loss = self.gain.square().sum()
        for ids in lookups:
            loss = loss + (self.table(torch.tensor(ids).int()) * self.gain).square().sum()
        if is_tied:
            loss = loss + (self.table.embeddings.value @ self.gain).square().mean()
        return loss

    def gradients(self):
        return [self.table.embeddings.value.grad, self.gain.grad]


def mean_gradients(calls):
    """Of one process that makes the calls of both."""
    scorer = Scorer()
    for call in calls:
        (scorer(*call) / 2).backward()
    return [gradient.to_dense() for gradient in scorer.gradients()]


SOME = [[[7, 1], [2, 7], [9, 9]]]
USES = {
    "uneven counts": ((SOME,), ([[[7, 3]]],)),
    "uneven bags": ((SOME,), ([[[7, 3, 4]]],)),
    "two lookups": ((SOME,), ([[[7, 3]], [[5, 7, 6]]],)),
    "empty batch": ((SOME,), ([np.zeros((0, 2))],)),
    "no lookup": ((SOME,), ([],)),
    "tied": ((SOME, True), ([[[7, 3]]], True)),
    "tied in one": ((SOME, True), ([[[7, 3]]],)),
    "tied in one, unused in the other": ((SOME, True), ([],)),
}


@pytest.mark.parametrize("use", USES)
def test_an_own_wrapper_leaves_the_mean_in_grad(use):
    scorer = Scorer()
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer)
        wrapper(*USES[use][RANK]).backward()
    assert getattr(scorer.gradients()[0], "has_rows", False) == ("tied" not in use)
    assert_close([g.to_dense() for g in scorer.gradients()], mean_gradients(USES[use]))


def test_a_table_that_no_process_uses_has_no_gradient():
    scorer = Scorer()
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer, find_unused_parameters=True)
        wrapper([]).backward()
    assert scorer.gradients()[0] is None


def test_a_lookup_under_reentrant_checkpointing_is_averaged():
    class Checkpointed(Scorer):
        def forward(self, lookups):
            def look_up(gain):
                return (self.table(torch.tensor(lookups[0])) * gain).square().sum()

            return checkpoint(look_up, self.gain * 1, use_reentrant=True) + super().forward([])

    scorer, calls = Checkpointed(), USES["uneven counts"]
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer)
        wrapper(*calls[RANK]).backward()
    assert_close([g.to_dense() for g in scorer.gradients()], mean_gradients(calls))


def test_no_sync_sends_nothing_until_the_next_pass():
    scorer, first, second = Scorer(), USES["uneven counts"], USES["two lookups"]
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer)
        with collective_sizes() as sizes, wrapper.no_sync():
            wrapper(*first[RANK]).backward()
        wrapper(*second[RANK]).backward()
    assert sizes == []
    assert scorer.gradients()[0].has_rows
    assert_close([g.to_dense() for g in scorer.gradients()], mean_gradients([*first, *second]))


def test_passes_that_add_up_send_each_row_once():
    scorer, calls = Scorer(), USES["uneven counts"]
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer)
        for _ in range(4):
            with collective_sizes() as sizes:
                wrapper(*calls[RANK]).backward()
    assert max(sizes) == len(SOME[0]) * WIDTH
    assert_close([g.to_dense() for g in scorer.gradients()], mean_gradients(calls * 4))


@stays_sparse
def test_an_own_loop_around_a_keras_model_equals_one_device():
    expected = on_one_device(training.ours)
    model, optimizer = training.new_model(), training.ours()
    ids, targets = (torch.tensor(own_part(x)).split(BATCH // 2) for x in training.batches())
    with in_groups_of(2):
        wrapper = DistributedDataParallel(model)
        for x, y in zip(ids, targets, strict=True):
            wrapper.zero_grad()
            optimizer.scale_loss((wrapper(x) - y).square().mean()).backward()
            optimizer.apply([v.value.grad for v in model.weights], model.weights)
    optimizer.assign_average()  # with which `fit` ends
    assert_close([*model.weights, *optimizer.variables], expected[0])


def test_a_table_that_the_user_excludes_stays_local():
    scorer, alone, call = Scorer(), Scorer(), USES["uneven counts"][RANK]
    scorer._ddp_params_and_buffers_to_ignore = [
        name for name, _ in scorer.named_parameters(remove_duplicate=False) if name != "gain"
    ]
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer)
        wrapper(*call).backward()
    alone(*call).backward()
    assert_same([scorer.gradients()[0].to_dense()], [alone.gradients()[0].to_dense()])


def test_join_is_refused_where_it_would_hang():
    with in_groups_of(2):
        wrapper = DistributedDataParallel(Scorer())
        with pytest.raises(RuntimeError, match="same number of batches"), wrapper.join():
            wrapper(SOME)


def test_a_backward_pass_beside_the_wrapper_stays_local():
    scorer, calls = Scorer(), USES["uneven counts"]
    with in_groups_of(2):
        wrapper = DistributedDataParallel(scorer)
        wrapper(*calls[RANK]).backward()
        with collective_sizes() as sizes:
            scorer(SOME).backward()
        wrapper.zero_grad()
        wrapper(*calls[RANK]).backward()
    assert sizes == []
    assert_close([g.to_dense() for g in scorer.gradients()], mean_gradients(calls))


@stays_sparse
def test_many_features_in_one_layer_equal_one_device():
    expected = on_one_device(training.ours, training.model_with_tables)
    with in_groups_of(2):
        training.check_training(Processes(), training.ours, expected, training.model_with_tables)


@contextlib.contextmanager
def two_processes(has_distribution):
    with in_groups_of(2):
        distribution = keras.distribution.DataParallel() if has_distribution else None
        with distribution.scope() if distribution else contextlib.nullcontext():
            yield


def numbered(rows, **options):
    """A model, its data, and a list that gets the numbers of the examples that the loss sees."""
    features = {"bag": ko.Feature("t", "sum")}
    tables = ko.layers.EmbeddingTables({"t": ko.Table(200, 1)}, features, "concat")
    x, seen = {"bag": [[n] * (1 + n % 9) for n in rows]}, []
    data = ko.TableDataset(tables, x, np.float32(rows), **{"batch_size": 16} | options)

    def loss(y, predicted):
        seen.extend(y.flatten().int().tolist())
        return y.flatten() + 0 * predicted.flatten()

    inputs = data.inputs()
    model = keras.Model(inputs, keras.layers.Dense(1)(tables(inputs)))
    model.compile(ko.SparseDense(ko.RowwiseAdagrad(), ko.FusedAdam()), loss)
    return model, data, seen


def of_both(seen):
    both = [None, None]
    torch.distributed.all_gather_object(both, seen)
    seen.clear()
    return sorted(both[0] + both[1])


@pytest.mark.parametrize("has_distribution", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("count", [5, 48, 97, 128])
def test_processes_share_each_pass_of_one_dataset(count, shuffle, has_distribution):
    rows = list(range(count))
    with two_processes(has_distribution):
        model, data, seen = numbered(rows, shuffle=shuffle, seed=RANK)
        in_order = [model.predict_on_batch(x) for x, _ in numbered(rows)[1]]
        assert_close([model.predict(data, verbose=0)], [np.concatenate(in_order)])
        assert model.evaluate(data, verbose=0) == pytest.approx(np.mean(rows))
        of_both(seen)
        model.fit(data, epochs=2, verbose=0)
        assert of_both(seen) == sorted(2 * rows)
        model.fit(data, epochs=-(-count // 32), steps_per_epoch=1, verbose=0)
        assert of_both(seen) == rows


def test_processes_with_data_of_their_own_keep_all_of_it():
    own = list(range(RANK, 64, 2))
    with two_processes(False):
        model, data, seen = numbered(own, shuffle=True)
        model.fit(data, verbose=0)
        assert sorted(seen[-len(own) :]) == own  # Keras first calls the loss to build it
    with two_processes(True), pytest.raises(ValueError, match="auto_shard_dataset=False"):
        numbered(own)[0].fit(data, verbose=0)


def test_batches_that_cannot_be_shared_evenly_are_refused():
    with two_processes(False):
        model, data, _ = numbered([0, 1, 2], batch_size=1)
        with pytest.raises(ValueError, match="same number of batches"):
            model.fit(data, verbose=0)
