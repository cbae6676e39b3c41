import threading

import pytest
import tensorflow as tf

from tests import workers


@pytest.mark.parametrize("devices", [1, 2])
def test_alone_holds_only_for_its_own_thread_and_its_own_traces(devices):
    def work(strategy):
        def own():
            return tf.distribute.get_replica_context().all_reduce("SUM", strategy.rank + 1.0)

        total = tf.function(lambda: strategy.experimental_local_results(strategy.run(own))[0])
        with strategy.alone():
            first = float(total())
        together = float(total())
        with strategy.alone():
            again = float(total())

        is_inside, may_leave = threading.Event(), threading.Event()

        def stay_alone():
            with strategy.alone():
                is_inside.set()
                may_leave.wait(60)

        threading.Thread(target=stay_alone).start()
        is_inside.wait(60)
        beside = float(strategy.reduce("SUM", strategy.rank + 1.0, None))
        may_leave.set()
        return [x / devices for x in (first, together, again, beside)]

    assert workers.run_strategy(work, 2, devices) == [[1, 3, 1, 3], [2, 3, 2, 3]]


def test_a_dataset_that_was_distributed_alone_is_refused_outside():
    def work(strategy):
        with strategy.alone():
            dataset = strategy.experimental_distribute_dataset(tf.data.Dataset.range(4).batch(4))
            (inside,) = dataset
        return inside.numpy().tolist(), workers.error_of(list, dataset)[1]

    for inside, message in workers.run_strategy(work, 2):
        assert inside == [0, 1, 2, 3] and "inside strategy.alone()" in message
