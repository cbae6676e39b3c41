"""A quick sample. `make test-random` runs thousands, and `SEEDS=71:72` names others."""

import os

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler import drawn_graphs, simulation
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.compiler import rules
from tf_crossdev.data import feeds
from tf_crossdev.data.row_shares import RowShares

pytestmark = pytest.mark.usefixtures("without_grappler")
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:30").split(":")))


def check(seed):
    """The shares are unequal, and some may be empty, as with per-worker data."""
    rng = np.random.default_rng([seed, 1])
    replicas, width = int(rng.integers(2, 6)), int(rng.integers(1, 5))
    counts = rng.multinomial(replicas + rng.integers(0, 7), rng.dirichlet(np.ones(replicas)))
    counts += rng.random() < 0.7
    shapes = [(counts.sum(), *rng.integers(1, 5, rng.integers(0, 3))), (counts.sum(), width)]
    arrays = [rng.normal(size=shape).astype("float32") for shape in shapes]
    parts = zip(*(np.split(x, np.cumsum(counts)[:-1]) for x in arrays), strict=True)
    feed = feeds.Feed([list(map(tf.constant, own)) for own in parts], False, counts.sum(), None)
    comm = LocalCommunicator()
    batch = feeds.global_batch(comm, feed, RowShares(comm, replicas), [None] * 2)
    np.testing.assert_equal([x.numpy() for x in batch.leaves], arrays)
    function = drawn_graphs.function_for(seed)
    function = simulation.with_gradients(function) if seed % 2 else function
    unknown = [(), (0,), (0, 1)][rng.integers(3)]
    return simulation.assert_equals_one_process(function, arrays, np.diff(batch.bounds), unknown)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_graph_equals_one_process(seed):
    check(seed)


def test_without_any_rule_the_results_are_still_those_of_one_process(monkeypatch):
    monkeypatch.setattr(rules.Signature, "choice", lambda *_: None)
    assert [check(seed).divided for seed in range(5)] == [0] * 5
