"""The rendezvous and the watchdog. Workers are threads here, where that shows as much."""

import contextlib
import json
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import workers
from tests.cluster.control.crowd import Waiting
from tests.marks import exhaustive
from tf_crossdev import (
    ClusterConfigError,
    CrossDevError,
    MismatchError,
    WorkerLostError,
    WorkerTimeoutError,
)
from tf_crossdev.cluster import Address, Cluster, free_ports
from tf_crossdev.cluster.control import listening
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.cluster.control.watchdog import Watchdog
from tf_crossdev.errors import Fault


def pair(host="127.0.0.1", port=None, **options):
    address = Address(host, port or free_ports(1)[0])
    return [Cluster((address,), rank, size=2, **options) for rank in (0, 1)]


def met(clusters, timeout=20):
    with ThreadPoolExecutor(len(clusters)) as threads:
        return list(threads.map(lambda cluster: Channel(cluster, timeout), clusters))


def assert_meet(clusters):
    channels = met(clusters)
    assert [channel.generation for channel in channels] == [1] * len(clusters)
    for channel in channels:
        channel.close()


def resolving(monkeypatch, answers):
    """`answers()` gives the addresses of the name node-a."""
    real = socket.getaddrinfo

    def lookup(host, *args, **options):
        if host == "node-a" and not answers():
            raise socket.gaierror("Name or service not known")
        return [
            x
            for ip in (answers() if host == "node-a" else [host])
            for x in real(ip, *args, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)


@pytest.mark.parametrize("count", [66, exhaustive(256)])
def test_many_workers_meet_and_all_name_the_one_that_dies(count):
    command = [sys.executable, "-m", "tests.cluster.control.crowd", str(count)]
    report = json.loads(subprocess.check_output(command, timeout=400))
    assert (report["named"], report["loaded TensorFlow"]) == (count - 1, False)


def test_each_rendezvous_of_a_job_is_a_new_generation():
    def work(rank):
        found = []
        for _ in range(20):  # A quick worker comes back before worker 0 has seen it go.
            rendezvous = Rendezvous(clusters[rank], 20, local=True)
            rendezvous.finish()
            rendezvous.close(linger=20)
            found.append((rendezvous.generation, rendezvous.token, rendezvous.hosts))
        return found

    clusters = pair()
    workers.pool.start(work, [{}, {}])
    first, second = workers.pool.results()
    numbers, tokens, hosts = zip(*first, strict=True)
    assert first == second and hosts[0] == [[0, 1]]
    assert numbers == tuple(range(1, 21)) and len(set(tokens)) == 20


def test_worker_0_waits_for_its_own_name_to_resolve(monkeypatch):
    tries = iter([[]] * 8)
    resolving(monkeypatch, lambda: next(tries, ["127.0.0.1"]))
    assert_meet(pair("node-a"))


@pytest.mark.parametrize(
    ("ips", "kind", "words"),
    [
        ([], ClusterConfigError, "own name node-a does not resolve"),
        (["10.77.0.9"], ClusterConfigError, "10.77.0.9 is not an address of its host"),
        (["127.0.1.1"], WorkerTimeoutError, "only on the loopback address 127.0.1.1"),
    ],
)
def test_worker_0_says_why_nobody_can_reach_it(monkeypatch, ips, kind, words):
    resolving(monkeypatch, lambda: ips)
    with pytest.raises(kind, match=f"{words}.*TF_CROSSDEV_LISTEN"):
        Channel(pair("node-a")[0], 0.2)


def test_worker_0_listens_on_all_that_its_name_stands_for_or_where_it_is_told(hosts):
    def work(rank, ips):
        if rank == 0:
            resolving(pytest.MonkeyPatch(), lambda: ips)
        else:
            resolving(pytest.MonkeyPatch(), lambda: hosts.addresses[:1])
        channel = Channel(pair("node-a", 2000, job=ips[0])[rank], 20)
        channel.close(linger=20)
        return channel.ips

    for ips, extra in [
        (["127.0.1.1", hosts.addresses[0]], {}),
        (["10.77.0.9"], {"TF_CROSSDEV_LISTEN": "0.0.0.0"}),
    ]:
        job = [hosts.process(rank, work, rank, ips, environment=extra) for rank in (0, 1)]
        with workers.ended(job):
            assert workers.results(job) == [hosts.addresses[:2]] * 2


def test_two_jobs_that_were_given_one_port_both_run_if_it_has_spares():
    (port,) = free_ports(1)
    assert_meet([x for job in "ab" for x in pair(port=port, job=job, spare_ports=7)])


def test_an_unknown_interface_is_named_with_the_choices(monkeypatch):
    monkeypatch.setenv("TF_CROSSDEV_INTERFACE", "fast0")
    with pytest.raises(ClusterConfigError, match=r"'fast0'.*lo \(127.0.0.1\)"):
        listening.interface_address()


def test_a_watchdog_that_fails_fails_its_worker_and_the_others_name_that():
    comms = [Waiting(), Waiting()]
    comms[1].progress = lambda: 1 / 0
    watchdogs = [Watchdog(x, comm, comm) for x, comm in zip(met(pair()), comms, strict=True)]
    assert all(comm.failed.wait(20) for comm in comms)
    for watchdog in reversed(watchdogs):
        watchdog.leave()
    assert "watchdog of worker 1" in str(comms[1].error) and "ZeroDivision" in str(comms[1].error)
    assert "worker 1 (127.0.0.1) died" in str(comms[0].error)


@pytest.mark.parametrize("fault", Fault)
def test_a_workers_error_reaches_the_others_with_its_kind_and_ranks(fault):
    first, second = met(pair())
    at_fault = [0] if fault is Fault.TIMEOUT else []
    with contextlib.closing(first):
        with pytest.raises(CrossDevError), second.closed_on_error():
            raise fault.error("for a reason", at_fault)
        with pytest.raises(CrossDevError, match="has given up: for a reason") as raised:
            first.share("next", None)
    common = {
        Fault.CONFIG: ClusterConfigError,
        Fault.MISMATCH: MismatchError,
        Fault.TIMEOUT: WorkerTimeoutError,
    }
    error = pickle.loads(pickle.dumps(raised.value))
    assert type(error) is common.get(fault, WorkerLostError)
    assert error.ranks == tuple(at_fault or [1])
