"""Saving to awkward places, and resuming after a pre-emption."""

import contextlib
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_crossdev
from tests import workers
from tests.keras.loop.test_models_and_callbacks import compiled_network
from tests.keras.parity import assert_close, assert_identical, data, network, trained
from tf_crossdev._util import files

callbacks = keras.callbacks


def test_a_models_own_save_is_called_as_written(tmp_path):
    class OwnSave(keras.Sequential):
        def save(self, folder):
            super().save_weights(folder / "own.weights.h5")
            return "saved"

    def work(strategy):
        with strategy.scope():
            return OwnSave([keras.Input([4]), network()]).save(tmp_path)

    assert workers.run_strategy(work, 2) == ["saved"] * 2
    assert os.listdir(tmp_path) == ["own.weights.h5"]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
def test_saving_keeps_a_link_to_another_file_system_and_the_files_mode(tmp_path):
    link = tmp_path / "link.keras"

    def work(strategy):
        model = compiled_network(strategy.scope)
        model.save(link)
        return model.get_weights()

    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        target = Path(far, "target")
        target.touch(0o600)
        link.symlink_to(target)
        weights = workers.run_strategy(work, 2)[0]
        assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
        assert os.listdir(far) == ["target"] and os.listdir(tmp_path) == ["link.keras"]
        np.testing.assert_equal(keras.models.load_model(link).get_weights(), weights)


def test_a_killed_save_leaves_the_previous_file_and_the_next_one_cleans_up(tmp_path):
    path = tmp_path / "model.weights.h5"

    def work():
        model = compiled_network(tf_crossdev.MultiWorkerStrategy().scope)
        model.save_weights(path)
        (tmp_path / "before").write_bytes(path.read_bytes())
        model.layers[-1].save_own_variables = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        model.save_weights(path)

    with workers.ended([workers.Process(work)]) as (process,):
        assert process.outcome(60) == (None, "it died with exit code -9")
    assert path.read_bytes() == (tmp_path / "before").read_bytes()
    (dead,) = tmp_path.glob(".saving-*")
    with files.replacing(tmp_path / "other") as draft:  # A save that is still going on.
        compiled_network(tf_crossdev.MultiWorkerStrategy().scope).save_weights(path)
        assert not dead.exists()
        draft.write_text("whole")
    assert sorted(os.listdir(tmp_path)) == ["before", "model.weights.h5", "other"]


def fit_with_backup(scope, folder, preempted_at=None):
    """Returns the result of `fit`, or None after a pre-emption, and the logs of each epoch."""
    keras.utils.set_random_seed(0)
    model, epochs = compiled_network(scope), {}

    def preempt(*_, **__):
        if int(model.optimizer.iterations) == preempted_at:
            os.kill(os.getpid(), signal.SIGTERM)

    hooks = [
        callbacks.BackupAndRestore(str(folder)),
        callbacks.ModelCheckpoint(f"{folder}.weights.h5", "loss", 0, True, True),
        callbacks.LambdaCallback(on_train_batch_end=preempt, on_epoch_end=epochs.__setitem__),
    ]
    with contextlib.suppress(SystemExit):
        result = trained(model, *data(11), batch_size=4, epochs=3, callbacks=hooks)
        return [result["weights"], result["optimizer"]], epochs
    return None, epochs


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return fit_with_backup(contextlib.nullcontext, tmp_path_factory.mktemp("plain") / "backup")


@pytest.mark.exhaustive
@pytest.mark.parametrize("step", [pytest.param(5, marks=pytest.mark.exhaustive), 6])
def test_an_epoch_that_was_pre_empted_gets_its_logs(step, tmp_path, undisturbed):
    def work(strategy):
        stopped = fit_with_backup(strategy.scope, tmp_path / "backup", step)
        return stopped, fit_with_backup(strategy.scope, tmp_path / "backup")

    results = workers.run_strategy(work, 2)
    (nothing, before), (state, after) = results[0]
    assert nothing is None and list(before) == [0] and list(after) == [1, 2]
    assert_close((state, before | after), undisturbed)
    assert_identical(results)


def test_a_backup_of_format_1_restores(tmp_path, undisturbed):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "backup_format_1", tmp_path / "backup")
    state, epochs = workers.run_strategy(
        lambda s: fit_with_backup(s.scope, tmp_path / "backup"), 2
    )[0]
    assert list(epochs) == [1, 2]
    assert_close(state, undisturbed[0])


def test_an_evaluator_is_not_the_chief_and_writes_none_of_its_files(tmp_path):
    def work():
        strategy = tf_crossdev.MultiWorkerStrategy()
        with strategy.scope():
            model = network()
            model.compile("sgd", "mse")
        hooks = [keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")]
        trained(model, *data(4), callbacks=[*hooks, keras.callbacks.CSVLogger(tmp_path / "log")])
        return strategy.is_chief, strategy.num_workers, strategy.cluster_resolver.task_type

    config = {"cluster": {"chief": ["a:1"]}, "task": {"type": "evaluator", "index": 0}}
    workers.pool.start(lambda _: work(), [{"TF_CONFIG": json.dumps(config)}])
    assert workers.pool.results() == [(False, 1, "evaluator")] and not list(tmp_path.iterdir())
