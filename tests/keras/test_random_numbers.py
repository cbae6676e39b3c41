"""A replica's random numbers, against those that its rows get in one process."""

import contextlib
import inspect

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests import workers
from tests.keras.parity import (
    assert_close,
    assert_equals_one_process,
    assert_identical,
    data,
    network,
    trained,
)
from tests.marks import exhaustive
from tf_crossdev._util.tensors import philox

IMAGE, SEQUENCE = (8, 8, 3), (3, 4)
BOTH = {"dropout": 0.3, "recurrent_dropout": 0.3}


def cell(kind):
    return lambda: (layers.RNN(kind(2, **BOTH)), SEQUENCE)


def on_images(kind, *args, **options):
    return lambda: (kind(*args, **options), IMAGE)


def on(shape, kind, *args, **options):
    return lambda: (kind(*args, **options), shape)


def attention(kind, *args):
    def make():
        layer = kind(*args, dropout=0.3)
        return (lambda x: layer(x, x) if args else layer([x, x])), SEQUENCE

    return make


# Those that need more than their defaults, and a factor.
RECIPES = {
    **{
        name: on(SEQUENCE, getattr(layers, name), 2, **BOTH)
        for name in ("GRU", "LSTM", "SimpleRNN")
    },
    **{
        f"{name}Cell": cell(getattr(layers, f"{name}Cell")) for name in ("GRU", "LSTM", "SimpleRNN")
    },
    **{
        f"ConvLSTM{n}D": on((2, *[2] * n, 1), getattr(layers, f"ConvLSTM{n}D"), 1, 1, **BOTH)
        for n in (1, 2, 3)
    },
    **{
        f"SpatialDropout{n}D": on((*[2] * n, 3), getattr(layers, f"SpatialDropout{n}D"), 0.4)
        for n in (1, 2, 3)
    },
    "Attention": attention(layers.Attention),
    "AdditiveAttention": attention(layers.AdditiveAttention),
    "MultiHeadAttention": attention(layers.MultiHeadAttention, 2, 3),
    "GroupedQueryAttention": attention(layers.GroupQueryAttention, 3, 2, 1),
    "RandomCrop": on_images(layers.RandomCrop, 5, 6),
    "RandomTranslation": on_images(layers.RandomTranslation, 0.3, 0.3),
    "RandomZoom": on_images(layers.RandomZoom, 0.3, 0.3),
    "RandomShear": on_images(layers.RandomShear, 0.3, 0.3),
    "RandomPosterization": on_images(layers.RandomPosterization, (2, 6)),
    "RandomColorJitter": on_images(layers.RandomColorJitter, (0, 255), 0.3, 0.3, (0.3, 0.7), 0.3),
    "Solarization": on_images(layers.Solarization, 0.3, 0.7),
    "AugMix": on_images(layers.AugMix, num_chains=1, chain_depth=1, all_ops=False),
    "RandAugment": on_images(layers.RandAugment, num_ops=1),
}
MIXING = {"CutMix", "MixUp", "Mosaic"}
QUICK = ["MultiHeadAttention", "RandomFlip", "SimpleRNN", "SpatialDropout1D"]
ALONE = ["AugMix", "RandAugment", "RandomElasticTransform"]  # Their graphs are large.


def draws_random_numbers(kind):
    """By Keras's own signatures, so that a new layer is not missed."""
    parameters = set(inspect.signature(kind.__init__).parameters)
    return issubclass(kind, keras.Layer) and bool(parameters & {"seed", "dropout"})


KINDS = {kind.__name__: kind for kind in vars(layers).values() if isinstance(kind, type)}
# These two wrap models of JAX, which draws by itself.
NAMES = sorted({x for x in KINDS if draws_random_numbers(KINDS[x])} - {"FlaxLayer", "JaxLayer"})


def made(name):
    if name in RECIPES:
        return RECIPES[name]()
    kind = KINDS[name]
    first = next(iter(inspect.signature(kind).parameters.values()))
    return (kind(0.4) if first.default is first.empty else kind()), IMAGE


def with_layers(names, jit_compile):
    """One model with a branch for each. Its last batches leave replicas short, and empty."""
    if jit_compile and {"CutMix", "MixUp", "RandomElasticTransform"} & set(names):
        pytest.skip("XLA cannot compile it in one process either")

    def script(scope):
        with scope():
            source, branches = keras.Input([192]), []
            for layer, shape in map(made, names):
                taken = layers.Reshape(shape)(source[:, : int(np.prod(shape))])
                flat = layers.Flatten()(layer(taken * 255 if shape == IMAGE else taken))
                branches.append(layers.Dense(1)(flat / 255 if shape == IMAGE else flat))
            model = keras.Model(source, layers.Concatenate()([*branches, branches[0]]))
            model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
        x, y = np.random.default_rng(0).random((13, 192), "float32"), data(13)[1]
        if "RandomElasticTransform" in names:  # In one process, a short batch all gets one image.
            return trained(model, x[:8], y[:8], batch_size=8)
        short = trained(model, x, y, batch_size=8, epochs=1)
        return short, trained(model, x[:1], y[:1], epochs=1) if names == QUICK else []

    return script


OTHERS = [name for name in NAMES if name not in {*MIXING, *QUICK, *ALONE}]
GROUPS = [*(OTHERS[i::8] for i in range(8)), *([name] for name in ALONE)]


@pytest.mark.parametrize("jit_compile", [False, exhaustive(True)], ids=["graph", "XLA"])
@pytest.mark.parametrize("names", [QUICK, *map(exhaustive, GROUPS)], ids="+".join)
def test_every_random_layer_of_keras_equals_one_process(names, jit_compile, cluster):
    assert_equals_one_process(with_layers(names, jit_compile), cluster, 1e-3, 1e-4, divided=0)


@pytest.mark.parametrize("jit_compile", [False, exhaustive(True)], ids=["graph", "XLA"])
@pytest.mark.parametrize("name", [exhaustive("CutMix"), "MixUp", exhaustive("Mosaic")])
@pytest.mark.exhaustive
def test_layers_that_pick_other_examples_equal_one_process(name, jit_compile, cluster):
    script = with_layers([name], jit_compile)
    assert_equals_one_process(script, cluster, divided=0)


class Sampling(keras.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator = draw, keras.random.SeedGenerator()

    def call(self, x):
        return x + ops.cast(self.draw(x, ops.shape(x)[0], self.generator), x.dtype)

    def compute_output_shape(self, shape):
        return shape


random = keras.random
SAMPLERS = [
    lambda x, n, seed: random.normal([n, 3]),
    lambda x, n, seed: random.normal([n, 1], seed=5, dtype="float64"),
    lambda x, n, seed: random.uniform([3], seed=seed),  # As long as a replica's rows, by chance.
    lambda x, n, seed: ops.transpose(random.uniform([3, n], seed=seed)),
    lambda x, n, seed: ops.reshape(random.dropout(ops.reshape(x, [-1]), 0.5, seed=seed), [-1, 3]),
    lambda x, n, seed: random.dropout(x, 0.5, [1, None], seed=seed),
    lambda x, n, seed: random.truncated_normal([n, 3], seed=seed),
    lambda x, n, seed: random.randint([n, 3], 0, 2, seed=seed),
    lambda x, n, seed: random.beta([n, 3], 1 + ops.abs(x), 2.0, seed=seed),
    lambda x, n, seed: random.binomial([n, 3], 2.0, ops.stop_gradient(ops.sigmoid(x)), seed=seed),
    lambda x, n, seed: random.categorical(x, 3, seed=seed),
]


def own_sampling(scope):
    with scope():
        model = network(*map(Sampling, SAMPLERS))
        model.compile(keras.optimizers.SGD(0.001), "mse")
    return trained(model, *data(16), batch_size=9), model.predict(data(8)[0], verbose=0)


@pytest.mark.exhaustive
def test_a_users_own_sampling_equals_one_process(cluster):
    assert_equals_one_process(own_sampling, cluster, divided=0.5)


@pytest.mark.parametrize(
    "options",
    [{"run_eagerly": True}, *map(exhaustive, [{"jit_compile": True}, {"steps_per_execution": 2}])],
    ids=str,
)
def test_dropout_equals_one_process_however_the_step_is_run(options, layout):
    def script(scope):
        with scope():
            model = network(layers.Dropout(0.4), layers.GaussianNoise(0.3))
            model.compile("sgd", "mse", **options)
        return trained(model, *data(14), batch_size=6, shuffle=True)

    assert_equals_one_process(script, layout)


def test_dropout_equals_one_process_in_a_loop_of_ones_own(cluster):
    def script(scope):
        with scope():
            layer, strategy = layers.Dropout(0.5), tf.distribute.get_strategy()
        step = tf.function(
            lambda x: strategy.gather(strategy.run(layer, [x], {"training": True}), 0)
        )
        batches = tf.data.Dataset.from_tensor_slices(data(12)[0]).batch(7)
        return [step(x).numpy() for x in strategy.experimental_distribute_dataset(batches)]

    assert_equals_one_process(script, cluster)


STATEFUL = [
    lambda x, n, _: tf.random.normal(tf.shape(x)),
    lambda x, n, _: tf.random.uniform([n, 1], seed=3),
    lambda x, n, _: tf.random.uniform([3], 0, 2, tf.int32),
    lambda x, n, _: tf.random.truncated_normal([n, 3]),
    lambda x, n, _: tf.random.shuffle(tf.stop_gradient(x)),
    lambda x, n, _: tf.random.categorical(x, 3),
    lambda x, n, _: tf.nn.dropout(x, 0.5),
    lambda x, n, _: tf.function(lambda: tf.random.normal([3]))(),
]


@pytest.mark.parametrize("steps", [1, exhaustive(2)])
def test_bare_random_ops_draw_the_numbers_of_one_process(steps, cluster):
    def script(scope):
        with scope():
            generator = tf.random.Generator.from_seed(1)
            draws = [*STATEFUL, lambda x, n, _: generator.normal([n, 3])]
            model = network(*map(Sampling, draws))
            model.compile(keras.optimizers.SGD(0.001), "mse", steps_per_execution=steps)
        return trained(model, *data(18), batch_size=7), model.predict(data(8)[0], verbose=0)

    assert_equals_one_process(script, cluster, divided=0.5)


def test_a_draw_that_is_as_long_as_the_batch_by_coincidence():
    def script(scope):
        with scope():
            model = keras.Sequential(
                [Sampling(lambda x, n, seed: random.normal((2, 1), seed=seed))]
            )
            wide = keras.Sequential([Sampling(lambda x, n, seed: random.normal((4, 1), seed=seed))])
        return model.predict(data(2)[0], verbose=0), wide.predict(data(4)[0], verbose=0)

    assert_equals_one_process(script, (2, 1))


def test_without_a_seed_the_workers_agree(cluster):
    def twice(x, n, seed):
        return random.uniform(ops.shape(ops.concatenate([x, x])), seed=seed)[:n]

    def work(strategy):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(strategy.rank)
        tf.random.set_seed(None)
        found = []
        for draw in (
            lambda *_: random.normal([9]),
            twice,
            lambda x, *_: tf.random.normal(tf.shape(x)),
            lambda x, *_: tf.random.gamma([9], 1.0),
            lambda x, *_: tf.ensure_shape(tf.numpy_function(np.random.rand, [9], tf.float64), [9]),
        ):
            with strategy.scope():
                model = keras.Sequential([Sampling(draw)])
                found.append(model.predict(np.zeros([6, 9], "float32"), verbose=0))
        return found

    results = workers.run_strategy(work, *cluster)
    assert [len(np.unique(noise, axis=0)) for noise in results[0]] == [1, 6, 6, 1, 1]
    assert_identical(results)


@pytest.mark.exhaustive
def test_bare_random_ops_resume_exactly_on_another_number_of_workers(tmp_path):
    def fit(scope, folder, stop=None):
        def interrupt(batch, logs=None):
            if int(model.optimizer.iterations) == stop:
                raise InterruptedError

        keras.utils.set_random_seed(1)
        with scope():
            model = network(*map(Sampling, STATEFUL[:5]))
            model.compile(keras.optimizers.SGD(0.01), "mse")
        callbacks = [
            keras.callbacks.BackupAndRestore(str(tmp_path / folder), save_freq=1),
            keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt),
        ]
        with contextlib.suppress(InterruptedError):
            return trained(model, *data(17), batch_size=7, epochs=3, callbacks=callbacks)["weights"]

    workers.run_strategy(lambda strategy: fit(strategy.scope, "stopped", 5), 2)
    resumed = workers.run_strategy(lambda strategy: fit(strategy.scope, "stopped"), 3)
    (undisturbed,) = workers.run(lambda _: fit(contextlib.nullcontext, "plain"), 1)
    assert_close(resumed[0], undisturbed)


@hypothesis.given(
    st.sampled_from(["uniform", "normal"]),
    st.sampled_from([tf.float16, tf.bfloat16, tf.float32, tf.float64]),
    st.integers(0, 9),
    st.integers(1, 5),
    st.integers(1, 8),
)
def test_skipping_gives_the_very_rows_of_the_whole_draw(kind, dtype, begin, count, width):
    draw = getattr(tf.raw_ops, f"StatelessRandom{kind.title()}V2")
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=[begin, width])
    arguments = {"key": key, "counter": counter, "alg": 1, "dtype": dtype}
    whole = draw(shape=[begin + count + 1, width], **arguments)
    skipped = tf.constant(begin * width, tf.int64)
    part = philox.by_skipping(
        lambda shape, counter: draw(**arguments | {"shape": shape, "counter": counter}),
        *(tf.constant([count, width]), counter, dtype),
        skipped=skipped,
        multiple=width,
    )
    assert part.numpy().tobytes() == whole[begin : begin + count].numpy().tobytes()


def normalised(scope):
    with scope():
        middle = layers.Rescaling(1.0, 100.0), layers.BatchNormalization(), layers.Dropout(0.2)
        model = network(*middle, layers.BatchNormalization())
        model.compile("sgd", "mse")
    return trained(model, *data(13), batch_size=8), model.layers[2].get_config()["synchronized"]


def test_batch_normalization_takes_the_statistics_of_the_global_batch(layout):
    assert not assert_equals_one_process(normalised, layout, 1e-3, 1e-4)[1]


def test_it_takes_one_collective_a_layer_each_way_and_none_with_each_replicas_statistics():
    def work(strategy):
        counts = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: counts.append(strategy.stats()["rounds"])
        )
        with strategy.scope():
            model = network(layers.BatchNormalization(), layers.BatchNormalization())
            model.compile("sgd", "mse")
            trained(model, *data(24), batch_size=6, epochs=1, callbacks=[note])
        return counts[2] - counts[1]

    assert workers.run_strategy(work, 2) == [2 + 2 * 2] * 2
    assert workers.run_strategy(work, 2, sync_batch_norm=False) == [2] * 2


def test_without_sync_batch_norm_each_replica_has_its_own_statistics():
    x, y = data(7, 3, 3)

    def work(strategy):
        with strategy.scope():
            first = layers.Dense(3, use_bias=False, kernel_initializer="identity")
            model = keras.Sequential([first, layers.BatchNormalization(momentum=0)])
            model.compile(keras.optimizers.SGD(1.0), "mse")
        return trained(model, x, y, epochs=1)["weights"]

    kernel, scale, offset = map(tf.Variable, [tf.eye(3), tf.ones(3), tf.zeros(3)])
    with tf.GradientTape() as tape:
        parts = [tf.matmul(own, kernel) for own in (x[:4], x[4:])]
        outputs = [
            tf.nn.batch_normalization(z, *tf.nn.moments(z, 0), offset, scale, 1e-3) for z in parts
        ]
        loss = tf.reduce_mean(tf.square(tf.concat(outputs, 0) - y))
    weights = [kernel, scale, offset]
    expected = [w - g for w, g in zip(weights, tape.gradient(loss, weights), strict=True)]
    expected += [x.mean(0), (4 * x[:4].var(0) + 3 * x[4:].var(0)) / 7]
    assert_close(
        workers.run_strategy(work, 2, sync_batch_norm=False)[0], list(map(np.array, expected))
    )
