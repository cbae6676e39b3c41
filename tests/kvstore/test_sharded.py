import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_close
from tf_crossdev import kvstore

FIRST = np.arange(20, dtype="float32").reshape(10, 2)


def on_workers(function, count):
    workers.pool.start(lambda _: function(kvstore.create("dist_sync")), workers.environments(count))
    return workers.pool.results()


def pushed(rank):
    return tf.IndexedSlices(
        tf.fill([3, 2], rank + 1.0), tf.constant([rank, 7, 7]), tf.constant([10, 2])
    )


def summed(count):
    return sum(tf.convert_to_tensor(pushed(rank)).numpy() for rank in range(count))


def test_push_and_pull_of_a_sharded_key():
    def work(store):
        store.init("w", FIRST + store.rank, sharded=True)
        store.init(
            "huge",
            tf.IndexedSlices(tf.ones([1, 2]), tf.constant([2**40]), tf.constant([2**41, 2])),
            sharded=True,
        )
        found = [store.pull("w").numpy(), store.pull("huge").indices.numpy()]
        store.set_updater(lambda key, merged, stored: stored.scatter_sub(merged))
        tf.function(lambda: store.push("w", pushed(store.rank)))()
        found.append(store.row_sparse_pull("w", row_ids=[7, store.rank, 7]).values.numpy())
        store.set_updater(None)
        store.push("w", pushed(store.rank))
        return [*found, store.pull("w").numpy()]

    for rank, found in enumerate(on_workers(work, 3)):
        assert_close(found, [FIRST, np.array([2**40]), (FIRST - summed(3))[[rank, 7]], summed(3)])


@pytest.mark.parametrize("restores_first", [False, True])
def test_the_optimizer_resumes_from_a_checkpoint_with_other_workers(restores_first, tmp_path):
    def prepare(store):
        store.init("w", FIRST, sharded=True)
        store.set_optimizer(keras.optimizers.Adagrad(0.5))

    def before(store):
        prepare(store)
        store.push("w", pushed(store.rank))
        store.save_optimizer_states(tmp_path / "states")
        tf.train.Checkpoint(store=store).write(tmp_path / f"checkpoint {store.rank}")

    def after(store):
        steps = [
            prepare,
            lambda _: tf.train.Checkpoint(store=store).read(tmp_path / "checkpoint 1"),
        ]
        kept = [step(store) for step in (steps[::-1] if restores_first else steps)]
        if not restores_first:
            store.set_optimizer(keras.optimizers.Adagrad(0.5))
            store.load_optimizer_states(tmp_path / "states")
        store.push("w", pushed(store.rank))
        return kept and store.pull("w").numpy()

    on_workers(before, 3)
    expected, squares = FIRST.copy(), 0.1
    for count in (3, 2):
        squares += summed(count) ** 2
        expected -= 0.5 * summed(count) / np.sqrt(squares + 1e-7)
    assert_close(on_workers(after, 2), [expected] * 2)


def test_a_new_optimizer_starts_afresh_and_frees_the_state_of_the_one_before(tmp_path):
    store = kvstore.create()
    store.init("w", FIRST, sharded=True)
    for momentum in (0.5, 0.5, 0.0):
        store.set_optimizer(keras.optimizers.SGD(1.0, momentum))
        store.push("w", pushed(0))
    assert_close(store.pull("w").numpy(), FIRST - 3 * summed(1))
    saved = tf.train.list_variables(tf.train.Checkpoint(store=store).write(tmp_path / "c"))
    assert [name[-7:] for name, _ in saved if "blank" in name] == ["blank.0"]


def test_states_that_do_not_fit_are_refused_on_all_workers(tmp_path):
    def work(store):
        store.init("w", FIRST, sharded=True)
        store.set_optimizer(keras.optimizers.Adagrad(0.5))
        store.push("w", pushed(store.rank))
        store.save_optimizer_states(path := tmp_path / f"{store.rank}.npz")
        saved = dict(np.load(path))
        if store.rank == 1:
            np.savez(path, **saved | {"0/indices/0": saved["0/indices/0"] + len(FIRST)})
        store.push("w", pushed(store.rank))
        error = workers.error_of(store.load_optimizer_states, path)
        store.save_optimizer_states(after := tmp_path / "after.npz")
        return error, np.load(after)["0/rows/0"].sum() - saved["0/rows/0"].sum()

    for (kind, message), growth in on_workers(work, 2):
        assert kind == "ValueError" and "1.npz' has too many rows" in message
        assert_close(growth, (summed(2) ** 2).sum())
