"""fit and GradientTape train a table as they train a keras.layers.Embedding."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD
from keras_twins import (
    IDS,
    LABELS,
    START,
    assert_same_rows,
    filled,
    model_on,
    ones,
    plain,
    state,
    train,
)

import embtier
from embtier.keras import Embedding, EmbeddingBag

eager_and_traced = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function], ids=["eager", "graph"]
)


def descend(layer, optimizer, ids, factor=1.0):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(layer(tf.constant(ids, tf.int64))) * factor)
    variables = layer.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def weight_and_accumulator(table):
    (record,) = table.export(state=True)[1]
    return pytest.approx((record["weights"].item(), record["slots"].item()))


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2, "jit_compile": True}]
)
@pytest.mark.filterwarnings("ignore:Model doesn't support")
def test_fit_takes_one_step_for_two_layers_of_a_table(store, options):
    table, twin = filled(store), plain()
    model = model_on(Embedding(table), Embedding(table))
    model.compile(SGD(0.1), "mse", **options)
    assert train(model) == pytest.approx(train(model_on(twin, twin)), rel=1e-5)
    assert table.step == 3
    assert_same_rows(table, twin)


@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 0.2},
        {"global_clipnorm": 0.5},
        {"clipvalue": 0.05},
        {"gradient_accumulation_steps": 2, "clipvalue": 0.2},
        {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_the_keras_optimizer_reach_a_layer_that_is_called_twice(store, options):
    layer, twin = Embedding(filled(store, embtier.SGD(lr=9)), learning_rate="optimizer"), plain()
    losses = [
        train(model_on(each, each), SGD(**{"learning_rate": 0.1} | options), epochs=2)
        for each in (layer, twin)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert layer.table.step == 6 // options.get("gradient_accumulation_steps", 1)
    assert_same_rows(layer.table, twin)


@pytest.mark.parametrize(
    "rate, moved",
    [
        (None, 0.125 * (1 + 2 + 4) / 2),
        (0.5, 3 * 0.5),
        (keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), 1 + 0.5 + 0.25),
        ("optimizer", 1 + 2 + 4),
    ],
)
def test_learning_rates(store, rate, moved):
    layer, optimizer = Embedding(ones(store, embtier.SGD(lr=0.125)), learning_rate=rate), SGD(2.0)
    step = tf.function(lambda: descend(layer, optimizer, [5]))
    for optimizer.learning_rate in 1.0, 2.0, 4.0:  # As a callback sets it.
        step()
    assert layer.table.lookup(5) == 1 - moved


@pytest.mark.parametrize(
    "rate, change",
    [
        (0.1, lambda epoch: 0.1 if epoch else 0.0),
        (0.1, lambda epoch: 0.05 / (1 + epoch)),
        (keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), None),
        (keras.optimizers.schedules.CosineDecay(1e-9, 9, warmup_target=0.1, warmup_steps=3), None),
    ],
    ids=["from zero", "callback", "decay", "warm-up"],
)
def test_a_tables_rate_is_scaled_as_the_keras_optimizers_is(store, rate, change):
    layer, twin = Embedding(filled(store)), plain()
    for each in layer, twin:
        optimizer = SGD(rate)

        def set_rate(epoch, logs, optimizer=optimizer):
            optimizer.learning_rate = change(epoch)

        callback = keras.callbacks.LambdaCallback(on_epoch_begin=set_rate if change else None)
        train(model_on(each), optimizer, epochs=2, callbacks=[callback])
    assert_same_rows(layer.table, twin)


def test_a_rate_of_zero_moves_no_row_and_cannot_be_scaled_from(store):
    layer, optimizer = Embedding(ones(store)), SGD(0.0)
    descend(layer, optimizer, [5])
    assert layer.table.lookup(5) == 1
    optimizer.learning_rate = 0.1
    with pytest.raises(tf.errors.InvalidArgumentError, match="usual rate"):
        descend(layer, optimizer, [5])


def test_a_tables_gradient_is_clipped_as_one_over_its_layers(store):
    table, twin = filled(store), plain()
    train(model_on(Embedding(table), Embedding(table)), SGD(0.1, clipnorm=0.2))
    train(model_on(twin, twin), SGD(0.1, clipnorm=0.2))
    assert_same_rows(table, twin)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "options, remedy",
    [({"use_ema": True}, "leave out use_ema"), ({"weight_decay": 0.1}, "table's optimizer")],
)
def test_an_option_that_cannot_reach_a_table_raises_at_once(store, options, remedy, scaled):
    layer, optimizer = Embedding(filled(store)), SGD(**options)
    model = model_on(layer)
    kernel = model.layers[-1].kernel.numpy()
    with pytest.raises(ValueError, match=remedy):
        train(model, keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer)
    assert layer.table.step == 0 and np.array_equal(model.layers[-1].kernel.value, kernel)


def test_a_table_with_its_own_decay_trains_beside_dense_weights_with_theirs(store):
    layer = Embedding(ones(store, embtier.SGD(lr=1, weight_decay=0.25)))
    descend(layer, keras.optimizers.AdamW(), [5])
    assert layer.table.lookup(5) == -0.25


@eager_and_traced
@pytest.mark.parametrize("calls", [1, 2])
def test_a_penalty_on_the_anchor_names_the_remedy(store, wrap, calls):
    layer = Embedding(ones(store))

    def step():
        with tf.GradientTape() as tape:
            loss = sum(layer(tf.constant([5])) for _ in range(calls))
            loss += sum(tf.nn.l2_loss(each) for each in layer.trainable_variables)
        SGD().apply(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables)

    with pytest.raises(TypeError, match="weight_decay on the table's optimizer"):
        wrap(step)()


def test_max_norm_clips_the_stored_row_in_each_step(store):
    """torch.nn.Embedding(max_norm=1) ends at 0 too. Without the clip, the row would end at 5."""
    layer, optimizer = Embedding(ones(store, embtier.SGD(lr=0.1)), max_norm=1), SGD()
    step = tf.function(lambda factor: descend(layer, optimizer, [7], factor))
    for factor in [-1.0] * 50 + [1.0] * 10:
        step(tf.constant(factor))
    assert layer.table.lookup(7) == pytest.approx(0, abs=1e-5)


def test_an_activity_regularizer_trains_as_in_keras(store):
    layer = Embedding(filled(store), activity_regularizer="l2")
    twin = plain(activity_regularizer="l2")
    assert train(model_on(layer)) == pytest.approx(train(model_on(twin)), rel=1e-5)
    assert_same_rows(layer.table, twin)


def test_layers_of_one_table_must_agree_on_the_rate(store):
    table = filled(store)
    with pytest.raises(tf.errors.InvalidArgumentError, match="lr"):
        train(model_on(Embedding(table), Embedding(table, learning_rate=0.5)))
    assert table.step == 0


@eager_and_traced
def test_duplicates_are_summed_into_one_step(store, wrap):
    layer, optimizer = Embedding(ones(store)), SGD()
    wrap(lambda: descend(layer, optimizer, [900, 900, 900]))()
    assert weight_and_accumulator(layer.table) == (0.9, 9)


def test_accumulation_changes_nothing_before_the_step(store):
    layer, optimizer = Embedding(ones(store)), SGD(gradient_accumulation_steps=2)
    descend(layer, optimizer, [900], 2.0)  # Keras takes the mean of the passes.
    assert state(layer.table) == (0, [], b"")
    descend(layer, optimizer, [900], 2.0)
    assert weight_and_accumulator(layer.table) == (0.9, 4)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_accumulation_keeps_the_gradient_of_a_layer_that_the_last_pass_leaves_out(store, scaled):
    a, b = (Embedding(ones(store, embtier.SGD(lr=1), name)) for name in "ab")
    optimizer, anchors = SGD(gradient_accumulation_steps=2), [a.anchor, b.anchor]
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
    optimizer.build(anchors)
    for layer in a, b, b, b:
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(layer(tf.constant([7])))
        optimizer.apply(tape.gradient(loss, anchors), anchors)
    assert [(each.table.step, each.table.lookup(7)) for each in (a, b)] == [(1, 0.5), (2, -0.5)]


def test_a_new_optimizer_forgets_what_the_last_one_accumulated(store):
    layer = Embedding(ones(store))
    descend(layer, SGD(gradient_accumulation_steps=2), [1])
    descend(layer, SGD(), [2])
    assert layer.table.export()[0].tolist() == [2]


@eager_and_traced
@pytest.mark.parametrize("dynamic", [True, False])
def test_loss_scaling_gives_the_unscaled_rows_and_an_overflow_skips_the_step(store, wrap, dynamic):
    layer = Embedding(ones(store))
    optimizer = keras.optimizers.LossScaleOptimizer(SGD()) if dynamic else SGD(loss_scale_factor=64)
    optimizer.build(layer.trainable_variables)
    step = wrap(lambda factor: descend(layer, optimizer, [2**60] * 3, factor))
    step(tf.constant(1.0))
    gc.collect()  # The graph alone keeps its callbacks alive.
    if dynamic:
        step(tf.constant(1e38))
        assert optimizer.dynamic_scale.numpy() == 2**14
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
            step(tf.constant(1e38))
    assert weight_and_accumulator(layer.table) == (0.9, 9)
    step(tf.constant(1.0))
    assert layer.table.step == 2


def test_mixed_precision(store, request):
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    keras.config.set_dtype_policy("mixed_float16")
    layer, twin = Embedding(filled(store)), plain()
    for each in layer, twin:
        train(model_on(each), keras.optimizers.LossScaleOptimizer(SGD(0.1), initial_scale=64))
    assert layer(IDS).dtype == tf.float16
    assert_same_rows(layer.table, twin, 3e-4)


def test_only_an_applied_gradient_writes(store):
    table = store.create_table("t", 4)
    model = model_on(Embedding(table))
    model.compile("sgd", "mse")
    model.predict(IDS, verbose=0)
    model.evaluate(IDS, LABELS, verbose=0)
    with tf.GradientTape() as tape:
        loss = model(IDS, training=True)
    gradient = tape.gradient(loss, model.trainable_variables)[0]
    assert gradient.indices.numpy().tolist() == IDS.ravel().tolist()
    assert state(table) == (0, [], b"")
    model.train_on_batch(IDS[:1], LABELS[:1])
    assert set(table.export()[0]) == set(IDS[0])


def test_a_frozen_layer_stays_and_can_thaw(store):
    layer = Embedding(filled(store), trainable=False)
    model = model_on(layer)
    train(model)
    assert layer.table.step == 0 and np.array_equal(layer.table.export()[1], START)
    layer.trainable = True
    train(model, SGD())
    assert layer.table.step == 3


def test_a_graph_neither_drops_nor_merges_nor_reorders_calls(store):
    layer, optimizer = Embedding(ones(store, embtier.SGD(lr=1))), SGD()

    @tf.function
    def steps():
        seen = []
        for _ in range(3):
            seen.append(layer(tf.constant([7]))[0, 0])
            descend(layer, optimizer, [7])
        return seen

    assert np.array([steps(), steps()]).tolist() == [[1, 0, -1], [-2, -3, -4]]


def test_a_gradient_passes_through_branches_and_between_functions(store):
    layer, optimizer = Embedding(ones(store, embtier.SGD(lr=1))), SGD()
    inner = tf.function(lambda ids: tf.reduce_sum(layer(ids)))

    @tf.function
    def gradients(flag):
        with tf.GradientTape() as tape:
            loss = tf.cond(flag, lambda: inner(tf.constant([-(2**40)])), lambda: 0.0)
        return tape.gradient(loss, layer.trainable_variables)

    apply = tf.function(lambda grads: optimizer.apply(grads, layer.trainable_variables))
    for flag in True, False, True:
        apply(gradients(tf.constant(flag)))
        gc.collect()
    keys, rows = layer.table.export()
    assert (keys.tolist(), rows.tolist()) == ([-(2**40)], [[-1]])


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_an_eager_tape_reaches_into_a_function_and_knows_its_variables(store, kind):
    layer = kind(ones(store, embtier.SGD(lr=1)))
    forward = tf.function(layer)
    with tf.GradientTape() as tape:
        loss = forward(tf.constant([[2**60]])) + 2 * forward(tf.constant([[-3]], tf.int64))
    variables = tape.watched_variables()
    SGD().apply(tape.gradient(loss, variables), variables)
    keys, rows = layer.table.export()
    assert (layer.table.step, keys.tolist(), rows.tolist()) == (1, [-3, 2**60], [[-1], [0]])


def test_a_gradient_that_cannot_reach_the_table_raises(store):
    layer = Embedding(ones(store))
    with pytest.raises(TypeError, match="made dense"):
        SGD().apply([tf.zeros((0, 1))], layer.trainable_variables)
    with tf.GradientTape() as tape:
        loss = layer(tf.constant([5]))
    (gradient,) = tape.gradient(loss, layer.trainable_variables)
    with pytest.raises(TypeError, match="made dense"):
        tf.convert_to_tensor(gradient)
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
        tf.compat.v1.train.GradientDescentOptimizer(1).apply_gradients(
            [(gradient, layer.anchor.value)]
        )

    @tf.function
    def in_a_loop():
        with tf.GradientTape() as tape:
            loss = tf.map_fn(layer, tf.constant([[-5]]), fn_output_signature=tf.float32)
        SGD().apply(tape.gradient(loss, [layer.anchor]), [layer.anchor])

    with pytest.raises(TypeError, match="made dense"):
        in_a_loop()
    with pytest.raises(ValueError, match="clipped by norm"):
        descend(layer, SGD(gradient_accumulation_steps=2, clipnorm=1), [1])
    with pytest.raises(RuntimeError, match="jit_compile=False"):
        tf.function(layer, jit_compile=True)(tf.constant([1]))


@pytest.mark.parametrize("name", ["adam", "adamw", "adafactor", "nadam", "ftrl", "rmsprop"])
def test_the_formula_is_the_tables_under_any_keras_optimizer(store, name):
    layer, optimizer = Embedding(ones(store)), keras.optimizers.get(name)
    optimizer.exclude_from_weight_decay(var_names=["anchor"])
    optimizer.update_step = lambda *_: pytest.fail("Keras's formula ran on the anchor")
    descend(layer, optimizer, [900] * 3)
    assert weight_and_accumulator(layer.table) == (0.9, 9)
    assert optimizer.iterations.numpy() == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learning_rate_power": 0.0, "initial_accumulator_value": 0.5},
        {
            "l1_regularization_strength": 0.05,
            "l2_regularization_strength": 0.1,
            "l2_shrinkage_regularization_strength": 0.2,
            "beta": 0.3,
        },
    ],
)
def test_ftrl_matches_keras(store, options):
    """Keras's Ftrl moves every row at every step, so each batch names each row once."""
    layer, twin = Embedding(filled(store, embtier.Ftrl(learning_rate=0.3, **options))), plain()
    ids = np.resize(np.arange(len(START)), (100, 3))
    for each in layer, twin:
        train(model_on(each), keras.optimizers.Ftrl(0.3, **options), ids, batch_size=10)
    assert_same_rows(layer.table, twin)
