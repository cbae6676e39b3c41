import tensorflow as tf

import tf_crossdev
from tests import workers
from tf_crossdev.cluster import blame


def test_a_worker_blames_a_lost_one_also_for_an_error_out_of_its_own_function():
    def work(rank):
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
        if rank == 0:
            step = tf.function(lambda: strategy.reduce("SUM", strategy.run(tf.ones, ([],)), None))
            assert hasattr(tf.errors, workers.error_of(step)[0])
        strategy.close()
        return blame.ranks, blame.is_secondary(rank, blame.ranks)

    assert workers.run(work, 2) == [([1], True), (None, False)]
