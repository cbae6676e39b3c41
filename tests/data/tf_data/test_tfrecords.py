"""TFRecord files that are many or damaged, against TensorFlow's own reader in one process."""

import os
import resource

import hypothesis
import hypothesis.strategies as st
import pytest
import tensorflow as tf

from tests import workers
from tests.data import files
from tests.data.divided.test_pipelines import passes, put_together
from tf_crossdev.data.tf_data import tfrecords

RECORD = 16 + 40  # Bytes in the file.


def outcome(read, *args):
    try:
        return read(*args)
    except tf.errors.OpError as error:
        return type(error).__name__


def write_six(path):
    files.write_records(path, [b"%40d" % i for i in range(6)])
    return path.read_bytes()


def flipped(contents, place):
    return contents[:place] + bytes([contents[place] ^ 1]) + contents[place + 1 :]


def test_a_file_that_is_cut_or_changed_anywhere_is_read_as_tensorflow_reads_it(tmp_path):
    contents = write_six(path := tmp_path / "records")
    ours = tfrecords.locations_in(tf.constant(str(path))).map(tfrecords.fetch)

    @hypothesis.settings(max_examples=30)
    @hypothesis.given(st.integers(0, len(contents) - 1), st.booleans())
    def check(place, is_cut):
        path.write_bytes(contents[:place] if is_cut else flipped(contents, place))
        expected = outcome(lambda: list(tf.data.TFRecordDataset(path).as_numpy_iterator()))
        assert outcome(lambda: list(ours.as_numpy_iterator())) == expected

    check()


@pytest.mark.exhaustive
def test_all_workers_get_the_error_of_one_process(tmp_path):
    contents = write_six(tmp_path / "good")
    (tmp_path / "data").write_bytes(flipped(contents, 5 * RECORD + 20))
    (tmp_path / "header").write_bytes(contents[: 4 * RECORD + 5])

    def make(name):
        return tf.data.TFRecordDataset([tmp_path / "good", tmp_path / name]).batch(6)

    def work(strategy):
        missing, data, header = (
            strategy.experimental_distribute_dataset(make(x)) for x in ("missing", "data", "header")
        )
        errors = [
            [workers.error_of(read, x) for x in (missing, data)]
            for read in (list, lambda x: list(x.feeds(1, None, 0)), lambda x: passes(x, 1, True))
        ]
        return errors, passes(header, 1)

    errors, shares = zip(*workers.run_strategy(work, 2), strict=True)
    assert put_together(shares) == passes(make("header"), 1)
    expected = [outcome(list, make(name)) for name in ("missing", "data")]
    for in_a_loop, in_keras, in_a_graph in errors:
        for found in (in_a_loop, in_keras, in_a_graph):
            assert [kind for kind, _ in found] == expected == ["NotFoundError", "DataLossError"]
        assert f"worker 1 could not read its input, at '{tmp_path}/data'" in in_keras[1][1]


def test_a_batch_may_come_from_more_files_than_a_process_can_open(tmp_path):
    names = [str(tmp_path / str(i)) for i in range(1200)]
    for i, name in enumerate(names):
        files.write_records(name, [b"%d" % i])

    def make():
        return tf.data.TFRecordDataset(names).shuffle(1200, seed=1).batch(1024)

    def work(strategy):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))
        try:
            tf.random.set_seed(1)
            return passes(strategy.experimental_distribute_dataset(make()), 1)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    tf.random.set_seed(1)
    assert put_together(workers.run_strategy(work, 2)) == passes(make(), 1)
