"""Processes without the key, at a control channel on the loopback address. Workers are threads."""

import contextlib
import math
import secrets
import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests import workers
from tests.cluster.control.test_rendezvous import pair
from tf_crossdev import ClusterConfigError, WorkerTimeoutError
from tf_crossdev.cluster import Address, ReservedPort, find_cluster, job_keys
from tf_crossdev.cluster.control import channel, connections, handshake
from tf_crossdev.cluster.control import startup_wait as waiting_module
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.tf_config import format_tf_config


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def assert_have_met(*futures):
    channels = [future.result() for future in futures]
    assert len({one.token for one in channels}) == 1
    for one in channels:
        one.close()


def launched(launcher, rank, port):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables = {
        "TF_CONFIG": {"TF_CONFIG": format_tf_config([f"127.0.0.1:{port}", "127.0.0.1:1"], rank)},
        "srun": {
            "SLURM_STEP_NODELIST": "a,b",
            "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
            "SLURM_JOB_ID": "77",
            "SLURM_PROCID": str(rank),
        },
        "torchrun": {"RANK": str(rank), "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "7"},
        "mpiexec": {"PMI_RANK": str(rank), "PMI_SIZE": "2"},
    }
    cluster = find_cluster(environ=master | variables[launcher])
    assert cluster.launcher == launcher
    return cluster


@pytest.mark.parametrize("launcher", ["TF_CONFIG", "srun", "torchrun", "mpiexec"])
def test_knowing_all_the_launchers_variables_is_not_enough(
    launcher, threads, tmp_path, monkeypatch
):
    monkeypatch.setattr(channel, "_SECONDS_WITH_ANOTHER_KEY", 0)
    port = ReservedPort()
    first, second = (launched(launcher, rank, port.number) for rank in (0, 1))
    with workers.logged() as said:
        waiting = threads.submit(Channel, first, 60)
        workers.wait_for(lambda: is_listening(port.number))
        with monkeypatch.context() as elsewhere, pytest.raises(ClusterConfigError) as raised:
            elsewhere.setenv("XDG_CONFIG_HOME", str(tmp_path))
            Channel(second, 60)
        workers.wait_for(lambda: any("on 127.0.0.1 was refused" in line for line in said))
    for words in ["has another key", f"{tmp_path}/tf_crossdev/key", "Copy", "TF_CROSSDEV_JOB"]:
        assert words in str(raised.value)
    assert_have_met(waiting, threads.submit(Channel, second, 60))


def is_listening(port):
    found = psutil.Process().net_connections("tcp")
    return any(one.status == "LISTEN" and one.laddr.port == port for one in found)


def test_on_one_host_too_and_at_its_timeout_worker_0_recalls_the_caller(
    threads, tmp_path, monkeypatch
):
    monkeypatch.setattr(channel, "_SECONDS_WITH_ANOTHER_KEY", 0)
    first, second = pair()
    with workers.logged() as said:
        chief = threads.submit(Channel, first, 60, local=True)
        workers.wait_for(lambda: first.identity in Path("/proc/net/unix").read_text())
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        with pytest.raises(ClusterConfigError, match="has another key"):
            Channel(second, 60, local=True)
        workers.wait_for(lambda: any("was refused" in line for line in said))
    monkeypatch.setattr(waiting_module, "time", SimpleNamespace(monotonic=lambda: math.inf))
    with pytest.raises(WorkerTimeoutError, match=r"on this host was refused.*TF_CROSSDEV_JOB"):
        chief.result()


@contextlib.contextmanager
def relay(listener, port):
    """Passes connections on to that port. Yields what has gone there and back, and the sockets."""
    traffic, onward, done = (bytearray(), bytearray()), [], threading.Event()

    def run():
        routes = {}
        while not done.is_set():
            for source in select.select([listener, *routes], [], [], 0.01)[0]:
                if source is listener:
                    near, far = listener.accept()[0], socket.socket()
                    far.connect_ex(("127.0.0.1", port))
                    routes |= {near: (far, traffic[0]), far: (near, traffic[1])}
                    onward.append(far)
                elif source in routes:
                    target, record = routes[source]
                    with contextlib.suppress(OSError):
                        if data := source.recv(1 << 16):
                            record += data
                            target.sendall(data)
                            continue
                    for end in (source, target):
                        del routes[end]
                        end.close()
        for end in routes:
            end.close()

    with listener, ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        try:
            yield traffic, onward
        finally:
            done.set()
            running.result()


def test_a_recorded_connection_holds_no_key_and_can_be_neither_replayed_nor_added_to():
    key, heard = secrets.token_hex(32), []

    def serve(line, hello):
        heard.append(hello)
        line.send("welcome")
        heard.append(workers.error_of(line.receive, 1024)[1])

    front, back = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    with contextlib.closing(Acceptor(serve, 1)) as acceptor:
        acceptor.open(back, key)
        with relay(front, back.getsockname()[1]) as ((sent, received), onward):
            line, answer = connections.call(Address(*front.getsockname()), key, "hello")
            onward[0].sendall(sent[handshake.RESPONSE_BYTES :])  # The hello once more.
            workers.wait_for(lambda: len(heard) == 2)
            line.close()
        assert (answer, heard) == ("welcome", ["hello", "a message was changed on its way"])
        assert key.encode() not in sent + received and bytes.fromhex(key) not in sent + received
        with socket.create_connection(back.getsockname()) as again, again.makefile("rb") as file:
            again.sendall(sent[: handshake.RESPONSE_BYTES])
            assert file.read()[handshake.GREETING_BYTES :] == handshake.REFUSAL


def test_a_callers_own_proof_does_not_pass_for_the_servers(threads):
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        calling = threads.submit(connections.call, Address(*impostor.getsockname()), "key", "hello")
        with impostor.accept()[0] as connection, connection.makefile("rb") as file:
            connection.sendall(handshake.new_greeting(""))
            connection.sendall(file.read(handshake.RESPONSE_BYTES)[-handshake.PROOF_BYTES :])
            assert file.read() == b""
    assert isinstance(calling.exception(), AuthenticationError)


def test_a_stranger_on_the_first_port_neither_ends_the_job_nor_sits_in_it(threads, monkeypatch):
    monkeypatch.setattr(channel, "_SECONDS_WITH_ANOTHER_KEY", 0)
    stranger = socket.create_server(("127.0.0.1", 0))
    port = stranger.getsockname()[1]
    first, second = pair(port=port, spare_ports=7)
    waiting = threads.submit(Channel, first, 60)
    workers.wait_for(lambda: any(is_listening(port + i) for i in range(1, 8)))
    real = next(port + i for i in range(1, 8) if is_listening(port + i))
    with relay(stranger, real) as ((_, received), _):
        joining = threads.submit(Channel, second, 60)
        assert joining.result()._connection.socket.getpeername()[1] == real
        assert received.endswith(handshake.REFUSAL)
        assert_have_met(waiting, joining)


FLOOD = """
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
idle = []
for i in range(1, 10_001):
    idle.append(socket.create_connection(("127.0.0.1", int(sys.argv[1])), 60))
    if i % 2000 == 0:
        print(i, flush=True)
sys.stdin.read()
"""


def test_a_worker_gets_in_among_10000_idle_connections_that_cost_no_thread(threads):
    process = psutil.Process()
    if process.rlimit(psutil.RLIMIT_NOFILE)[1] < 10_100:
        pytest.skip("a process may not open 10,000 sockets here")
    first, second = pair()
    port = first.addresses[0].port
    waiting = threads.submit(Channel, first, 120)
    workers.wait_for(lambda: is_listening(port))
    before, peaks = (threading.active_count(), process.num_fds()), []
    command, pipe = [sys.executable, "-c", FLOOD, str(port)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as flood:
        for i in range(5):
            assert flood.stdout.readline()
            peaks.append((threading.active_count() - before[0], process.num_fds() - before[1]))
            if i == 1:
                joining = threads.submit(Channel, second, 120)
        assert_have_met(waiting, joining)
    assert all(more_threads <= 3 and more_files < 600 for more_threads, more_files in peaks)


def test_callers_with_the_key_get_a_bounded_number_of_threads():
    key, done = job_keys.job_key(pair()[0]), threading.Event()
    listener = socket.create_server(("127.0.0.1", 0))
    with contextlib.ExitStack() as stack:
        acceptor = Acceptor(lambda line, _: (line.send(None), done.wait(60)), peers=1)
        stack.callback(acceptor.close)
        stack.callback(done.set)
        acceptor.open(listener, key)
        with pytest.raises(EOFError):
            for _ in range(11):
                stack.callback(
                    connections.call(Address(*listener.getsockname()), key, None)[0].close
                )
