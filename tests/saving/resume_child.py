"""One backend's share of `test_resume.py`.

    python -m tests.saving.resume_child {stop,resume} FOLDER

`stop` saves every run in mid-course, notes how it ends unbroken, and is killed inside a `fit`.
`resume` goes on from the files of all backends, and notes how each run ends then.
"""

import contextlib
import os
import pickle
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import keras_opt as ko
from tests import models, runs
from tests.recipes import recipe
from tests.rules.table import RULES
from tests.support import BACKEND, reference_path, snapshot

PATHS = {"fused": contextlib.nullcontext, "reference": reference_path}
MAKERS = {name: entry.make for name, entry in RULES.items()} | {"recipe": recipe.ours}
RUNS = list(runs.RUNS)
BATCH, BATCHES = 4, 5
READS_RULES_FROM = {"torch": "jax", "jax": "tensorflow", "tensorflow": "torch"}


def ending(model):
    return {"outcome": runs.outcome(model), "state": snapshot(model.optimizer.variables)}


def fit(*callbacks):
    model, count = runs.make_model("everything"), BATCH * BATCHES
    ids = (np.arange(2 * count, dtype="int32") ** 2 // 3 % runs.ROWS).reshape(count, 2)
    y = runs.numbers(0, (count, 4)).astype("float32")
    callbacks = [*callbacks, ko.callbacks.UseAverage()]
    history = model.fit(ids, y, BATCH, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
    return {**ending(model), "epochs": history.epoch}


class Kill(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)


def stop_run(name, stem):
    model = runs.make_model(name)
    runs.train(model, runs.BEFORE)

    def write():
        model.save(f"{stem}.keras")
        model.save_weights(f"{stem}.weights.h5")
        Path(f"{stem}.pickle").write_bytes(pickle.dumps(model))

    runs.save(name, model, write)
    runs.train(model, runs.AFTER)
    return ending(model)


def stop_rule(name, file):
    model = models.make_model(MAKERS[name]())
    models.train(model.optimizer, model.weights, models.gradients(4))
    model.save(file)
    return finish_rule(model)


def finish_rule(model):
    models.train(model.optimizer, model.weights, models.gradients(4, start=5))
    return snapshot([*model.weights, *model.optimizer.variables])


def stop(folder):
    endings = {"fit": fit()}
    endings |= {name: stop_rule(name, folder / f"{BACKEND}-{name}.keras") for name in MAKERS}
    for path, context in PATHS.items():
        with context():
            for name in RUNS:
                endings[name, path] = stop_run(name, folder / f"{BACKEND}-{path}-{name}")
    (folder / f"{BACKEND}.stop").write_bytes(pickle.dumps(endings))
    fit(keras.callbacks.BackupAndRestore(folder / BACKEND), Kill())


def load(name, file):
    if file.suffix == ".keras":
        return keras.saving.load_model(file)
    if file.suffix == ".pickle":
        return pickle.loads(file.read_bytes())
    model = runs.make_model(name)
    model.optimizer.build(model.trainable_variables)
    model.load_weights(file)
    return model


def resume(folder):
    # The backend and the path that wrote a file, its kind, and the path that goes on from it.
    routes = [(BACKEND, "fused", kind, "fused") for kind in ("keras", "weights.h5", "pickle")]
    routes += [
        (BACKEND, "reference", "keras", "reference"),
        (BACKEND, "reference", "weights.h5", "fused"),
        (BACKEND, "fused", "weights.h5", "reference"),
    ]
    others = sorted({file.stem for file in folder.glob("*.stop")} - {BACKEND})
    routes += [(backend, "fused", "keras", "fused") for backend in others]
    endings = {"fit": fit(keras.callbacks.BackupAndRestore(folder / BACKEND))}
    for name in MAKERS:
        writer = READS_RULES_FROM[BACKEND]
        endings[name, writer] = finish_rule(load(name, folder / f"{writer}-{name}.keras"))
    for route in routes:
        backend, written_on, kind, path = route
        with PATHS[path]():
            for name in RUNS:
                model = load(name, folder / f"{backend}-{written_on}-{name}.{kind}")
                endings[name, *route] = ending(runs.go_on(model))
    (folder / f"{BACKEND}.resume").write_bytes(pickle.dumps(endings))


if __name__ == "__main__":
    {"stop": stop, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
