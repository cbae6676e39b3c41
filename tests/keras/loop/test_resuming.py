"""A job that is interrupted and resumed must end as an undisturbed one does."""

import contextlib
import errno
import functools
import os
import shutil
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.data import files
from tests.keras.loop.resuming import (
    INPUTS,
    STORED,
    Augmenting,
    Noise,
    Restartable,
    contents,
    interruption,
    job,
    pipeline,
    stopping_after,
)
from tests.keras.loop.test_models_and_callbacks import compiled_network
from tests.keras.parity import assert_close, data, network, trained
from tests.marks import exhaustive
from tf_crossdev.keras import compat

callbacks = keras.callbacks


def run(count, folder, stop=None, options=(), **settings):
    def work(strategy):
        with contextlib.suppress(InterruptedError):
            return job(strategy.scope, folder, hook=stopping_after(stop), **settings)

    return workers.run_strategy(work, count, **dict(options))[0]


def assert_same_end(resumed, undisturbed, first_epoch):
    assert min(resumed[1]) == first_epoch
    assert_close(resumed, (undisturbed[0], {e: undisturbed[1][e] for e in resumed[1]}))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A backup from within the second of four epochs, and the end of an undisturbed job."""
    folder = tmp_path_factory.mktemp("stopped")
    run(2, folder / "backup", 6, epochs=4)
    return folder / "backup", job(contextlib.nullcontext, folder / "plain", epochs=4)


def test_a_job_resumes_exactly_from_any_step_on_another_number_of_workers(stopped, tmp_path):
    folder = shutil.copytree(stopped[0], tmp_path / "backup")
    run(1, folder, 8, epochs=4)  # After an epoch's last step, and before its end.
    run(1, folder, 14, epochs=4, save_freq="epoch")
    assert_same_end(run(2, folder, epochs=4, save_freq="epoch"), stopped[1], 3)


@pytest.mark.exhaustive
def test_each_other_kind_of_input_resumes_within_an_epoch(tmp_path):
    def script(scope, root, stops):
        model, results = Restartable(scope), {}
        for kind in [x for x in INPUTS if x != "shuffled"]:
            inputs = functools.partial(INPUTS[kind], *data(6 if kind == "a generator" else 24))
            for stop in stops:
                result = model.fit(root / kind, inputs, stop, 6, epochs=3)
            results[kind] = result["weights"], result["optimizer"], result["history"]["loss"]
        return results

    resumed = workers.run_strategy(lambda s: script(s.scope, tmp_path / "a", [6, None]), 2)[0]
    plain = script(contextlib.nullcontext, tmp_path / "b", [None])
    assert_close(resumed, {kind: (*x[:2], x[2][1:]) for kind, x in plain.items()})


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", INPUTS)
def test_a_job_resumes_exactly_with_each_input_on_any_number_of_workers(kind, tmp_path):
    run(2, tmp_path / "backup", 6, kind=kind)  # Within an epoch.
    run(1, tmp_path / "backup", 12, kind=kind)  # After its last step, and before its end.
    resumed = run(3, tmp_path / "backup", kind=kind)
    assert_same_end(resumed, job(contextlib.nullcontext, tmp_path / "plain", kind), 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", INPUTS)
def test_a_job_resumes_with_each_input_from_the_end_of_an_epoch(kind, tmp_path):
    run(2, tmp_path / "backup", 14, kind=kind, save_freq="epoch")
    resumed = run(2, tmp_path / "backup", kind=kind, save_freq="epoch")
    assert_same_end(resumed, job(contextlib.nullcontext, tmp_path / "plain", kind), 3)


@pytest.mark.exhaustive
def test_several_steps_per_call_and_the_residuals_of_compression_resume_too(tmp_path):
    settings = {"steps_per_execution": 2, "options": {"compression": "2bit"}, "epochs": 3}
    run(2, tmp_path / "backup", 6, **settings)
    resumed = run(2, tmp_path / "backup", **settings)
    assert_same_end(resumed, run(2, tmp_path / "other", **settings), 1)


def test_without_seeds_a_resumed_epoch_still_uses_each_example_once(tmp_path):
    files.write_all(tmp_path)

    class Noting(keras.Metric):
        def __init__(self):
            super().__init__(name="noting")
            self.seen = self.add_variable([], "zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.seen.assign_add(tf.reduce_sum(tf.cast(y_true, tf.float32) ** 2))

        def result(self):
            return self.seen

    def work(strategy, stop):
        np.random.seed(None)
        tf.random.set_seed(None)
        found = keras.utils.image_dataset_from_directory(
            tmp_path / "images", list(range(files.COUNT)), image_size=2, batch_size=None
        )
        with strategy.scope():
            model = keras.Sequential(
                [keras.Input([2, 2, 3]), keras.layers.Flatten(), keras.layers.Dense(1)]
            )
            model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[Noting()])
        hooks = [callbacks.BackupAndRestore(tmp_path / "backup", 1), interruption(model, stop)]
        with contextlib.suppress(InterruptedError):
            return trained(model, found.shuffle(40).batch(8), callbacks=hooks)["history"]["noting"]

    workers.run_strategy(functools.partial(work, stop=7), 1)
    assert workers.run_strategy(functools.partial(work, stop=None), 2)[0] == [
        sum(i * i for i in range(40))
    ]


@pytest.mark.exhaustive
def test_the_same_dataset_object_resumes_and_an_early_stop_holds(tmp_path):
    def script(scope, folder, stops):
        keras.utils.set_random_seed(0)
        dataset = tf.data.Dataset.from_tensor_slices(data(12)).shuffle(12).batch(4)
        for stop in [*stops, None]:
            keras.utils.set_random_seed(0)
            model = compiled_network(scope)

            def end(logs, stop=stop):
                if stop == "end":
                    raise InterruptedError

            hooks = [
                callbacks.LambdaCallback(
                    on_train_batch_begin=lambda *_, m=model, s=stop, **__: stopping_after(s)(m),
                    on_train_end=end,
                ),
                callbacks.BackupAndRestore(str(folder)),
                callbacks.EarlyStopping("loss", min_delta=9, patience=3),
            ]
            with contextlib.suppress(InterruptedError):
                return trained(model, dataset, epochs=9, callbacks=hooks)["optimizer"]

    resumed = workers.run_strategy(lambda s: script(s.scope, tmp_path / "a", [7, "end"]), 2)[0]
    assert_close(resumed, script(contextlib.nullcontext, tmp_path / "b", []))


def test_after_a_damaged_backup_the_one_before_is_used_or_the_file_is_named(stopped, tmp_path):
    folder = Path(shutil.copytree(stopped[0], tmp_path / "backup"))
    os.truncate(folder / "latest.weights.h5", 5000)
    only = Path(shutil.copytree(folder, tmp_path / "only", ignore=shutil.ignore_patterns("*.bkp")))
    old = shutil.copytree(STORED / "backup_format_1", tmp_path / "old")
    (old / "training_metadata.json").write_text("")
    before = contents(only), contents(old)

    def work(strategy):
        model, hooks = compiled_network(strategy.scope), [callbacks.BackupAndRestore(old)]
        errors = [
            workers.error_of(job, strategy.scope, only),
            workers.error_of(trained, model, *data(8), callbacks=hooks),
        ]
        with workers.logged() as lines, contextlib.suppress(InterruptedError):
            job(strategy.scope, folder, hook=stopping_after(5))
        return errors, lines

    results = workers.run_strategy(work, 2)
    for (cut, empty), _ in results:
        assert str(only / "latest.weights.h5") in cut[1] and "damaged" in cut[1]
        assert str(old / "training_metadata.json") in empty[1]
    assert (contents(only), contents(old)) == before
    assert sum("Using the one before" in line for line in results[0][1]) == 1
    assert contents(folder)["latest.weights.h5.damaged-1"] == before[0]["latest.weights.h5"]
    assert_same_end(run(2, folder, epochs=4), stopped[1], 1)


def test_plain_keras_loads_the_weights_of_a_backup(stopped):
    model = network(keras.layers.Dropout(0.3), Noise())
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.load_weights(stopped[0] / "latest.weights.h5")
    assert model.optimizer.iterations == 6


def test_training_continues_during_a_write_and_a_failed_one_stops_all(tmp_path):
    folder = shutil.copytree(STORED / "backup_format_3", tmp_path / "backup")  # Of step 6.
    before = contents(folder)

    def work(strategy):
        has_stepped, steps = threading.Event(), []

        def full_disk(groups, path, last):
            path.write_text("half")
            assert has_stepped.wait(60)
            raise OSError(errno.ENOSPC, "No space left on device")

        def note_step(*_, **__):
            steps.append(int(model.optimizer.iterations))
            if steps[-1] == 10:  # The write began after step 8.
                has_stepped.set()

        model = compiled_network(strategy.scope)
        noting = callbacks.LambdaCallback(on_train_batch_begin=note_step)
        hooks = [callbacks.BackupAndRestore(folder), noting]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compat, "write_groups", full_disk)
            return workers.error_of(trained, model, pipeline(16), epochs=6, callbacks=hooks), steps

    for (kind, message), steps in workers.run_strategy(work, 2):
        assert kind == "BackupError" and "No space left" in message and 10 <= steps[-1] <= 12
    assert contents(folder) == before


@pytest.mark.parametrize("more", [{}, exhaustive({"steps_per_epoch": 3, "shuffle": True})], ids=str)
@pytest.mark.exhaustive
def test_a_sequence_that_draws_random_numbers_resumes_exactly(more, tmp_path):
    """One process is no oracle: how far it reads ahead, and so draws, depends on timing."""

    def inputs():
        validation = {"validation_data": Augmenting(*data(18)), "validation_steps": 2}
        return {"x": Augmenting(*data(54 if more else 18)), **validation, **more}

    def work(strategy):
        model, runs = Restartable(strategy.scope), [("a", 7), ("a", None), ("b", None)]
        results = [model.fit(tmp_path / folder, inputs, stop, epochs=3) for folder, stop in runs]
        return [(x["weights"], x["history"]["val_loss"]) for x in results[1:]]

    resumed, (weights, losses) = workers.run_strategy(work, 2)[0]
    assert_close(resumed, (weights, losses[2:]))


def test_no_batch_is_still_being_read_when_a_fit_has_stopped():
    def work(strategy):
        begun, ended = [], []

        class Slow(Augmenting):
            def __getitem__(self, i):
                begun.append(i)
                time.sleep(0.1)
                ended.append(i)
                return super().__getitem__(i)

        keras.utils.set_random_seed(0)
        model = compiled_network(strategy.scope)
        stop = callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: setattr(model, "stop_training", True)
        )
        trained(model, Slow(*data(54)), callbacks=[stop])
        so_far = list(ended)
        time.sleep(0.05)
        return begun == so_far

    assert workers.run_strategy(work, 2) == [True, True]
