"""`strategy.function` against `tf.function` in one plain process."""

import contextlib
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras import parity
from tests.marks import exhaustive

LAYOUTS = [exhaustive((2, 1)), (3, 1), exhaustive((2, 2))]
X, Y = parity.data(22)


class OneProcess:
    function = staticmethod(tf.function)
    experimental_distribute_dataset = staticmethod(lambda dataset: dataset)


def assert_equals_one_process(script, layout, **options):
    """`script(strategy)` uses no scope."""

    def with_strategy(scope):
        return script(getattr(scope, "__self__", OneProcess))

    return parity.assert_equals_one_process(with_strategy, layout, **options)


def batches(size=7):
    """The last has fewer rows than there are workers."""
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)


def clipped_loop(strategy):
    model = parity.network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))
    optimizer, metric = keras.optimizers.Adam(0.05, epsilon=1e-3), keras.metrics.MeanAbsoluteError()

    @strategy.function
    def step(x, y):
        with tf.GradientTape() as tape:
            predicted = model(x + 0.1 * tf.random.normal(tf.shape(x)), training=True)
            loss = tf.reduce_mean(tf.square(predicted - y))
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.5)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        metric.update_state(y, predicted)
        return {"loss": loss, "more": (norm, predicted)}

    logs = [step(x, y) for x, y in strategy.experimental_distribute_dataset(batches())]
    logs += [step(X[:7], y=Y[:7])]
    state = [x.numpy() for x in (*model.weights, *optimizer.variables)]
    return keras.tree.map_structure(np.asarray, [logs, state, metric.result()])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_step_with_means_clipping_and_metrics_equals_one_process(layout):
    assert_equals_one_process(clipped_loop, layout)


class Towers(tf.Module):
    def __init__(self):
        self.left, self.right = (tf.Variable(tf.random.normal([4, 3])) for _ in range(2))
        self.optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
        self.optimizer.build([self.left, self.right])

    def step(self, batch, scale, by_hand=False):
        with tf.GradientTape() as tape:
            scores = tf.matmul(batch["x"] @ self.left, batch["z"][0] @ self.right, transpose_b=True)
            labels = tf.range(batch["x"].shape[0])
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))
            loss = loss * scale if loss > 0 else loss
        weights = [self.left, self.right]
        gradients = tape.gradient(loss, weights)
        if by_hand:
            self.left.assign_sub(0.1 * gradients[0])
        else:
            self.optimizer.apply(gradients, weights)
        return loss


@pytest.mark.parametrize("layout", LAYOUTS[:1], ids=str)
def test_a_method_with_nested_arguments_and_bare_variables_equals_one_process(layout):
    def script(strategy):
        towers = type("Compiled", (Towers,), {"step": strategy.function(Towers.step)})()
        read = tf.function(lambda: towers.left + 0)
        before = read()
        pairs = strategy.experimental_distribute_dataset(batches(11))
        other = strategy.experimental_distribute_dataset(batches(11).map(lambda x, _: x[::-1]))
        losses = [
            towers.step({"x": x, "z": [z]}, np.float32(2), by_hand)
            for by_hand in (True, False, True)
            for (x, _), z in zip(pairs, other, strict=True)
        ]
        return [np.array(x) for x in (losses, before, read(), towers.right)]

    assert_equals_one_process(script, layout, divided=0.9)


def test_it_traces_again_when_tf_function_would():
    def script(strategy):
        def count(calls, **options):
            traces = []

            def function(x, option=None):
                traces.append(1)
                return tf.reduce_sum(getattr(x, "values", x))

            traced = strategy.function(function, **options)
            return [(float(traced(*call)), len(traces)) for call in calls]

        sizes = [[X[:n]] for n in (4, 4, 5, 6, 4)]
        things = True, 1, 1, "a", [1], (1,), {"a": X}, {"a": -X}, tf.nn.relu, tf.nn.relu
        slices = [[tf.IndexedSlices(tf.constant(x), tf.range(22))] for x in (X, -X)]
        return [
            count([*sizes, [X[:4].astype("float64")], *([X, x] for x in things), *slices]),
            count(sizes, reduce_retracing=True),
            count([*sizes, [[[1, 2, 3, 4]] * 2]], input_signature=[tf.TensorSpec([None, 4])]),
        ]

    assert_equals_one_process(script, (2, 1), divided=0)


@pytest.mark.parametrize("mode", ["eager", "xla", exhaustive("loss scale")])
def test_an_eager_step_xla_and_a_loss_scale_equal_one_process(mode):
    def script(strategy):
        model, optimizer = parity.network(), keras.optimizers.Adam(0.05)
        if mode == "loss scale":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.build(model.trainable_weights)
        forward = strategy.function(lambda x: model(x))

        @strategy.function(jit_compile=mode == "xla")
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(keras.losses.Huber()(y, forward(x)))
            optimizer.apply(tape.gradient(loss, model.trainable_weights))

        tf.config.run_functions_eagerly(mode == "eager")
        try:
            for batch in strategy.experimental_distribute_dataset(batches(11)):
                step(*batch)
        finally:
            tf.config.run_functions_eagerly(False)
        return [x.numpy() for x in (*model.weights, *optimizer.variables)]

    assert_equals_one_process(script, (2, 1))


def own_part(rank, counts=(7, 3, 0)):
    start = sum(counts[:rank])
    x, y = (z[start : start + counts[rank]] for z in (X, Y))
    return [(x[i : i + 3], y[i : i + 3]) for i in range(0, len(x), 3)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_per_worker_batches_are_joined_in_rank_order(layout):
    def work(strategy):
        own = own_part(strategy.rank)
        step = strategy.function(lambda x, y: (x - tf.reduce_mean(x), tf.reduce_sum(y)))
        dataset = tf.data.Dataset.from_generator(
            lambda: own, output_signature=(tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1]))
        )
        found = [[step(*x) for x in strategy.per_worker(y)] for y in (own, iter(own), dataset)]
        first = own[0] if own else (X[:0], Y[:0])
        found += [[step(*map(strategy.per_worker, first))]]
        return keras.tree.map_structure(np.asarray, found)

    steps = [X[[0, 1, 2, 7, 8, 9]], X[3:6], X[6:7]], [Y[[0, 1, 2, 7, 8, 9]], Y[3:6], Y[6:7]]
    expected = [(x - x.mean(), y.sum()) for x, y in zip(*steps, strict=True)]
    for result in workers.run_strategy(work, *layout):
        parity.assert_close(result, [expected] * 3 + [expected[:1]])


def test_unseeded_variables_start_from_the_chiefs_and_the_update_is_divided():
    def work(strategy):
        keras.utils.set_random_seed(strategy.rank)
        model, optimizer = parity.network(keras.layers.Dropout(0.5)), keras.optimizers.Adam()
        before = model.get_weights()

        @strategy.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        step(X)
        report, state = strategy.explain(step), optimizer.variables[-1].value.values[0]
        return (
            before,
            model.get_weights(),
            report.divided,
            report.collectives,
            bool(state.crossdev_region),
        )

    (start, chiefs, *facts), (_, others, *_) = workers.run_strategy(work, 2)
    np.testing.assert_equal(others, chiefs)
    parity.assert_close(chiefs, start, atol=1.1e-3)
    assert facts == [1, 1, True]


def test_what_would_not_equal_one_process_is_an_error():
    def work(strategy):
        weight = tf.Variable(1.0, name="gain")
        step = strategy.function(lambda x, n=0: weight.assign_add(tf.reduce_mean(x)))
        data = strategy.experimental_distribute_dataset(batches())
        x, _ = next(iter(data))
        errors = [
            workers.error_of(step, X + strategy.rank),
            workers.error_of(step, x / 255),
            workers.error_of(step, x, strategy.rank),
            workers.error_of(step, iter(data)),
            workers.error_of(tf.function(lambda: step(X))),
            workers.error_of(strategy.function(lambda i=iter(data): next(i))),  # noqa: B008
            workers.error_of(strategy.function(lambda i=iter(batches()): next(i))),  # noqa: B008
            workers.error_of(strategy.function(lambda x: x * strategy.rank), X),
        ]
        with strategy.alone():
            errors.append(workers.error_of(step, x))
        step(x)
        weight.assign_add(strategy.rank)
        return [*errors, workers.error_of(step, x)]

    expected = [
        *[("MismatchError", "strategy.per_worker(dataset)")] * 3,
        ("CrossDevError", "pass it each batch"),
        ("CrossDevError", "Call it from Python"),
        ("CrossDevError", "cannot read a distributed dataset"),
        ("CrossDevError", "pass it each batch"),
        ("MismatchError", "different models"),
        ("CrossDevError", "strategy.alone()"),
        (
            "MismatchError",
            "After step 2, the replicas no longer hold the same variables:\n  'gain'",
        ),
    ]
    for errors in workers.run_strategy(work, 2):
        for (kind, message), (wanted, words) in zip(errors, expected, strict=True):
            assert kind == wanted and words in message, message


def test_it_keeps_neither_the_object_of_a_method_nor_an_argument_alive():
    def work(strategy):
        class Doubler:
            @strategy.function
            def double(self, x):
                return 2 * x

        doubler = Doubler()
        result, reference = float(doubler.double(tf.constant(2.0))), weakref.ref(doubler)
        apply = strategy.function(lambda one, x: one.double(x))
        result += float(apply(doubler, tf.constant(0.0)))
        del doubler
        gc.collect()
        return result, reference()

    assert workers.run_strategy(work, 1) == [(4, None)]


def test_a_call_under_a_tape_is_refused_unless_that_has_stopped_recording():
    strategy = tf_crossdev.MultiWorkerStrategy()
    double = strategy.function(lambda x: 2 * x)
    with contextlib.closing(strategy), tf.GradientTape() as tape:
        with pytest.raises(tf_crossdev.CrossDevError, match="under a GradientTape"):
            double(tf.ones([2]))
        with tape.stop_recording():
            assert double(tf.ones([2])).numpy().tolist() == [2, 2]
