"""The decisions about GPUs, on made-up ones."""

import pytest
import tensorflow as tf

from tests import workers
from tf_crossdev.cluster import find_cluster
from tf_crossdev.comm import connecting, gpus
from tf_crossdev.comm.engines.collective_ops import CollectiveRound
from tf_crossdev.comm.gpus import Offer


@pytest.mark.parametrize(
    ("offers", "shares", "by_nccl"),
    [
        ([Offer("a")] * 4, ["a"] * 4, False),
        ([Offer("abcd")] * 4, ["a", "b", "c", "d"], True),
        ([Offer("abcde")] * 2, ["ab", "cd"], True),
        ([Offer("ab")] * 3, ["a", "b", "a"], False),
        ([Offer("ab"), Offer("cd")], ["ab", "cd"], True),
        ([Offer("ab", is_chosen=True)] * 2, ["ab", "ab"], False),
        ([Offer("a"), Offer()], ["a", ""], False),
    ],
)
def test_a_hosts_gpus_are_divided(offers, shares, by_nccl):
    assert gpus.divide(offers) == [list(share) for share in shares]
    assert gpus.have_one_owner(shares) == by_nccl


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("a", [("shm", ["a"], True)] * 2), ("ab", [("collective", [x], False) for x in "ab"])],
)
def test_workers_that_share_a_gpu_go_through_host_memory_and_open_only_their_own(visible, expected):
    def work(_):
        opened = []
        gpus.open_only = lambda own, with_others: opened.extend([own, with_others])
        wishes = connecting.Wishes("auto", True)
        group = connecting.connect(find_cluster(), wishes, Offer(list(visible)), 30)
        assert int(group.comm.all_reduce([tf.constant(1)])[0]) == 2
        group.close()
        return group.comm.engine, *opened

    assert workers.run(work, 2) == expected


def test_floats_stay_on_their_device_and_bfloat16_does_not_reach_nccl():
    with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
        with tf.device("/gpu:1"):
            own = [tf.ones([3], dtype) for dtype in (tf.float32, tf.float16, tf.bfloat16)]
        sums = CollectiveRound(0, ["a", "b"], 1).all_reduce(own, 2, "", widen=False, gpu="/gpu:1")
    touching = [op for op in graph.get_operations() if any(x.dtype.is_floating for x in op.inputs)]
    assert {op.device for op in touching} == {"/device:GPU:1"}
    sent = {op.inputs[0].dtype for op in touching if op.type == "CollectiveReduceV2"}
    assert sent == {tf.float32, tf.float16} and [x.dtype for x in sums] == [x.dtype for x in own]
