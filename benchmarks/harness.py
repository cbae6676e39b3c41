"""Starts every peer's workers alike, and lets the peers take turns.

A shared machine changes its speed from one minute to the next. So all peers stay up, asleep
between their turns, and each case is timed on one right after the other, pass after pass.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from tf_crossdev.cluster import free_ports
from tf_crossdev.cluster.cores import cores, cpus_of_worker
from tf_crossdev.launcher.workers import local_workers

PASSES = int(os.environ.get("PASSES", 7))
_SECONDS_A_TURN = 300

Measure = Callable[[], float]
Prepare = Callable[[str], Measure]  # Called once for each case.
Launch = Callable[[list[str]], list["subprocess.Popen[bytes]"]]  # Takes a worker's command.
Results = dict[str, dict[str, list[float]]]  # By peer and case, a figure for each pass.


class Peer(NamedTuple):
    workers: int
    launch: Launch
    setup: Callable[..., Prepare]  # Called in each worker.
    arguments: Sequence[Any] = ()
    without: Sequence[str] = ()  # Cases that it has no way to run.


def cluster(count: int, setup: Callable[..., Prepare], *arguments: Any) -> Peer:
    """Workers as `tf-crossdev run` starts them, with the variables that PyTorch reads too."""

    def launch(command: list[str]) -> list["subprocess.Popen[bytes]"]:
        workers, port = local_workers(count), str(free_ports(1)[0])
        for worker in workers:
            worker.environment.update(RANK=str(worker.rank), WORLD_SIZE=str(count))
            worker.environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            worker.environment.update(GLOO_SOCKET_IFNAME="lo")
        return [worker.start(command) for worker in workers]

    return Peer(count, launch, setup, arguments)


def by_hand(count: int, setup: Callable[..., Prepare], *arguments: Any) -> Peer:
    """Workers that are given TF_CONFIG alone: each has all cores and TensorFlow's own threads."""

    def launch(command: list[str]) -> list["subprocess.Popen[bytes]"]:
        configs = [worker.environment["TF_CONFIG"] for worker in local_workers(count)]
        return [subprocess.Popen(command, env=os.environ | {"TF_CONFIG": c}) for c in configs]

    return Peer(count, launch, setup, arguments)


def unconnected(count: int, of: int, setup: Callable[..., Prepare], *arguments: Any) -> Peer:
    """Processes without a cluster. Each has the cores and threads of one worker in `of`."""

    def launch(command: list[str]) -> list["subprocess.Popen[bytes]"]:
        return [w.start(["env", "-u", "TF_CONFIG", *command]) for w in local_workers(of)[:count]]

    return Peer(count, launch, setup, arguments)


def under_mpiexec(count: int, setup: Callable[..., Prepare], *arguments: Any) -> Peer:
    def launch(command: list[str]) -> list["subprocess.Popen[bytes]"]:
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(count)]
        environment = local_workers(count)[0].environment | {"TF_CONFIG": ""}
        return [subprocess.Popen([*mpiexec, *command], env=environment)]

    return Peer(count, launch, setup, arguments)


def compare(peers: Mapping[str, Peer], cases: Sequence[str], passes: int = PASSES) -> Results:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    results: Results = {name: {} for name in peers}
    with contextlib.ExitStack() as stack:
        turns = {name: stack.enter_context(_started(name, peer)) for name, peer in peers.items()}
        for case in cases:
            for _ in range(passes):
                for name, take_turn in turns.items():
                    if case not in peers[name].without:
                        results[name].setdefault(case, []).append(take_turn(case))
    return results


def timed(call: Callable[[], Any], repeats: int) -> Measure:
    """Measures the median seconds of a call. The first two wake the workers and their caches."""

    def seconds() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return lambda: statistics.median([seconds() for _ in range(2 + repeats)][2:])


@contextlib.contextmanager
def _started(name: str, peer: Peer) -> Iterator[Callable[[str], float]]:
    """Gives what measures a case, as the mean over the workers."""
    module = sys.modules[peer.setup.__module__].__spec__
    assert module is not None
    with contextlib.ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(_SECONDS_A_TURN)
        job = json.dumps([path, module.name, peer.setup.__name__, peer.arguments])
        for process in peer.launch([sys.executable, "-m", __name__, job]):
            stack.enter_context(process)
            stack.callback(process.kill)  # The stock strategy may hang or crash at its exit.
        workers = [Connection(listener.accept()[0].detach()) for _ in range(peer.workers)]

        def answers() -> list[float]:
            figures: dict[Any, float] = {}
            while silent := [worker for worker in workers if worker not in figures]:
                ready: list[Any] = wait(silent, _SECONDS_A_TURN)
                if not ready:
                    raise TimeoutError(f"A worker of {name!r} hangs.")
                figures |= {worker: worker.recv() for worker in ready}
            return list(figures.values())

        def take_turn(case: str) -> float:
            for worker in workers:
                worker.send(case)
            return statistics.mean(answers())

        answers()
        yield take_turn


def _serve(path: str, module: str, setup: str, arguments: Sequence[Any]) -> None:
    if "PMI_RANK" in os.environ:  # The same share of the cores as our launcher gives.
        rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
        os.sched_setaffinity(0, cpus_of_worker(cores(), rank, size))
    harness = Client(path)
    prepare = getattr(importlib.import_module(module), setup)(*arguments)
    harness.send(0.0)  # Ready.
    current: dict[str, Measure] = {}  # All peers' models of all cases would not fit the memory.
    with contextlib.suppress(EOFError):
        while True:
            if (case := harness.recv()) not in current:
                current.clear()
                gc.collect()
                current[case] = prepare(case)
            harness.send(float(current[case]()))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
