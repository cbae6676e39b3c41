import functools
import os
import signal
import socket
import subprocess
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.comm import conformance
from tests.keras import parity
from tests.marks import exhaustive
from tf_crossdev.cluster import JOB_VARIABLE
from tf_crossdev.cluster.control import connections
from tf_crossdev.comm.engines import gloo

ENGINES = ["gloo", "collective"]


def script(scope):
    keras.utils.set_random_seed(0)
    with scope():
        layers = [keras.layers.Embedding(6, 2), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
        model.compile("adam", "mse")
    ids = np.random.default_rng(0).integers(0, 5, [9, 3])
    return parity.trained(model, ids, parity.data(9)[1], batch_size=4), model.predict(
        ids, verbose=0
    )


@functools.cache
def in_one_process():
    return script(tf.distribute.get_strategy().scope)


def conform_and_fit(engine, hierarchical=True, checks=conformance.CHECKS):
    strategy = tf_crossdev.MultiWorkerStrategy(engine=engine, hierarchical=hierarchical, timeout=60)
    for check in checks:
        check(strategy.extended.comm)
    return strategy.engine, strategy.local_rank, script(strategy.scope)


def assert_as_one_process(results, engine, local_ranks):
    assert [result[:2] for result in results] == [(engine, rank) for rank in local_ranks]
    parity.assert_close(results[0][2], in_one_process())
    parity.assert_identical([result[2] for result in results])


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["gloo", "collective"])
def test_two_hosts_of_one_worker(hosts, engine):
    assert_as_one_process(hosts.run(lambda _: conform_and_fit(engine), [0, 1]), engine, [0, 0])


def test_fit_on_the_collective_engine(hosts):
    results = hosts.run(lambda _: conform_and_fit("collective", checks=()), [0, 1])
    assert_as_one_process(results, "collective", [0, 0])


@pytest.mark.parametrize(
    ("engine", "placement"), [("gloo", [0, 1, 0]), exhaustive("collective", [0, 0, 1])]
)
def test_hosts_of_two_workers_and_one(hosts, engine, placement):
    local_ranks = [placement[:rank].count(host) for rank, host in enumerate(placement)]
    results = hosts.run(lambda _: conform_and_fit(engine), placement)
    assert_as_one_process(results, f"shm+{engine}", local_ranks)


@pytest.mark.exhaustive
def test_an_engine_can_join_all_workers_directly():
    results = workers.run(lambda _: conform_and_fit("gloo", hierarchical=False), 3)
    assert_as_one_process(results, "gloo", [0, 1, 2])


@pytest.mark.parametrize("placement", [[0, 1], exhaustive([0, 0, 1])], ids=str)
def test_mpi(hosts, placement, tmp_path):
    from tests.comm import under_mpi

    results = under_mpi.run(hosts, placement, lambda: conform_and_fit("auto"), tmp_path)
    engine, local_ranks = ("mpi", [0, 0]) if len(placement) == 2 else ("shm+mpi", [0, 1, 0])
    assert_as_one_process(results, engine, local_ranks)


def test_one_copy_a_host_crosses_the_network_and_compression_shrinks_it(hosts):
    def sent(placement, compressions):
        def work(_):
            counts = {}
            for compression in compressions:
                ops = tf_crossdev.CollectiveAllReduce(compression=compression, timeout=60)
                ops.reduce("SUM", 0, "/cpu:0")
                tries = []
                for _ in range(3):  # On a busy machine, TCP now and then sends a stretch twice.
                    before = hosts.bytes_sent()
                    ops.reduce("SUM", 0, "/cpu:0")
                    ops.batch_reduce("SUM", [(tf.ones([4_000_000]), "/cpu:0")])
                    ops.reduce("SUM", 0, "/cpu:0")
                    tries.append(hosts.bytes_sent() - before)
                counts[compression] = min(tries)
            return counts

        return hosts.run(work, placement)[0]

    one, two = sent([0, 1], [None, "fp16", "bf16", "2bit"]), sent([0, 0, 1, 1], [None])
    print(one, two)
    assert 2 * 16_000_000 < one[None] < 1.05 * 2 * 16_000_000
    assert two[None] <= 1.1 * one[None]
    assert one["fp16"] / one[None] == pytest.approx(0.5, abs=0.01) == one["bf16"] / one[None]
    assert one[None] / one["2bit"] >= 14


def listening(pid):
    table = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    return [line.split()[3] for line in table if f"pid={pid}," in line]


def test_only_the_configured_address_listens_and_strangers_are_turned_away(hosts):
    def work():
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=30)
        return strategy.engine, listening(os.getpid()), strategy.barrier()

    def talk_nonsense():
        while True:
            with socket.socket() as connection:
                if connection.connect_ex((hosts.addresses[0], 2000)) == 0:
                    return connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            time.sleep(0.05)

    first, second = hosts.environments([0, 1])
    of_another_job = second | {JOB_VARIABLE: "another"}
    with workers.ended([hosts.process(0, work, environment=first)]) as job:
        job.append(hosts.process(2, talk_nonsense))
        job[1].result()
        refused = lambda: workers.error_of(tf_crossdev.MultiWorkerStrategy, timeout=1)  # noqa: E731
        job.append(hosts.process(1, refused, environment=of_another_job))
        assert "belongs to another job" in job[2].result()[1]
        job.append(hosts.process(1, work, environment=second))
        assert job[0].result() == ("gloo", [f"{hosts.addresses[0]}:2000"], None)
        assert job[3].result() == ("gloo", [], None)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_dead_proxy_and_a_second_strategy(hosts, engine):
    def work(rank):
        sums, earlier = [], tf.constant(1.0) + 1
        for _ in range(2):
            strategy = tf_crossdev.MultiWorkerStrategy(engine=engine, timeout=30)
            with strategy.scope():
                variable = tf.Variable(rank + 1.0)
            sums.append(float(strategy.reduce("SUM", variable, None)))
            ports = listening(os.getpid())
            strategy.close()
        sums.append(float(earlier * 1))
        return sums, any(port.endswith(":4567") for port in ports)

    proxy = "http://127.0.0.1:9"
    results = hosts.run(
        work, [0, 1], http_proxy=proxy, https_proxy=proxy, TF_CROSSDEV_ENGINE_PORT="4567"
    )
    assert results == [([2, 2, 2], engine == "collective")] * 2


def test_the_collective_engine_refuses_to_break_earlier_variables(hosts):
    def work(rank):
        earlier = tf.Variable(1.0) if rank == 1 else None
        error = workers.error_of(tf_crossdev.MultiWorkerStrategy, engine="collective", timeout=30)
        return error[1], earlier is None or earlier.numpy() == 1

    for message, intact in hosts.run(work, [0, 1]):
        assert "Make the strategy first" in message and intact


@pytest.mark.parametrize(
    ("engines", "words"),
    [
        (["shm", "shm"], "needs all workers on one host"),
        (["gloo", "collective"], "different engines"),
        (["mpi", "mpi"], "not started by mpiexec"),
    ],
)
def test_an_engine_that_cannot_serve_is_refused(hosts, engines, words):
    def work(rank):
        return workers.error_of(tf_crossdev.MultiWorkerStrategy, engine=engines[rank], timeout=30)

    for _, message in hosts.run(work, [0, 1]):
        assert words in message


def test_tensors_take_the_network_by_which_worker_0_was_reached_or_the_chosen_one(hosts):
    fast = hosts.add_network()

    def work():
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=30)
        return float(strategy.reduce("SUM", tf.ones([1_000_000]), None)[0])

    def megabytes(addresses, **extra):
        before = [hosts.bytes_sent(name) for name in ("eth0", "eth1")]
        cluster = workers.environments(2, [f"{address}:2000" for address in addresses])
        job = [hosts.process(rank, work, environment=cluster[rank] | extra) for rank in (0, 1)]
        with workers.ended(job):
            assert workers.results(job) == [2, 2]
        return [(hosts.bytes_sent(f"eth{i}") - x) // 8_000_000 for i, x in enumerate(before)]

    assert megabytes([fast[0], hosts.addresses[1]]) == [0, 1]
    assert megabytes(hosts.addresses[:2], TF_CROSSDEV_INTERFACE=" eth1") == [0, 1]


def test_a_stranger_at_an_engines_port_gets_nothing_and_harms_nothing(hosts):
    def work(rank):
        call, received = connections.call, []

        def after_strangers(where, key, hello):
            if hello == rank:  # It is about to call the other leader.
                for words in (b"", bytes(4096), b"GET / HTTP/1.0\r\n\r\n"):
                    received.append(socket.create_connection((where.host, where.port)))
                    received[-1].sendall(words)
                received.append(workers.error_of(call, where, "another job", hello)[0])
            return call(where, key, hello)

        connections.call = after_strangers
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=30)
        total = int(strategy.reduce("SUM", rank + 1, None))
        return total, received[-1:], len(listening(os.getpid()))

    assert hosts.run(work, [0, 1]) == [(3, [], 1), (3, ["AuthenticationError"], 0)]


@pytest.mark.exhaustive
def test_ctrl_c_ends_a_wait_of_mpi(hosts, tmp_path):
    from tests.comm import under_mpi

    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=30)
        if strategy.rank == 1:
            return workers.wait_for((tmp_path / "0").exists)
        comm = strategy.extended.comm
        workers.when(lambda: comm.progress().busy, os.kill, os.getpid(), signal.SIGINT)
        return workers.error_of(strategy.barrier)[0], "was interrupted" in str(comm.failure())

    assert under_mpi.run(hosts, [0, 1], work, tmp_path, [0]) == [("KeyboardInterrupt", True)]


def test_chunks_fit_the_cache_on_a_near_link_and_grow_on_a_far_one(hosts):
    def work(_):
        comm = tf_crossdev.MultiWorkerStrategy().extended.comm
        before = comm.progress().steps
        comm.all_reduce([tf.ones([1 << 20])])
        return comm.progress().steps - before

    first, second = hosts.run(work, [0, 1])
    assert first == second > 1
    assert [gloo.chunk_bytes_for(us, 2) // 1000 for us in (10, 200)] == [262, 1000]
