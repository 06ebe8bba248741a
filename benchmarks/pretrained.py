"""Fine-tune distilgpt2 on Python's language reference, and print the measurements as JSON.

    KERAS_BACKEND=torch python -m benchmarks.pretrained {quality,step,first_step}

quality     the held-out loss before training, and after it with each setting of `FusedAdam`
step        median milliseconds of a whole `fit` step, ours and stock AdamW's
first_step  seconds from `compile` to the end of the first step, each in a new process

The model comes from the Hugging Face hub through keras-hub, and the text ships with Python.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np
from keras.optimizers import Optimizer
from tokenizers import Tokenizer

import keras_opt as ko
from benchmarks import command
from benchmarks.figures import ACCUMULATING
from benchmarks.fit_steps import fit_sampler
from benchmarks.timing import OtherLoad, interleave

MODEL = "distilbert/distilgpt2"
TOKENS, BATCH, STEPS, HELD_OUT = 64, 2, 100, 100
ADAMW = {"learning_rate": 5e-5, "weight_decay": 0.01, "epsilon": 1e-8}
CONTENDERS = {"ours": ko.FusedAdam, "keras": keras.optimizers.AdamW}

# The weights' dtype, and the optimizer's options.
SETTINGS = {
    "float32": ("float32", {}),
    "bfloat16_state": ("float32", {"state_dtype": "bfloat16"}),
    "smallest": ("bfloat16", {"master_weights": False, "state_dtype": "int8"}),
    "leanest": ("bfloat16", ACCUMULATING),
}


def passages() -> np.ndarray:
    """Shuffled runs of tokens. Topics repeat one another, so each paragraph is kept once."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokenizer = Tokenizer.from_pretrained(MODEL).compile()
    ids = tokenizer.encode("\n".join(dict.fromkeys(paragraphs))).ids
    runs = np.array(ids[: len(ids) - len(ids) % (TOKENS + 1)], "int32").reshape(-1, TOKENS + 1)
    return np.random.default_rng(0).permutation(runs)


def next_token_task(runs: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    return {"token_ids": runs[:, :-1], "padding_mask": np.ones_like(runs[:, 1:])}, runs[:, 1:]


def language_model(dtype: str = "float32") -> keras.Model:
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.GPT2Backbone.from_preset(f"hf://{MODEL}", dtype=dtype)
    # This is GPT2CausalLM, without its `fit`, which sends all data through tf.data.
    return keras.Model(backbone.input, backbone.token_embedding(backbone.output, reverse=True))


def compiled(model: keras.Model, optimizer: Optimizer) -> keras.Model:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
    model.compile(optimizer=optimizer, loss=loss)
    return model


def measure_quality() -> dict[str, float]:
    runs = passages()
    held_out, training = runs[:HELD_OUT], runs[HELD_OUT:][: STEPS * BATCH]
    assert len(training) == STEPS * BATCH

    def held_out_loss(model: keras.Model) -> float:
        return model.evaluate(*next_token_task(held_out), batch_size=4, verbose=0)

    found = {}
    for name, (dtype, options) in SETTINGS.items():
        model = compiled(language_model(dtype), ko.FusedAdam(**ADAMW, **options))
        if not found:
            found["untrained"] = held_out_loss(model)
        batch = BATCH // options.get("gradient_accumulation_steps", 1)
        model.fit(*next_token_task(training), batch, shuffle=False, verbose=0)
        found[name] = held_out_loss(model)
        state = sum(ko.memory_report(model.optimizer).values())
        found[f"{name}_bytes"] = state / model.count_params()
    return found


def measure_step() -> dict[str, float]:
    task = next_token_task(passages()[: 5 * BATCH])
    samplers = {
        name: fit_sampler(compiled(language_model(), adamw(**ADAMW)), *task, BATCH)
        for name, adamw in CONTENDERS.items()
    }
    return interleave(samplers, rounds=3, allowance=10.0)


def first_step_seconds(name: str) -> float:
    model, task = language_model(), next_token_task(passages()[:BATCH])
    start = time.perf_counter()
    compiled(model, CONTENDERS[name](**ADAMW)).fit(*task, BATCH, verbose=0)
    return time.perf_counter() - start


def measure_first_step() -> dict[str, float]:
    load, spawn = OtherLoad(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        times = list(pool.map(first_step_seconds, 2 * list(CONTENDERS)))
    medians = {name: statistics.median(times[k::2]) for k, name in enumerate(CONTENDERS)}
    return {**medians, "other_load": load.cores()}


if __name__ == "__main__":
    command.run(__doc__, quality=measure_quality, step=measure_step, first_step=measure_first_step)
