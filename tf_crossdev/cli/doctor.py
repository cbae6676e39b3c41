"""`tf-crossdev doctor`: checks an installation and its cluster."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import Any

from tf_crossdev.cli.arguments import seconds
from tf_crossdev.cluster import Cluster, find_cluster, job_keys, mpi_world
from tf_crossdev.cluster.spec import ENGINES, JOB_VARIABLE
from tf_crossdev.errors import CrossDevError

_MOST_WORKERS_SHOWN = 16


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the installation and the cluster",
        description="Shows versions, engines and the cluster, and tries an all-reduce. In a "
        "cluster, run it on every worker in place of your script.",
    )
    parser.add_argument("--engine", choices=ENGINES, default="auto")
    parser.add_argument(
        "--timeout", type=seconds, default=30.0, help="seconds to wait for the others (default: 30)"
    )
    parser.set_defaults(main=_main)


class _DoctorReport:
    problems = 0

    def line(self, topic: str, text: str) -> None:
        print(f"{topic:<12}" + text.replace("\n", "\n" + " " * 12), flush=True)

    @contextlib.contextmanager
    def checking(self, topic: str) -> Iterator[None]:
        try:
            yield
        except CrossDevError as error:
            self.problems += 1
            self.line(topic, f"PROBLEM: {error}")


def _main(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    report = _DoctorReport()
    report.line("python", f"{platform.python_version()} on {platform.platform()}")
    report.line("tf_crossdev", importlib.metadata.version("tf_crossdev"))
    _check_libraries(report)
    with report.checking("cluster"):
        cluster = find_cluster()
        _show_cluster(report, cluster)
        with report.checking("peers"):
            _try_all_reduce(report, arguments)
    print(f"{report.problems} problem(s) found." if report.problems else "No problems found.")
    return int(report.problems > 0)


def _check_libraries(report: _DoctorReport) -> None:
    import keras
    import tensorflow as tf

    from tf_crossdev import _native
    from tf_crossdev.keras import install

    report.line("tensorflow", f"{tf.__version__}, {len(tf.config.get_visible_devices('GPU'))} GPUs")
    with report.checking("keras"):
        if why := install.why_unsupported():
            raise CrossDevError(why)
        report.line("keras", f"{keras.__version__} on {keras.backend.backend()}")
    with report.checking("shm"):
        instructions = _native.load("shm").functions.crossdev_vector_instructions()
        report.line("shm", f"built; sums with {instructions.decode()}")
    # These two are needed only between hosts.
    report.line("gloo", _native.why_unavailable("gloo") or "built")
    why = mpi_world.why_unavailable()
    report.line("mpi", f"not in use. {why}" if why else "available")


def _show_cluster(report: _DoctorReport, cluster: Cluster) -> None:
    if cluster.size == 1:
        report.line("cluster", "none is described, so this process is a lone worker")
        return
    names = [cluster.name(rank) for rank in range(min(cluster.size, _MOST_WORKERS_SHOWN))]
    summary = f"{cluster.size} workers; this is worker {cluster.rank}"
    report.line("cluster", "\n".join([summary, *names]))
    with contextlib.suppress(
        CrossDevError
    ):  # If the job needs the key, the trial all-reduce says so.
        source = f"the launcher or {JOB_VARIABLE}" if cluster.secret else job_keys.key_file()
        report.line("key", f"from {source}")


def _try_all_reduce(report: _DoctorReport, arguments: argparse.Namespace) -> None:
    import numpy as np

    from tf_crossdev.multi_worker_strategy import MultiWorkerStrategy

    strategy = MultiWorkerStrategy(engine=arguments.engine, timeout=arguments.timeout)
    with contextlib.closing(strategy):
        count, values = strategy.num_workers, np.arange(1 << 20, dtype="float64")
        report.line("peers", f"{count} of {count} workers answer, over {strategy.engine}")
        with report.checking("all-reduce"):
            mean = strategy.reduce("MEAN", values + strategy.rank, None).numpy()
            if not np.array_equal(mean, values + (count - 1) / 2):
                raise CrossDevError("Wrong result. Try another --engine, and report this.")
            report.line("all-reduce", f"{values.nbytes >> 20} MiB gave the right result")
