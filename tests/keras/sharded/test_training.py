import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import tf_crossdev
from tests import workers
from tests.keras.parity import assert_close, assert_identical
from tests.keras.sharded.models import START, X, Y, build, fit, rows_of
from tests.marks import IS_OLD_KERAS, exhaustive
from tf_crossdev import ShardedEmbedding


class OwnStep(keras.Model):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch, self(batch[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


DECAY = optimizers.schedules.ExponentialDecay(0.3, 2, 0.5)
VARIANTS = {
    "Adagrad": lambda: [optimizers.Adagrad(DECAY)],
    "SGD": lambda: [optimizers.SGD(0.1)],
    "scaled and clipped": lambda: [
        optimizers.LossScaleOptimizer(optimizers.Adagrad(DECAY, global_clipnorm=0.3))
    ],
    "clipnorm": lambda: [optimizers.Adagrad(0.3, clipnorm=0.1)],
    "clipvalue": lambda: [optimizers.SGD(0.3, clipvalue=0.05)],
    "own step": lambda: [optimizers.Adagrad(0.3), OwnStep],
}


def script(name, sharded, scope=contextlib.nullcontext, **options):
    with scope():
        model = build(sharded, *VARIANTS[name](), **options)
    history = fit(model, batch_size=3).history
    predictions = model.predict(X, batch_size=3, verbose=0)
    return rows_of(model), history, predictions, model.evaluate(X, Y, verbose=0)


@functools.cache
def with_keras_embedding(name):
    return script(name, False)


def on_workers(function, layout, **options):
    """Returns the result that all workers share. Fails if the work was not divided."""

    def work(strategy):
        with workers.logged() as lines:
            return function(strategy), [line for line in lines if "is divided" in line]

    results, warnings = zip(*workers.run_strategy(work, *layout, **options), strict=True)
    assert_identical(results)
    assert not warnings[0]
    return results[0]


@pytest.mark.parametrize(
    "layout", [exhaustive((1, 1)), (2, 1), exhaustive((3, 1)), exhaustive((2, 2))], ids=str
)
@pytest.mark.parametrize(
    "name",
    [
        "scaled and clipped",
        *map(exhaustive, ["Adagrad", "SGD", "clipnorm", "clipvalue", "own step"]),
    ],
)
def test_training_equals_keras_embedding(name, layout):
    assert_close(
        on_workers(lambda s: script(name, True, s.scope), layout), with_keras_embedding(name)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, exhaustive({"run_eagerly": True})], ids=str)
@pytest.mark.parametrize("name", [exhaustive("Adagrad"), "scaled and clipped"])
def test_it_needs_no_strategy(name, options):
    assert_close(script(name, True, **options), with_keras_embedding(name))


@pytest.mark.exhaustive
def test_it_trains_across_hosts(hosts):
    results = hosts.run(
        lambda _: script("Adagrad", True, tf_crossdev.MultiWorkerStrategy().scope), [0, 1, 0]
    )
    assert_identical(results)
    assert_close(results[0], with_keras_embedding("Adagrad"))


@pytest.mark.parametrize("layout", [exhaustive((1, 1)), (2, 1), exhaustive((3, 1))], ids=str)
def test_adam_is_lazy_in_a_custom_training_loop(layout):
    batches, table = np.split(X[0], [3, 6, 9, 12]), START["words"].astype(float)

    def work(strategy):
        with strategy.scope():
            layer, adam = ShardedEmbedding(None, 2), optimizers.Adam(0.1)
        layer.set_rows(range(11), START["words"])

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(ids) ** 2) / 2
            adam.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

        traced = tf.function(lambda ids: strategy.run(step, [ids]))
        for ids in strategy.experimental_distribute_dataset(
            tf.data.Dataset.from_tensor_slices(X[0]).batch(3)
        ):
            traced(ids)
        return layer.get_rows(range(11))

    first, second = np.zeros_like(table), np.zeros_like(table)
    for step, ids in enumerate(batches, 1):
        rows, counts = np.unique(ids, return_counts=True)
        # As in Keras, each occurrence of an id is squared by itself.
        first[rows] += 0.1 * (counts[:, None] * table[rows] - first[rows])
        second[rows] += 0.001 * (counts[:, None] * table[rows] ** 2 - second[rows])
        rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        table[rows] -= rate * first[rows] / (np.sqrt(second[rows]) + 1e-7)
    assert_close(on_workers(work, layout), table)


def test_an_overflow_in_one_tables_gradient_skips_the_step_everywhere():
    def work(strategy):
        with strategy.scope():
            layer, scaling = (
                ShardedEmbedding(None, 2),
                optimizers.LossScaleOptimizer(optimizers.SGD(1.0)),
            )

        def step():
            with tf.GradientTape() as tape:
                loss = (
                    tf.reduce_sum(layer(tf.constant([strategy.rank]))) * [1, np.inf][strategy.rank]
                )
            scaling.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

        strategy.run(step)
        return layer.num_rows(), float(scaling.dynamic_scale)

    assert workers.run_strategy(work, 2) == [(0, 2**14)] * 2


@pytest.mark.parametrize("tables", [3, exhaustive(2), exhaustive(5)])
def test_all_tables_share_three_collectives_and_send_each_distinct_id_once(tables):
    def work(strategy):
        def traffic(repeats):
            with strategy.scope():
                ids = keras.Input([repeats], dtype="int64")
                rows = keras.layers.Add()(
                    [ShardedEmbedding(None, 64, combiner="sum")(ids) for _ in range(tables)]
                )
                model = keras.Model(ids, keras.layers.Dense(1)(rows))
                model.compile("sgd", "mse")
            seen, x = [], np.tile(np.arange(32)[:, None] % 8, repeats)
            note = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, **__: seen.append(strategy.stats())
            )
            model.fit(x, np.ones(32), 8, shuffle=False, verbose=0, callbacks=[note])
            return [seen[2][key] - seen[1][key] for key in ("rounds", "bytes_sent")]

        return traffic(1), traffic(50)

    few, repeated = workers.run_strategy(work, 2)[0]
    assert few == repeated and few[0] == 2 + 3


def test_ids_that_follow_from_other_rows_are_looked_up_after_those():
    class Chained(keras.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = ShardedEmbedding(4, 1), ShardedEmbedding(4, 1)

        def call(self, ids):
            return self.second(tf.cast(self.first(ids)[:, 0], tf.int64))

    def work(strategy):
        with strategy.scope():
            layer = Chained()
        layer.first.set_rows(range(4), [[3], [2], [1], [0]])
        layer.second.set_rows(range(4), [[0], [10], [20], [30]])
        return (
            tf.function(lambda x: strategy.run(layer, [x]))(tf.constant([strategy.rank]))
            .numpy()
            .item()
        )

    assert workers.run_strategy(work, 2) == [30, 20]


def test_any_id_gets_the_same_initial_row_on_any_number_of_workers_and_is_added_only_by_training():
    ids = np.array([[-1, 2**63 - 1], [-(2**63), 2**32], [7, 7]])

    def run(scope):
        keras.utils.set_random_seed(3)
        with scope():
            layer = ShardedEmbedding(None, 4)
            model = keras.Sequential([keras.Input([2], dtype="int64"), layer])
            model.compile(optimizers.SGD(1.0), "mse")
        first, counts = model.predict(ids, verbose=0), [layer.num_rows()]
        model.fit(ids, np.ones([3, 2, 4]), verbose=0)
        return first, layer.get_rows(ids), [*counts, layer.num_rows()], layer.get_rows(range(5000))

    first, trained, counts, many = on_workers(lambda strategy: run(strategy.scope), (2, 1))
    assert_close((first, trained, counts, many), run(contextlib.nullcontext))
    assert counts == [0, 5] and (trained > first).all() and len(np.unique(many, axis=0)) == 5000
    assert np.std(np.delete(many, 7, 0)) == pytest.approx(0.1 / 12**0.5, 0.03)


@pytest.mark.parametrize("combiner", [None, "sum", "mean", "sqrtn"])
def test_dense_ragged_and_sparse_ids_give_the_same_rows(combiner):
    layer, table = ShardedEmbedding(11, 2, mask_zero=True, combiner=combiner), START["words"]
    layer.set_rows(range(11), table)
    lists = [[3, 3, 10], [], [5]]
    ragged = tf.ragged.constant(lists)
    if combiner is None:
        assert_close(layer(ragged).flat_values.numpy(), table[[3, 3, 10, 5]])
        assert layer.compute_mask(ragged.to_tensor()).numpy().sum(1).tolist() == [3, 0, 1]
    power = {None: 0, "sum": 0, "mean": 1, "sqrtn": 0.5}[combiner]
    expected = np.array([table[own].sum(0) / max(1, len(own)) ** power for own in lists])
    for ids in [ragged.to_tensor(), ragged.to_sparse(), *[ragged] * bool(combiner)]:
        for call in (layer, tf.function(layer)):
            assert_close(call(ids).numpy(), expected if combiner else table[ragged.to_tensor()])


def test_an_id_outside_of_the_table_is_named_on_all_workers():
    def work(strategy):
        with strategy.scope():
            model = build(True, "sgd")
        x = [X[0], np.where(np.arange(13) == 4, 5, X[1]), X[2]]
        in_fit = workers.error_of(model.fit, x, Y, shuffle=False, verbose=0)[1]
        return in_fit, workers.error_of(model.get_layer("words").get_rows, [-strategy.rank])

    for in_fit, eagerly in workers.run_strategy(work, 2):
        assert "The id 5 is outside of the layer `places`, whose ids go from 0 to 4." in in_fit
        assert (
            eagerly[0] == "ValueError" and "The id -1 is outside of the layer 'words'" in eagerly[1]
        )


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("Adafactor", {}, "spans rows"),
        ("Lamb", {}, "depends on other rows"),
        *[("Muon", {"exclude_embeddings": False}, "depends on other rows")] * (not IS_OLD_KERAS),
        ("Adam", {"use_ema": True}, "use_ema"),
        ("SGD", {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
    ],
)
def test_an_optimizer_that_cannot_work_row_by_row_is_refused(kind, options, words):
    layer, optimizer = ShardedEmbedding(9, 8, name="t"), getattr(optimizers, kind)(**options)
    with pytest.raises(ValueError, match=f"'t' is trained row by row.*{kind}.*{words}"):
        optimizer.apply(
            [tf.IndexedSlices(tf.ones([1, 8]), tf.constant([2]))], layer.trainable_weights
        )


@pytest.mark.parametrize(
    "kind", ["Nadam", "AdamW", "RMSprop", "Ftrl", "Lion", "Adamax", "Adadelta"]
)
def test_where_every_row_is_touched_other_optimizers_equal_keras(kind):
    def trained(layer):
        optimizer, ids = getattr(optimizers, kind)(0.1), tf.constant([0, 1, 2, 3, 4, 1])
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(ids) ** 2)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return layer(ids).numpy()

    (ours := ShardedEmbedding(5, 2)).set_rows(range(5), START["places"])
    assert_close(trained(ours), trained(keras.layers.Embedding(5, 2, weights=[START["places"]])))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ShardedEmbedding(0, 2), "input_dim"),
        (lambda: ShardedEmbedding(3, 2.5), "output_dim"),
        (lambda: ShardedEmbedding(3, 2, combiner="max"), "combiner"),
        (lambda: ShardedEmbedding(3, 2, "orthogonal"), "set_rows"),
        (lambda: ShardedEmbedding(None, 2, "he_normal"), "needs an input_dim"),
        (lambda: ShardedEmbedding(3, 2).get_rows(["a"]), "input_dim=None"),
        (lambda: ShardedEmbedding(3, 2).get_rows([0.5]), "integers or strings"),
        (lambda: ShardedEmbedding(3, 2).set_rows([0], [[1, 2, 3]]), "shape"),
    ],
)
def test_bad_arguments_are_named(call, words):
    assert words in workers.error_of(call)[1]


def test_an_initializer_that_scales_by_the_table_takes_its_true_size():
    rows = ShardedEmbedding(10**6, 16, "glorot_uniform").get_rows(range(2000))
    assert np.std(rows) == pytest.approx((2 / (10**6 + 16)) ** 0.5, 0.03)


def test_an_optimizer_whose_state_another_has_replaced_is_refused():
    layer, first, second = ShardedEmbedding(3, 1), optimizers.Adam(), optimizers.Adam()
    step = [tf.IndexedSlices(tf.ones([1, 1]), tf.constant([2]))], layer.trainable_weights
    for optimizer in (first, optimizers.SGD(), first, second):
        optimizer.apply(*step)
    assert "Another optimizer has trained" in workers.error_of(first.apply, *step)[1]
