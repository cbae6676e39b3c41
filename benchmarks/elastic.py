"""Kills the workers of elastic jobs at random, and times a loss, a join and balancing.

python -m benchmarks.elastic [soak | costs]
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks import harness, tables, training
from benchmarks.harness import Prepare
from tests import workers
from tests.hosts import Hosts
from tests.keras.elastic import jobs
from tests.keras.elastic.test_joining import newcomer, waiting_for
from tests.keras.parity import assert_close, assert_identical
from tf_crossdev.cluster.elastic import tickets

KILLS, EPOCHS = int(os.environ.get("KILLS", 200)), 8
_PLACEMENT = [0, 0, 1, 1]


def _die_in_an_update(comm: Any) -> None:
    deadline = time.monotonic() + 10
    while (
        not ((now := comm.progress()).busy and "update" in now.place)
        and time.monotonic() < deadline
    ):
        time.sleep(1e-4)
    time.sleep(random.SystemRandom().uniform(0, 1e-3))
    jobs.die()


def _script(folder: Path, strategy: Any) -> Any:
    """Its update and its saves take much of its time, so that kills fall into them."""
    callbacks, own = keras.callbacks, folder / str(bool(strategy))
    own.mkdir(exist_ok=True)
    model = jobs.model_under(jobs.scope_of(strategy), 512)

    def note(*_: Any, **__: Any) -> None:
        (own / "steps").mkdir(exist_ok=True)
        (own / "steps" / str(int(model.optimizer.iterations))).touch()

    if strategy:
        order = own / f"worker {strategy.rank} dies in an update"
        workers.when(order.exists, _die_in_an_update, strategy.extended.comm)
    more = [
        callbacks.LambdaCallback(on_train_batch_end=note),
        callbacks.CSVLogger(own / "log.csv"),
        callbacks.ModelCheckpoint(str(own / "last.weights.h5"), save_weights_only=True),
        callbacks.BackupAndRestore(str(own / "backup"), 3),
    ]
    state, history = jobs.fitted(model, more, "a pipeline", EPOCHS)
    model.load_weights(own / "last.weights.h5")
    assert not (own / "backup").exists()
    return state, history, model.get_weights(), jobs.csv_rows(own / "log.csv")


def _job_with_kills(seed: int, hosts: Hosts | None, expected: Any, seen: Any) -> None:
    """Kills three of four workers. A third of the kills come within 0.4 s of the one before."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        work = jobs.work_for(functools.partial(_script, Path(name)))
        folder, alive = Path(name, "True"), [0, 1, 2, 3]
        with hosts.started(work, _PLACEMENT) if hosts else workers.started(work, 4) as processes:
            for step in sorted(rng.sample(range(1, 4 * EPOCHS - 3), 3)):
                if len(alive) < 4 and rng.random() < 1 / 3:
                    time.sleep(rng.uniform(0, 0.4))
                    seen["within 0.4 s of another"] += 1
                else:
                    workers.wait_for((folder / "steps" / str(step)).exists)
                    time.sleep(rng.uniform(0, 0.06))
                victims = [rng.choice(alive)]
                if hosts and len(alive) == 4 and rng.random() < 0.3:
                    victims = [x for x in alive if _PLACEMENT[x] == _PLACEMENT[victims[0]]]
                    seen["of a whole host"] += 1
                seen["within a save"] += any(folder.glob(".saving-*")) or any(
                    folder.glob("*/.saving-*")
                )
                seen["of the chief"] += alive[0] in victims
                seen["kills"] += 1
                # Between hosts, a worker that is alone on its host has no such collective.
                if (
                    len(alive) == 4
                    and len(victims) == 1
                    and step < 3 * EPOCHS
                    and rng.random() < 0.5
                ):
                    (folder / f"worker {victims[0]} dies in an update").touch()
                    processes[victims[0]].outcome(30)
                    seen["aimed at an update"] += 1
                    alive.remove(victims.pop())
                for victim in victims:
                    os.kill(processes[victim].pid, signal.SIGKILL)
                    alive.remove(victim)
                if len(alive) == 1:
                    break
            results = workers.results([processes[x] for x in alive])
        assert_identical(results)
        assert_close(results[0], expected, 1e-3, 1e-4)


def soak() -> None:
    with tempfile.TemporaryDirectory() as name:
        expected = jobs.in_one_process(functools.partial(_script, Path(name)))
    seen, seeds = collections.Counter[str](), itertools.count(int(os.environ.get("SEED", 0)))
    with Hosts(2).made() as hosts:
        while seen["kills"] < KILLS:
            seed = next(seeds)
            print(f"job {seed}, after {dict(seen)}", file=sys.stderr)
            with contextlib.redirect_stdout(sys.stderr):
                _job_with_kills(seed, hosts if seed % 2 else None, expected, seen)
    print(f"Every job has ended as one undisturbed process: {dict(seen)}")


def _gaps(case: str, more: Any, strategy: Any) -> Any:
    """Returns the seconds between the ends of a fit's steps, and the workers in each."""
    from benchmarks.tasks import TASKS

    keras.utils.set_random_seed(0)
    task, rng, ends = TASKS[case], np.random.default_rng(0), []
    with strategy.scope():
        model = task.model()
        model.compile(task.optimizer(), keras.losses.SparseCategoricalCrossentropy(True))
    x, y = task.examples(rng, 24 * task.batch), rng.integers(10, size=24 * task.batch)

    def note(*_: Any, **__: Any) -> None:
        ends.append((time.perf_counter(), strategy.num_workers))

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    model.fit(x, y, 2 * task.batch, verbose=0, callbacks=[*more(strategy), clock])
    return [(b - a, count) for (a, _), (b, count) in itertools.pairwise(ends)]


def _loss(case: str, hosts: Hosts | None) -> float:
    work = jobs.work_for(
        functools.partial(_gaps, case, lambda s: jobs.dying({0: ("on_train_batch_begin", 5)}, s))
    )
    with hosts.started(work, [0, 1, 2]) if hosts else workers.started(work, 3) as processes:
        first, *rest = (gap for gap, count in processes[1].result() if count == 2)
    return float(first - statistics.median(rest))


def _join(case: str) -> float:
    """The steps from the one that admits the newcomer on, beyond those of a group that is warm."""
    with tempfile.TemporaryDirectory() as name:

        def more(strategy: Any) -> list[Any]:
            waiting = waiting_for(1, strategy, Path(name))
            return [] if tickets.ticket() else [jobs.at("on_train_batch_begin", 3, waiting)]

        work, cluster = jobs.work_for(functools.partial(_gaps, case, more)), workers.environments(2)
        with workers.ended(
            [workers.Process(work, x, environment=cluster[x]) for x in (0, 1)]
        ) as job:
            job.append(newcomer(work, Path(name), cluster[1]))
            first, *rest = (gap for gap, count in job[0].result() if count == 3)
    return float(first - statistics.median(rest))


def train(options: dict[str, str], hogs: int, shares: int = 2) -> Prepare:
    """During its turns, `hogs` busy processes share the last core with whoever runs there."""
    os.environ.update(options)
    prepare = training.train("ours", shares)
    spin = [sys.executable, "-c", "while True: pass"]
    is_slow = len(os.sched_getaffinity(0)) == 1 and '"index": 0' not in os.environ.get(
        "TF_CONFIG", ""
    )

    def slowed(case: str) -> harness.Measure:
        measure = prepare(case)

        def with_hogs() -> float:
            with contextlib.ExitStack() as stack:
                for _ in range(hogs * is_slow):
                    stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
                return measure()

        return with_hogs

    return slowed


def costs() -> None:
    cases, passes = ["tiny", "dense"], range(min(harness.PASSES, 3))
    with Hosts(3).made() as hosts, contextlib.redirect_stdout(sys.stderr):
        seconds = {
            "a loss, on one host": {x: [_loss(x, None) for _ in passes] for x in cases},
            "a loss, between hosts": {x: [_loss(x, hosts) for _ in passes] for x in cases},
            "a join, on one host": {x: [_join(x) for _ in passes] for x in cases},
        }
    tables.show("seconds beyond a step", seconds)

    fixed, elastic = "without min_workers", "with min_workers"
    peers = {
        fixed: harness.cluster(2, train, {}, 0),
        elastic: harness.cluster(2, train, {"TF_CROSSDEV_MIN_WORKERS": "1"}, 0),
    }
    results = harness.compare(peers, cases, 2 * harness.PASSES + 1)
    tables.show(
        "examples a second",
        results,
        derived={"**with / without**": tables.ratios(results, [elastic], fixed)},
    )

    peers = {
        "both fast": harness.cluster(2, train, {}, 0),
        "one slow": harness.cluster(2, train, {}, 2),
        "one slow, balanced": harness.cluster(2, train, {"TF_CROSSDEV_BALANCE": "1"}, 2),
    }
    results = harness.compare(peers, ["towers"])
    # Two hogs leave the slow worker a third of its core.
    results["their combined speed"] = {
        "towers": [x * 2 / 3 for x in results["both fast"]["towers"]]
    }
    ratios = {
        f"**{x} / combined**": tables.ratios(results, [x], "their combined speed")
        for x in list(peers)[1:]
    }
    tables.show("examples a second", results, derived=ratios)


def main(parts: list[str]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    workers.warm_up()
    for part in parts:
        {"soak": soak, "costs": costs}[part]()


if __name__ == "__main__":
    main(sys.argv[1:] or ["costs", "soak"])
