"""Kills workers at random moments, and watches for leaks. Every wait has a deadline."""

import contextlib
import functools
import gc
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tf_crossdev
from tests import workers

KILLS, WORKERS, REDUCTIONS, STRATEGIES = 100, 3, 100_000, 50
ENGINES: tuple[dict[str, Any], ...] = ({}, {"engine": "gloo", "hierarchical": False})


def _reduce_until_told(options: dict[str, Any], started: str, rank: int) -> tuple[str, str, float]:
    strategy = tf_crossdev.MultiWorkerStrategy(timeout=20, **options)
    sizes, step = np.random.default_rng(0), 0
    try:
        while True:
            step += 1
            own = tf.fill([int(10 ** sizes.uniform(0, 6.5))], float(step % 1000 + rank))
            total = np.asarray(strategy.reduce("SUM", own, None))
            assert (total == WORKERS * (step % 1000) + sum(range(WORKERS))).all(), "a wrong sum"
            if step == 1:
                os.close(os.open(f"{started}/{rank}", os.O_CREAT))
    except tf_crossdev.CrossDevError as error:
        return type(error).__name__, str(error), time.monotonic()


def _traces() -> tuple[list[str], int]:
    return sorted(os.listdir("/dev/shm")), Path("/proc/net/unix").read_text().count("tf_crossdev")


def kill_at_random() -> None:
    rng, before, delays = random.Random(0), _traces(), []
    for kill in range(KILLS):
        with tempfile.TemporaryDirectory() as started:
            work = functools.partial(_reduce_until_told, ENGINES[kill % 4 == 3], started)
            with workers.started(work, WORKERS) as processes:
                deadline = time.monotonic() + 60
                while len(os.listdir(started)) < WORKERS and time.monotonic() < deadline:
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 0.2))
                victim, killed_at = rng.randrange(WORKERS), time.monotonic()
                os.kill(processes[victim].pid, signal.SIGKILL)
                for kind, message, told_at in workers.results(
                    processes[:victim] + processes[victim + 1 :], 15
                ):
                    assert kind == "WorkerLostError" and f"worker {victim} (" in message, message
                    delays.append(told_at - killed_at)
    assert _traces() == before
    print(f"{KILLS} kills: no hang, no wrong sum, nothing left behind.")
    print(
        f"Named after {statistics.median(delays):.2f} s in the median, {max(delays):.2f} s at most."
    )


def _usage() -> str:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    files, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
    return f"{pages * os.sysconf('SC_PAGESIZE') / 2**20:.1f} MiB, {files} files, {threads} threads"


def _use_for_long(options: dict[str, Any], _: int) -> list[str]:
    def reduce(strategy: Any, times: int) -> None:
        step = tf.function(lambda: strategy.reduce("SUM", tf.ones([50_000]), None), autograph=False)
        assert all(step().numpy()[-1] == 2 for _ in range(times))

    def come_and_go(times: int) -> None:
        for _ in range(times):
            with contextlib.closing(tf_crossdev.MultiWorkerStrategy(**options)) as strategy:
                assert strategy.reduce("SUM", tf.ones([50_000]), None)[-1] == 2

    with contextlib.closing(tf_crossdev.MultiWorkerStrategy(**options)) as strategy:
        reduce(strategy, 1000)
        lines = [f"at first: {_usage()}"]
        reduce(strategy, REDUCTIONS)
        lines.append(f"after {REDUCTIONS:,} reductions: {_usage()}")
    come_and_go(2)
    lines.append(f"closed: {_usage()}")
    come_and_go(STRATEGIES)
    return [*lines, f"after {STRATEGIES} strategies: {_usage()}"]


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    workers.warm_up()
    kill_at_random()
    for options in ENGINES:
        lines = workers.run(functools.partial(_use_for_long, options), 2, timeout=600)[0]
        print(options.get("engine", "shm"), *lines, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
