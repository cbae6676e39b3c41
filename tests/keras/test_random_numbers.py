"""A replica's random numbers, against those that its rows get in one process."""

import inspect

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests import workers
from tests.keras.parity import assert_equals_one_process, assert_identical, data, network, trained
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
    assert_equals_one_process(with_layers(names, jit_compile), cluster, 1e-3, 1e-4)


@pytest.mark.parametrize("jit_compile", [False, exhaustive(True)], ids=["graph", "XLA"])
@pytest.mark.parametrize("name", [exhaustive("CutMix"), "MixUp", exhaustive("Mosaic")])
def test_layers_that_pick_other_examples_get_the_whole_batch(name, jit_compile, cluster):
    script = with_layers([name], jit_compile)
    assert_equals_one_process(script, cluster, undivided=["picks other examples"])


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


def test_a_users_own_sampling_equals_one_process(cluster):
    assert_equals_one_process(own_sampling, cluster)


@pytest.mark.parametrize(
    "options",
    [{"jit_compile": True}, {"run_eagerly": True}, exhaustive({"steps_per_execution": 2})],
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


def test_without_a_seed_the_workers_agree_and_what_cannot_be_matched_is_named(cluster):
    def twice(x, n, seed):
        return random.uniform(ops.shape(ops.concatenate([x, x])), seed=seed)[:n]

    def work(strategy):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(strategy.rank)
        found = []
        for draw in (
            lambda *_: random.normal([9]),
            twice,
            lambda x, *_: tf.random.normal(tf.shape(x)),
        ):
            with strategy.scope(), workers.logged() as lines:
                model = keras.Sequential([Sampling(draw)])
                noise = model.predict(np.zeros([6, 9], "float32"), verbose=0)
            found.append((len(np.unique(noise, axis=0)), sum("draws its own" in x for x in lines)))
        return found

    results = workers.run_strategy(work, *cluster)
    assert results[0] == [(1, 0), (6, 1), (6, 1)]
    assert_identical(results)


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
    part = philox.by_skipping(draw, arguments | {"shape": [count, width]}, skipped, width)
    assert part.numpy().tobytes() == whole[begin : begin + count].numpy().tobytes()


def normalised(scope):
    with scope():
        middle = layers.Rescaling(1.0, 100.0), layers.BatchNormalization(), layers.Dropout(0.2)
        model = network(*middle, layers.BatchNormalization())
        model.compile("sgd", "mse")
    return trained(model, *data(13), batch_size=8), model.layers[2].get_config()["synchronized"]


def test_sync_batch_norm_takes_the_statistics_of_the_global_batch(layout):
    assert not assert_equals_one_process(normalised, layout, 1e-3, 1e-4, sync_batch_norm=True)[1]


def test_it_takes_one_round_a_layer_each_way_and_is_mentioned_once_where_it_is_off():
    def work(strategy):
        rounds = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: rounds.append(strategy.stats()["rounds"])
        )
        with strategy.scope(), workers.logged() as lines:
            model = network(layers.BatchNormalization(), layers.BatchNormalization())
            model.compile("sgd", "mse")
            trained(model, *data(24), batch_size=6, epochs=1, callbacks=[note])
        return rounds[2] - rounds[1], sum("sync_batch_norm=True" in line for line in lines)

    assert workers.run_strategy(work, 2) == [(2, 1)] * 2
    assert workers.run_strategy(work, 2, sync_batch_norm=True) == [(2 + 2 * 2, 0)] * 2
