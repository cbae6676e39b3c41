"""Kills a job at random instants of each way to save, and checks that a whole model loads.

A folder holds a model of zeros, over which the job's two workers save 1, 2, 3 and so on. After the
kill, a process without a strategy must read one number throughout: that of the last save that has
returned, or of the next.

The workers are forked from this process after it has saved once, so they start at once. That
needs a TensorFlow that runs every op in the calling thread.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import tf_crossdev
from tests import workers
from tests.strategy.saving import watching, ways

REMOTE = ", remote"
WAYS = ways.WAYS | ways.WITH_TABLES | ways.OF_TF_KERAS
WAYS |= {
    name + REMOTE: WAYS[name]
    for name in ("model.save", "Checkpoint.write", "CheckpointManager", "model.save, with a table")
}


def _save_for_ever(name: str, folder: Path, environment: dict[str, str], saves: Any) -> None:
    """`saves[rank]` is the number of its saves that have returned, and -1 before the first."""
    os.environ.update(environment)
    tempfile.tempdir = str(folder.parent)  # For what a kill leaves behind.
    strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
    thing = ways.made(WAYS[name], strategy)
    save = WAYS[name].saver(thing, f"{'file://' * name.endswith(REMOTE)}{folder}")
    with watching.remote_store():
        for number in itertools.count(1):
            ways.fill(thing, number)
            strategy.barrier()
            saves[strategy.rank] = number - 1
            save()
            saves[strategy.rank] = number


def _run(name: str, folder: Path, least: int, seconds: float) -> tuple[int, float]:
    """Kills a job so many seconds after `least` saves. Returns its saves, and the time of those."""
    # A tf.function needs threads, which a fork of this process lacks.
    context: Any = multiprocessing.get_context("forkserver" if "function" in name else "fork")
    saves = context.RawArray("q", [-1, -1])
    processes = [
        context.Process(target=_save_for_ever, args=(name, folder, environment, saves))
        for environment in workers.environments(2)
    ]
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.join)
        for process in random.sample(processes, 2):
            stack.callback(process.kill)
        times, deadline = [], time.monotonic() + 120
        for count in (0, least):
            while max(saves) < count:
                assert all(x.is_alive() for x in processes) and time.monotonic() < deadline, name
                time.sleep(0.0005)
            times.append(time.monotonic())
        time.sleep(seconds)
    return max(saves), times[1] - times[0]


def kill(name: str, kills: int, root: Path) -> None:
    way, first, folder = WAYS[name], root / "first", root / "job"
    first.mkdir()
    ways.fill(thing := way.make(), 0)
    way.saver(thing, first)()
    _, seconds = _run(name, shutil.copytree(first, folder), 1, 0)
    in_a_save = new = 0
    for _ in range(kills):
        shutil.rmtree(folder)
        returned, _ = _run(name, shutil.copytree(first, folder), 0, random.uniform(0, 2 * seconds))
        in_a_save += any(folder.rglob(".saving-*/heartbeat"))
        found = way.read(thing, folder)
        assert found in ({returned}, {returned + 1}), (name, returned, found)
        new += found == {returned + 1}
    print(f"| {name} | {kills} | {in_a_save} | {kills - new} | {new} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=50, help="for each way")
    parser.add_argument("--only", default="", help="a part of the names of the ways to try")
    arguments = parser.parse_args()
    os.environ.update(
        CUDA_VISIBLE_DEVICES="", TF_NUM_INTEROP_THREADS="-1", TF_NUM_INTRAOP_THREADS="1"
    )
    workers.warm_up()
    random.seed(0)
    gc.disable()  # A collection would copy every page of a forked worker.
    print("| way | kills | within a save | old model | new model |\n|---|---|---|---|---|")
    for name in (name for name in WAYS if arguments.only in name):
        with tempfile.TemporaryDirectory() as root:
            kill(name, arguments.kills, Path(root))


if __name__ == "__main__":
    main()
