import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.cross_device.contract import assert_on
from tests.marks import exhaustive
from tests.workers import cpus
from tf_crossdev import _native, kvstore

ALIASES = ["local_update_cpu", "local_allreduce_cpu", "local_allreduce_device"]
DISTRIBUTED = ["dist_sync", "dist_device_sync"]
SHAPES = [(4, 4), (100, 100), (600, 500)]
LARGE_SHAPES = [(4, 4), (100, 100), (2000, 2000)]


def rows_of(array, indices=None):
    indices = np.flatnonzero(array.any(1)) if indices is None else np.array(indices, "int64")
    return tf.IndexedSlices(
        tf.constant(array[indices]), tf.constant(indices), tf.constant(array.shape)
    )


def on_devices(arrays, form):
    values = []
    for device, array in zip(cpus(4), arrays, strict=False):
        with tf.device(device):
            values.append(form(array))
    return values


def dense(value):
    return np.asarray(tf.convert_to_tensor(value))


def on_workers(function, count):
    workers.pool.start(function, workers.environments(count))
    return workers.pool.results()


def add(_, merged, stored):
    stored.assign_add(merged)


def sums_what_four_devices_push(name, key_type, shapes=SHAPES):
    store = kvstore.create(name)
    n, keys = store.num_workers, [key_type(i) for i in range(3)]
    store.init(keys, [np.full(shape, store.rank, "float32") for shape in shapes])
    assert not any(dense(value).any() for value in store.pull(keys))
    for form in (tf.identity, rows_of):

        def push(number, form=form):
            store.push(
                keys,
                [on_devices([np.full(shape, number, "float32")] * 4, form) for shape in shapes],
            )

        store.set_updater(None)
        for number in (1, 2, 0):
            push(number)
            assert all((dense(value) == 4 * n * number).all() for value in store.pull(keys))
        store.set_updater(add)
        for _ in range(4):
            push(1)
        assert all((dense(value) == 16 * n).all() for value in store.pull(keys))

    store.set_updater(None)
    store.push(keys, [np.zeros(shape, "float32") for shape in shapes])
    store.set_updater(add)
    expected = [np.zeros(shape, "float32") for shape in shapes]
    generator = np.random.default_rng(0)
    for step, density in enumerate([0, 0.5, 1] * 3 + [0.5]):
        values = []
        for total in expected:
            # Each replica's value is a random column times a random row, which is quick to sum.
            columns = generator.integers(1, 9, [n, 4, len(total), 1]) * (
                generator.random([n, 4, len(total), 1]) < density
            )
            columns, row = (
                columns.astype("float32"),
                generator.integers(1, 9, total.shape[1]).astype("float32"),
            )
            total += columns.sum((0, 1)) * row
            values.append(
                on_devices(columns[store.rank] * row, rows_of if step % 2 else tf.identity)
            )
        store.push(keys, values)
    for value, total in zip(store.pull(keys), expected, strict=True):
        assert np.array_equal(value, total)
    store.close()
    return store.type, store.rank


@pytest.mark.parametrize("name", ["local", "device", *map(exhaustive, ALIASES + DISTRIBUTED)])
def test_sums_in_one_process(name):
    for key_type in (int, str) if name in ("local", "device") else (str,):
        assert sums_what_four_devices_push(name, key_type) == (name, 0)


@pytest.mark.parametrize(
    ("name", "key_type", "count", "shapes"),
    [
        ("dist_sync", int, 2, SHAPES),
        exhaustive("dist_sync", int, 3, LARGE_SHAPES),
        exhaustive("dist_device_sync", str, 3, LARGE_SHAPES),
    ],
)
def test_sums_on_several_workers(name, key_type, count, shapes):
    results = on_workers(lambda _: sums_what_four_devices_push(name, key_type, shapes), count)
    assert results == [(name, rank) for rank in range(count)]


def test_workers_share_one_collective_sparse_inits_and_compression_and_notice_other_keys():
    def work(rank):
        store = kvstore.create("dist_sync")
        store.init(
            ["a", "b", "table"],
            [np.zeros(3, "float32")] * 2 + [rows_of(np.eye(4), range(rank + 1))],
        )
        before = store.stats()["rounds"]
        store.push(["a", "b"], [[tf.ones(3)] * (rank + 1), tf.ones(3)])
        collectives = store.stats()["rounds"] - before
        sums = [store.pull("a").numpy().tolist(), store.pull("table").indices.numpy().tolist()]
        store.set_gradient_compression({"type": "2bit", "threshold": 0.5})
        push = tf.function(
            lambda: store.pushpull("a", [tf.constant([0.3, -1.0, 0.0])] * (rank + 1))
        )
        sums += [push().numpy().tolist() for _ in range(2)]
        return collectives, sums, workers.error_of(store.push, "ab"[rank], tf.ones(3))[0]

    expected = [[3, 3, 3], [0], [0.5, -1, 0], [1, -1, 0]]  # A worker sums its devices first.
    assert on_workers(work, 2) == [(1, expected, "MismatchError")] * 2


def test_a_local_store_compresses_each_devices_dense_floats_and_nothing_else():
    store, row = kvstore.create(), np.full([1, 3], 0.3, "float32")
    store.init([0, 1, 2], [np.zeros(3, "float32"), row, 0])
    store.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    values = [on_devices([[0.3, -1.0, 0.0], [0.3, 0.6, 0.1]], tf.constant), rows_of(row), [3, 4]]
    for expected in ([0, 0, 0], [1, 0, 0]):
        floats, rows, whole = store.pushpull([0, 1, 2], values)
        assert floats.numpy().tolist() == expected and (rows == row).numpy().all() and whole == 7


def test_device_stores_spread_their_keys_by_size():
    store = kvstore.create("device")
    store.init(list(range(7)), [tf.zeros([size]) for size in (9, 9, 1, 9, 9, 9, 1)])
    assert [value.device[-1] for value in store.pull(list(range(7)))] == list("0123452")


def test_the_updater_gets_keys_as_given_by_priority_and_repeats_summed():
    store, calls = kvstore.create(), []
    store.init(["a", "b", "c"], [0.0] * 3)
    store.set_updater(lambda key, merged, _: calls.append((key, float(merged))))
    store.push(["a", "b", "c", "a"], [1.0, 2, [3.0, 4.0], 5.0], priority=[0, 9, 0, -1])
    assert calls == [("b", 2), ("a", 6), ("c", 7)]


def test_what_is_pulled_and_pushed_never_aliases_the_store():
    store, array, out = (
        kvstore.create(),
        np.ones([64, 64], "float32"),
        keras.Variable(np.zeros([64, 64], "float32")),
    )
    first = store.broadcast(1, array, out=out)
    array[:] = 5
    out.assign(out + 1)
    store.set_updater(lambda _, merged, stored: stored.scatter_add(merged))
    store.push(1, rows_of(array, [0]))
    assert (first.numpy() == 1).all() and (out.numpy() == 2).all()
    assert store.pull(1)[:2, 0].numpy().tolist() == [6, 1]


def test_row_sparse_pull_gives_sorted_unique_rows_where_the_ids_are():
    store, table = kvstore.create(), np.arange(10, dtype="float32").reshape(5, 2)
    store.init([1, 2], [table, rows_of(table, [4, 1])])
    ids = on_devices([[3, 1, 3], [4], []], lambda x: tf.identity(tf.constant(x, tf.int32)))
    outs = [tf.Variable(-np.ones([5, 2], "float32")) for _ in ids]
    pulled, of_sparse = store.row_sparse_pull([1, 2], row_ids=[ids, [0, 4]], out=[outs, None])
    assert_on([(x.values.device, None) for x in pulled], cpus(3))
    assert [x.indices.numpy().tolist() for x in pulled] == [[1, 3], [4], []]
    assert [out[:, 0].numpy().tolist() for out in outs] == [
        [-1, 2, -1, 6, -1],
        [-1] * 4 + [8],
        [-1] * 5,
    ]
    assert of_sparse.values.numpy().tolist() == [[0, 0], [8, 9]]


def huge(indices, number=1.0):
    rows = tf.fill([len(indices), 2], number)
    return tf.IndexedSlices(rows, tf.constant(indices, tf.int64), tf.constant([2**32, 2], tf.int64))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "tf.function"])
def test_a_table_of_2_to_the_32_rows_costs_only_its_rows(wrap):
    def held(value):
        return dict(
            zip(value.indices.numpy().tolist(), value.values.numpy()[:, 0].tolist(), strict=True)
        )

    store, far = kvstore.create(), 2**31 + 5
    store.init("table", huge([3]))
    store.set_updater(add)
    assert held(wrap(lambda: store.pushpull("table", [huge([far, 3]), huge([far])]))()) == {
        3: 2,
        far: 2,
    }
    store.set_optimizer(keras.optimizers.SGD(0.5))
    assert held(wrap(lambda: store.pushpull("table", huge([far, 7])))()) == {
        3: 2,
        7: -0.5,
        far: 1.5,
    }
    assert held(wrap(lambda: store.row_sparse_pull("table", row_ids=[far, 0]))()) == {
        0: 0,
        far: 1.5,
    }
    store.set_updater(None)
    assert held(wrap(lambda: store.pushpull("table", huge([9])))()) == {9: 1}


@pytest.mark.parametrize("form", [tf.identity, rows_of], ids=["dense", "sparse"])
def test_any_key_takes_dense_and_sparse_pushes(form):
    store, ones, out = kvstore.create(), np.ones([3, 2], "float32"), tf.Variable(tf.zeros([3, 2]))
    store.init(0, form(ones))
    for value, expected in [
        (rows_of(ones, [1]), [0, 1, 0]),
        (2 * ones, [2] * 3),
        ([ones, rows_of(ones, [2])], [1, 1, 2]),
    ]:
        assert (
            dense(store.pushpull(0, value, out))[:, 0].tolist()
            == out[:, 0].numpy().tolist()
            == expected
        )


def adam_store():
    store, table = kvstore.create(), np.ones([4, 2], "float32")
    store.init("dense", table)
    store.set_optimizer(keras.optimizers.Adam(0.1))
    store.init("sparse", rows_of(table))
    return store


def gradient(step):
    return np.random.default_rng(step).normal(size=[4, 2]).astype("float32")


def train(store, steps):
    for step in steps:
        store.push("dense", gradient(step))
        store.push("sparse", rows_of(gradient(step), [0, 2]))
    return [dense(value) for value in store.pull(["dense", "sparse"])]


def test_an_optimizer_keeps_state_by_key_and_follows_its_learning_rate():
    variable, adam = tf.Variable(tf.ones([4, 2])), keras.optimizers.Adam(0.1)
    store = adam_store()
    for step in range(3):
        adam.apply([tf.constant(gradient(step))], [variable])
        whole, by_row = train(store, [step])
        adam.learning_rate = store._optimizer.learning_rate = 0.01
    np.testing.assert_allclose(whole, variable, rtol=1e-6)
    np.testing.assert_allclose(by_row[::2], variable[::2], rtol=1e-6)
    assert (by_row[1::2] == 1).all()
    with pytest.raises(ValueError, match="spans rows"):
        store.set_optimizer(keras.optimizers.Adafactor())


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        ("Nadam", {}, "float64"),
        ("Lamb", {}, "float32"),
        ("SGD", {"momentum": 0.5, "clipnorm": 0.5, "loss_scale_factor": 2.0}, "float16"),
        ("Adagrad", {"learning_rate": keras.optimizers.schedules.CosineDecay(0.5, 3)}, "float32"),
    ],
)
def test_a_sparse_key_trains_as_its_touched_rows_would_with_no_native_library(
    kind, options, dtype, monkeypatch
):
    monkeypatch.delattr(_native, "load")
    store, ones = kvstore.create(), np.ones([4, 2], dtype)
    ours, plain = (
        getattr(keras.optimizers, kind)(**{"learning_rate": 0.1} | options) for _ in "ab"
    )
    store.init(0, rows_of(ones))
    store.set_optimizer(ours)
    variable = tf.Variable(ones[::2])
    for step, wrap in enumerate([lambda f: f, tf.function, lambda f: f]):
        given = gradient(step).astype(dtype)
        plain.apply([tf.constant(given[::2])], [variable])
        found = dense(wrap(store.pushpull)(0, rows_of(given, [0, 2])))
    np.testing.assert_allclose(found[::2], variable, rtol=8 * np.finfo(dtype).eps)
    assert (found[1::2] == 1).all()


@pytest.mark.parametrize("restored_first", [False, True])
def test_a_checkpoint_holds_values_and_optimizer_state(tmp_path, restored_first):
    store = adam_store()
    train(store, range(2))
    path = tf.train.Checkpoint(store=store).write(str(tmp_path / "checkpoint"))
    other = kvstore.create() if restored_first else adam_store()
    status = tf.train.Checkpoint(store=other).read(path)
    if restored_first:
        other.init(["sparse", "dense"], [rows_of(gradient(9)), gradient(9)])
        other.set_optimizer(keras.optimizers.Adam(0.1))
    status.assert_consumed()
    np.testing.assert_array_equal(train(other, [2]), train(store, [2]))


def test_optimizer_states_are_saved_whole_and_a_damaged_file_is_refused(tmp_path):
    store, other, path = adam_store(), adam_store(), tmp_path / "states"
    before = np.array(train(store, range(2)))
    store.save_optimizer_states(path)
    assert [one.name for one in tmp_path.iterdir()] == ["states"]
    whole = path.read_bytes()
    flipped = whole.replace(
        np.float32(store._optimizers["dense"].variables[1]).tobytes(), bytes(32), 1
    )
    for damaged in (b"", whole[: len(whole) // 2], flipped, b"\x80\x04K\x01."):
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(ValueError, match="bad' is damaged"):
            other.load_optimizer_states(tmp_path / "bad")
    other.load_optimizer_states(path)
    np.testing.assert_allclose(
        np.array(train(other, [2])) - 1, train(store, [2]) - before, atol=1e-6
    )
    other.set_optimizer(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="state of Adam, not of SGD"):
        other.load_optimizer_states(path)


ONES = np.ones([3, 2], "float32")
MISTAKES = [
    (lambda s: s.init([3, 1], [ONES, ONES]), ValueError, "1 is already initialised"),
    (lambda s: s.push([1, 9], [ONES, ONES]), KeyError, "9 is unknown"),
    (lambda s: s.push([1, "2"], [ONES, ONES]), TypeError, "does not mix"),
    (lambda s: s.init("a", ONES), TypeError, "does not mix"),
    (lambda s: s.pull(b"1"), TypeError, "int or a str"),
    (lambda s: s.push([1, 2], [ONES, ONES.T]), ValueError, r"Key 2 has the shape \(3, 2\)"),
    (lambda s: s.push([1, 2], [ONES, ONES.astype("float64")]), TypeError, "float64"),
    (
        lambda s: s.push([1, 2], [ONES, tf.IndexedSlices(tf.ones([1, 2]), tf.constant([3]))]),
        ValueError,
        "3 rows: 3",
    ),
    (lambda s: s.push([1, 2], [ONES]), ValueError, "2 keys but 1 of value"),
    (
        lambda s: s.pushpull([1, 2], [ONES, ONES], [None, rows_of(ONES)]),
        TypeError,
        "cannot be written",
    ),
    (lambda s: s.broadcast(3, ONES, tf.Variable(ONES.T)), ValueError, "a variable in out"),
    (lambda s: s.row_sparse_pull([1, 2], row_ids=[[0]]), ValueError, "2 keys but 1 of row_ids"),
    (lambda s: s.row_sparse_pull(1, row_ids=[-1]), ValueError, "out of range"),
    (lambda s: s.set_gradient_compression({"type": "1bit"}), ValueError, "2bit"),
    (lambda s: s.save_optimizer_states("unused"), ValueError, "set_optimizer first"),
    (lambda s: kvstore.create("dist_async"), ValueError, "There are: local, .*dist_sync"),
    (
        lambda s: tf.function(
            lambda i: s.push([1, 2], [ONES, tf.IndexedSlices(tf.ones([1, 2]), i)])
        )(tf.constant([3])),
        tf.errors.InvalidArgumentError,
        "out of range for key 2",
    ),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(mistake, kind, words):
    store = kvstore.create()
    store.init([1, 2], [7 * ONES, 7 * ONES])
    with pytest.raises(kind, match=words):
        mistake(store)
    assert (np.array(store.pull([1, 2])) == 7).all()
    store.init(3, ONES)
