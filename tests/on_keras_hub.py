"""The recipe of docs/keras-hub.md, and other KerasHub models.

They need keras-hub and the Keras that it imports on, so only `make test-keras-hub` runs this file.
"""

import contextlib
import types
import warnings

import keras
import keras_hub
import numpy as np
import pytest

import keras_opt as ko
from tests.support import ROOT, assert_same, snapshot, treatments
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Layer .* does not have a `quantize` method"
)

PAGE = ROOT / "docs/keras-hub.md"
FILMS = 480


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """What the page defines, and what its model was like before it trained."""
    data, model, *training = (compile(x, str(PAGE), "exec") for x in blocks(PAGE, "py"))
    page = types.SimpleNamespace(folder=tmp_path_factory.mktemp("page"))
    with contextlib.chdir(page.folder):
        exec(data, vars(page))
        page.x, page.y = page.x[:FILMS], page.y[:FILMS]
        exec(model, vars(page))
        page.first_loss, _ = page.model.evaluate(page.features(page.x_test), page.y_test)
        page.base = snapshot(page.model.non_trainable_weights)
        for block in training:
            exec(block, vars(page))
    return page


def test_the_held_out_loss_falls(page):
    assert page.loss < 0.95 * page.first_loss
    assert page.accuracy > 0.45  # of three equal classes


def test_the_quantized_base_stays_as_it_was(page):
    frozen = page.model.non_trainable_weights
    in_int8 = sum(np.prod(v.shape) for v in frozen if v.dtype == "int8")
    assert in_int8 > 0.95 * page.model.count_params()
    assert_same(frozen, page.base)


def test_the_resumed_run_equals_the_unbroken_one(page):
    assert_same(page.resumed.weights, page.model.weights)
    assert_same(page.resumed.optimizer.variables, page.model.optimizer.variables)


def test_a_loaded_task_lacks_only_its_quantization_config(page, tmp_path):
    page.model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert type(loaded.optimizer) is ko.optimizers.AdamW
    assert_same(loaded.trainable_weights, page.model.trainable_weights)
    assert_same(loaded.non_trainable_weights, page.base)
    assert_same(loaded.optimizer.variables, page.model.optimizer.variables)
    heads = [model.backbone.pooled_dense for model in (page.model, loaded)]
    assert [head.inputs_quantizer is None for head in heads] == [True, False]


SIZES = {"vocabulary_size": 16, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 16}
HEADS = {"num_query_heads": 2, "num_key_value_heads": 1}
SMALL = {
    "GPT2": {"num_heads": 2, "dropout": 0.0},
    "Gemma": {**HEADS, "head_dim": 4},
    "Llama": HEADS,
}
TOKENS = np.random.default_rng(0).integers(16, size=(8, 5), dtype="int32")


def small_language_model(family):
    backbone = getattr(keras_hub.models, f"{family}Backbone")(**SIZES, **SMALL[family])
    return getattr(keras_hub.models, f"{family}CausalLM")(backbone=backbone, preprocessor=None)


def with_lora(is_quantized):
    keras.utils.set_random_seed(0)
    model = small_language_model("GPT2")
    if is_quantized:
        model.quantize("int8")
    model.backbone.enable_lora(2)
    model.compile(ko.optimizers.AdamW(0.05, groups=[ko.no_decay()]))
    return model


def fit(model, epochs, *callbacks):
    x = {"token_ids": TOKENS[:, :-1], "padding_mask": np.ones_like(TOKENS[:, 1:])}
    model.fit(x, TOKENS[:, 1:], 4, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_language_model_resumes_exactly_in_every_way(is_quantized, tmp_path):
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", delete_checkpoint=False)
    fit(model := with_lora(is_quantized), 1, backup)
    model.save(tmp_path / "run.keras")
    model.save_weights(tmp_path / "run.weights.h5")
    fit(model, 1)

    fit(loaded := keras.saving.load_model(tmp_path / "run.keras"), 1)
    (made_again := with_lora(is_quantized)).load_weights(tmp_path / "run.weights.h5")
    fit(made_again, 1)
    (from_archive := with_lora(is_quantized)).load_weights(tmp_path / "run.keras")
    fit(from_archive, 1)
    epochs = []
    count = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append(epoch))
    fit(restored := with_lora(is_quantized), 2, backup, count)
    assert epochs == [1]
    for other in (loaded, made_again, from_archive, restored):
        assert_same(other.weights, model.weights)


@pytest.mark.parametrize("family", SMALL)
def test_only_kernels_and_embeddings_decay(family):
    weights = small_language_model(family).trainable_weights
    for weight in weights:
        weight.assign(np.ones(weight.shape))
    optimizer = ko.optimizers.AdamW(0.5, weight_decay=0.5, groups=[ko.no_decay()])
    optimizer.apply([keras.ops.zeros(weight.shape) for weight in weights], weights)
    decayed = [bool((value < 1).any()) for value in snapshot(weights)]
    assert decayed == [weight.name.endswith(("kernel", "embeddings")) for weight in weights]
    assert set(decayed) == {False, True}


WIDTH, INNER, HEADS = 16, 24, 2
COMMON = {"vocabulary_size": 11, "num_layers": 1, "hidden_dim": WIDTH, "intermediate_dim": INNER}
GROUPED = {**COMMON, "num_query_heads": HEADS, "num_key_value_heads": 1}
SQUARE, UP, DOWN, ONE_HEAD = "[16, 16]", "[16, 24]", "[24, 16]", "[16, 8]"
models = keras_hub.models
# Each tiny model, the matrices of its kernels, and what its other tensors are.
TINY = {
    "Gemma": (
        lambda: models.GemmaBackbone(**GROUPED, head_dim=8),
        {SQUARE, ONE_HEAD, "[16, 12]", "[12, 16]"},
        {"table"},
    ),
    "Llama": (lambda: models.LlamaBackbone(**GROUPED), {SQUARE, ONE_HEAD, UP, DOWN}, {"table"}),
    "GPT-2": (
        lambda: models.GPT2Backbone(**COMMON, num_heads=HEADS, max_sequence_length=8),
        {SQUARE, UP, DOWN},
        {"table"},
    ),
    "Falcon": (
        lambda: models.FalconBackbone(**COMMON, num_attention_heads=HEADS),
        {SQUARE, UP, DOWN},
        {"table"},
    ),
    "T5": (lambda: models.T5Backbone(**COMMON, num_heads=HEADS), {SQUARE, UP, DOWN}, {"table"}),
    "Mixtral": (
        lambda: models.MixtralBackbone(**GROUPED, num_experts=3),
        {SQUARE, ONE_HEAD, "[16, 3]"},
        {"table", "unknown"},
    ),
    "ViT": (
        lambda: models.ViTBackbone((8, 8, 3), (4, 4), 1, HEADS, WIDTH, INNER),
        {"[48, 16]", SQUARE, UP, DOWN},
        {"table", "unknown"},
    ),
}


@pytest.mark.parametrize(("make", "matrices", "others"), TINY.values(), ids=TINY)
def test_muon_reads_every_variable_of_a_tiny_model(make, matrices, others):
    with warnings.catch_warnings(action="ignore"):  # T5's own layers warn of their masks
        model = make()
    optimizer = ko.FusedMuon(groups=ko.matrix_groups(model))
    optimizer.build(model.trainable_variables)
    found = treatments(optimizer)
    expected = {*(f"Muon on {x}" for x in matrices), *(f"AdamW ({x})" for x in ("vector", *others))}
    assert set(found.values()) == expected
    assert all(x.startswith("Muon") == path.endswith("/kernel") for path, x in found.items())
