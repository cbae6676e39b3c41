"""What users can and cannot tell of an update that a host's workers divide."""

import functools
import os
import re
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras import parity
from tests.keras.parity import assert_close, assert_equals_one_process, data, network, trained
from tests.marks import exhaustive
from tf_crossdev._util import _tf


def compiled(scope, **options):
    keras.utils.set_random_seed(1)
    with scope():
        model = network()
        model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"], **options)
    return model


def state_of(model):
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]


@functools.cache
def after_epochs(count):
    model = compiled(tf.distribute.get_strategy().scope, run_eagerly=True)
    model.fit(*data(11), batch_size=4, epochs=count, shuffle=False, verbose=0)
    return state_of(model)


@pytest.mark.parametrize(
    ("options", "collectives"),
    [({}, 2), ({"steps_per_execution": 4}, 5), exhaustive({"jit_compile": True}, 2)],
    ids=["plain", "four steps a call", "XLA"],
)
def test_a_call_takes_one_collective_for_each_step_and_one_more(options, collectives):
    def work(strategy):
        seen, calls, execute = [], [], _tf.quick_execute

        def note(*_, **__):
            seen.append((strategy.stats()["rounds"], len(calls)))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_tf, "quick_execute", lambda *x: (calls.append(x[0]), execute(*x))[1])
            callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
            trained(
                compiled(strategy.scope, **options), *data(96), batch_size=6, callbacks=callbacks
            )
        return np.diff(seen[:4], axis=0).tolist()

    assert workers.run_strategy(work, 2) == [[[collectives, 1]] * 3] * 2


def test_the_chief_alone_saves_the_whole_state_and_anyone_goes_on_from_it(tmp_path):
    saved, checkpoint = str(tmp_path / "model.keras"), str(tmp_path / "checkpoint")

    def save(strategy):
        model = compiled(strategy.scope)
        trained(model, *data(11), batch_size=4)
        before = strategy.stats()["rounds"]
        if strategy.is_chief:
            model.save(saved)
            tf.train.Checkpoint(state=[*model.weights, *model.optimizer.variables]).write(
                checkpoint
            )
        return state_of(model), strategy.stats()["rounds"] - before

    def go_on(strategy):
        with strategy.scope():
            model = keras.saving.load_model(saved)
        trained(model, *data(11), batch_size=4)
        later = state_of(model)
        tf.train.Checkpoint(state=[*model.weights, *model.optimizer.variables]).read(checkpoint)
        trained(model, *data(11), batch_size=4)
        return later, state_of(model)

    two, four = after_epochs(2), after_epochs(4)
    assert_close(workers.run_strategy(save, 3), [(two, 0)] * 3)
    assert_close(state_of(keras.saving.load_model(saved)), two)
    assert_close(workers.run_strategy(go_on, 2), [(four, four)] * 2)


def state_is_used_meanwhile(scope):
    model, sizes = compiled(scope), []
    size = tf.function(lambda: tf.norm(model.optimizer.variables[2].value))

    def interfere(batch, logs):
        momentum = model.optimizer.variables[4]
        if batch == 0:
            momentum.assign(momentum * 0.5)
        if batch == 1:
            model.optimizer.variables[2].assign_add(tf.fill([4, 3], 0.1))
        sizes.append([size().numpy(), momentum.numpy()])

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=interfere)
    return trained(model, *data(15), batch_size=4, callbacks=[callback]), sizes


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_state_may_be_assigned_and_read_by_other_graphs_between_steps(count):
    assert_equals_one_process(state_is_used_meanwhile, (count, 1))


def test_state_that_one_worker_assigns_is_a_mismatch():
    def work(strategy):
        model = compiled(strategy.scope)

        def interfere(batch, logs):
            if batch == 1 and strategy.rank == 1:
                model.optimizer.variables[2].assign(tf.ones([4, 3]))

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=interfere)]
        return workers.error_of(trained, model, *data(16), batch_size=4, callbacks=callbacks)

    for kind, message in workers.run_strategy(work, 2):
        assert kind == "MismatchError" and re.search(
            r"worker 1 .* different values of .*kernel_momentum", message
        )


@pytest.mark.exhaustive
def test_training_alone_leaves_the_others_state_as_it_was():
    def work(strategy):
        model = compiled(strategy.scope)
        trained(model, *data(11), batch_size=4)
        if strategy.is_chief:
            with strategy.alone():
                trained(model, *data(11), batch_size=4)
        strategy.barrier()
        apart = state_of(model)
        trained(model, *data(11), batch_size=4, epochs=1)
        return apart, state_of(model)

    five = after_epochs(5)
    assert_close(workers.run_strategy(work, 2), [(after_epochs(4), five), (after_epochs(2), five)])


@pytest.mark.exhaustive
def test_hosts_of_different_sizes_equal_one_process(hosts):
    def work(_):
        strategy = tf_crossdev.MultiWorkerStrategy()
        model = compiled(strategy.scope)
        trained(model, *data(11), batch_size=4)
        return state_of(model)

    results = hosts.run(work, [0, 0, 1])
    assert_close(results[0], after_epochs(2))
    parity.assert_identical(results)


@pytest.mark.exhaustive
def test_hosts_of_one_worker_compile_one_trace_twice(hosts):
    def script(scope):
        model = compiled(scope)
        return [trained(model, *data(count), batch_size=4) for count in (11, 9)]

    results = hosts.run(lambda _: script(tf_crossdev.MultiWorkerStrategy().scope), [0, 1])
    assert_close(results[0], script(tf.distribute.get_strategy().scope))


@pytest.mark.exhaustive
def test_a_worker_killed_within_an_update_is_named_and_the_backup_is_whole(tmp_path):
    def make(scope):
        keras.utils.set_random_seed(1)
        with scope():
            model = network(keras.layers.Dense(200), keras.layers.Dense(200))
            model.compile(keras.optimizers.Adam(1e-4), "mse")
        return model

    def work(strategy, dies):
        model, comm = make(strategy.scope), strategy.extended.comm
        if dies:  # An update then takes most of a step's time.
            comm.set_chunk_bytes(64)

        def arm(epoch, logs):
            if dies and epoch == 1 and strategy.rank == 1:
                start = comm.progress().steps  # Only an update takes so many; it has over 1,000.
                workers.when(
                    lambda: comm.progress().steps > start + 100,
                    os.kill,
                    os.getpid(),
                    signal.SIGKILL,
                )

        callbacks = [
            keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
            keras.callbacks.LambdaCallback(on_epoch_begin=arm),
        ]
        trained(model, *data(40), batch_size=4, callbacks=callbacks)
        return model.optimizer.iterations.numpy(), state_of(model)[-2:]

    with_a_death = workers.with_strategy(lambda s: workers.error_of(work, s, True), 1, {})
    with workers.started(with_a_death, 2) as processes:
        kind, message = processes[0].result()
    assert kind == "WorkerLostError" and "worker 1" in message and "died" in message
    undisturbed = make(tf.distribute.get_strategy().scope)
    trained(undisturbed, *data(40), batch_size=4)
    resumed = workers.run_strategy(lambda s: work(s, False), 2)[0]
    assert_close(resumed, (20, state_of(undisturbed)[-2:]), 1e-3, 1e-4)


@pytest.mark.exhaustive
def test_a_checkpoint_that_is_read_before_the_optimizer_is_built_reaches_its_state(tmp_path):
    def script(scope):
        with scope():
            first, second = network(), network()
            for model in (first, second):
                model.compile("adam", "mse")
        trained(first, *data(6))
        path = tf.train.Checkpoint(model=first).save(tmp_path / str(os.getpid()))
        tf.train.Checkpoint(model=second).restore(path)
        return trained(second, *data(6))

    assert_equals_one_process(script, (2, 1))
