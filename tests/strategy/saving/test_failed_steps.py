"""A script that saves in `finally`, after a worker has died."""

import contextlib
import os
import pickle
import signal

import keras
import pytest
import tensorflow as tf

from tests import workers
from tests.compiler.update.test_divided import compiled
from tests.keras.parity import assert_close, data, network, trained
from tests.marks import exhaustive


def die_at(strategy, step, wanted):
    if strategy.rank == 1 and step == wanted:
        os.kill(os.getpid(), signal.SIGKILL)


def by_fit(hook):
    def train(strategy, model):
        dying = {hook: lambda step, logs: die_at(strategy, step, 1)}
        trained(model, *data(16), batch_size=4, callbacks=[keras.callbacks.LambdaCallback(**dying)])

    return train


def by_own_loop(strategy, model):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    run = tf.function(lambda x, y: strategy.run(step, (x, y)), autograph=False)
    for i in range(3):
        die_at(strategy, i, 1)
        run(*data(2))


def survivor(train, save):
    def work(strategy):
        model = compiled(strategy.scope)
        with contextlib.closing(strategy):
            workers.error_of(train, strategy, model)
        return save(model)

    with workers.started(workers.with_strategy(work, 1, {}), 2) as processes:
        return processes[0].result()


def test_after_a_death_within_a_step_of_strategy_run_every_save_is_refused(tmp_path):
    (tmp_path / "a.keras").write_text("old")

    def save(model):
        return [
            workers.error_of(model.save, tmp_path / "a.keras"),
            workers.error_of(keras.saving.save_model, model, tmp_path / "a.keras"),
            workers.error_of(model.save_weights, tmp_path / "a.weights.h5"),
            workers.error_of(tf.train.Checkpoint(model=model).save, str(tmp_path / "a")),
            workers.error_of(pickle.dumps, model),
        ]

    for kind, message in survivor(by_own_loop, save):
        assert kind == "CrossDevError" and "half updated" in message and "worker 1" in message
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"a.keras": "old"}


@pytest.mark.parametrize(
    ("hook", "rows"), [("on_train_batch_begin", 4), exhaustive("on_train_batch_end", 8)]
)
def test_after_a_death_in_fit_the_last_whole_step_is_saved(hook, rows, tmp_path):
    survivor(by_fit(hook), lambda model: model.save(tmp_path / "a.keras"))
    expected = compiled(contextlib.nullcontext)
    trained(expected, *(x[:rows] for x in data(16)), batch_size=4, epochs=1)
    (loaded := network()).load_weights(tmp_path / "a.keras")
    assert_close(loaded.get_weights(), expected.get_weights())
