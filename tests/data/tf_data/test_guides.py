"""The pipelines of `guides.py` on two workers, against one plain process."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.data.tf_data import guides
from tests.marks import exhaustive
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.data.feeds import global_batch
from tf_crossdev.data.tf_data.alignment import AlignedPipeline
from tf_crossdev.keras.loop.backup import fingerprints

QUICK = (
    "feature_space_of_a_string_and_an_integer",
    "examples_padded_by_the_parser",
    "cached_in_a_file",
    "thinned_at_random",
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    guides.write_all(folder)
    return folder


def as_rows(batch):
    def one(x):
        x = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        return x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy().tolist()

    return [one(x) for x in rows.tensors_of(batch)]


def in_a_loop(dataset, _):
    return map(as_rows, dataset)


def in_a_function(dataset, _):
    iterator, take = iter(dataset), tf.function(lambda x: x.get_next_as_optional())
    while (optional := take(iterator)).has_value():
        yield as_rows(optional.get_value())


def as_keras_does(dataset, strategy):
    for feed in dataset.feeds(1, None, 0):
        comm = strategy.extended.comm
        leaves = global_batch(comm, feed, strategy.extended.shares, None).whole(comm).leaves
        batch = tf.nest.pack_sequence_as(feed.batches[0], leaves)
        yield as_rows(rows.share_of(batch, strategy.rank, 2))


def two_passes(name, root, scratch, seed, read=in_a_loop, strategy=None):
    scratch.mkdir(exist_ok=True)
    keras.utils.set_random_seed(seed)
    dataset = guides.PIPELINES[name](root, scratch)
    dataset = strategy.experimental_distribute_dataset(dataset) if strategy else dataset
    return [list(read(dataset, strategy)) for _ in range(2)]


def check(name, root, tmp_path, variants):
    def work(strategy):
        return [
            two_passes(name, root, tmp_path / str(i), 1 + step * strategy.rank, read, strategy)
            for i, (read, step) in enumerate(variants)
        ]

    expected = two_passes(name, root, tmp_path / "alone", 1)
    assert all(expected)
    for variant, first, second in zip(variants, *workers.run_strategy(work, 2), strict=True):
        joined = [
            [[x + y for x, y in zip(a, b, strict=True)] for a, b in zip(*pair, strict=True)]
            for pair in zip(first, second, strict=True)
        ]
        np.testing.assert_equal(joined, expected, str(variant))


@pytest.mark.parametrize("name", [x if x in QUICK else exhaustive(x) for x in guides.PIPELINES])
def test_the_batches_are_those_of_one_process_with_the_chiefs_seed(name, root, tmp_path):
    check(name, root, tmp_path, [(in_a_loop, 0), (as_keras_does, 1)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", guides.PIPELINES)
def test_the_other_kinds_of_loop_get_the_batches_of_one_process_too(name, root, tmp_path):
    check(name, root, tmp_path, [(as_keras_does, 0), (in_a_function, 0), (in_a_function, 1)])


@pytest.mark.parametrize("name", [x if x in QUICK else exhaustive(x) for x in guides.PIPELINES])
def test_a_restarted_script_has_the_same_fingerprint_for_its_backup(name, root, tmp_path):
    def fingerprint():
        keras.utils.set_random_seed(1)
        aligned = AlignedPipeline(guides.PIPELINES[name](root, tmp_path), LocalCommunicator())
        return list(fingerprints.of_pipeline(aligned)), aligned.shuffles.counts()

    assert fingerprint() == fingerprint()
