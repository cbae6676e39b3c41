import contextlib
import os
import socket
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.comm import conformance
from tests.marks import exhaustive
from tf_crossdev.cluster import find_cluster
from tf_crossdev.cluster.control import connections
from tf_crossdev.comm.engine_choice import EngineRequest
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.comm.gpus import UsableGpus
from tf_crossdev.comm.process_group import ProcessGroup

NOBODY = 65534


def connect(timeout=60, chunk_bytes=None):
    comm = ProcessGroup(find_cluster(), EngineRequest("shm", True), UsableGpus(), timeout).comm
    if chunk_bytes:
        comm.set_chunk_bytes(chunk_bytes)
    return comm


def test_the_local_engine_conforms():
    assert conformance.check_all(LocalCommunicator()) == "local"


@pytest.mark.parametrize(
    ("count", "chunk_bytes"),
    [(2, None), exhaustive(3, None), (2, 64), (3, 4160), exhaustive(5, 4160)],
)
def test_the_shm_engine_conforms(count, chunk_bytes):
    def work(_):
        conformance.SHRINK = 100 if chunk_bytes else 1
        return conformance.check_all(connect(chunk_bytes=chunk_bytes))

    assert workers.run(work, count) == ["shm"] * count


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_every_16_bit_float_is_summed_as_numpy_does_in_float32(dtype):
    def values(rank):
        bits = np.random.default_rng(rank).permuted(np.tile(np.arange(2**16, dtype="uint16"), 8))
        return bits.view(dtype.as_numpy_dtype)

    def work(rank):
        comm = connect()
        return [comm.all_reduce([tf.constant(values(rank))], divisor=d)[0].numpy() for d in (1, 3)]

    with np.errstate(all="ignore"):
        total = values(0).astype("float32") + values(1).astype("float32")
        expected = [(total / d).astype(dtype.as_numpy_dtype).astype("float32") for d in (1, 3)]
        for results in workers.run(work, 2):
            np.testing.assert_array_equal([x.astype("float32") for x in results], expected)


def test_results_too_large_for_the_cache_have_the_same_bits():
    def values(rank):
        generator = np.random.default_rng(rank)
        return [generator.random(size, "float32") for size in (5, (4 << 20) + 3, 64)]

    def work(rank):
        comm, own = connect(), [tf.constant(x) for x in values(rank)]
        for divisor in (1, 3):
            expected = [(a + b) / divisor for a, b in zip(values(0), values(1), strict=True)]
            conformance.assert_same(comm.all_reduce(own, divisor=divisor), expected)

    workers.run(work, 2)


def test_other_ops_run_while_a_collective_waits(tmp_path):
    flag = tmp_path / "ran"

    def work(rank):
        comm = connect(timeout=20)
        if rank == 1:
            workers.wait_for(flag.exists)
            return int(comm.all_reduce([tf.constant(1)])[0])
        touch = tf.function(
            lambda: tf.io.write_file(str(flag), "") and None
        ).get_concrete_function()
        workers.when(lambda: comm.progress().busy, touch)
        return int(tf.function(lambda: comm.all_reduce([tf.constant(1)])[0])())

    assert workers.run(work, 2) == [2, 2]


def test_collectives_appear_by_name_in_the_profiler(tmp_path):
    def work(rank):
        comm = connect()
        step = tf.function(lambda: comm.all_reduce([tf.ones([4])], label="my gradients"))
        with tf.profiler.experimental.Profile(str(tmp_path / str(rank))):
            step()

    workers.run(work, 2)
    (trace,) = (tmp_path / "0").rglob("*.xplane.pb")
    assert b"collective_my_gradients" in trace.read_bytes()


def test_a_job_has_small_anonymous_memory_and_no_tcp_port():
    def work(_):
        def files():
            with os.scandir("/proc/self/fd") as entries:
                return sorted(os.readlink(entry.path) for entry in entries)

        tf.constant(0)
        before = files()
        with contextlib.closing(connect()) as comm:
            comm.all_reduce([tf.ones([20_000_000])])
            with open("/proc/self/maps") as maps:
                (span,) = [line.split()[0] for line in maps if "tf_crossdev (deleted)" in line]
            workers.wait_for(
                lambda: len(files()) == len(before) + 1
            )  # The rendezvous's threads end.
            held = [name for name in files() if name not in before]
        start, end = (int(address, 16) for address in span.split("-"))
        return end - start, held, files() == before

    for mapped, held, all_released in workers.run(work, 2):
        assert mapped < 2 * 4 * 2**20
        assert held == ["/memfd:tf_crossdev (deleted)"]
        assert all_released


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as a second user")
def test_another_user_can_neither_attach_nor_host():
    cluster = workers.environments(2)
    identity = find_cluster(environ=cluster[0]).identity
    name = connections.local_name(identity)

    def intrude():
        os.setuid(NOBODY)
        with socket.socket(socket.AF_UNIX) as connection:
            while connection.connect_ex(name):
                time.sleep(0.01)
            return socket.recv_fds(connection, 1024, 1)[:2]  # Not even a challenge.

    def work():
        return int(connect().all_reduce([tf.constant(1)])[0])

    def pose_as_host():
        os.setuid(NOBODY)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(name)
            listener.listen()
            time.sleep(30)

    with workers.ended(
        [workers.Process(work, environment=cluster[0]), workers.Process(intrude)]
    ) as job:
        assert job[1].result() == (b"", [])
        job.append(workers.Process(work, environment=cluster[1]))
        assert job[0].result() == job[2].result() == 2
        job += [
            workers.Process(pose_as_host),
            workers.Process(workers.error_of, work, environment=cluster[1]),
        ]
        assert "Another user" in job[4].result()[1]


def test_a_forked_child_cannot_reduce_and_harms_nothing():
    def work(_):
        comm = connect()
        if (child := os.fork()) == 0:
            refused = "forked" in str(comm.failure())
            comm.close()
            os._exit(0 if refused else 1)
        return os.waitpid(child, 0)[1], int(comm.all_reduce([tf.constant(1)])[0])

    assert workers.run(work, 2) == [(0, 2)] * 2


def test_collectives_from_two_threads_at_once_are_refused(tmp_path):
    refused = tmp_path / "refused"

    def work(rank):
        comm = connect()
        if rank == 1:
            return workers.wait_for(refused.exists)
        first = threading.Thread(target=workers.error_of, args=(comm.barrier,))
        first.start()
        workers.wait_for(lambda: comm.progress().busy)
        error = workers.error_of(comm.barrier)
        refused.touch()
        return error, first.join()

    (kind, message), _ = workers.run(work, 2)[0]
    assert kind == "CrossDevError" and "from one thread" in message


def test_collectives_keep_their_order_in_a_session():
    def work(rank):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            comm, work = connect(), tf.random.uniform([300, 300] if rank == 0 else [1, 1])
            slow = comm.all_reduce([1 + 0 * tf.reduce_sum(work @ work)])
            quick = comm.all_reduce([tf.constant(10.0)])
            return [session.run(slow + quick) for _ in range(10)]

    assert workers.run(work, 2) == [[[2, 20]] * 10] * 2


@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    count = 2**31 + 1031

    def work(rank):
        comm = connect(timeout=600)
        values = np.ones(count, "int8")
        values[[0, -1]] = 10 + rank, 20 + rank
        values = tf.constant(values)
        small, total = comm.all_reduce([tf.ones([3]), values])
        del values
        total = np.asarray(total)
        return (
            total[[0, 2**31, -1]].tolist(),
            np.count_nonzero(total != 2),
            float(small[2]),
        )

    assert workers.run(work, 2, timeout=600) == [([21, 2, 41], 2, 2)] * 2
