"""The batches of a distributed dataset, against those that one process gets from the same code."""

import functools
import shutil

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.data import files
from tests.keras.parity import assert_identical
from tests.marks import exhaustive
from tf_crossdev.data.sources import DividedSource

Dataset = tf.data.Dataset


def plain(batch):
    def one(x):
        x = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        return x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy().tolist()

    return [one(x) for x in tf.nest.flatten(batch)]


def passes(dataset, count=2, traced=False):
    def batches():
        iterator = iter(dataset)
        take = tf.function(lambda: iterator.get_next_as_optional())
        while traced and (optional := take()).has_value():
            yield optional.get_value()
        yield from () if traced else iterator

    return [plain(batch) for _ in range(count) for batch in batches()]


def put_together(shares):
    return [
        [[row for share in tensor for row in share] for tensor in zip(*batch, strict=True)]
        for batch in zip(*shares, strict=True)
    ]


def distributed(make, traced=False, seed=lambda rank: 1, count=2, size=2, **options):
    """Returns the global batches of `count` passes on `size` workers, how, and worker 0's log."""

    def work(strategy):
        keras.utils.set_random_seed(seed(strategy.rank) or 0)
        tf.random.set_seed(seed(strategy.rank))
        with workers.logged() as lines:
            dataset = strategy.experimental_distribute_dataset(make(strategy.rank))
            batches = passes(dataset, count, traced)
        source, way = dataset._source, "whole"
        if isinstance(source, DividedSource):
            way = "turns" if source.is_round_robin else "rows"
        return batches, way, [line for line in lines if "empty share" not in line]

    shares, ways, logs = zip(*workers.run_strategy(work, size, **options), strict=True)
    assert_identical(ways)
    return put_together(shares), ways[0], logs[0]


def assert_same_batches(make, **options):
    batches, way, lines = distributed(lambda _: make(), **options)
    keras.utils.set_random_seed(1)
    assert batches == passes(make())
    return way, lines


def parsed(count=13):
    """In batches of 3 or 4, the last has too few rows for two workers."""
    return Dataset.from_tensor_slices([str(i) for i in range(count)]).map(number)


def number(text):
    return tf.strings.to_number(text, tf.int64)


def counting(dataset):
    seen = tf.Variable(0, dtype=tf.int64)
    return dataset.map(lambda x: x + 100 * seen.assign_add(1))


def looked_up(dataset):
    table = keras.layers.IntegerLookup(vocabulary=[5, 3, 8])
    return dataset.map(lambda x: table(x))


def checked(x):
    with tf.control_dependencies([tf.debugging.assert_none_equal(x % 5, np.int64(4))]):
        return tf.identity(x)


def sparse(x):
    return tf.SparseTensor([[x % 3]], [x], [x % 3 + 1])


def split_once():
    shuffled = parsed().shuffle(14, reshuffle_each_iteration=False)
    return shuffled.skip(3).batch(3)


def ragged_source():
    source = Dataset.from_tensor_slices(tf.ragged.constant([[i] * (i % 3) for i in range(11)]))
    return source.map(lambda x: {"sum": tf.reduce_sum(x), "text": tf.as_string(tf.size(x))}).batch(
        4
    )


PIPELINES = {
    "a lookup table": (lambda: looked_up(parsed()).batch(3), "rows", None),
    "a fixed shuffle": (split_once, "rows", None),
    "a ragged source": (ragged_source, "rows", None),
    "ragged rows": (
        lambda: parsed().map(lambda x: tf.ragged.range([x % 3, x % 2])).batch(3),
        "rows",
        None,
    ),
    "a zip of batches": (
        lambda: Dataset.zip(parsed().batch(3), Dataset.range(99).batch(3).take(3)),
        "rows",
        None,
    ),
    "a map of batches by rows": (
        lambda: parsed().batch(3).map(lambda x: tf.one_hot(x, 3)[:, 1:] * 2),
        "rows",
        None,
    ),
    "a map after a filter": (
        lambda: Dataset.range(20).filter(lambda x: x % 3 > 0).map(lambda x: -x).batch(3, True),
        "rows",
        None,
    ),
    "a filter": (lambda: parsed().filter(lambda x: x % 3 > 0).batch(3), "whole", "filter needs"),
    "a counter": (lambda: counting(parsed()).batch(3), "whole", "map(<lambda>) uses a variable"),
    "a cache": (lambda: parsed().cache().shuffle(5).batch(3), "whole", "cache needs"),
    "a map after a cache": (
        lambda: parsed().cache().map(lambda x: -x).batch(3),
        "rows",
        "cache needs",
    ),
    "ignored errors": (
        lambda: parsed().map(checked).ignore_errors().batch(3),
        "whole",
        "ignore_errors needs",
    ),
    "noise": (
        lambda: parsed().map(lambda x: tf.random.normal([2])).batch(3),
        "whole",
        "draws random",
    ),
    "Python": (
        lambda: (
            parsed().map(lambda x: tf.numpy_function(np.negative, [x], tf.int64, False)).batch(3)
        ),
        "whole",
        "calls Python",
    ),
    "a map of the whole batch": (
        lambda: parsed().batch(3, True).map(lambda x: x - tf.reduce_min(x)),
        "turns",
        "map(<lambda>) needs the whole batch",
    ),
    "a cheap map of the whole batch": (
        lambda: Dataset.range(9).batch(3).map(tf.cumsum),
        "whole",
        "map(cumsum) needs the whole batch",
    ),
    "padding": (
        lambda: parsed().map(lambda x: tf.range(x % 5)).padded_batch(3),
        "turns",
        "padded_batch needs",
    ),
    "sparse rows": (lambda: parsed().map(sparse).batch(3), "turns", "batch needs"),
    "a map that makes batches": (
        lambda: parsed(4).map(lambda x: tf.range(x + 2)),
        "turns",
        "needs the whole",
    ),
    "a long chain": (
        lambda: functools.reduce(Dataset.concatenate, [parsed(1)] * 600).batch(300),
        "whole",
        "stages long",
    ),
    "windows": (
        lambda: Dataset.range(9).window(4).map(lambda w: w.batch(4).get_single_element()),
        "whole",
        "map(<lambda>)",
    ),
}
ON_THREE_WORKERS = ("a lookup table", "a map of the whole batch")
ALSO_TRACED = ("a fixed shuffle", "padding", "ragged rows", "sparse rows", "a filter")


@pytest.mark.parametrize(
    ("name", "traced"),
    [
        *((x, False) for x in PIPELINES if x != "a long chain"),
        exhaustive("a long chain", False),
        *((x, True) for x in ALSO_TRACED[:2]),
        *(exhaustive(x, True) for x in ALSO_TRACED[2:]),
    ],
)
def test_batches_are_those_of_one_process_and_one_warning_names_any_obstacle(name, traced):
    make, expected, text = PIPELINES[name]
    way, lines = assert_same_batches(make, traced=traced, size=2 + (name in ON_THREE_WORKERS))
    assert way == expected
    assert [text in line for line in lines] == [True] * bool(text), lines


ON_EXAMPLES = {
    "map": lambda d: d.map(lambda x: 3 * x % 23),
    "costly map": lambda d: d.map(lambda x: number(tf.as_string(x + 1)), tf.data.AUTOTUNE),
    "shuffle": lambda d: d.shuffle(5),
    "repeat": lambda d: d.repeat(2),
    "take": lambda d: d.take(11),
    "skip": lambda d: d.skip(1),
    "prefetch": lambda d: d.prefetch(2),
    "zip": lambda d: Dataset.zip(d, parsed(30).shuffle(7)).map(lambda x, y: x + 2 * y),
    "filter": lambda d: d.filter(lambda x: x % 4 > 0),
    "count": counting,
    "cache": lambda d: d.cache(),
    "ignore_errors": lambda d: d.map(checked).ignore_errors(),
}
BATCHING = {
    "batch": lambda d, size: d.batch(size),
    "full batches": lambda d, size: d.batch(size, drop_remainder=True),
    "padded": lambda d, size: d.map(lambda x: tf.range(x % 4 + 1)).padded_batch(size),
}
ON_BATCHES = {
    "whole map": lambda d: d.map(lambda x: x - tf.reduce_max(x)),
    **{name: ON_EXAMPLES[name] for name in ("map", "costly map", "shuffle", "repeat", "cache")},
    "take": lambda d: d.take(2),
}
# What these see depends on how far the stages after them read ahead, in one process too.
READ_TO_THE_END = {"count", "cache"}


@hypothesis.settings(max_examples=10, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    st.lists(st.sampled_from(list(ON_EXAMPLES)), max_size=4),
    st.sampled_from(list(BATCHING)),
    st.integers(2, 7),
    st.lists(st.sampled_from(list(ON_BATCHES)), max_size=2),
)
def test_drawn_pipelines_give_the_batches_of_one_process(before, batching, size, after):
    names = {*before, *after}
    hypothesis.assume(not (names & READ_TO_THE_END and names & {"take", "zip"}))

    def make():
        dataset = parsed()
        for name in before:
            dataset = ON_EXAMPLES[name](dataset)
        dataset = BATCHING[batching](dataset, size)
        for name in after:
            dataset = ON_BATCHES[name](dataset)
        return dataset

    assert_same_batches(make)


READERS = {
    "in turn": lambda names: tf.data.TFRecordDataset(names),
    "in parallel": lambda names: tf.data.TFRecordDataset(names, num_parallel_reads=2),
    "interleaved": lambda names: Dataset.from_tensor_slices(names).interleave(
        tf.data.TFRecordDataset, 2, 3, tf.data.AUTOTUNE
    ),
    "compressed": lambda names: tf.data.TFRecordDataset([f"{x}.gz" for x in names], "GZIP"),
}


@pytest.mark.parametrize("reader", [exhaustive(x) if x == "in parallel" else x for x in READERS])
def test_records_of_uneven_files_come_in_the_order_of_one_process(reader, tmp_path):
    names = []
    for i, count in enumerate([5, 0, 1100, 2, 7]):
        names.append(str(tmp_path / f"{i} é.tfrecord"))
        contents = [b"%d\0%d\0" % (i, k) * (k % 3) for k in range(count)]
        files.write_records(names[-1], contents)
        files.write_records(names[-1] + ".gz", contents, "GZIP")

    def make():
        return READERS[reader](names).map(lambda x: x + "!").batch(200)

    assert assert_same_batches(make) == ("rows", [])


def test_an_unseeded_shuffle_needs_no_sending_and_changes_with_every_pass():
    for make in (
        lambda _: parsed(14).shuffle(14).batch(14),
        lambda _: Dataset.range(14).shuffle(14).batch(14),
    ):
        ([first], [second]), _, lines = distributed(make, seed=lambda _: None)
        assert sorted(first) == sorted(second) == list(range(14)) and first != second
        assert not lines


def test_a_folder_that_each_worker_shuffles_differently_is_read_in_the_chiefs_order(root):
    def make(_):
        return keras.utils.image_dataset_from_directory(root / "images", image_size=2, batch_size=7)

    batches, way, lines = distributed(make, seed=lambda rank: 1 + rank)
    keras.utils.set_random_seed(1)
    assert (batches, way, lines) == (passes(make(0)), "rows", [])
    cached, _, _ = distributed(lambda _: make(0).cache(), seed=lambda rank: 1 + rank, count=1)
    assert cached == batches[: len(cached)]


@pytest.mark.parametrize("traced", [False, True])
def test_workers_whose_shuffles_have_drifted_apart_take_the_chiefs_batches(traced):
    def make(rank):
        dataset = parsed().shuffle(14).batch(4)
        if rank == 0:
            next(iter(dataset))
        return dataset

    batches, _, lines = distributed(make, traced)
    keras.utils.set_random_seed(1)
    assert batches == passes(make(0))
    assert ["sends its own" in line for line in lines] == [True]


def test_a_map_that_differs_between_workers_is_not_divided():
    def make(rank):
        return parsed().shuffle(9).map(lambda x: tf.cast(x, tf.float32) + rank).batch(4)

    batches, way, lines = distributed(make)
    keras.utils.set_random_seed(1)
    assert (batches, way) == (passes(make(0)), "whole")
    assert "has other constants" in lines[0]


def test_copies_in_other_folders_are_divided_only_with_divide_input_true(root, tmp_path):
    for rank in range(2):
        shutil.copytree(root / "images", tmp_path / str(rank) / "images")

    def make(rank):
        names = files.images_in(tmp_path / str(rank))
        return Dataset.from_tensor_slices((names, range(len(names)))).map(files.load).batch(7)

    batches, way, lines = distributed(make)
    assert (batches, way) == (passes(make(0)), "whole") and "different folders" in lines[0]
    assert distributed(make, divide_input=True) == (batches, "rows", [])

    def work(strategy):
        return workers.error_of(strategy.experimental_distribute_dataset, make(strategy.rank))

    shutil.copy(root / "a.tfrecord", files.images_in(tmp_path / "1")[3])
    for kind, message in workers.run_strategy(work, 2, divide_input=True):
        assert kind == "MismatchError" and "3.png' is not the same on all" in message


def test_workers_with_other_files_or_labels_are_told_so(root):
    def work(strategy):
        names, labels = files.images_in(root), np.arange(files.COUNT)
        odd = [(names[strategy.rank :][:9], labels[:9]), (names, np.roll(labels, strategy.rank))]
        datasets = [Dataset.from_tensor_slices(x).map(files.load).batch(4) for x in odd]
        return [workers.error_of(strategy.experimental_distribute_dataset, x) for x in datasets]

    for errors in workers.run_strategy(work, 2):
        assert all(kind == "MismatchError" and "different data" in text for kind, text in errors)


def test_with_divide_input_true_python_is_called_once_for_each_example():
    def work(strategy):
        calls = []
        noted = lambda x: tf.py_function(lambda y: (calls.append(int(y)), y)[1], [x], tf.int64)  # noqa: E731
        dataset = Dataset.range(12).map(noted).shuffle(12, seed=1).batch(6)
        return passes(strategy.experimental_distribute_dataset(dataset), 1), calls

    shares, calls = zip(*workers.run_strategy(work, 2, divide_input=True), strict=True)
    for batches in (put_together(shares), [[own] for own in calls]):
        assert sorted(np.ravel(batches)) == list(range(12))


def test_with_divide_input_true_workers_with_one_seed_draw_different_numbers():
    def make(_):
        layer = keras.layers.GaussianNoise(1.0)

        def noise(x):
            nested = tf.cond(x >= 0, lambda: tf.random.normal([], seed=7), lambda: 0.0)
            return tf.stack([tf.random.normal([]), nested, layer(tf.zeros([1]), training=True)[0]])

        return Dataset.range(9).map(noise).batch(9)

    batches, way, _ = distributed(make, count=1, size=3, divide_input=True)
    assert way == "rows" and len(np.unique(batches)) == 27


def test_what_cannot_be_divided_with_divide_input_true_is_an_error():
    def work(strategy):
        generator = Dataset.from_generator(lambda: [[1, 2]], output_signature=tf.TensorSpec([2]))
        impossible = [PIPELINES["a filter"][0](), PIPELINES["a map after a cache"][0](), generator]
        return [workers.error_of(strategy.experimental_distribute_dataset, x) for x in impossible]

    for errors in workers.run_strategy(work, 2, divide_input=True):
        for (kind, message), stage in zip(errors, ["filter", "cache", "generator"], strict=True):
            assert kind == "ValueError" and stage in message


def test_false_divides_nothing_and_other_values_are_refused():
    assert assert_same_batches(lambda: parsed().batch(4), divide_input=False) == ("whole", [])
    with pytest.raises(ValueError, match="divide_input must be"):
        tf_crossdev.MultiWorkerStrategy(divide_input="true")
