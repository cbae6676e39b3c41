"""Workers whose data is the same, differs through a random stage, or really differs."""

import contextlib
import itertools
import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.data.divided.test_pipelines import passes, put_together
from tests.keras.loop.test_input import Batches
from tests.keras.parity import assert_equals_one_process, assert_identical, data, network, trained
from tf_crossdev.data.divided import arrays

Dataset = tf.data.Dataset
REMEDIES = "seed", "per_worker", "divide_input=False"


def compiled(scope):
    with scope():
        model = network()
        model.compile("sgd", "mse")
    return model


def unsharded(dataset):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def generated(numbers):
    return Dataset.from_generator(lambda: numbers, output_signature=tf.TensorSpec([], tf.int64))


def read(strategy, dataset, count=1, traced=False):
    return passes(strategy.experimental_distribute_dataset(dataset), count, traced)


def names_the_remedies(error):
    return error[0] == "MismatchError" and all(way in error[1] for way in REMEDIES)


def test_the_same_data_is_used_once_with_autosharding_off():
    def script(scope):
        dataset = unsharded(Dataset.from_tensor_slices(data(12)).shuffle(12).batch(4))
        return trained(compiled(scope), dataset)

    assert_equals_one_process(script, (2, 1))


def test_with_autosharding_off_only_sources_that_hold_other_examples_are_a_workers_own(tmp_path):
    for rank in range(2):
        (tmp_path / f"own{rank}").write_text(f"{rank}\n" * 2)
        (tmp_path / f"copy{rank}").write_text("7\n" * 2)

    def work(strategy):
        rank = strategy.rank
        own, copy = (tf.data.TextLineDataset(tmp_path / f"{x}{rank}") for x in ("own", "copy"))
        doubtful = copy, Dataset.from_tensor_slices(np.roll(range(4), rank)), generated([rank])
        errors = [workers.error_of(read, strategy, unsharded(x.batch(2))) for x in doubtful]
        return read(strategy, unsharded(own.batch(2))), [kind for kind, _ in errors]

    for rank, (batches, kinds) in enumerate(workers.run_strategy(work, 2)):
        assert batches == [[[b"%d" % rank]]] * 2 and kinds == ["MismatchError"] * 3


def test_python_data_that_differs_by_worker_is_refused_unless_divide_input_is_false():
    def fits(strategy):
        x, y = data(8, seed=strategy.rank)
        keras.utils.set_random_seed(1)
        model = compiled(strategy.scope)
        yield lambda: trained(model, Batches(x, y, 4))
        yield lambda: trained(model, ((x, y) for _ in range(3 - strategy.rank)), epochs=1)
        yield lambda: model.train_on_batch(x, y)

    for errors in workers.run_strategy(lambda s: [*map(workers.error_of, fits(s))], 2):
        assert all(map(names_the_remedies, errors)), errors

    def script(scope):
        with scope():
            strategy = tf.distribute.get_strategy()
        x, y = data(8, seed=getattr(strategy, "rank", 0))
        batches = ((x, y) for _ in range(3 - getattr(strategy, "rank", 0)))
        return trained(compiled(scope), batches, epochs=1)

    assert_equals_one_process(script, (2, 1), divide_input=False)


def test_a_shuffle_does_not_hide_data_that_differs_by_worker(tmp_path):
    def work(strategy):
        rank = strategy.rank
        sources = [
            generated(range(rank, 8, 2)),
            generated(range(rank, 8, 2)).cache(),
            generated(range(rank, 8, 2)).cache(str(tmp_path / "cache")),
            Dataset.range(4).map(lambda x: 2 * x + rank),
            Dataset.range(8).filter(lambda x: x % 2 == rank),
            Dataset.from_tensor_slices(tf.ragged.constant([[rank], [1, 2]])),
        ]
        return [workers.error_of(read, strategy, x.shuffle(4).batch(2)) for x in sources]

    for errors in workers.run_strategy(work, 2):
        assert all(map(names_the_remedies, errors)), errors


def test_what_has_no_rows_to_divide_is_refused():
    def work(strategy):
        return workers.error_of(read, strategy, Dataset.range(4).window(2))

    for kind, message in workers.run_strategy(work, 2):
        assert kind == "TypeError" and "cannot be divided" in message


def test_a_graph_names_the_remedies_too():
    def work(strategy):
        dataset = generated(range(strategy.rank, 8, 2)).shuffle(4).batch(2)
        with pytest.raises(Exception, match=".*".join(REMEDIES)):
            read(strategy, dataset, traced=True)
        return type(strategy.extended.comm.failure()).__name__

    assert workers.run_strategy(work, 2) == ["MismatchError"] * 2


def test_a_random_stage_after_a_generator_gives_the_chiefs_batches():
    def make(seed):
        tf.random.set_seed(seed)
        noisy = generated(range(9)).map(lambda x: x + tf.random.uniform([], 0, 99, tf.int64))
        return noisy.batch(4)

    shares = workers.run_strategy(lambda s: read(s, make(1 + s.rank), 2), 2)
    assert put_together(shares) == passes(make(1))


def test_a_generator_that_was_read_ahead_unequally_goes_on_with_the_chiefs_batches():
    def work(strategy):
        numbers = itertools.count()
        dataset = strategy.experimental_distribute_dataset(generated(numbers).batch(2).take(1))
        first = passes(dataset, 1)
        list(itertools.islice(numbers, 100 * strategy.rank))
        return first + passes(dataset, 1)

    assert put_together(workers.run_strategy(work, 2)) == [[[0, 1]], [[2, 3]]]


def test_generators_that_share_a_seed_stay_equal_whatever_their_timing():
    def work(strategy):
        def drawn():
            while True:
                time.sleep(0.02 * strategy.rank)
                yield data(4, seed=np.random.randint(99))

        keras.utils.set_random_seed(1)
        model, train, steps = compiled(strategy.scope), drawn(), {"steps_per_epoch": 2}
        with workers.logged() as lines:
            trained(model, train, validation_data=drawn(), validation_steps=3, **steps)
            result = trained(model, train, **steps)
        return result, [line for line in lines if "different batches" in line]

    results = workers.run_strategy(work, 2)
    assert_identical(results)
    assert not results[0][1]


def test_the_end_of_a_dataset_of_strings_is_no_difference():
    def work(strategy):
        texts = Dataset.from_tensor_slices(["a b", "c", "", ""])
        with workers.logged() as lines:
            for dataset in (texts.batch(2), texts.map(tf.strings.split).cache().padded_batch(2)):
                divided = strategy.experimental_distribute_dataset(dataset)
                counts = len(passes(divided, 4)), len(list(divided.feeds(1, None, 0)))
        return counts, [line for line in lines if "different batches" in line]

    assert workers.run_strategy(work, 2) == [((8, 2), [])] * 2


@contextlib.contextmanager
def inside(folder):
    """Stands in for a host with its own disk."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def test_copies_of_files_are_compared_to_the_last_byte(tmp_path):
    names = [f"{i}.txt" for i in range(130)]
    for rank, name in itertools.product(range(2), names):
        (tmp_path / str(rank)).mkdir(exist_ok=True)
        (tmp_path / str(rank) / name).write_text(name * 200)

    def work(strategy):
        hidden = Dataset.range(2).map(lambda i: tf.io.read_file(tf.as_string(i) + ".txt")).batch(2)
        dataset = Dataset.from_tensor_slices(names).map(tf.io.read_file).batch(130)
        with inside(tmp_path / str(strategy.rank)), workers.logged() as lines:
            ((rows,),) = read(strategy, dataset)
            assert len(rows) == 65 and not lines
            read(strategy, hidden)
            assert "cannot compare them" in lines[0]
            with open("99.txt", "r+") as file:
                file.write(str(strategy.rank))
            np.save("x.npy", np.float32(np.arange(64 * 4).reshape(64, 4) == 4 + strategy.rank))
            mapped, model = np.load("x.npy", "r"), compiled(strategy.scope)
            return [
                workers.error_of(read, strategy, dataset),
                workers.error_of(trained, model, mapped, data(64)[1]),
            ]

    for file, array in workers.run_strategy(work, 2):
        assert file[0] == array[0] == "MismatchError" and "'99.txt' is not the same" in file[1]


def test_only_the_chief_writes_a_cache_file_and_then_all_read_it(tmp_path):
    def work(strategy):
        shares, logs = [], []
        for start in (0, 50):  # As in one process, the file wins over the source.
            dataset = Dataset.range(start, start + 4).cache(str(tmp_path / "cache")).batch(4)
            with workers.logged() as lines:
                shares += read(strategy, dataset, 2)
            logs.append(["worker 0 runs the input pipeline alone" in line for line in lines])
        return shares, logs

    shares, logs = zip(*workers.run_strategy(work, 2), strict=True)
    assert put_together(shares) == [[[0, 1, 2, 3]]] * 4 and logs[0] == [[True], []]


def overwritten_after_an_epoch(scope):
    x, y = data(8)
    overwrite = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: x.fill(0))
    return trained(compiled(scope), x, y, batch_size=4, callbacks=[overwrite])


def test_a_change_to_an_array_during_a_loop_is_not_seen_or_for_a_large_one_is_an_error():
    def work(strategy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(arrays, "_MAX_BYTES_TO_COPY", 0)
            return workers.error_of(overwritten_after_an_epoch, strategy.scope)

    assert_equals_one_process(overwritten_after_an_epoch, (2, 1))
    assert all("an array was changed" in message for _, message in workers.run_strategy(work, 2))
