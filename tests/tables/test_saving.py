import contextlib
import os
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.parity import assert_close, assert_identical
from tests.marks import IS_OLD_KERAS, exhaustive
from tests.tables.models import X, build, fit, rows_of
from tf_crossdev import ShardedEmbedding
from tf_crossdev.tables import archive


def adam_model(scope, name="another"):
    with scope():
        return build(True, keras.optimizers.Adam(0.1, name=name))


@pytest.fixture(scope="module")
def undisturbed():
    model = adam_model(contextlib.nullcontext)
    fit(model, epochs=2)
    return rows_of(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """After one epoch on 3 workers, in every way."""
    folder = tmp_path_factory.mktemp("saved")

    def work(strategy):
        model, callbacks = adam_model(strategy.scope, "first"), keras.callbacks
        hooks = [
            callbacks.ModelCheckpoint(folder / "m.keras"),
            callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False),
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(archive, "PIECE_BYTES", 100)
            fit(model, epochs=1, callbacks=hooks)
            model.save_weights(folder / "m.weights.h5")
            tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder / "tf", 1).save()
            tf.train.Checkpoint(model=model).save(folder / "bare" / "own")

    workers.run_strategy(work, 3)
    return folder


def resumed(way, folder, scope):
    if way == "load_model":
        with scope():
            model = keras.saving.load_model(folder / "m.keras")
    else:
        model = adam_model(scope)
    if way == "load_weights":
        with scope():
            model.optimizer.build(model.trainable_weights)
        model.load_weights(folder / "m.weights.h5")
    if way in ("tf", "bare"):
        tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(folder / way))
    if way == "backup":
        fit(model, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(folder / "backup")])
    else:
        fit(model, epochs=1)
    return rows_of(model)


@pytest.mark.parametrize(
    "way", ["load_model", exhaustive("load_weights"), exhaustive("tf"), "bare", "backup"]
)
def test_what_was_saved_goes_on_with_another_number_of_workers(way, saved, undisturbed):
    results = workers.run_strategy(lambda strategy: resumed(way, saved, strategy.scope), 2)
    assert_identical(results)
    assert_close(results[0], undisturbed)


@pytest.mark.parametrize("way", ["load_model", exhaustive("load_weights"), exhaustive("tf")])
def test_what_was_saved_goes_on_without_a_strategy(way, saved, undisturbed):
    assert_close(resumed(way, saved, contextlib.nullcontext), undisturbed)


def test_a_file_that_is_cut_short_or_missing_is_named(saved, tmp_path):
    model, cut = adam_model(contextlib.nullcontext), tmp_path / "cut.weights.h5"
    cut.write_bytes((saved / "m.weights.h5").read_bytes()[:-2000])
    assert str(cut) in workers.error_of(model.load_weights, cut)[1]
    prefix = tf.train.Checkpoint(model=model).save(tmp_path / "tf")
    first = min(tmp_path.glob("tf-1.data-*"))
    for damage in (lambda: first.write_bytes(first.read_bytes()[:9]), first.unlink):
        damage()
        assert first.name in workers.error_of(tf.train.Checkpoint(model=model).restore, prefix)[1]


def test_a_save_on_one_worker_is_an_error_and_leaves_no_file(tmp_path):
    def work(strategy):
        model = adam_model(strategy.scope)
        with strategy.alone():
            alone = workers.error_of(model.save, tmp_path / "m.keras")
        return alone[1], workers.error_of(
            model.save if strategy.is_chief else lambda _: strategy.barrier(), tmp_path / "m.keras"
        )[1]

    for alone, astray in workers.run_strategy(work, 2):
        assert "all must take part" in alone and "which every worker must call" in astray
    assert not list(tmp_path.iterdir())


def test_a_kill_during_a_save_leaves_the_one_before_whole(tmp_path):
    path = tmp_path / "m.weights.h5"

    def work(rank):
        model = adam_model(tf_crossdev.MultiWorkerStrategy().scope)
        model.save_weights(path)
        model.get_layer("words").set_rows([0], [[9, 9]])
        pieces = archive.pieces

        def dying(table, names):
            if rank == 0 and "places" in table.name:
                os.kill(os.getpid(), signal.SIGKILL)
            return pieces(table, names)

        archive.pieces = dying
        return workers.error_of(model.save_weights, path)[0]

    with workers.started(work, 2) as processes:
        assert processes[1].result() == "WorkerLostError"
    model = adam_model(contextlib.nullcontext)
    before = rows_of(model)
    fit(model, epochs=1)
    with pytest.warns(UserWarning, match="optimizer"):
        model.load_weights(path)
    assert_close(rows_of(model), before)


def test_what_would_leave_out_the_rows_is_refused(tmp_path):
    model = adam_model(contextlib.nullcontext)
    for call in [
        lambda: model.save(tmp_path / "m.h5"),
        lambda: model.set_weights(model.get_weights()),
        lambda: fit(
            model, callbacks=[keras.callbacks.EarlyStopping("loss", restore_best_weights=True)]
        ),
        *[lambda: model.export(tmp_path / "exported", verbose=False)] * (not IS_OLD_KERAS),
    ]:
        kind, message = workers.error_of(call)
        assert kind == "CrossDevError" and "the layer '" in message


WORDS = [["a", "bé", ""], ["c", "a", "a"], ["", "", ""], ["[UNK0]", "c", "d"]]
NUMBERS = [[-1, 2**62, 0], [5, -1, -1], [0, 0, 0], [-2, 5, 1]]


@pytest.mark.exhaustive
def test_an_unsharded_model_predicts_the_same_without_this_package(tmp_path):
    def work(strategy):
        with strategy.scope():
            inputs = [keras.Input([3], dtype=dtype) for dtype in ("string", "int64", "int64")]
            texts = ShardedEmbedding(None, 2, mask_zero=True)(inputs[0])
            parts = [
                keras.layers.LSTM(2)(texts),
                ShardedEmbedding(None, 2, mask_zero=True, combiner="mean")(inputs[1]),
                keras.Sequential([ShardedEmbedding(9, 2), keras.layers.Flatten()])(inputs[2]),
            ]
            model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))
            model.compile("adagrad", "mse")
        x = tf.constant(WORDS), tf.constant(NUMBERS), tf.constant(X[0][:4])
        model.fit(
            tf.data.Dataset.from_tensors((x, tf.ones([4]))), epochs=2, shuffle=False, verbose=0
        )
        model.save_weights(tmp_path / "m.weights.h5")
        model.load_weights(tmp_path / "m.weights.h5")
        tf_crossdev.unshard(model).save(tmp_path / f"{strategy.rank}.keras")
        return model.predict_on_batch(x)

    expected = workers.run_strategy(work, 2)[0]
    serve = f"""
import sys, keras, tensorflow as tf
x = tf.constant({WORDS}), tf.constant({NUMBERS}), tf.constant({X[0][:4].tolist()})
print(*keras.saving.load_model(sys.argv[1])(x).numpy().ravel())
assert "tf_crossdev" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", serve, tmp_path / "1.keras"])
    assert_close(np.array(printed.split(), float), expected.ravel())
