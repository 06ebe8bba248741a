"""A small click model on `EmbeddingTables`, its batches in each form, and its NumPy lookup."""

import keras
import numpy as np

import keras_opt as ko
from tests.support import BACKEND, to_numpy

ITEMS, PLACES, WIDTH, BATCH, CAPACITY = 12, 5, 4, 4, 16
HISTORY = [[3, 0, 3], [], [11], [0, 7]]
SHOWN, PLACE = np.array([0, 5, 3, -1], "int32"), np.array([4, 4, 0, 1], "int32")
TARGETS = np.array([[1.0], [0.0], [-1.0], [0.5]], "float32")


def padded(bags=HISTORY, longest=3):
    return np.array([[*bag, *[-1] * (longest - len(bag))] for bag in bags], "int32")


def jagged(bags=HISTORY, weights=None):
    """Its spare values would be errors if they counted."""
    values = [each for bag in bags for each in bag]
    values = np.array(values + [99] * (CAPACITY - len(values)), "int32")
    return ko.Bags(values, np.array([len(bag) for bag in bags], "int32"), weights)


def frameworks_own(bags=HISTORY):
    """The ragged and sparse tensors of the backend in use."""
    values = np.array([each for bag in bags for each in bag], "int32")
    places = np.array([(i, j) for i, bag in enumerate(bags) for j in range(len(bag))])
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return [tf.ragged.constant(bags), tf.SparseTensor(places, values, (len(bags), 3))]
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        return [BCOO((values[::-1], places[::-1]), shape=(len(bags), 3))]
    import torch

    parts = [torch.tensor(bag, dtype=torch.int64) for bag in bags]
    sparse = torch.sparse_coo_tensor(places.T, values, (len(bags), 3), check_invariants=True)
    return [torch.nested.nested_tensor(parts, layout=torch.jagged), sparse]


def batch(history=None):
    return {"history": padded() if history is None else history, "shown": SHOWN, "place": PLACE}


def seeded(layer):
    random = np.random.default_rng(0)
    for variable in layer.weights:
        variable.assign(random.uniform(-1, 1, variable.shape).astype("float32"))
    return layer


def new_tables(combiner="mean", item=None, **options):
    tables = {"item": item or ko.Table(ITEMS, WIDTH), "place": ko.Table(PLACES, 2)}
    features = {
        "shown": ko.Feature("item"),
        "history": ko.Feature("item", combiner),
        "place": ko.Feature("place"),
    }
    return seeded(ko.layers.EmbeddingTables(tables, features, **{"name": "tables", **options}))


def inputs(is_jagged=False):
    def ids(name, *shape):
        return keras.Input(shape, dtype="int32", name=name)

    history = ko.Bags(ids("values"), ids("lengths")) if is_jagged else ids("history", 3)
    return {"history": history, "shown": ids("shown"), "place": ids("place")}


def new_model(tables=None, is_jagged=False):
    given = inputs(is_jagged)
    rows = (tables or new_tables(output="concat"))(given)
    if isinstance(rows, dict):
        rows = keras.ops.concatenate([rows[name] for name in ("shown", "history", "place")], -1)
    head = keras.layers.Dense(1, "tanh", name="head")
    model = keras.Model(given, head(rows))
    seeded(head)
    return model


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tables, self.head = new_tables(output="concat"), keras.layers.Dense(1, "tanh")

    def call(self, x):
        return self.head(self.tables(x))


def both_rules(sparse=None):
    return ko.SparseDense(sparse or ko.RowwiseAdagrad(0.1, weight_decay=0.1), ko.FusedAdam(0.05))


class Repeating(keras.utils.PyDataset):
    def __init__(self, x, count):
        super().__init__()
        self.x, self.count = x, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.x, TARGETS


def trained(model, optimizer=None, x=None, steps=3, **options):
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    model.fit(Repeating(x or batch(), steps), verbose=0)
    return model


def numpy_pooled(table, bags, combiner, weights=None):
    table = to_numpy(table).astype("float64")
    result = np.zeros((len(bags), table.shape[1]))
    for i, bag in enumerate(bags):
        own = np.ones(len(bag)) if weights is None else np.array(weights[i])
        own = own * (np.array(bag) != -1)
        divisor = {"sum": 1, "mean": own.sum(), "sqrtn": np.sqrt(np.sum(own**2))}[combiner]
        for id_, weight in zip(bag, own, strict=True):
            if 0 <= id_ < len(table) and divisor:
                result[i] += weight / divisor * table[id_]
    return result
