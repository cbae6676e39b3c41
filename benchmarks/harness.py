"""Starts every peer's workers alike, takes turns among the peers, and prints the results."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tf_crossdev.cluster import free_ports
from tf_crossdev.cluster.launching import local_workers, share_of

PASSES = int(os.environ.get("PASSES", 3))
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
_MARK = "result "
_SECONDS_A_JOB = 900

Figures = dict[str, float]  # By case.
Results = dict[str, dict[str, list[float]]]  # By peer and case, a figure for each pass.


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def worker_command(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """The command of a process that calls `function(*arguments)`."""
    module = sys.modules[function.__module__].__spec__
    assert module is not None
    script = f"import {module.name}, {__name__} as h; h._serve({module.name}.{function.__name__})"
    return [sys.executable, "-c", script, json.dumps(arguments)]


def _serve(function: Callable[..., Any]) -> None:
    if "PMI_RANK" in os.environ:  # The same share of the cores as our launcher gives.
        rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
        os.sched_setaffinity(0, share_of(sorted(os.sched_getaffinity(0)), rank, size))
    print(f"\n{_MARK}{json.dumps(function(*json.loads(sys.argv[1])))}", flush=True)


def collect(processes: Sequence["subprocess.Popen[bytes]"]) -> Any:
    """The first worker's result."""
    try:
        outputs = [process.communicate(timeout=_SECONDS_A_JOB)[0].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()
    if not all(_MARK in output for output in outputs):  # The stock strategy may crash at exit.
        raise RuntimeError(f"A worker failed: {processes[0].args!r}")
    return json.loads(next(x for x in outputs[0].splitlines() if x.startswith(_MARK))[len(_MARK) :])


def run(
    count: int, function: Callable[..., Any], *arguments: Any, mpi: bool = False, of: int = 0
) -> Any:
    """On `count` workers. With `of`, each gets the cores of one in that many, and no cluster."""
    command, workers = worker_command(function, *arguments), local_workers(of or count)[:count]
    port = str(free_ports(1)[0])
    for worker in workers:
        worker.environment.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        if of or mpi:
            del worker.environment["TF_CONFIG"]
        else:  # For PyTorch.
            worker.environment.update(
                RANK=str(worker.rank), WORLD_SIZE=str(count), MASTER_PORT=port
            )
            worker.environment.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    if mpi:
        command = [MPIEXEC, "-n", str(count), *command]
        return collect(
            [subprocess.Popen(command, env=workers[0].environment, stdout=subprocess.PIPE)]
        )
    return collect([worker.start(command, stdout=subprocess.PIPE) for worker in workers])


def interleaved(peers: Mapping[str, Callable[[], Figures]]) -> Results:
    results: Results = {name: {} for name in peers}
    for _ in range(PASSES):
        for name, measure in peers.items():
            for case, figure in measure().items():
                results[name].setdefault(case, []).append(figure)
    return results


def show(title: str, results: Results, scale: float = 1.0) -> None:
    """A Markdown table of medians over the passes, each with half its range."""

    def cell(figures: list[float] | None) -> str:
        if not figures:
            return ""
        median = statistics.median(figures)
        text = f"{median * scale:,.0f}" if median * scale >= 100 else f"{median * scale:.3g}"
        spread = (max(figures) - min(figures)) / 2 / median if median else 0
        return f"{text} ±{spread:.0%}" if len(figures) > 1 else text

    cases = list(dict.fromkeys(case for figures in results.values() for case in figures))
    rows = [["", *cases], ["---"] * (len(cases) + 1)]
    rows += [
        [name, *(cell(figures.get(case)) for case in cases)] for name, figures in results.items()
    ]
    print(f"\n{title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)
