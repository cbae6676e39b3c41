import contextlib
import copy
import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.parity import assert_close, assert_identical
from tests.keras.sharded.models import START, X, build, fit, rows_of
from tests.marks import exhaustive
from tests.strategy.saving import watching
from tf_crossdev import ShardedEmbedding
from tf_crossdev._util.files import filesystem
from tf_crossdev.keras import compat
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
    """A folder with every kind of save, after one epoch on 3 workers."""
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
    "way",
    ["load_model", exhaustive("load_weights"), exhaustive("tf"), exhaustive("bare"), "backup"],
)
def test_training_resumes_from_a_save_with_another_number_of_workers(way, saved, undisturbed):
    results = workers.run_strategy(lambda strategy: resumed(way, saved, strategy.scope), 2)
    assert_identical(results)
    assert_close(results[0], undisturbed)


@pytest.mark.parametrize("way", ["load_model", exhaustive("load_weights"), exhaustive("tf")])
def test_training_resumes_from_a_save_without_a_strategy(way, saved, undisturbed):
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

    for alone, unmatched in workers.run_strategy(work, 2):
        assert "all must take part" in alone and "which every worker must call" in unmatched
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", [exhaustive(""), "file://"])
def test_a_kill_during_a_save_leaves_the_one_before_whole(scheme, tmp_path):
    path = tmp_path / "m.keras"

    def work(rank):
        model = adam_model(tf_crossdev.MultiWorkerStrategy().scope)
        pieces, filesystem.strip_file_scheme = (
            archive.pieces,
            os.fspath,
        )  # So `file://` counts as remote.
        with watching.commits() as commits:
            model.save(f"{scheme}{path}")
        assert len(commits) == (rank == 0)
        model.get_layer("words").set_rows([0], [[9, 9]])

        def dying(table, names):
            assert not compat.saving_lib.is_memory_sufficient(model)  # So it goes to the disk.
            if rank == 1 and "places" in table.name:
                os.kill(os.getpid(), signal.SIGKILL)
            return pieces(table, names)

        archive.pieces = dying
        return workers.error_of(model.save, f"{scheme}{path}")[0]

    with workers.started(work, 2) as processes:
        assert processes[0].result() == "WorkerLostError"
    assert os.listdir(tmp_path) == ["m.keras"]
    assert_close(
        rows_of(keras.saving.load_model(path)), rows_of(adam_model(contextlib.nullcontext))
    )


def test_a_write_that_fails_halfway_fails_on_all_and_they_go_on(tmp_path):
    def work(strategy):
        def full(store, key, value):
            if key == "1.ids":
                raise OSError(errno.ENOSPC, "No space left on device", "m")
            write(store, key, value)

        model, write = adam_model(strategy.scope), compat.saving_lib.H5IOStore.__setitem__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(archive, "PIECE_BYTES", 32)
            patch.setattr(compat.saving_lib.H5IOStore, "__setitem__", full)
            error = workers.error_of(model.save_weights, tmp_path / "m.weights.h5")
        return error, model.get_layer("words").get_rows([1]).tolist()

    expected = ("OSError", "[Errno 28] No space left on device: 'm'"), START["words"][1:2].tolist()
    assert workers.run_strategy(work, 2) == [expected] * 2 and not os.listdir(tmp_path)


def damaged_files(folder):
    """Yields files whose only fault is in the last table's last piece, which one worker reads."""
    source = folder / "m.weights.h5"

    def zero(group, name):
        group[name][...] = 0

    def lengthen(group, name):
        group[name] = np.tile(group.pop(name)[()], [2, 1])

    for damage in (h5py.Group.__delitem__, zero, lengthen):
        with h5py.File(shutil.copy(source, folder / f"{damage.__name__}.weights.h5"), "a") as file:
            group = file["layers/sharded_embedding_1/vars"]
            damage(group, max(x for x in group if x[0].isdigit() and x.endswith(".0")))
            yield file.filename
    for damage in ("missing", "zeroed"):
        shutil.copytree(folder / "tf", folder / damage)
        last = sorted((folder / damage).glob("c.data-*"))[-3]  # Before a manifest and the rest.
        last.write_bytes(bytes(last.stat().st_size)) if damage == "zeroed" else last.unlink()
        yield str(folder / damage / "c")
    yield from (str(folder / x) for x in ("higher.weights.h5", "higher/c"))


def test_a_file_that_cannot_load_gives_all_one_error_and_changes_nothing(tmp_path):
    def work(strategy):
        def other(height):
            with strategy.scope():
                tables = ShardedEmbedding(9, 2), ShardedEmbedding(height, 2)
                ids = keras.Input([1], dtype="int64")
                top = keras.layers.Dense(1, bias_initializer="random_normal")
                model = keras.Model(ids, tables[1](keras.ops.cast(top(tables[0](ids)), "int64")))
            for table in tables:
                rows = np.random.default_rng().normal(size=[table.input_dim, 2])
                table.set_rows(range(table.input_dim), rows)
            return model, tables

        def state():
            return [x.get_rows(range(9)) for x in tables], [x.numpy() for x in model.weights]

        for height, weights, folder in [(9, "m", "tf"), (30, "higher", "higher")]:
            model = other(height)[0]
            model.save_weights(tmp_path / f"{weights}.weights.h5")
            tf.train.Checkpoint(model=model).write(tmp_path / folder / "c")
        if strategy.is_chief:
            (tmp_path / "list").write_text("\n".join(damaged_files(tmp_path)))
        model, tables = other(9)
        before, errors = state(), {}
        for path in (tmp_path / "list").read_text().splitlines():
            load = model.load_weights if ".h5" in path else tf.train.Checkpoint(model=model).restore
            errors[path] = workers.error_of(load, path)
            np.testing.assert_equal(state(), before)
        with pytest.warns(UserWarning, match="do not fit"):
            model.load_weights(tmp_path / "higher.weights.h5", skip_mismatch=True)
        kept = [np.array_equal(*pair) for pair in zip(state()[0], before[0], strict=True)]
        return errors, kept

    (errors, kept), other = workers.run_strategy(work, 2)
    assert (errors, kept) == other and kept == [False, True] and len(errors) == 7
    assert all(kind == "TableFileError" and x in text for x, (kind, text) in errors.items())


def test_files_of_format_1_load():
    folder = Path(__file__).parents[2] / "stored" / "table_format_1"
    model = keras.saving.load_model(folder / "model.keras")
    for load in [
        lambda: None,
        lambda: model.load_weights(folder / "model.weights.h5"),
        lambda: tf.train.Checkpoint(model=model).read(folder / "checkpoint").assert_consumed(),
    ]:
        load()
        assert model.layers[0].get_rows(range(9)).tolist() == [[i, -i] for i in range(9)]
        model.layers[0].set_rows(range(9), np.ones([9, 2]))


def test_a_pickle_or_a_copy_has_the_rows():
    def work(strategy):
        return pickle.dumps(adam_model(strategy.scope))

    model = adam_model(contextlib.nullcontext)
    for made in (pickle.loads(workers.run_strategy(work, 2)[1]), copy.deepcopy(model)):
        assert_close(rows_of(made), rows_of(model))


def test_what_would_leave_out_the_rows_is_refused(tmp_path):
    model = adam_model(contextlib.nullcontext)
    for call in [
        lambda: model.save(tmp_path / "m.h5"),
        model.get_weights,
        model.get_layer("words").get_weights,
        model.get_state_tree,
        lambda: model.set_weights([x.numpy() for x in model.weights]),
        lambda: tf.saved_model.save(model, tmp_path / "saved"),
        lambda: fit(
            model, callbacks=[keras.callbacks.EarlyStopping("loss", restore_best_weights=True)]
        ),
        lambda: model.export(tmp_path / "exported", verbose=False),
    ]:
        kind, message = workers.error_of(call)
        assert kind == "CrossDevError" and "the layer '" in message


WORDS = [["a", "bé", ""], ["c", "a", "a"], ["", "", ""], ["[UNK0]", "c", "d"]]
NUMBERS = [[-1, 2**62, 0], [5, -1, -1], [0, 0, 0], [-2, 5, 1]]


def test_an_unsharded_model_has_only_stock_layers_and_the_same_outputs():
    inputs = [keras.Input([3], dtype=dtype) for dtype in ("string", "int64", "int64")]
    x = [tf.constant(ids) for ids in (WORDS, NUMBERS, X[0][:4])]
    layers = [
        ShardedEmbedding(None, 2, mask_zero=True),
        ShardedEmbedding(None, 2, mask_zero=True, combiner="mean"),
        ShardedEmbedding(9, 2, combiner="sqrtn"),
    ]
    for layer, ids in zip(layers, [WORDS, NUMBERS, X[0][:1]], strict=True):
        layer.set_rows(ids, np.random.default_rng(0).normal(size=[*np.shape(ids), 2]))
    model = keras.Model(inputs, [layer(ids) for layer, ids in zip(layers, inputs, strict=True)])
    plain = tf_crossdev.unshard(model)
    assert "ShardedEmbedding" not in plain.to_json()
    assert_close(*([y.numpy() for y in one(x)] for one in (plain, model)))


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


class Gated(keras.layers.Layer):
    """Has no config, since its constructor takes a layer."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, self.add_weight([], "ones")

    def call(self, x):
        return self.gain * self.inner(x)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.tables = {"words": Gated(tf_crossdev.ShardedEmbedding(None, 2, combiner="mean"))}
        self.head = [keras.layers.Dropout(0.1), Gated(keras.layers.Dense(1))]
        self.look_up = keras.layers.Lambda(lambda x: self.tables["words"](x))

    def call(self, words):
        return self.head[1](self.head[0](self.look_up.call(words)))


@pytest.mark.exhaustive
def test_a_subclassed_model_unshards_and_exports_and_its_table_lists_its_ids(tmp_path):
    words = [["a", "é"], ["b", "a"], ["c", "d"], ["e", "a"]]

    def work(strategy):
        with strategy.scope():
            model, numbered = Subclassed(), tf_crossdev.ShardedEmbedding(5, 1)
            model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(tf.constant(words), np.arange(4.0), verbose=0)
        plain = tf_crossdev.unshard(model)
        if strategy.is_chief:
            signature = [tf.TensorSpec([None, 2], tf.string)]
            plain.export(str(tmp_path), input_signature=signature, verbose=False)
        ids = [
            sorted(np.concatenate(list(x.ids()))) for x in (model.tables["words"].inner, numbered)
        ]
        return model.predict(tf.constant(words), verbose=0), plain(tf.constant(words)).numpy(), ids

    results = workers.run_strategy(work, 2)
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.serve(tf.constant(words))
    for expected, unsharded, ids in results:
        np.testing.assert_allclose([unsharded, served], [expected] * 2, 1e-5)
        assert ids == [list("abcdeé"), list(range(5))]


def test_a_table_that_code_calls_on_several_ranks_unshards():
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = tf_crossdev.ShardedEmbedding(None, 2, mask_zero=True)

        def call(self, ids):
            return self.table(ids[:, 0]) + keras.layers.GlobalAveragePooling1D()(self.table(ids))

    model, ids = Twice(), tf.constant([[7, 0], [5, 7]], tf.int64)
    model(ids)
    model.table.set_rows([5, 7], np.float32([[1, 2], [3, 6]]))
    np.testing.assert_allclose(tf_crossdev.unshard(model)(ids), [[6, 12], [3, 6]])
