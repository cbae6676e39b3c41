"""One worker sets what all must hold alike."""

import keras
import pytest
import tensorflow as tf

from tests import workers
from tests.compiler.update.test_divided import compiled
from tests.keras.parity import assert_equals_one_process, data, trained


def set_a_weight(model):
    """One number, of the part that the other worker updates."""
    weights = model.get_weights()
    weights[2][-1] += 1
    model.set_weights(weights)


def set_the_rate(model):
    model.optimizer.learning_rate = 0.5


def own_loop(wrap):
    def train(strategy, model, interfere):
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(x) - y) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        run = wrap(lambda x, y: strategy.run(step, (x, y)))
        for change in (None, interfere):
            if change:
                change()
            run(*map(tf.constant, data(2)))

    return train


def by_fit(strategy, model, interfere):
    """The rate is put back after one batch."""
    hook = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch and interfere(),
        on_train_batch_end=lambda *_, **__: setattr(model.optimizer, "learning_rate", 0.05),
    )
    trained(model, *data(8), batch_size=4, callbacks=[hook])


@pytest.mark.parametrize(
    ("train", "change", "name"),
    [
        (by_fit, set_a_weight, "kernel"),
        (by_fit, set_the_rate, "learning_rate"),
        (own_loop(tf.function), set_a_weight, "kernel"),
        (own_loop(lambda step: step), set_a_weight, "kernel"),
        (own_loop(lambda step: step), set_the_rate, "learning_rate"),
    ],
    ids=["fit", "fit, rate", "traced", "eager", "eager, rate"],
)
def test_a_variable_that_only_the_chief_sets_is_named(train, change, name):
    def work(strategy):
        model = compiled(strategy.scope)
        kind, message = workers.error_of(
            train, strategy, model, lambda: strategy.is_chief and change(model)
        )
        return kind, message, model.weights[2].path.split("/", 1)[1] if name == "kernel" else name

    for kind, message, wanted in workers.run_strategy(work, 2):
        assert kind in ("MismatchError", "AbortedError") and wanted in message, message


def test_in_an_eager_step_all_take_a_weight_that_only_the_chief_has_set():
    def script(scope):
        model = compiled(scope)
        model.run_eagerly = True
        model.train_on_batch(*data(4))
        if model.distribute_strategy.extended.should_checkpoint:
            set_a_weight(model)
        return model.train_on_batch(*data(4)), model.get_weights()

    assert_equals_one_process(script, (2, 1))


def test_a_traced_update_that_is_not_divided_compares_the_weights_too():
    def work(strategy):
        model = compiled(strategy.scope)
        model.compile(type("Own", (keras.optimizers.SGD,), {})(), "mse")
        return workers.error_of(
            own_loop(tf.function), strategy, model, lambda: strategy.rank and set_a_weight(model)
        )[1], model.weights[2].path

    for message, name in workers.run_strategy(work, 2):
        assert f"different values of {name!r}" in message.replace("\\", "")
