"""Several fits that meet in one backup folder, and the logs of a job that is restarted."""

import contextlib
import csv
import shutil

import h5py
import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import workers
from tests.keras.loop.resuming import STORED, Restartable, contents, pipeline
from tests.keras.loop.test_models_and_callbacks import compiled_network
from tests.keras.parity import assert_close, data, trained
from tf_crossdev.keras.loop.backup import csv_logs, fingerprints, storage

callbacks = keras.callbacks


def fit(scope, folder, *inputs, more=(), **options):
    hooks = [*more, callbacks.BackupAndRestore(str(folder))]
    return trained(compiled_network(scope), *inputs, callbacks=hooks, **options)


def two_batches():
    return dict(zip("xy", data(8), strict=True), batch_size=4)


def logged_epochs(path):
    with open(path) as file:
        return [int(row["epoch"]) for row in csv.DictReader(file)]


@pytest.mark.exhaustive
def test_each_of_two_equal_fits_finds_its_own_backup_and_logs_each_epoch_once(tmp_path):
    def script(model, folder, stops=(None, None)):
        fingerprints._finished.clear()  # As in a new process.
        results = []
        for i, stop in enumerate(stops):
            both, own = folder / "both.csv", folder / f"{i}.csv"
            loggers = [callbacks.CSVLogger(both, append=True), callbacks.CSVLogger(own)]
            x = model.fit(folder / "backup", two_batches, stop, "epoch", loggers, i + 1, epochs=3)
            results.append(x and (x["weights"], len(x["history"]["loss"])))
        return results

    def work(strategy):
        model = Restartable(strategy.scope)
        with strategy.scope():
            script(model, tmp_path, (None, 5))
            return script(model, tmp_path)

    (plain := tmp_path / "plain").mkdir()
    resumed = workers.run_strategy(work, 2)[0]
    expected = script(Restartable(contextlib.nullcontext), plain)
    assert_close(resumed, [expected[0], (expected[1][0], 1)])
    assert not (tmp_path / "backup").exists()
    for name in ("both.csv", "0.csv", "1.csv"):
        assert logged_epochs(tmp_path / name) == logged_epochs(plain / name)


class Batches(keras.utils.PyDataset):
    def __init__(self, seed):
        super().__init__()
        self.x, self.y = data(8, seed=seed)

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.x[i::2], self.y[i::2]


def test_a_backup_of_another_fit_is_neither_loaded_nor_destroyed(tmp_path):
    """The fits run no epoch. The optimizer's step count shows whether they have loaded."""

    def work(strategy):
        def loads(folder, *inputs, **options):
            model = compiled_network(strategy.scope, options.pop("optimizer", "adam"))
            hooks = [callbacks.BackupAndRestore(str(folder), delete_checkpoint=False)]
            model.fit(*inputs, **{"epochs": 0, "verbose": 0, "callbacks": hooks, **options})
            return int(model.optimizer.iterations) > 0

        arrays, dataset, sequence = (tmp_path / name for name in "abc")
        for folder, inputs in (
            (arrays, data(8)),
            (dataset, [pipeline()]),
            (sequence, [Batches(0)]),
        ):
            loads(folder, *inputs, epochs=1)
        before = contents(arrays)
        with workers.logged() as lines:
            others = [
                loads(arrays, *data(8, seed=1)),
                loads(arrays, *data(8), batch_size=2),
                loads(arrays, *data(8), optimizer="adamw"),
                loads(arrays, *data(8), optimizer=keras.optimizers.Adam(0.5)),
                loads(dataset, pipeline(seed=1)),
                loads(dataset, pipeline(batch=2)),
                loads(dataset, pipeline(factor=3)),
                loads(sequence, Batches(1)),
            ]
        fit(strategy.scope, arrays, *data(8, seed=1), epochs=1)
        same = [loads(arrays, *data(8)), loads(dataset, pipeline()), loads(sequence, Batches(0))]
        topics = [x.split("differs in: ")[1].split(".")[0] for x in lines if "another fit" in x]
        return others, same, topics, contents(arrays) == before

    others, same, topics, is_whole = workers.run_strategy(work, 1)[0]
    assert not any(others) and all(same) and is_whole
    assert topics == [
        *("data", "batch size", "optimizer", "optimizer"),
        *("data", "batch size", "data", "data"),
    ]


def test_stored_backups_resume_exactly(tmp_path):
    """Each was written after step 6 of this job."""
    names = ["backup_format_2", "backup_format_3"]

    def script(scope, folders):
        model = Restartable(scope)
        results = [model.fit(x, lambda: {"x": pipeline(16)}, None, 4, epochs=3) for x in folders]
        return [(x["weights"], len(x["history"]["loss"])) for x in results]

    copies = [shutil.copytree(STORED / name, tmp_path / name) for name in names]
    resumed = workers.run_strategy(lambda s: script(s.scope, copies), 2)[0]
    ((weights, _),) = script(contextlib.nullcontext, [tmp_path / "plain"])
    assert_close(resumed, [(weights, 2)] * 2)


def test_a_backup_of_format_3_needs_its_checksum_also_once_there_is_a_later_format(tmp_path):
    weights = shutil.copytree(STORED / "backup_format_3", tmp_path / "backup") / "latest.weights.h5"
    weights.write_bytes(weights.read_bytes().rpartition(b"tf_crossdev crc32c")[0])

    def work(strategy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "FORMAT", 4)
            return workers.error_of(fit, strategy.scope, weights.parent, pipeline(16), epochs=0)

    ((kind, message),) = workers.run_strategy(work, 1)
    assert kind == "BackupError" and "its checksum is missing" in message


def test_any_error_of_the_chief_while_it_opens_the_backup_is_raised_on_all(tmp_path):
    (tmp_path / "file").touch()

    def fail(*_):
        raise KeyError("no fingerprint")

    def work(strategy):
        more = [callbacks.CSVLogger(tmp_path / "log.csv", append=True)]  # It claims at once.
        claiming = workers.error_of(fit, strategy.scope, tmp_path / "file/a", *data(4), more=more)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fingerprints, "of_fit", fail)
            return claiming, workers.error_of(fit, strategy.scope, tmp_path / "a", *data(4))

    for (kind, message), fingerprinting in workers.run_strategy(work, 2):
        assert kind == "NotADirectoryError" and str(tmp_path / "file/a") in message
        assert fingerprinting[0] == "KeyError" and "no fingerprint" in fingerprinting[1]


def test_a_block_of_zeros_in_a_backup_is_found_and_the_log_stays(tmp_path):
    folder = shutil.copytree(STORED / "backup_format_3", tmp_path / "backup")
    (tmp_path / "log.csv").write_text("epoch,loss\n0,1\n")
    whole = (folder / "latest.weights.h5").read_bytes()
    with h5py.File(folder / "latest.weights.h5") as file:
        kernel = file["layers/dense/vars/0"][()].tobytes()
    (folder / "latest.weights.h5").write_bytes(whole.replace(kernel, bytes(len(kernel))))

    def work(strategy):
        logger = callbacks.CSVLogger(tmp_path / "log.csv")
        return workers.error_of(fit, strategy.scope, folder, pipeline(16), more=[logger])

    for kind, message in workers.run_strategy(work, 2):
        assert kind == "BackupError" and "checksum differs" in message
    assert logged_epochs(tmp_path / "log.csv") == [0]


def test_a_log_has_each_epoch_once_after_a_death_before_the_first_backup(tmp_path):
    (log := tmp_path / "log.csv").write_text("epoch,loss,mae,val_loss,val_mae\r\n7,1,1,NA,NA\r\n")

    def work(strategy):
        def die(epoch, logs):
            raise InterruptedError

        model = Restartable(strategy.scope)
        for more in ([callbacks.LambdaCallback(on_epoch_end=die)], []):
            loggers = [callbacks.CSVLogger(log, append=True), *more]
            model.fit(tmp_path / "backup", two_batches, None, "epoch", loggers, epochs=3)

    workers.run_strategy(work, 2)
    assert logged_epochs(log) == [7, 0, 1, 2]


def test_only_the_chief_logs_in_a_list_of_the_users_own(tmp_path):
    def work(strategy):
        model = compiled_network(strategy.scope)
        for name, wrap in (("nested", lambda x: [x]), ("bare", lambda x: x)):
            own = callbacks.CallbackList([callbacks.CSVLogger(tmp_path / name, append=True)])
            model.fit(*data(4), epochs=2, verbose=0, callbacks=wrap(own))

    workers.run_strategy(work, 2)
    assert logged_epochs(tmp_path / "bare") == logged_epochs(tmp_path / "nested") == [0, 1]


@given(st.integers(0, 4), st.integers(0, 3), st.lists(st.integers(0, 9), max_size=3), st.data())
def test_a_restart_drops_only_the_lines_that_it_will_write_again(saved, lost, others, drawn):
    def rows(epochs, mark):
        return "".join(f"{epoch};{mark}{i}\r\n" for i, epoch in enumerate(epochs))

    recorded = "epoch;loss\r\n" + rows(range(saved), "own")
    foreign = rows([x for x in others if x != saved + lost], "other")
    text = recorded + rows(np.arange(lost) + saved, "lost") + foreign
    assert csv_logs._lines_of_others(text, recorded, saved, ";") == foreign
    cut = recorded[: drawn.draw(st.integers(0, len(recorded)))]
    assert csv_logs._lines_of_others(cut, recorded, saved, ";") == ""
