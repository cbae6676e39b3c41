"""The decisions about GPUs, on made-up ones."""

import pytest
import tensorflow as tf

from tests import workers
from tf_crossdev.cluster import find_cluster
from tf_crossdev.comm import gpus
from tf_crossdev.comm.engine_choice import EngineRequest
from tf_crossdev.comm.engines.collective_ops import CollectiveOpBuilder
from tf_crossdev.comm.gpus import UsableGpus
from tf_crossdev.comm.process_group import ProcessGroup


@pytest.mark.parametrize(
    ("offers", "shares", "by_nccl"),
    [
        ([UsableGpus("a")] * 4, ["a"] * 4, False),
        ([UsableGpus("abcd")] * 4, ["a", "b", "c", "d"], True),
        ([UsableGpus("abcde")] * 2, ["ab", "cd"], True),
        ([UsableGpus("ab")] * 3, ["a", "b", "a"], False),
        ([UsableGpus("ab"), UsableGpus("cd")], ["ab", "cd"], True),
        ([UsableGpus("ab", is_chosen=True)] * 2, ["ab", "ab"], False),
        ([UsableGpus("a"), UsableGpus()], ["a", ""], False),
    ],
)
def test_a_hosts_gpus_are_divided(offers, shares, by_nccl):
    assert gpus.divide(offers) == [list(share) for share in shares]
    assert gpus.have_one_owner(shares) == by_nccl


def test_only_the_collective_engine_by_name_leaves_host_memory_and_it_says_what_it_opens():
    def work(_):
        seen = []
        gpus.open_only = lambda own, with_others: seen.append((own, with_others))
        for engine, visible in [("collective", "ab"), ("auto", "a"), ("auto", "ab")]:
            with workers.logged() as said:
                request = EngineRequest(engine, True)
                group = ProcessGroup(find_cluster(), request, UsableGpus(list(visible)), 30)
            assert int(group.comm.all_reduce([tf.constant(1)])[0]) == 2
            group.close()
            seen[-1] += (group.comm.engine, any("runs any graph" in line for line in said))
        return seen

    for own, seen in zip("ab", workers.run(work, 2), strict=True):
        assert seen == [
            ([own], False, "collective", True),
            (["a"], True, "shm", False),
            ([own], False, "shm", False),
        ]


class Driver:
    """In place of libcuda: devices 0 and 1 are MIG slices of one GPU, and 2 is another GPU."""

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, index):
        device._obj.value = index
        return 0

    def cuDeviceGetPCIBusId(self, text, length, device):
        text.value = b"0000:%02d:00.0" % (device.value // 2)
        return 0

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = bytes([device.value] * 16)
        return 0


@pytest.mark.parametrize(
    ("driver", "listed"),
    [
        (Driver(), ""),
        (object(), "MIG-GPU-aa/1/0,MIG-GPU-aa/2/0,MIG-GPU-bb/1/0"),
        (object(), "MIG-11,MIG-22,GPU-bb"),
    ],
)
def test_mig_slices_are_divided_but_count_as_one_gpu(monkeypatch, driver, listed):
    devices = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(3)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: devices)
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    first, second, other = gpus.visible()
    assert gpus.divide([UsableGpus([first, second])] * 2) == [[first], [second]]
    assert not gpus.have_one_owner([[first], [second]])
    assert gpus.have_one_owner([[first], [other]])


def test_floats_stay_on_their_device_and_bfloat16_does_not_reach_nccl():
    with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
        with tf.device("/gpu:1"):
            own = [tf.ones([3], dtype) for dtype in (tf.float32, tf.float16, tf.bfloat16)]
        sums = CollectiveOpBuilder(0, ["a", "b"], 1).all_reduce(
            own, 2, "", widen=False, gpu="/gpu:1"
        )
    touching = [op for op in graph.get_operations() if any(x.dtype.is_floating for x in op.inputs)]
    assert {op.device for op in touching} == {"/device:GPU:1"}
    sent = {op.inputs[0].dtype for op in touching if op.type == "CollectiveReduceV2"}
    assert sent == {tf.float32, tf.float16} and [x.dtype for x in sums] == [x.dtype for x in own]
