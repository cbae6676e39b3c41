"""Kills a job at random instants of each way to save, and checks that a whole model loads.

The job's two workers save 1, 2, 3 and so on to one path. After a kill, a process without a
strategy must read one number throughout: that of the last save that returned, or of the next.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests import workers
from tests.saving import watching, ways

REMOTE = ", remote"
WAYS = ways.WAYS | ways.WITH_TABLES | ways.OF_TF_KERAS
WAYS |= {
    name + REMOTE: WAYS[name]
    for name in ("model.save", "Checkpoint.write", "CheckpointManager", "model.save, with a table")
}


def _save_for_ever(name: str, folder: Path, strategy: Any) -> None:
    """Notes each save that has returned, with its seconds."""
    thing, is_remote = ways.made(WAYS[name], strategy), name.endswith(REMOTE)
    save = WAYS[name].saver(thing, f"{'file://' * is_remote}{folder}/saved")
    with watching.remote_store(), open(folder / f"log {strategy.rank}", "w", 1) as log:
        for number in itertools.count(1):
            ways.fill(thing, number)
            strategy.barrier()
            start = time.perf_counter()
            save()
            print(time.perf_counter() - start, file=log)


def _seconds(folder: Path) -> list[float]:
    """Of the worker that has seen the most saves return."""
    logs = [[float(x) for x in log.read_text().split()] for log in folder.glob("log *")]
    return max(logs, key=len, default=[])


def _kill_once(name: str, folder: Path, chance: random.Random) -> int:
    """Returns how many saves have returned."""
    (folder / "saved").mkdir()
    work = workers.with_strategy(lambda strategy: _save_for_ever(name, folder, strategy), 1, {})
    with contextlib.redirect_stdout(None), workers.started(work, 2) as processes:
        while len(seconds := _seconds(folder)) < 2:  # The first takes longer.
            _, error = processes[0].outcome(0.002)
            assert error == "it did not finish in time", error
        time.sleep(chance.uniform(0, 1.5 * seconds[-1]))
        for process in chance.sample(processes, 2):
            os.kill(process.pid, signal.SIGKILL)
    return len(_seconds(folder))


def _reader(name: str) -> Callable[[Path], set[float]]:
    thing = WAYS[name].make()
    return lambda folder: WAYS[name].read(thing, folder / "saved")


def kill(name: str, kills: int) -> None:
    chance, read, in_a_save, new = random.Random(name), _reader(name), 0, 0
    for _ in range(kills):
        with tempfile.TemporaryDirectory() as temporary:
            returned = _kill_once(name, folder := Path(temporary), chance)
            in_a_save += any(folder.rglob(".saving-*/heartbeat"))
            found = read(folder)
            assert found in ({returned}, {returned + 1}), (name, returned, found)
            new += found == {returned + 1}
    print(f"| {name} | {kills} | {in_a_save} | {kills - new} | {new} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=50, help="for each way")
    parser.add_argument("--only", default="", help="a part of the names of the ways to try")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The workers are forked from a server that has imported all that they need.
    multiprocessing.set_forkserver_preload(["tests.preload", "tf_keras", "tests.saving.ways"])
    print("| way | kills | within a save | old model | new model |\n|---|---|---|---|---|")
    for name in (name for name in WAYS if arguments.only in name):
        kill(name, arguments.kills)


if __name__ == "__main__":
    main()
