"""What `EmbeddingTables` computes from each form of ids, how it trains, and what it refuses."""

import warnings

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
from keras import ops

import keras_opt as ko
from tests.support import (
    BACKEND,
    assert_close,
    assert_same,
    snapshot,
    tensor,
    to_numpy,
)
from tests.tables import clicks
from tests.tables.bags import eager_gradients
from tests.tables.clicks import (
    CAPACITY,
    HISTORY,
    ITEMS,
    PLACE,
    SHOWN,
    WIDTH,
    batch,
    both_rules,
    jagged,
    new_model,
    new_tables,
    numpy_pooled,
    padded,
    trained,
)
from tests.tables.recipes import RECIPES, integers

pytestmark = pytest.mark.filterwarnings("error:The gradient of the table")
every_combiner = pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])


@every_combiner
def test_every_form_of_a_batch_gives_the_same_rows(combiner):
    tables = new_tables(combiner)
    expected = numpy_pooled(tables.table("item"), HISTORY, combiner)
    forms = padded(), padded().astype("int64"), padded().tolist(), HISTORY, jagged()
    for history in (*forms, *clicks.frameworks_own()):
        rows = tables(batch(history))
        assert_close([rows["history"]], [expected])
    item, place = snapshot(tables.weights)
    assert_same([rows["shown"], rows["place"]], [item[SHOWN] * (SHOWN >= 0)[:, None], place[PLACE]])


@hypothesis.given(
    st.lists(st.lists(st.integers(-1, ITEMS), max_size=4), min_size=4, max_size=4),
    st.sampled_from(["sum", "mean", "sqrtn"]),
)
def test_random_weighted_bags_pool_and_train_as_in_numpy(bags, combiner):
    tables = new_tables(combiner, bad_ids="zeros")
    table, weights = tables.table("item"), (np.arange(CAPACITY, dtype="float32") % 5) / 4
    own = np.split(weights, np.cumsum([len(bag) for bag in bags]))[:-1]
    x = batch(jagged(bags, weights))
    assert_close([tables(x)["history"]], [numpy_pooled(table, bags, combiner, own)])

    shares = numpy_pooled(tensor(np.eye(ITEMS)), bags, combiner, own)
    expected = to_numpy(table) - shares.T @ np.arange(16).reshape(4, WIDTH)
    loss = lambda: ops.sum(tables(x)["history"] * tensor(np.arange(16).reshape(4, WIDTH)))  # noqa: E731
    ko.SparseSGD(1.0).apply(eager_gradients(loss, [table]), [table])
    assert_close([table], [expected], atol=2e-5)


def test_concat_joins_the_features_in_their_order_and_in_the_compute_type():
    item = ko.Table(ITEMS, WIDTH, dtype="float16")
    rows, joined = (new_tables(item=item, output=x)(batch()) for x in ("dict", "concat"))
    assert keras.backend.standardize_dtype(joined.dtype) == "float32"
    assert_same([joined], [np.hstack(snapshot(rows[x] for x in ("shown", "history", "place")))])
    assert new_tables(output="concat")(clicks.inputs(is_jagged=True)).shape == (None, 10)


def test_without_a_combiner_each_id_gives_a_row_and_padding_zeros():
    tables = new_tables(combiner=None)
    expected = to_numpy(tables.table("item"))[padded()] * (padded() >= 0)[..., None]
    assert_same([tables(batch())["history"]], [expected])
    assert tables(clicks.inputs())["history"].shape == (None, 3, WIDTH)


def with_one_layer_for_each_table(tables, layer_class):
    """Its row 0 is padding, so ids and rows are one further on."""
    given = clicks.inputs()
    item = layer_class(ITEMS + 1, WIDTH, combiner="mean", mask_zero=True)
    place = ko.layers.SparseEmbedding(clicks.PLACES, 2, weights=to_numpy(tables.table("place")))
    rows = [item(given["shown"] + 1), item(given["history"] + 1), place(given["place"])]
    item.embeddings.assign(np.pad(to_numpy(tables.table("item")), [(1, 0), (0, 0)]))
    head = keras.layers.Dense(1, "tanh")
    model = keras.Model(given, head(ops.concatenate(rows, -1)))
    clicks.seeded(head)
    return model, item, place


@pytest.mark.parametrize(
    ("name", "output", "is_jagged"),
    [
        ("adagrad", "concat", False),
        ("adagrad", "dict", True),
        ("lazy_adam", "concat", True),
        ("ensemble_iteration", "dict", False),
        ("ema_in_place", "concat", True),
    ],
)
def test_it_trains_as_one_sparse_embedding_for_each_table_does(name, output, is_jagged):
    recipe = RECIPES[name]
    tables = new_tables(item=ko.Table(ITEMS, WIDTH, slow_half=recipe.splits_tables), output=output)
    layer_class = ko.layers.FastSlowEmbedding if recipe.splits_tables else ko.layers.SparseEmbedding
    expected, item, place = with_one_layer_for_each_table(tables, layer_class)
    model, before = new_model(tables, is_jagged), to_numpy(tables.table("item"))
    trained(model, both_rules(recipe.optimizer()), batch(jagged() if is_jagged else None))
    trained(expected, both_rules(recipe.optimizer()))
    assert_close(tables.weights, [to_numpy(item.embeddings)[1:], place.embeddings])
    assert_close(model.weights[-2:], expected.weights[-2:])
    moved = np.flatnonzero((to_numpy(tables.table("item")) != before)[:, :WIDTH].any(axis=1))
    assert moved.tolist() == [0, 3, 5, 7, 11]


def test_a_stock_optimizer_gets_the_true_gradient():
    ours = trained(new_model(), both_rules(ko.SparseSGD(0.5)), steps=1)
    stock = trained(new_model(), keras.optimizers.SGD(0.5), steps=1)
    assert_close(stock.weights[:2], ours.weights[:2])


@pytest.mark.slow
@pytest.mark.only("tensorflow", path="fused")
def test_under_xla_it_trains_as_in_a_graph():
    models = (new_model(is_jagged=True) for _ in range(2))
    graph, xla = (
        trained(model, both_rules(), batch(jagged()), jit_compile=flag)
        for model, flag in zip(models, (False, True), strict=True)
    )
    assert_close(xla.weights, graph.weights)


def test_a_feature_that_the_loss_does_not_use_touches_no_row():
    tables = new_tables()
    variables, before = tables.trainable_variables, snapshot(tables.weights)
    gradients = eager_gradients(lambda: ops.sum(tables(batch())["shown"]), variables)
    ko.SparseSGD(0.5, weight_decay=0.5).apply(gradients[:1], variables[:1])
    assert np.flatnonzero((to_numpy(variables[0]) != before[0]).any(axis=1)).tolist() == [0, 3, 5]
    assert gradients[1] is None or not to_numpy(gradients[1]).any()


def test_a_slow_feature_reads_the_slow_half_and_a_frozen_table_stays():
    tables = ko.layers.EmbeddingTables(
        {"value": ko.Table(4, 2, slow_half=True), "fixed": ko.Table(4, 2, trainable=False)},
        {
            "now": ko.Feature("value"),
            "next": ko.Feature("value", slow=True),
            "x": ko.Feature("fixed"),
        },
    )
    assert_same(*([half] for half in np.hsplit(to_numpy(tables.table("value")), 2)))
    table, x = clicks.seeded(tables).table("value"), {"now": [0], "next": [1], "x": [2]}
    before = to_numpy(table)
    assert_same([tables(x)["next"]], [before[1:2, 2:]])
    assert [variable.name for variable in tables.trainable_variables] == ["value"]
    gradients = eager_gradients(lambda: ops.sum(sum(tables(x).values())), [table])
    ko.SparseSGD(1.0).apply(gradients, [table])
    before[0, :2] -= 1
    assert_close([table], [before])


def test_the_weights_of_bags_can_be_learned():
    tables, weights = new_tables("sum"), keras.Variable(np.ones(CAPACITY, "float32"))
    table, ids = tables.table("item"), jagged().values[:6]

    def loss():
        return ops.sum(tables(batch(jagged(weights=weights.value)))["history"])

    of_weights, of_table = eager_gradients(loss, [weights, table])
    before = to_numpy(table)
    assert_close([of_weights], [np.pad(before[ids].sum(axis=1), (0, CAPACITY - 6))])
    ko.SparseSGD(1.0).apply([of_table], [table])
    assert_close([table], [before - np.bincount(ids, minlength=ITEMS)[:, None]])


@pytest.mark.parametrize("make", [new_tables, ko.layers.SparseEmbedding], ids=["tables", "one"])
def test_small_gradients_reach_a_float16_table(make):
    """source: faults/tables/float16_table_does_not_train.py"""
    if make is new_tables:
        layer = make(item=ko.Table(ITEMS, WIDTH, dtype="float16"))
        table, rows = layer.table("item"), lambda: layer(batch())["shown"]
    else:
        layer = make(ITEMS, WIDTH, dtype="float16", output_dtype="float32")
        layer.build()
        table, rows = layer.embeddings, lambda: layer(SHOWN[:3])
    table.assign(np.zeros(table.shape))
    gradients = eager_gradients(lambda: 1e-9 * ops.sum(rows()), [table])
    ko.RowwiseAdagrad(0.5, epsilon=0.0).apply(gradients, [table])
    assert_close([to_numpy(table)[[0, 3, 5]]], [np.full((3, WIDTH), -0.5)], rtol=1e-3)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (padded([[3], [ITEMS], [], []]), rf"Id {ITEMS} .*'tables/item'.* {ITEMS} rows"),
        (jagged([[3], [-2], [], []]), rf"Id -2 .* {ITEMS} rows"),
        (padded().astype("int64") + 2**32, rf"out of range.* {ITEMS} rows"),
        (ko.Bags([1, 2], [1, -1, 0, 1]), "length -1 .*'history'"),
        (ko.Bags([1, 2], [1, 0, 2, 0]), "length 2 .*'history'.* exceed"),
        (ko.Bags([1, 2], [1, 1, 0, 0], [0.5]), "one weight for each value"),
        (ko.Bags([[1, 2]], [1, 1, 0, 0]), "vectors"),
        (np.array(["a", "b", "c", "d"]), "integers.*hash"),
        (np.array([0.5, 1, 2, 3]), "integers"),
    ],
)
def test_bad_ids_and_lengths_are_refused(history, message):
    with pytest.raises(ValueError, match=message):
        new_tables()(batch(history))


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (jagged([[3], [ITEMS], [], []]), f"{ITEMS} rows"),
        (jagged()._replace(lengths=np.array([CAPACITY, 0, 1, 0], "int32")), "length"),
    ],
    ids=["id", "length"],
)
def test_fit_reports_bad_input(history, message):
    model = new_model(is_jagged=True)
    history = ko.Bags(np.where(history.values == 99, 1, history.values), history.lengths)
    before = snapshot(model.weights)
    with pytest.raises(Exception, match=message):
        trained(model, both_rules(), batch(history), steps=1)
    if BACKEND != "jax":  # whose compiled step has run by then
        assert_same(model.weights, before)


def test_with_zeros_a_bad_id_reads_zeros_in_silence_and_touches_no_row():
    bad, none = (padded([[3, x], [y], [], [0]]) for x, y in ((ITEMS, -7), (-1, -1)))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        models = [
            trained(new_model(new_tables("sum", bad_ids="zeros")), both_rules(), batch(history))
            for history in (bad, none)
        ]
    assert_same(*(model.weights for model in models))


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: new_tables()({"shown": SHOWN, "place": PLACE}), "lacks the feature 'history'"),
        (lambda: new_tables()([SHOWN]), "takes a dict"),
        (lambda: new_tables(None)(batch(jagged())), "'history'.*combiner"),
        (lambda: new_tables(None, output="concat")(batch()), "cannot join 'shown'.*'history'"),
        (lambda: new_tables(output="concat")(batch(integers([1]))), "number of examples"),
        (lambda: new_tables().table("items"), "Unknown table 'items'.*'item', 'place'"),
        (lambda: new_tables(output="list"), "'dict', 'concat'"),
        (lambda: new_tables("avg"), "'sum', 'mean', 'sqrtn'"),
        (lambda: ko.Table(0, 4), "rows"),
        (lambda: ko.Table(4, 4, dtype="int8"), "dtype"),
        (lambda: layer_of("a", ko.Feature("b")), "unknown table 'b'.*'a'"),
        (lambda: layer_of("a", ko.Feature("a", slow=True)), "slow_half=True"),
        (lambda: layer_of("a/b", ko.Feature("a/b")), "letters"),
        (lambda: layer_of("a", "a"), "keras_opt.Feature"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def layer_of(table, feature):
    return ko.layers.EmbeddingTables({table: ko.Table(2, 2)}, {"x": feature})


def test_a_repeated_call_follows_what_has_changed_since_the_last():
    tables = ko.layers.EmbeddingTables(
        {name: ko.Table(4, 2, initializer="ones") for name in "ab"},
        {name: ko.Feature(name, "sum") for name in "ab"},
        output="concat",
    )

    def given(a, b):
        return {"a": ops.array(a, "int32"), "b": ops.array(b, "int32")}

    def touched(x):
        trained = tables.trainable_weights
        gradients = eager_gradients(lambda: ops.sum(tables(x)), trained)
        ko.SparseSGD(1.0).apply(gradients, trained)
        return [to_numpy(table)[:, 0].tolist() for table in tables.weights]

    same = ops.array([[0]], "int32")
    assert touched({"a": same, "b": same}) == [[0, 1, 1, 1], [0, 1, 1, 1]]
    assert touched(given([[1]], [[2]])) == [[0, 0, 1, 1], [0, 1, 0, 1]]
    tables.table("a").trainable = False
    assert touched(given([[3]], [[3]])) == [[0, 0, 1, 1], [0, 1, 0, 0]]
    tables.table("a").trainable = True
    assert touched(given([[2, 2]], [[1, -1]])) == [[0, 0, -1, 1], [0, 0, 0, 0]]
    with pytest.raises(ValueError, match="Id 4 "):
        tables(given([[4]], [[0]]))
    tables.bad_ids = "zeros"
    assert not to_numpy(tables(given([[4]], [[0]]))).any()
