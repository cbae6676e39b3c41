import contextlib
import io
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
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

callbacks = keras.callbacks


def compiled_network(scope, optimizer="adam"):
    with scope():
        model = network()
        model.compile(optimizer, "mse", metrics=["mae"])
    return model


def test_all_workers_start_from_the_chiefs_weights(layout):
    def work(strategy):
        keras.utils.set_random_seed(strategy.rank)
        weights = compiled_network(strategy.scope).get_weights()
        keras.utils.set_random_seed(0)
        return weights, network().get_weights()

    for weights, chiefs in workers.run_strategy(work, *layout):
        np.testing.assert_equal(weights, chiefs)


def changes_after_the_scope(scope):
    x, y = data(9)
    with scope():
        model = network()
        model.layers[0].trainable = False
        model.compile("sgd", "mse")
    first = trained(model, x, y, batch_size=4)
    model.layers[0].trainable = True
    model.add(keras.layers.Dense(1))
    model.compile(
        keras.optimizers.Adam(0.1, clipnorm=0.1), "mse", metrics=[keras.metrics.MeanAbsoluteError()]
    )
    return first, trained(model, x, y, batch_size=4)


@pytest.mark.exhaustive
def test_a_model_stays_distributed_when_it_is_changed_later(layout):
    assert_equals_one_process(changes_after_the_scope, layout)


def test_a_stop_on_one_worker_stops_all(layout):
    def work(strategy):
        class Stop(callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if strategy.rank == strategy.num_workers - 1 and batch == 2:
                    self.model.stop_training = True

        model = compiled_network(strategy.scope, "sgd")
        trained(model, *data(40), batch_size=4, callbacks=[Stop()])
        return int(model.optimizer.iterations.numpy())

    assert workers.run_strategy(work, *layout) == [3] * layout[0]


def test_an_error_between_two_steps_says_where_the_loop_is():
    def work(strategy):
        class Stray(callbacks.Callback):
            def on_predict_batch_end(self, batch, logs=None):
                if strategy.rank == 1:
                    strategy.barrier()

        model = compiled_network(strategy.scope)
        return workers.error_of(model.predict, data(8)[0], 4, 0, callbacks=[Stray()])

    for kind, message in workers.run_strategy(work, 2):
        assert kind == "MismatchError"
        assert "the end of a prediction step and the next input batch" in message


def test_callbacks_that_steer_training_keep_the_workers_in_step():
    def script(scope):
        model = compiled_network(scope, "sgd")
        steering = [
            callbacks.ReduceLROnPlateau(patience=1, min_delta=1.0),
            callbacks.EarlyStopping(patience=3, min_delta=1.0, restore_best_weights=True),
        ]
        steered = trained(
            model, *data(9), batch_size=4, epochs=9, validation_data=data(5), callbacks=steering
        )
        x, y = data(12)
        x[7] = np.nan
        before = int(model.optimizer.iterations.numpy())
        trained(model, x, y, batch_size=4, callbacks=[callbacks.TerminateOnNaN()])
        return steered, int(model.optimizer.iterations.numpy()) - before

    steered, steps_to_nan = assert_equals_one_process(script, (2, 1))
    assert len(steered["history"]["loss"]) == 4
    assert steps_to_nan == 2


def test_one_worker_writes_and_any_may_save(layout, tmp_path):
    def work(strategy):
        model = compiled_network(strategy.scope)
        writers = [
            callbacks.ModelCheckpoint(tmp_path / "checkpoint.keras"),
            callbacks.CSVLogger(tmp_path / "log.csv", append=True),
            callbacks.BackupAndRestore(str(tmp_path / "backup")),
        ]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            result = trained(model, *data(8), callbacks=writers, verbose=1)
        if strategy.is_chief:
            model.save(tmp_path / "chief.keras")
            tf.train.Checkpoint(model=model).write(str(tmp_path / "tf" / "checkpoint"))
        model.save(filepath=str(tmp_path / "all.keras"))
        return result, output.getvalue()

    results, outputs = zip(*workers.run_strategy(work, *layout), strict=True)
    assert "Epoch 2/2" in outputs[0] and not any(outputs[1:])
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    saved = ["all.keras", "checkpoint.keras", "chief.keras"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [*saved, "log.csv", "tf"]
    for name in saved:
        model = keras.models.load_model(tmp_path / name)
        np.testing.assert_equal(model.get_weights(), results[0]["weights"])
        np.testing.assert_equal(
            [v.numpy() for v in model.optimizer.variables], results[0]["optimizer"]
        )


@pytest.mark.exhaustive
def test_a_saved_model_loads_without_this_package(tmp_path):
    def work(strategy):
        model = compiled_network(strategy.scope)
        trained(model, *data(8))
        if strategy.is_chief:
            model.save(tmp_path / "model.keras")
            model.export(str(tmp_path / "exported"), verbose=False)
        return model.predict(np.ones([1, 4]), verbose=0).item()

    expected = workers.run_strategy(work, 2, 2)[0]
    script = (
        "import sys; sys.modules['tf_crossdev'] = None; import keras, tensorflow as tf;"
        "x = tf.ones([1, 4]); exported = tf.saved_model.load('exported');"
        "print(keras.models.load_model('model.keras')(x).numpy().item());"
        "print(exported.serve(x).numpy().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert [float(word) for word in printed.split()] == pytest.approx([expected] * 2, abs=1e-6)


@pytest.fixture(scope="module")
def second_part(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.keras"

    def first_part(strategy):
        model = compiled_network(strategy.scope)
        trained(model, *data(9), batch_size=4, epochs=1)
        model.save(path)

    def script(scope):
        with scope():
            model = keras.models.load_model(path)
        return trained(model, *data(9), batch_size=4)

    workers.run_strategy(first_part, 2)
    return script


def test_training_resumes_from_a_loaded_model(layout, second_part):
    assert assert_equals_one_process(second_part, layout)["optimizer"][0] == 9


def test_a_backup_that_only_the_chief_has_restores_all(tmp_path):
    def work(strategy, interrupted):
        def interrupt(epoch, _):
            if interrupted and epoch == 2:
                raise InterruptedError

        keras.utils.set_random_seed(0)
        model = compiled_network(strategy.scope)
        backup = callbacks.BackupAndRestore(str(tmp_path / str(strategy.rank)))
        with contextlib.suppress(InterruptedError):
            hooks = [backup, callbacks.LambdaCallback(on_epoch_begin=interrupt)]
            return trained(model, *data(9), batch_size=4, epochs=4, callbacks=hooks)

    undisturbed = workers.run_strategy(lambda strategy: work(strategy, False), 1)[0]
    workers.run_strategy(lambda strategy: work(strategy, True), 2)
    resumed = workers.run_strategy(lambda strategy: work(strategy, False), 2)
    assert_identical(resumed)
    assert len(resumed[0].pop("history")["loss"]) == len(undisturbed.pop("history")["loss"]) - 2
    assert_close(resumed[0], undisturbed)


def test_the_chief_predicts_and_evaluates_alone(layout):
    x, y = data(7)

    def work(strategy):
        model = compiled_network(strategy.scope)
        together = model.predict(x, verbose=0), model.evaluate(x, y, verbose=0)
        if strategy.is_chief:
            with strategy.alone():
                assert_close(
                    (model.predict(x, verbose=0), model.evaluate(x, y, verbose=0)), together
                )
        assert_close(model.evaluate(x, y, verbose=0), together[1])
        if strategy.is_chief and strategy.num_workers > 1:
            return workers.error_of(model.predict, x)

    error = workers.run_strategy(work, *layout)[0]
    if layout[0] > 1:
        assert error[0] == "WorkerLostError" and "strategy.alone()" in error[1]


def test_a_subclass_of_a_chief_only_callback_may_predict(tmp_path):
    x, y = data(12)

    def work(strategy):
        seen = []

        class Showing(callbacks.CSVLogger):
            def on_epoch_end(self, epoch, logs=None):
                seen.append((self.model.get_metrics_result(), self.model.predict(x, verbose=0)))

        model = compiled_network(strategy.scope, "sgd")
        result = trained(model, x, y, batch_size=7, callbacks=[Showing(tmp_path / "log.csv")])
        last = {name: values[-1] for name, values in result["history"].items()}
        return seen, (last, model.predict(x, verbose=0))

    (seen, together), *others = workers.run_strategy(work, 2)
    assert len(seen) == 2 and not any(theirs for theirs, _ in others)
    assert_close(seen[1], together)


def test_a_model_that_is_fitted_alone_stays_plain_and_closing_ends_adoption():
    def work(strategy):
        model = compiled_network(contextlib.nullcontext, "sgd")
        with strategy.alone():
            trained(model, *data(4), epochs=1)
        is_adopted = model.distribute_strategy is strategy
        strategy.close()
        return is_adopted, hasattr(keras.Model.fit.__wrapped__, "__wrapped__")

    assert workers.run_strategy(work, 2) == [(False, False)] * 2


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_workers_that_build_different_models_are_told(count):
    def work(strategy):
        with strategy.scope():
            return workers.error_of(network, outputs=1 + (strategy.rank == 1))

    for kind, message in workers.run_strategy(work, count):
        assert kind == "MismatchError"
        assert "float32[3, 1]" in message and "float32[3, 2]" in message


def test_nothing_stays_patched_and_other_models_are_left_alone():
    def methods():
        return [keras.Loss.__call__, keras.Metric.__init__, tf.GradientTape.gradient]

    before, plain = methods(), compiled_network(contextlib.nullcontext)
    strategy = tf_crossdev.MultiWorkerStrategy(devices=workers.cpus(2))
    ours = compiled_network(strategy.scope)
    trained(ours, *data(4))
    assert methods() == before
    assert type(ours) is keras.Sequential and "fit" not in vars(plain)


def test_an_unknown_keras_is_refused():
    def work():
        keras.layers.BatchNormalization._moments = lambda self, inputs, mask, new: None
        with tf_crossdev.MultiWorkerStrategy().scope():
            return workers.error_of(network), tf.Variable(1.0).numpy()

    with workers.ended([workers.Process(work)]) as (process,):
        (kind, message), plain_variable = process.result()
    assert kind == "CrossDevError" and "BatchNormalization._moments" in message
    assert plain_variable == 1
