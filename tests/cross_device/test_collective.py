import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.cross_device import contract
from tests.marks import exhaustive
from tests.workers import cpus


def run(function, count, devices=1, **options):
    def work(_):
        ops = tf_crossdev.CollectiveAllReduce(devices=cpus(devices), timeout=60, **options)
        return function(
            contract.Layout(ops, cpus(devices), ["/cpu:5", "/cpu:2"], ops.rank, ops.num_workers)
        )

    return workers.run(work, count)


@pytest.mark.parametrize(("count", "devices"), [exhaustive(2, 1), exhaustive(3, 1), (2, 2)])
def test_the_contract_across_processes(count, devices):
    assert all(run(contract.check_all, count, devices))


def spent(ops, values, key):
    before = ops.stats()[key]
    ops.batch_reduce("SUM", [(value, "/cpu:0") for value in values])
    return ops.stats()[key] - before


def test_duplicate_rows_are_merged_before_they_are_sent():
    def work(s):
        rows = tf.IndexedSlices(tf.ones([65536, 64]), tf.range(65536) % 100 + 100 * s.rank)
        return spent(s.ops, [rows], "bytes_sent") / (64 * 4)

    assert all(100 <= rows_sent < 110 for rows_sent in run(work, 2))


def test_tables_that_overlap_are_exchanged_as_a_dense_block():
    def work(s):
        shared = tf.IndexedSlices(tf.ones([100, 256]), tf.range(100))
        lopsided = tf.IndexedSlices(
            shared.values[: 100 * (s.rank > 0)], shared.indices[: 100 * (s.rank > 0)]
        )
        return spent(s.ops, [lopsided], "bytes_sent") // 1024

    assert run(work, 3) == [100] * 3  # Worker 0 has no rows, but sends its part of the block.


def test_twenty_tables_take_as_many_collectives_as_two():
    def work(s):
        return [spent(s.ops, [contract.slices([s.rank])] * n, "rounds") for n in (2, 20)]

    assert run(work, 2) == [[3, 3]] * 2


def test_concatenated_rows_come_in_worker_order():
    def work(s):
        return s.reduce("MEAN", [s.per_replica(lambda r: contract.slices([3, r]))])[0]

    for indices, rows in run(work, 2, merge_rows=False):
        assert indices.tolist() == [3, 0, 3, 1]
        np.testing.assert_array_equal(rows[:, 0], [2, 0.5, 2, 1])


def test_tables_of_different_heights_are_a_mismatch():
    def work(s):
        return workers.error_of(
            s.ops.reduce, "SUM", contract.slices([0], height=10 + s.rank), "/cpu:0"
        )

    assert [kind for kind, _ in run(work, 2)] == ["MismatchError"] * 2


@pytest.mark.parametrize("has_chief", [False, True])
@pytest.mark.exhaustive
def test_the_contract_between_graphs_on_running_servers(has_chief):
    def client(spec, job, index, rank, devices):
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(spec), task_type=job, task_id=index
        )
        own = [f"/job:{job}/task:{index}/device:CPU:{i}" for i in range(2)]
        with tf.Graph().as_default(), tf.compat.v1.Session(f"grpc://{spec[job][index]}") as session:
            ops = tf_crossdev.CollectiveAllReduce(
                resolver, devices=own[:devices], engine="collective", timeout=60
            )
            layout = contract.Layout(ops, own[:devices], own[::-1], rank, 3, session)
            contract.every_kind_of_destination(layout)
            if devices == 1 and has_chief:
                contract.gathers_along_any_axis(layout)
                contract.dense_and_sparse_replicas_add_up(layout)
                with pytest.raises(tf.errors.OpError, match=r"(?s)workers disagree.*worker \d"):
                    session.run(ops.reduce("SUM", tf.ones([1 + rank]), own[0]))
            return ops.rank

    def work():
        spec = tf_crossdev.testing.create_in_process_cluster(3 - has_chief, 0, has_chief, 2)
        tasks = [(job, index) for job in sorted(spec) for index in range(len(spec[job]))]
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            return [
                list(
                    pool.map(lambda rank, n=devices: client(spec, *tasks[rank], rank, n), range(3))
                )
                for devices in (2, 1)
            ]

    with workers.ended([workers.Process(work)]) as (process,):
        assert process.result(300) == [[0, 1, 2]] * 2
