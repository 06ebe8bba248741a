"""A rule for each table, and reading, editing, carrying and saving a table's state."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import (
    assert_close,
    assert_same,
    snapshot,
    tensor,
    to_numpy,
    variable,
)
from tests.tables import clicks
from tests.tables.clicks import ITEMS, WIDTH, batch, both_rules, new_model, new_tables, trained
from tests.tables.recipes import ENSEMBLE, TABLE, apply, rows


def by_table(**more):
    return both_rules({"item": ko.RowwiseAdagrad(0.1), "place": ko.LazyAdam(0.2), **more})


def test_each_table_follows_its_own_rule_and_all_rates_move_together():
    model = trained(new_model(), by_table(), steps=1)
    for i, rule in enumerate([ko.RowwiseAdagrad(0.1), ko.LazyAdam(0.2)]):
        assert_close(
            [model.weights[i]], [trained(new_model(), both_rules(rule), steps=1).weights[i]]
        )
    model.optimizer.learning_rate = 0.025
    assert_close([x.learning_rate for x in model.optimizer.sparse.values()], [0.05, 0.1])


@pytest.mark.once
def test_a_dict_of_rules_must_name_exactly_the_tables():
    variables = new_model().trainable_variables
    with pytest.raises(ValueError, match=r"Unknown table.*'user'.*'item', 'place'"):
        by_table(user=ko.LazyAdam()).build(variables)
    with pytest.raises(ValueError, match="no optimizer for the table 'place'"):
        both_rules({"item": ko.LazyAdam()}).build(variables)
    shared = ko.LazyAdam()
    optimizer = both_rules({"item": shared, "place": shared})
    optimizer.build(variables)
    again = ko.SparseDense.from_config(optimizer.get_config())
    assert again.sparse["item"] is again.sparse["place"]


@pytest.mark.parametrize("is_jagged", [False, True], ids=["padded", "bags"])
def test_a_saved_model_goes_on_as_the_unbroken_run(is_jagged, tmp_path):
    x = batch(clicks.jagged() if is_jagged else None)
    model = trained(new_model(is_jagged=is_jagged), by_table(), x)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(*(trained(each, x=x).variables for each in (loaded, model)))


def test_a_model_that_gains_a_table_loads_its_old_file(tmp_path):
    old = trained(new_model(new_tables()), by_table())
    old.save_weights(tmp_path / "old.weights.h5")
    specs = old.get_layer("tables")
    tables = ko.layers.EmbeddingTables(
        {"age": ko.Table(3, 2), **dict(reversed(specs.tables.items()))},
        {"age": ko.Feature("age"), **specs.features},
    )
    given = {**clicks.inputs(), "age": keras.Input((), dtype="int32", name="age")}
    found = tables(given)
    joined = keras.ops.concatenate(
        [found["shown"], found["history"], found["place"] + found["age"]], -1
    )
    model = keras.Model(given, keras.layers.Dense(1)(joined))
    model.compile(by_table(age=ko.SparseAdagrad()), "mse")
    model.optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match="no table 'age'"):
        model.load_weights(tmp_path / "old.weights.h5")
    for name in ("item", "place"):
        assert_same([tables.table(name)], [specs.table(name)])
        states = (
            model.optimizer.state_of(tables.table(name)),
            old.optimizer.state_of(specs.table(name)),
        )
        np.testing.assert_equal(*states)
    assert model.optimizer.state_of(tables.table("age"))["steps"] == 0


def test_a_file_with_a_table_of_another_shape_changes_no_table(tmp_path):
    new_model().save_weights(tmp_path / "old.weights.h5")
    tables = new_tables(item=ko.Table(ITEMS + 1, WIDTH), output="concat")
    before = snapshot(tables.weights)
    with pytest.raises(ValueError, match="resize_table"):
        new_model(tables).load_weights(tmp_path / "old.weights.h5")
    assert_same(tables.weights, before)


def test_state_of_reads_and_set_state_of_writes_from_any_level():
    table, dense = variable(TABLE), variable(np.ones(300))
    rules = ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.1, state_dtype="int8")
    optimizers = [ko.Lookahead(rule) for rule in rules]
    apply(optimizers[0], [rows([2], 3.0)], [table])
    apply(optimizers[1], [np.full(300, 2.0)], [dense])
    state = optimizers[0].state_of(table)
    np.testing.assert_equal(state, {"a": 9.0 * (np.arange(len(TABLE)) == 2), "steps": 1})
    moments = optimizers[1].state_of(dense)
    assert (list(moments), moments["m"].dtype) == (["m", "v", "steps"], "float32")
    np.testing.assert_allclose(moments["m"], 0.2, rtol=0.125)

    optimizers[1].set_state_of(dense, {"m": np.full(300, 0.5), "steps": 7})
    np.testing.assert_equal(
        rules[1].state_of(dense), {**moments, "m": np.full(300, 0.5), "steps": 7}
    )
    for bad, message in (({"x": 1}, "'a', 'steps'"), ({"steps": 3, "a": [1.0]}, r"\(10,\)")):
        with pytest.raises(ValueError, match=message):
            optimizers[0].set_state_of(table, bad)
    np.testing.assert_equal(optimizers[0].state_of(table), state)
    with pytest.raises(ValueError, match="trains"):
        optimizers[0].state_of(dense)


def test_a_slot_reads_as_its_start_and_is_not_set_in_vain():
    w, optimizer = variable([1.0]), ko.FusedAdagrad(1.0, initial_accumulator_value=7.0)
    optimizer.build([w])
    np.testing.assert_equal(optimizer.state_of(w), {"s": [7.0], "steps": 0})
    with pytest.raises(ValueError, match="'steps'"):
        optimizer.set_state_of(w, {"s": [1.0]})
    optimizer.set_state_of(w, {"steps": 4})
    optimizer.apply([tensor([3.0])], [w])
    assert_close([w], [np.array([0.25])])


def nesting():
    shared = {"gradient_accumulation_steps": 2}
    sparse = ENSEMBLE.but(initial_accumulator_value=0.25, **shared).optimizer()
    return ko.ModelAverage(ko.Lookahead(ko.SparseDense(sparse, ko.FusedAdam(0.05, **shared)), k=2))


def test_a_grown_table_trains_as_if_it_had_always_been_large():
    small = trained(new_model(), nesting(), steps=5)
    small.predict_on_batch(batch())
    tables = small.get_layer("tables")
    ko.resize_table(tables, "item", ITEMS + 3, small.optimizer)
    added = to_numpy(tables.table("item"))[ITEMS:]
    assert 0 < np.abs(added).max() <= 0.05
    assert tables.get_config()["tables"][0]["rows"] == ITEMS + 3

    large = new_model(new_tables(item=ko.Table(ITEMS + 3, WIDTH), output="concat"))
    first, *others = snapshot(new_model().weights)
    large.set_weights([np.vstack([first, added]), *others])
    trained(large, nesting(), steps=5)
    x = batch(clicks.padded([[ITEMS + 2], [3], [], [0, ITEMS]]))
    assert_close(*(trained(model, x=x).weights for model in (small, large)))
    assert_close(*([model.predict_on_batch(x)] for model in (small, large)))
    with small.optimizer.averaged(), large.optimizer.averaged():
        assert_close(small.weights, large.weights)


def test_carry_state_onto_a_larger_table_keeps_the_old_rows_state():
    old = trained(new_model(), both_rules(ENSEMBLE.but(initial_accumulator_value=0.25).optimizer()))
    model = new_model(new_tables(item=ko.Table(ITEMS + 3, WIDTH), output="concat"))
    optimizer = both_rules(ENSEMBLE.but(initial_accumulator_value=0.25).optimizer())
    ko.carry_state(old.optimizer, optimizer, model.trainable_variables)
    before, after = old.optimizer.state_of(old.weights[0]), optimizer.state_of(model.weights[0])
    assert after.pop("steps") == before.pop("steps") == 3
    np.testing.assert_equal({name: value[:ITEMS] for name, value in after.items()}, before)
    assert_same(
        [after["a"][ITEMS:], after["slow"][ITEMS:]],
        [[0.25] * 3, to_numpy(model.weights[0])[ITEMS:]],
    )


def test_reset_rows_starts_those_rows_anew_and_no_others():
    model = trained(new_model(), nesting(), steps=4)
    tables, optimizer = model.get_layer("tables"), model.optimizer
    table, kept = tables.table("item"), ~np.isin(np.arange(ITEMS), [3, 7])
    before, state = to_numpy(table), optimizer.state_of(table)
    ko.reset_rows(tables, "item", [7, 3, 3], optimizer)
    after, new_state = to_numpy(table), optimizer.state_of(table)
    assert_same([after[kept], new_state["a"][kept]], [before[kept], state["a"][kept]])
    assert np.abs(after[~kept]).max() <= 0.05
    assert_same([new_state["a"][~kept], new_state["slow"][~kept]], [[0.25] * 2, after[~kept]])
    with optimizer.averaged():
        assert_close([to_numpy(table)[~kept]], [after[~kept]])


@pytest.mark.once
def test_an_edit_that_cannot_be_made_changes_nothing():
    model = trained(new_model(), ko.Lookahead(keras.optimizers.Adam()), steps=1)
    tables, before = model.get_layer("tables"), snapshot(model.variables)
    for edit, message in (
        (lambda: ko.resize_table(tables, "item", ITEMS - 1), "only grow"),
        (lambda: ko.resize_table(tables, "item", ITEMS + 1), "Adam.*by rows"),
        (lambda: ko.reset_rows(tables, "item", [ITEMS]), f"{ITEMS} rows"),
        (lambda: ko.reset_rows(tables, "items", [0]), "Unknown table"),
        (lambda: ko.reset_rows(tables, "item", [0], model.optimizer.inner_optimizer), "by rows"),
    ):
        with pytest.raises(ValueError, match=message):
            edit()
    assert_same(model.variables, before)


def large_model(rows, **table):
    ids = {"x": keras.Input((), dtype="int32", name="x")}
    tables = ko.layers.EmbeddingTables({"x": ko.Table(rows, 64, **table)}, {"x": ko.Feature("x")})
    return keras.Model(ids, tables(ids))


@pytest.mark.only(path="fused")
@pytest.mark.parametrize(
    ("table", "deviation"),
    [({"dtype": "bfloat16"}, 0.05 / 3**0.5), ({"initializer": "he_normal"}, (2 / 40_000) ** 0.5)],
    ids=["bfloat16", "he_normal"],
)
def test_a_table_of_several_pieces_is_initialized_saved_and_loaded(table, deviation, tmp_path):
    model, other = (large_model(40_000, **table) for _ in range(2))
    values = to_numpy(model.weights[0])
    np.testing.assert_allclose([values[:100].std(), values[-100:].std()], deviation, rtol=0.05)
    assert len(np.unique(values[:, :8], axis=0)) == len(values)
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    assert_same(other.weights, [values])


@pytest.mark.only(path="fused")
@pytest.mark.parametrize("kind", ["RandomUniform", "GlorotUniform"])
def test_a_table_of_one_piece_starts_at_its_initializers_own_values(kind):
    initializer = getattr(keras.initializers, kind)(seed=3)
    assert_same(large_model(37, initializer=initializer).weights, [initializer((37, 64))])


@pytest.mark.only("jax", path="fused")
def test_a_small_table_of_a_new_size_and_its_state_compile_nothing(caplog):
    import jax

    ko.RowwiseAdagrad().build(large_model(10).weights)
    with jax.log_compiles():
        ko.RowwiseAdagrad().build(large_model(1234).weights)
        jax.jit(lambda: 1)()  # shows that compiles are logged
    assert caplog.text.count("Finished XLA compilation") == 1


@pytest.mark.slow
@pytest.mark.only(path="fused")
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_building_saving_and_loading_hold_a_table_once(tmp_path):
    """source: faults/tables/build_peaks_at_three_tables.py"""

    def resident(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    large_model(40_000)  # compiles
    Path("/proc/self/clear_refs").write_text("5")
    before, model = resident("VmRSS:"), large_model(2**20)
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert resident("VmHWM:") - before < 1.5 * 2**28
