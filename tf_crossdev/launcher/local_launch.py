"""`tf_crossdev.launch`: calls a function in new processes of this host, through private files."""

import math
import mmap
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tf_crossdev.cluster import find_cluster
from tf_crossdev.cluster.spec import MAX_WORKERS_PER_HOST
from tf_crossdev.errors import WorkerTimeoutError
from tf_crossdev.launcher.function_calls import FunctionCall, Reply, checked_integer, execute
from tf_crossdev.launcher.output import JobOutput
from tf_crossdev.launcher.processes import WorkerProcesses
from tf_crossdev.launcher.serialization import Pickled
from tf_crossdev.launcher.workers import local_workers

# The caller's sys.path is set first, since this very package may be found only through it.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _main; _main()"


def launch(
    fn: Callable[..., Any],
    num_workers: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    max_restarts: int = 0,
    min_workers: int | None = None,
) -> list[Any]:
    """Calls `fn(*args, **kwargs)` on new workers of this host, and returns the results by rank.

    It works from a notebook. `fn` may be written for one process, as a script for `tf-crossdev run`
    may, or make its own `MultiWorkerStrategy`. The functions, classes and data that it uses are
    sent with it, and the workers share one copy of a large array. A Keras model that it returns
    arrives as a plain one. However the call ends, no worker is left.

    Args:
      fn: Any function, a closure or a lambda too.
      num_workers: How many processes to start. Each gets its share of the cores.
      args: The positional arguments of `fn`.
      kwargs: The keyword arguments of `fn`.
      max_restarts: How often to start all workers again after one has failed.
      min_workers: As for `MultiWorkerStrategy`. Only the workers that are left have results.

    Raises:
      Exception: The error of the worker at fault, with that worker's traceback as its cause.
      WorkerLostError: A worker has died.
    """
    return run(FunctionCall(fn, args, kwargs, max_restarts, min_workers), num_workers)


def run(
    call: FunctionCall, num_workers: int, *, timeout: float = math.inf, prefix_stdout: bool = True
) -> list[Any]:
    """Runs the call on new workers, and returns the results by rank."""
    count = checked_integer("num_workers", num_workers, 1, MAX_WORKERS_PER_HOST)
    environment = call.environment(count) | {"PYTHONIOENCODING": "utf-8"}

    def attempt() -> dict[int, Reply]:
        with tempfile.TemporaryDirectory(dir=folder) as replies:
            output = JobOutput(prefix_stdout=prefix_stdout, as_text=True)
            processes, workers = WorkerProcesses(output), local_workers(count)
            for worker in workers:
                worker.environment.update(environment)
            command = [sys.executable, "-c", _PROGRAM, folder, replies, *map(str, sys.path)]
            late: list[Any] = processes.run(command, workers, timeout)
            if output.is_broken:
                raise BrokenPipeError("Nobody reads the workers' output any more.")
            if late and not processes.failed:
                names = ", ".join(f"worker {rank}" for rank in late)
                raise WorkerTimeoutError(f"{names} did not finish within {timeout} s.", ranks=late)
            return _read_replies(Path(replies), count, processes)

    with tempfile.TemporaryDirectory(prefix="tf-crossdev-") as folder:
        _write(Path(folder, "call"), call.pickled)
        return call.run(attempt)


def _read_replies(folder: Path, count: int, processes: WorkerProcesses) -> dict[int, Reply]:
    """Returns the replies by rank. A worker that the launcher has stopped may have none."""
    replies: dict[Any, Reply] = {}
    for rank in dict.fromkeys(
        [*processes.failed, *(x for x in range(count) if x not in processes.lost)]
    ):
        path, status, reply = folder / str(rank), processes.failed.get(rank, 0), Reply()
        if path.exists():
            reply = Reply(*_read(path, lambda file: bytearray(_mapped(file))))
        if not reply.traceback and (status or not (path.exists() or processes.failed)):
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            reply = Reply(death=f"{how}.")
        replies[rank] = reply._replace(is_secondary=rank in processes.secondary)
    return replies


def _write(path: Path, pickled: Pickled | None, traceback: str = "") -> None:
    """Writes each large array to a file of its own. The file `path` appears last, and whole."""
    data, buffers = pickled or (None, ())
    for i, buffer in enumerate(buffers):
        path.with_suffix(f".{i}").write_bytes(buffer)
    path.with_suffix(".part").write_bytes(pickle.dumps((data, len(buffers), traceback)))
    path.with_suffix(".part").replace(path)


def _read(path: Path, load_buffer: Callable[[Path], Any]) -> tuple[Any, str]:
    data, count, traceback = pickle.loads(path.read_bytes())
    buffers = [load_buffer(path.with_suffix(f".{i}")) for i in range(count)]
    return data and Pickled(data, buffers), traceback


def _mapped(path: Path) -> mmap.mmap:
    """Maps a file copy-on-write, so that the workers share its pages."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _main() -> None:
    (folder, replies), rank = sys.argv[1:3], find_cluster().rank
    del sys.argv[1:]
    reply = execute(_read(Path(folder, "call"), _mapped)[0])
    _write(Path(replies, str(rank)), reply.pickled, reply.traceback)
    sys.exit(int(reply.has_failed))
