import tensorflow as tf

import tf_crossdev
from tests import workers
from tf_crossdev.cluster import find_cluster
from tf_crossdev.comm.gpus import UsableGpus
from tf_crossdev.comm.process_group import ProcessGroup


def test_all_users_follow_when_a_group_is_replaced_by_its_next_generation():
    def work(rank):
        strategy, ops = tf_crossdev.MultiWorkerStrategy(), tf_crossdev.CollectiveAllReduce()
        old = ops.group.current
        users = set(old.users)
        old.close()
        new = ProcessGroup(find_cluster(), old.request, UsableGpus(), old.timeout)
        for user in users:
            user.current = new
        own = tf.constant(rank + 1)
        sums = [strategy.reduce("SUM", own, None), ops.reduce("SUM", own, "/cpu:0")]
        return len(users), new.generation, [int(x) for x in sums], strategy.stats()["rounds"]

    assert workers.run(work, 2) == [(2, 2, [3, 3], 2)] * 2
