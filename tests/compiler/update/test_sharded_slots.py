"""Between hosts each worker holds a shard of a large state, and any one can read all of it."""

import contextlib
import copy
import gc
import os
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.compiler.update.test_owned_rows import Lars, built_in
from tests.compiler.update.test_rules import CLIPPING, COMMON, NAMES, OWN
from tests.keras.parity import assert_close, assert_identical, data
from tests.marks import IS_OLD_KERAS, exhaustive
from tf_crossdev.comm import process_group
from tf_crossdev.compiler.update import sharded_slots

X, Y = np.random.default_rng(0).normal(size=[13, 4, 4, 48]).astype("float32"), data(13)[1]


def model_with(optimizer, dtype=None, **options):
    """One kernel has few rows, one has rows that do not divide evenly, and one is small."""
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Conv2D(41, 3, activation="tanh", dtype=dtype), keras.layers.Flatten()]
    layers += [keras.layers.Dense(131, "tanh", dtype=dtype), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    model.compile(optimizer, "mse", **options)
    return model


def adam():
    return keras.optimizers.Adam(0.01, epsilon=1e-3)


def fit(model, **options):
    """The last batch has fewer rows than there are workers."""
    model.fit(X, Y, batch_size=6, shuffle=False, verbose=0, **options)


def state_of(model):
    return [np.float64(x.numpy()) for x in [*model.weights, *model.optimizer.variables]]


def slots_of(model):
    return list(filter(None, (sharded_slots.slot_of(x.value) for x in model.optimizer.variables)))


def with_strategy(function, **options):
    def work(_):
        sharded_slots.LEAST_STATE_BYTES = 1
        return function(tf_crossdev.MultiWorkerStrategy(**{"timeout": 60, **options}))

    return work


def in_one_process(script):
    workers.pool.start(lambda _: script(None), [{}])
    return workers.pool.results()[0]


def assert_equals_one_process(hosts, script, placement, tolerance=1e-4):
    """`script(strategy)` gets None in the plain process."""
    with hosts.started(with_strategy(script), placement) as processes:
        expected, results = in_one_process(script), workers.results(processes, 600)
    assert_close(results[0], expected, tolerance, tolerance / 10)
    assert_identical(results)


def scope_of(strategy):
    return strategy.scope() if strategy else contextlib.nullcontext()


@pytest.mark.parametrize("placement", [exhaustive([0, 1, 1]), [0, 1], exhaustive([0, 1, 0, 2])])
def test_sharded_state_trains_reads_and_assigns_as_in_one_process(hosts, placement, tmp_path):
    def script(strategy):
        with scope_of(strategy):
            model = model_with(adam())
        path, found = tmp_path / f"{bool(strategy)}.weights.h5", []

        def look():
            found.append(state_of(model))
            slots = slots_of(model)
            if strategy:
                held = sum(x.shard.numpy().nbytes for x in slots) / sum(x.bytes for x in slots)
                assert [x.is_hollow for x in slots] == [True] * 4 and held < 1.1 / len(placement)

        saving = keras.callbacks.ModelCheckpoint(path, save_freq=2, save_weights_only=True)
        fit(model, epochs=2, callbacks=[saving])
        look()
        largest = max(model.optimizer.variables, key=lambda x: np.prod(x.shape))
        largest.assign(largest * 2 + 1e-3)
        largest.assign_add(largest / 2)
        fit(model)
        if strategy and strategy.rank == 1:
            assert largest.value.handle is not None  # That fills this worker's copy alone.
        fit(model)
        look()
        model.load_weights(path)
        fit(model)
        look()
        total = tf.function(lambda: tf.reduce_sum(largest))
        for _ in range(3):  # From now on a graph of the user's has it.
            found.append(total().numpy())
            model.train_on_batch(X[:6], Y[:6])
        return [*found, state_of(model)]

    assert_equals_one_process(hosts, script, placement)


def test_workers_that_have_finished_stay_for_a_save_by_the_chief_alone(hosts, tmp_path):
    def script(strategy):
        with scope_of(strategy):
            model = model_with(keras.optimizers.SGD(0.01, 0.9))
        model.train_on_batch(X, Y)
        if strategy is None:
            return state_of(model)
        strategy.close()
        if strategy.rank == 0:
            workers.wait_for((tmp_path / "left").exists)
            time.sleep(0.3)
            model.save(tmp_path / "model.keras")
            return state_of(keras.models.load_model(tmp_path / "model.keras"))
        (tmp_path / "left").touch()

    with hosts.started(with_strategy(script), [0, 1]) as processes:
        expected = in_one_process(script)
        assert_close(workers.results(processes)[0], expected)


@pytest.mark.parametrize(
    ("fault", "error"),
    [(signal.SIGKILL, "WorkerLostError"), exhaustive(signal.SIGSTOP, "WorkerTimeoutError")],
)
@pytest.mark.parametrize(
    ("has_read", "lost"), [(True, 0), exhaustive(False, 1), exhaustive(True, 1)]
)
def test_a_read_names_the_lost_owner_and_the_old_file_stays(
    hosts, tmp_path, fault, error, has_read, lost
):
    path, gone = tmp_path / "model.weights.h5", tmp_path / "gone"
    path.write_text("old")

    def script(strategy):
        with strategy.scope():
            model = model_with(keras.optimizers.SGD(0.01, 0.9))
        model.train_on_batch(X, Y)
        if has_read:
            state_of(model)
        strategy.barrier()
        strategy.extended.process_group.set_timeout(2)
        if strategy.rank == lost:
            gone.touch()
            os.kill(os.getpid(), fault)
        workers.wait_for(gone.exists)
        time.sleep(0.3)
        found = workers.error_of(model.save_weights, path)
        assert np.isfinite(model.get_weights()[0]).all()
        return found

    with hosts.started(with_strategy(script), [0, 1]) as processes:
        name, message = processes[1 - lost].result(40)
    assert (name, path.read_text()) == (error, "old")
    assert f"worker {lost} (10.77.0.{lost + 1}" in message and "optimizer's state" in message


@pytest.mark.parametrize(
    ("pick", "name"),
    [
        pytest.param(lambda model: model.weights[2], "kernel", id="a weight"),
        exhaustive(lambda model: model.optimizer.variables[6], "momentum", id="a slot"),
        exhaustive(lambda model: model.optimizer.learning_rate, "learning_rate", id="the rate"),
    ],
)
def test_what_one_worker_assigns_is_never_blended(hosts, pick, name):
    def script(strategy):
        with strategy.scope():
            model = model_with(adam())
        for _ in range(2):
            model.train_on_batch(X, Y)
        if strategy.rank == 0:
            pick(model).assign(pick(model) * 2)
        return workers.error_of(model.train_on_batch, X, Y)

    for kind, message in hosts.run(with_strategy(script), [0, 1]):
        assert kind == "MismatchError" and name in message and "Before this step" in message


@pytest.mark.exhaustive
def test_every_optimizer_and_way_to_run_equals_one_process(hosts):
    names = [x for x in NAMES if not (IS_OLD_KERAS and x == "Muon")]
    options = [*CLIPPING, *COMMON, *OWN["Adam"]]
    cases = [(built_in(name, {}), {}) for name in names] + [(lambda: Lars(0.1), {})]
    cases += [(built_in("Adam", own), {}) for own in options]
    cases += [(adam, {"jit_compile": True}), (adam, {"steps_per_execution": 2})]
    cases += [(adam, {"run_eagerly": True}), (adam, {"dtype": "float64"})]

    def script(strategy):
        found = []
        for make, own in cases:
            with scope_of(strategy):
                model = model_with(make(), **own)
            model.optimizer.build(model.weights)  # Keras drops what a traced one assigns.
            fit(model)
            found.append(state_of(model))
        return found

    assert_equals_one_process(hosts, script, [0, 1, 1], 2e-4)


@pytest.mark.exhaustive
def test_loops_of_the_users_own_checkpoints_and_copies_equal_one_process(hosts, tmp_path):
    def script(strategy):
        with scope_of(strategy):
            model = model_with(keras.optimizers.Adam(0.01, epsilon=1e-3, use_ema=True))
        model.optimizer.build(model.weights)
        function, optimizer = strategy.function if strategy else tf.function, model.optimizer
        largest = max(optimizer.variables, key=lambda x: np.prod(x.shape))

        @function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, model.weights))
            return tf.norm(largest)

        halve = function(lambda: largest.assign(largest / 2))
        checkpoint, found = tf.train.Checkpoint(model=model, optimizer=optimizer), []
        for i in range(6):
            found.append(step(X, Y).numpy())
            assert not strategy or all(x.is_hollow for x in slots_of(model))
            if i == 1:
                path = checkpoint.write(f"{tmp_path}/{bool(strategy)}")
            if i == 2:
                halve()
            if i == 3:
                found.append(copy.deepcopy(largest.value).numpy())
            if i == 4:
                checkpoint.read(path)
        optimizer.finalize_variable_values(model.weights)
        return found, state_of(model)

    assert_equals_one_process(hosts, script, [0, 0, 1])


@pytest.mark.exhaustive
def test_two_optimizers_of_one_weight_and_steps_that_fail_equal_one_process(hosts):
    def script(strategy):
        with scope_of(strategy):
            model, second = model_with(adam()), keras.optimizers.SGD(0.01, 0.9)
        model.train_on_batch(X, Y)
        second.build(model.weights)
        largest = max(model.optimizer.variables, key=lambda x: np.prod(x.shape))

        @(strategy.function if strategy else tf.function)
        def step(x, y):
            for optimizer in (model.optimizer, second, second):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(tf.debugging.check_numerics(x, "x")) - y) ** 2)
                optimizer.apply(tape.gradient(loss, model.weights))

        step(X, Y), step(X, Y)
        found, total = state_of(model), tf.function(lambda: tf.reduce_sum(largest**2) * 1e3)
        total()
        before = [x.numpy() for x in second.variables]
        with pytest.raises(tf.errors.InvalidArgumentError):
            step(X * np.nan, Y)
        if strategy:  # One process counts the failed step, since that needs no gradient.
            np.testing.assert_equal([x.numpy() for x in second.variables], before)
        return found, before, total().numpy()

    assert_equals_one_process(hosts, script, [0, 1])


@pytest.mark.exhaustive
def test_a_step_may_print_a_slot_on_the_chief_alone_but_not_reach_it_from_python(hosts):
    def script(strategy):
        with strategy.scope():
            model = model_with(adam())
        model.optimizer.build(model.weights)
        largest = max(model.optimizer.variables, key=lambda x: np.prod(x.shape))

        def step(look):
            model.optimizer.apply([tf.ones_like(x) for x in model.weights])
            look()

        for _ in range(2):
            strategy.function(step)(lambda: strategy.rank or tf.print(tf.norm(largest)))
        np.testing.assert_allclose(largest, 1 - 0.9**2, 1e-5)
        return workers.error_of(
            strategy.function(step), lambda: tf.py_function(lambda: largest.numpy(), [], [])
        )

    for _, message in hosts.run(with_strategy(script), [0, 1]):
        assert "cannot use it while a step runs" in message


@pytest.mark.exhaustive
def test_uneven_batches_with_as_many_rows_as_a_weight_equal_one_process(hosts):
    x, y = data(131, 131, 131)

    def script(strategy):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input([131]), keras.layers.Dense(131)])
        model.compile(keras.optimizers.Lamb(0.01, epsilon=1e-3, global_clipnorm=0.1), "mse")
        own = (slice(100), slice(100, None))[strategy.rank] if strategy else slice(None)
        batches = tf.data.Dataset.from_tensors((x[own], y[own])).repeat(3)
        model.fit(strategy.per_worker(batches) if strategy else batches, verbose=0, shuffle=False)
        assert not strategy or [x.is_hollow for x in slots_of(model)] == [True] * 2
        return state_of(model)

    assert_equals_one_process(hosts, script, [0, 1])


@pytest.mark.exhaustive
def test_a_backup_resumes_on_other_workers(hosts, tmp_path):
    def script(strategy, fails=False):
        with scope_of(strategy):
            model = model_with(adam())
        failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda i, _: fails and 1 / (2 - i))
        backup = keras.callbacks.BackupAndRestore(tmp_path / str(bool(strategy)))
        fit(model, epochs=3, callbacks=[backup, failing])
        return state_of(model)

    errors = hosts.run(with_strategy(lambda x: workers.error_of(script, x, True)), [0, 1])
    assert errors[0][0] == "ZeroDivisionError"
    assert_equals_one_process(hosts, script, [0, 1, 1])


@pytest.mark.exhaustive
def test_the_shards_are_freed_when_all_workers_have_dropped_the_optimizer(hosts):
    def script(strategy):
        with strategy.scope():
            model = model_with(adam())
        model.train_on_batch(X, Y)
        assert len(process_group._servers) == 1
        del model
        keras.backend.clear_session()
        workers.wait_for(lambda: gc.collect() is None or not process_group._servers, 20)

    hosts.run(with_strategy(script), [0, 1])
