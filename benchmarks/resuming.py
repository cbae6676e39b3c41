"""Kills a job at random instants, and times how long a backup stalls one."""

import contextlib
import functools
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks import tables
from tests import workers
from tests.keras.loop.resuming import job
from tests.keras.parity import assert_close
from tf_crossdev._util.patching import wrap
from tf_crossdev.keras.loop.backup.storage import BackupStorage

KILLS, KILLS_A_JOB, EPOCHS = 50, 10, 40


def _work(folder: Path, strategy: Any) -> Any:
    """It saves after every step, so a write is nearly always going on."""

    def note_step(model: Any) -> None:
        (folder / f"step {int(model.optimizer.iterations)}").touch()

    return job(strategy.scope, folder / "backup", hook=note_step, epochs=EPOCHS)[0]


def _steps_in(folder: Path) -> list[Path]:
    return list(folder.glob("step *"))


def kill_at_random() -> None:
    rng, in_a_save = random.Random(0), 0
    with tempfile.TemporaryDirectory() as name:
        undisturbed = job(contextlib.nullcontext, Path(name, "backup"), epochs=EPOCHS)[0]
    for _ in range(KILLS // KILLS_A_JOB):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            work = workers.with_strategy(functools.partial(_work, folder), 1, {})
            for _ in range(KILLS_A_JOB):
                with workers.started(work, rng.randint(1, 3)) as processes:
                    steps = rng.randint(1, 10)
                    while len(_steps_in(folder)) < steps:
                        _, error = processes[0].outcome(0.01)
                        assert error == "it did not finish in time", error or "it has finished"
                    time.sleep(rng.uniform(0, 0.03))
                    os.kill(rng.choice(processes).pid, signal.SIGKILL)
                in_a_save += any(folder.glob("backup/.saving-*"))
                for path in _steps_in(folder):
                    path.unlink()
            assert_close(workers.run(work, rng.randint(1, 3), 600)[0], undisturbed, 1e-3, 1e-4)
    print(f"{KILLS} kills, {in_a_save} of them within a save: all jobs end as an undisturbed one.")


def _stall_and_write(strategy: Any) -> list[list[float]]:
    """With 400 MB of weights and Adam's state. An epoch lasts until the write before has ended."""
    seconds: dict[str, list[float]] = {"save": [], "_write": []}

    def timed(method: Any, *args: Any) -> None:
        start = time.perf_counter()
        method(*args)
        seconds[method.__name__].append(time.perf_counter() - start)

    for name in seconds:
        setattr(BackupStorage, name, wrap(getattr(BackupStorage, name), timed))
    with strategy.scope():
        layers = [keras.layers.Dense(2040, use_bias=False) for _ in range(8)]
        model = keras.Sequential([keras.Input([2040]), *layers])
        model.compile(keras.optimizers.Adam(1e-6), "mse")
    x = np.ones([8 * 40, 2040], np.float32)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        backup = keras.callbacks.BackupAndRestore(f"{folder}/backup")
        model.fit(x, x, batch_size=8, epochs=6, verbose=0, callbacks=[backup])
    return list(seconds.values())


def stall() -> None:
    stalls, writes = workers.run(workers.with_strategy(_stall_and_write, 1, {}), 2, timeout=600)[0]
    milliseconds = {"stall": stalls, "write": writes}
    results = {
        k: {"ms": [1000 * x for x in own[1:]], "the first, ms": [1000 * own[0]]}
        for k, own in milliseconds.items()
    }
    tables.show("a backup of 400 MB", results)
    print(f"stall / write: {statistics.median(stalls) / statistics.median(writes):.2f}")


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    workers.warm_up()
    stall()
    kill_at_random()


if __name__ == "__main__":
    main()
