"""The same numbers through every door into a step, compiled or not."""

import mmap
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    Loop,
    Pair,
    draw,
    fit,
    full_stack,
    gradients,
    make_data,
    make_model,
    make_variables,
    number,
    ours,
    overflowing,
    scaled,
)
from tests.support import BACKEND, assert_close, assert_same, snapshot, tensor

only = pytest.mark.only


def with_clocks(o):
    """A nest in which every number that a trace could freeze keeps changing."""
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=2, decay_rate=0.5)
    rule = o.FusedAdam(rate, epsilon=0.1, global_clipnorm=1.0, gradient_accumulation_steps=2)
    average = o.ExponentialAverage(o.Lookahead(rule, k=2), decay=0.9, warmup=True)
    return o.FP16Optimizer(average, scale_window=3)


def around_stock(o):
    return o.StochasticWeightAverage(
        o.FP16Optimizer(o.Lookahead(o.SGD(0.1, momentum=0.5), k=2)), start_step=0
    )


def eventful_steps():
    return [*gradients(2), overflowing(), *gradients(6, start=3)]


def values(variables):
    return [keras.ops.copy(v.value) for v in variables]


def check_compiled(nest, compile_step, dtype="float32"):
    pair = Pair(nest, dtype)
    pair.optimizer.build(pair.variables)
    step = compile_step(lambda grads: pair.optimizer.apply(grads, pair.variables))
    for grads in eventful_steps():
        step(scaled(pair.optimizer, grads, pair.variables))
    pair.loop.train(eventful_steps())
    pair.check()


def check_stateless(nest, transform=lambda function: function):
    """Carry the state by hand, and write it into the variables only for the comparison."""
    optimizer, variables, loop = nest(ours), make_variables(), Loop(nest)
    optimizer.build(variables)
    step = transform(optimizer.stateless_apply)
    state, weights = values(optimizer.variables), values(variables)
    for grads in eventful_steps():
        weights, state = step(state, [tensor(g * loop.scaler.scale) for g in grads], weights)
        loop.train([grads])
    for target, value in zip([*variables, *optimizer.variables], [*weights, *state], strict=True):
        target.assign(value)
    loop.check(optimizer, variables)


def test_apply_gradients_takes_an_iterator_and_returns_the_iterations():
    pair = Pair(full_stack)
    for count, grads in enumerate(gradients(3), start=1):
        pairs = zip(scaled(pair.optimizer, grads, pair.variables), pair.variables, strict=True)
        assert number(pair.optimizer.apply_gradients(pairs)) == count
        pair.loop.train([grads])
    pair.check()


def test_stateless_apply_equals_apply():
    check_stateless(with_clocks)


@pytest.mark.parametrize(
    "nest", [full_stack, pytest.param(around_stock, marks=only("jax", "torch"))]
)
def test_stateless_apply_changes_neither_its_arguments_nor_the_variables(nest):
    pair = Pair(nest).train(gradients(2))
    optimizer, variables = pair.optimizer, pair.variables
    state, weights = values(optimizer.variables), values(variables)
    grads = scaled(optimizer, draw(3), variables)
    watched = [*state, *weights, *grads, *optimizer.variables, *variables]
    before = snapshot(watched)
    new_weights, new_state = optimizer.stateless_apply(state, grads, weights)
    assert_same(watched, before)
    assert_close(new_weights, pair.loop.train([draw(3)]).weights)
    assert len(new_state) == len(state)


@only("torch")
def test_stateless_apply_shields_its_arguments_from_stock_adam():
    optimizer, variables = ko.Lookahead(keras.optimizers.Adam(0.1)), make_variables()
    optimizer.build(variables)
    state, weights = values(optimizer.variables), values(variables)
    before = snapshot([*state, *weights])
    new_weights, _ = optimizer.stateless_apply(state, [tensor(g) for g in draw(1)], weights)
    assert_same([*state, *weights], before)
    expected = [w - 0.1 * np.sign(g) for w, g in zip(draw(0), draw(1), strict=True)]
    assert_close(new_weights, expected)


@only("tensorflow")
def test_stateless_apply_refuses_a_stock_rule_on_tensorflow():
    optimizer, variables = around_stock(ours), make_variables()
    optimizer.build(variables)
    grads = [tensor(g) for g in draw(1)]
    with pytest.raises(ValueError, match="stateless_apply"):
        optimizer.stateless_apply(values(optimizer.variables), grads, values(variables))
    assert_same(variables, draw(0))


@only("jax")
@pytest.mark.parametrize("nest", [with_clocks, around_stock])
def test_jax_jit_with_donated_state(nest):
    import jax

    check_stateless(nest, lambda step: jax.jit(step, donate_argnums=(0, 2)))


@only("jax")
def test_jax_jit_leaves_arguments_that_are_not_donated():
    import jax

    optimizer, variables = full_stack(ours), make_variables()
    optimizer.build(variables)
    state, weights = values(optimizer.variables), values(variables)
    before = snapshot([*state, *weights])
    step = jax.jit(optimizer.stateless_apply)
    new_weights, _ = step(state, scaled(optimizer, draw(1), variables), weights)
    assert_close(new_weights, Loop(full_stack).train([draw(1)]).weights)
    assert_same([*state, *weights], before)


@only("tensorflow")
@pytest.mark.parametrize(
    ("nest", "dtype"),
    [(with_clocks, "float32"), (full_stack, "bfloat16"), (around_stock, "float16")],
)
def test_tf_function(nest, dtype):
    import tensorflow as tf

    check_compiled(nest, tf.function, dtype)


@only("tensorflow")
@pytest.mark.parametrize("nest", [with_clocks, around_stock])
def test_tf_function_under_xla(nest):
    import tensorflow as tf

    check_compiled(nest, lambda step: tf.function(step, jit_compile=True))


@only("tensorflow")
def test_a_read_in_a_graph_sees_the_step_before_it_and_not_the_one_after():
    import tensorflow as tf

    pair = Pair(full_stack)
    pair.optimizer.build(pair.variables)

    @tf.function
    def step(grads):
        before = [tf.identity(v.value) for v in pair.variables]
        pair.optimizer.apply(grads, pair.variables)
        return before, [tf.identity(v.value) for v in pair.variables]

    before, after = step(scaled(pair.optimizer, draw(1), pair.variables))
    assert_same(before, draw(0))
    assert_close(after, pair.loop.train([draw(1)]).weights)


@only("torch")
def test_torch_compile_traces_the_step_whole_and_once():
    import torch

    graphs = []

    def count_and_compile(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_step(step):
        return torch.no_grad()(torch.compile(step, backend=count_and_compile, fullgraph=True))

    check_compiled(full_stack, compile_step)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("nest", "options"),
    [
        pytest.param(with_clocks, {}, id="default"),
        pytest.param(around_stock, {}, id="stock_rule"),
        pytest.param(full_stack, {"run_eagerly": True}, id="eager", marks=only(path="fused")),
        pytest.param(
            with_clocks,
            {"steps_per_execution": 4},
            id="steps_per_execution",
            marks=only("jax", "tensorflow"),
        ),
        pytest.param(
            full_stack,
            {"jit_compile": True},
            id="xla",
            marks=only("tensorflow", path="fused"),
        ),
    ],
)
def test_fit(nest, options):
    model, (x, y) = make_model(nest(ours), **options), make_data(8, spoiled=[2])
    fit(model, x, y, epochs=2)
    Loop(nest).fit(x, y, epochs=2).check(model.optimizer, model.weights)


def bytes_allocated_on_jax(optimizer, grads, variables):
    import jax

    # JAX pairs donated inputs with outputs by their order, so the weights go first, as in `fit`.
    def step(weights, state, grads):
        return optimizer.stateless_apply(state, grads, weights)

    arguments = values(variables), values(optimizer.variables), grads
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    memory = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def bytes_allocated_on_tensorflow(optimizer, grads, variables):
    import tensorflow as tf

    step = tf.function(lambda grads: optimizer.apply(grads, variables))
    step(grads)
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step(grads)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def bytes_allocated_on_torch(optimizer, grads, variables):
    import torch

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        optimizer.apply(grads, variables)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)


@only(path="fused")
@pytest.mark.parametrize(
    ("nest", "dtype"),
    [(lambda o: o.FusedAdam(0.1), "float32"), (full_stack, "bfloat16"), (with_clocks, "float32")],
    ids=["adam", "full_stack", "accumulation"],
)
def test_the_fused_step_allocates_nothing_of_the_size_of_a_variable(nest, dtype):
    measure = {
        "jax": bytes_allocated_on_jax,
        "tensorflow": bytes_allocated_on_tensorflow,
        "torch": bytes_allocated_on_torch,
    }[BACKEND]
    size = 200_003
    optimizer, variables = nest(ours), make_variables(dtype, [(size,)])
    optimizer.build(variables)
    grads = scaled(optimizer, draw(1, [(size,)]), variables)
    if BACKEND == "tensorflow":
        # TensorFlow counts only with some allocators, and a count of zero would prove nothing.
        copying = SimpleNamespace(apply=lambda grads, variables: grads[0] * 2)
        if measure(copying, grads, variables) < size:
            pytest.skip("this build of TensorFlow does not count its CPU allocations")
    assert measure(optimizer, grads, variables) < size / 4


@only("jax", path="fused")
@pytest.mark.parametrize(
    ("nest", "calls"),
    [
        (lambda o: o.FusedAdam(0.1, weight_decay=0.1), 1),
        (full_stack, 2),
        (lambda o: o.ModelAverage(o.ExponentialAverage(o.Lookahead(o.FusedAdam(0.1)))), 1),
        (lambda o: o.ModelAverage(o.ExponentialAverage(o.SGD(0.1))), 1),
    ],
    ids=["adam", "measure_and_update", "three_wrappers", "around_stock"],
)
def test_a_step_is_one_native_pass_and_one_more_to_measure(nest, calls):
    import jax

    optimizer, variables = nest(ours), make_variables()
    optimizer.build(variables)
    arguments = values(optimizer.variables), values(variables), values(variables)
    program = str(jax.make_jaxpr(optimizer.stateless_apply)(*arguments))
    assert program.count("ffi_call") == calls
    assert "callback" not in program


@only("jax")
@pytest.mark.uses_keras_ops
def test_a_step_can_be_mapped_and_differentiated():
    import jax

    optimizer = ko.Lookahead(ko.FusedSGD(0.25, global_clipnorm=100.0), k=1)
    optimizer.build(make_variables()[1:])
    state, starts = values(optimizer.variables), tensor(draw(0)[0])

    def step(w):
        return optimizer.stateless_apply(state, [w * w], [w])[0][0]

    assert_close([jax.vmap(step)(starts)], [starts - starts**2 / 8])
    slope = jax.grad(lambda w: step(w).sum())
    assert_close([slope(starts[0]), jax.jit(slope)(starts[0])], [1 - starts[0] / 4] * 2)


@only("torch")
def test_a_variable_that_is_a_view_stays_tied():
    import torch

    encoder = torch.ones(2, 3)
    decoder = keras.Variable(torch.nn.Parameter(encoder.T))
    ko.Lookahead(ko.FusedSGD(0.5), k=1).apply([torch.arange(6.0).reshape(3, 2)], [decoder])
    assert_close([encoder], [1 - np.arange(6).reshape(3, 2).T / 4])


@only("jax", "tensorflow", path="fused")
def test_eager_steps_keep_no_code_for_each_set_of_gradients_or_arguments():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20

    variables = make_variables(shapes=[(4,)] * 20)
    optimizer, random = ko.FusedAdam(global_clipnorm=1.0), np.random.default_rng(0)
    for step in range(110):
        if step == 10:
            before = megabytes()
        optimizer.weight_decay = random.random()
        optimizer.apply(
            [np.ones(4) if random.random() < 0.5 else None for _ in range(20)], variables
        )
    assert megabytes() - before < 10
