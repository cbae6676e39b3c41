"""All-reduces that are started by one op and waited for by another."""

import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.comm import mirror
from tf_crossdev.errors import WorkerLostError


def started_twice(comm, x):
    pending = [
        comm.start_all_reduce([x * k, tf.range(3)], divisor=k, label="bucket", crossing=None)
        for k in (1, 4)
    ]
    gathered = comm.all_gather([x]).tensors  # It has to wait for its turn.
    return [*(one.result([gathered[0].op]) for one in pending), gathered]


def test_started_all_reduces_keep_their_order_and_their_inputs():
    values = np.arange(1_200_000, dtype=np.float32)
    with mirror.mirrored() as comm:
        step, x = (
            tf.function(lambda x: started_twice(comm, x), autograph=False),
            tf.constant(values),
        )
        for first, second, (gathered,) in [step(x) for _ in range(3)]:
            for floats, integers in (first, second):
                np.testing.assert_array_equal(floats, 2 * values)
                np.testing.assert_array_equal(integers, [0, 2, 4])
            np.testing.assert_array_equal(gathered, np.tile(values, 2))
        np.testing.assert_array_equal(x, values)


def test_a_started_all_reduce_that_fails_gives_no_result():
    def start():
        return comm.start_all_reduce([tf.ones([3])], divisor=1, label="", crossing=None).result([])

    with mirror.mirrored(lambda *_: b"") as comm:
        workers.when(lambda: comm.progress().busy, comm.abort, WorkerLostError("worker 1 died"))
        with pytest.raises(tf.errors.AbortedError, match="worker 1 died"):
            tf.function(start, autograph=False)()


def test_closing_ends_an_all_reduce_that_nobody_waits_for():
    def start():
        return comm.start_all_reduce([tf.ones([3])], divisor=1, label="", crossing=None).started

    with mirror.mirrored(lambda *_: b"") as comm:
        tf.function(start, autograph=False)()
        workers.wait_for(lambda: comm.progress().busy)
    assert "closed" in str(comm.failure())
