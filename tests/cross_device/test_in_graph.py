"""One client drives a cluster. Servers cannot be stopped, so each test has its own process."""

import contextlib

import keras
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.cross_device import contract
from tests.keras import parity
from tests.marks import exhaustive

TASKS = ["/job:worker/task:0", "/job:worker/task:1"]
DEVICES = [f"{task}/device:CPU:{i}" for task in TASKS for i in range(2)]


def on_a_cluster(function):
    def work():
        spec = tf_crossdev.testing.create_in_process_cluster(2, devices_per_worker=2)
        return function(spec)

    with workers.ended(
        [workers.Process(work, environment={"TF_NUM_INTEROP_THREADS": "16"})]
    ) as job:
        return job[0].result(200)


def connect(spec):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec))


@pytest.mark.parametrize(
    "options",
    [
        exhaustive({"all_reduce_spec": ("pscpu/pscpu", 2, -1)}),
        {"num_packs": 2},
        exhaustive({"all_reduce_spec": [("pscpu", 1, 0), ("pscpu/pscpu", 2, 5), ("xring", 2, -1)]}),
    ],
    ids=str,
)
def test_the_contract_across_two_workers(options):
    def check(spec):
        ops = tf_crossdev.MultiWorkerAllReduce(TASKS, **options)
        with (
            tf.Graph().as_default(),
            tf.compat.v1.Session(f"grpc://{spec['worker'][0]}") as session,
        ):
            return contract.check_all(
                contract.Layout(ops, DEVICES, DEVICES[:0:-2], session=session)
            )

    assert on_a_cluster(check)


def test_eagerly_and_in_functions():
    def check(spec):
        connect(spec)
        layout = contract.Layout(tf_crossdev.MultiWorkerAllReduce(TASKS), DEVICES, DEVICES[:1])
        return layout.reduce("MEAN", [layout.per_replica(float)])

    assert on_a_cluster(check) == [1.5]


def test_a_tensor_goes_to_the_first_entry_that_takes_its_size():
    ops = tf_crossdev.MultiWorkerAllReduce(TASKS, 0, [("pscpu", 1, 4), ("xring", 2, -1)])
    for size, additions in ((4, 1), (5, 2 * 4 * 3)):
        with tf.Graph().as_default() as graph:
            value = contract.Layout(ops, DEVICES, []).per_replica(lambda _, n=size: tf.ones([n]))
            ops.reduce("SUM", value, DEVICES)
        assert sum(op.type == "AddN" for op in graph.get_operations()) == additions


@pytest.mark.parametrize("name", ["psgpu", "nccl/xring", "nccl/rechd", "nccl/pscpu"])
def test_gpu_specs_build_their_graphs(name):
    gpus = [device.replace("CPU", "GPU") for device in DEVICES]
    ops = tf_crossdev.MultiWorkerAllReduce(TASKS, 2, name)
    with tf.Graph().as_default() as graph:
        value = contract.Layout(ops, gpus, []).per_replica(lambda _: tf.ones([8]))
        assert ops.reduce("SUM", value, gpus[3]).shape == [8]
    assert sum(op.type == "NcclAllReduce" for op in graph.get_operations()) == 4 * ("nccl" in name)


@pytest.mark.parametrize("whose", ["ours", exhaustive("stock")])
def test_training_equals_one_process(whose):
    def script(scope):
        keras.utils.set_random_seed(0)
        with scope():
            model = parity.network()
            model.compile("adam", "mse")
        count = 9 if whose == "ours" else 8  # The stock strategy needs even batches.
        return parity.trained(model, *parity.data(count), batch_size=4)

    def train(spec):
        connect(spec)
        ops = tf_crossdev.MultiWorkerAllReduce(TASKS, merge_rows=False)
        if whose == "ours":
            strategy = tf_crossdev.MultiWorkerStrategy(devices=DEVICES, cross_device_ops=ops)
        else:
            with tf.Graph().as_default():
                strategy = tf.distribute.MirroredStrategy(DEVICES, ops)
        return script(strategy.scope)

    parity.assert_close(on_a_cluster(train), script(contextlib.nullcontext))
