"""Calls a function in new processes of this host. The parcels are files in a private folder."""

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
from tf_crossdev.cluster.spec import MAX_WORKERS_A_HOST
from tf_crossdev.errors import WorkerLostError, WorkerTimeoutError
from tf_crossdev.launcher import function_calls
from tf_crossdev.launcher.function_calls import Call, Failed, Reply
from tf_crossdev.launcher.job import Job
from tf_crossdev.launcher.output import Output
from tf_crossdev.launcher.serialization import Parcel
from tf_crossdev.launcher.workers import local_workers

# The caller's path comes first, since this very package may be found only through it.
_WORKER = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _work; _work()"


def launch(
    fn: Callable[..., Any],
    num_workers: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    max_restarts: int = 0,
) -> list[Any]:
    """Calls `fn(*args, **kwargs)` on new workers of this host, and returns the results by rank.

    It works from a notebook. `fn` makes its own `MultiWorkerStrategy`. It takes along the
    functions, classes and data that it names, and the workers share one copy of a large array. A
    Keras model that it returns arrives as a plain one. However the call ends, no worker is left.

    Args:
      fn: Any function, a closure or a lambda too.
      num_workers: How many processes to start. Each gets its share of the cores.
      args: For `fn`.
      kwargs: For `fn`.
      max_restarts: How often to start all workers again after one has failed.

    Raises:
      Exception: That of the worker at fault, with that worker's traceback as its cause.
      WorkerLostError: A worker has died.
    """
    count = checked_count(num_workers)
    max_restarts = function_calls.whole_number("max_restarts", max_restarts, 0, 1_000_000)
    return run(Call(fn, args, kwargs), count, max_restarts=max_restarts)


def checked_count(num_workers: Any) -> int:
    return function_calls.whole_number("num_workers", num_workers, 1, MAX_WORKERS_A_HOST)


def run(
    call: Call,
    count: int,
    *,
    max_restarts: int = 0,
    timeout: float = math.inf,
    label_stdout: bool = True,
) -> list[Any]:
    def attempt() -> list[Reply]:
        with tempfile.TemporaryDirectory(dir=folder) as replies:
            job = Job(output := Output.to_python(label_stdout=label_stdout))
            command = [sys.executable, "-c", _WORKER, folder, replies, *map(str, sys.path)]
            workers = local_workers(count)
            for worker in workers:
                worker.environment.update(PYTHONIOENCODING="utf-8")
            late = job.run(command, workers, timeout)
            if output.is_broken:
                raise BrokenPipeError("Nobody reads the workers' output any more.")
            if late and not job.failures:
                names = ", ".join(f"worker {rank}" for rank in late)
                raise WorkerTimeoutError(f"{names} did not finish within {timeout} s.")
            return _collect(call, Path(replies), count, dict(job.failures))

    with tempfile.TemporaryDirectory(prefix="tf-crossdev-") as folder:
        _write(Path(folder, "call"), Reply(call.parcel))
        return call.results(attempt, max_restarts)


def _collect(call: Call, folder: Path, count: int, failed: dict[Any, int]) -> list[Reply]:
    """`failed` has exit statuses by rank, in the order seen. Then the others have been stopped."""
    replies, errors = [], []
    for rank in dict.fromkeys([*failed, *range(count)]):
        path, status = folder / str(rank), failed.get(rank, 0)
        reply = _read(path, _copied) if path.exists() else None
        if reply is not None and reply.trace is not None:
            errors.append(call.error_in(rank, reply))
        elif status or (reply is None and not failed):
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            errors.append(WorkerLostError(f"worker {rank} ended without a result ({how})."))
        elif reply is not None:
            replies.append(reply)
    if errors:
        raise Failed(errors)
    return replies


def _write(path: Path, reply: Reply) -> None:
    data, buffers = reply.parcel or (None, ())
    for i, buffer in enumerate(buffers):
        path.with_suffix(f".{i}").write_bytes(buffer)
    path.with_suffix(".part").write_bytes(pickle.dumps((data, len(buffers), reply.trace)))
    path.with_suffix(".part").replace(path)


def _read(path: Path, memory_of: Callable[[Path], Any]) -> Reply:
    data, count, trace = pickle.loads(path.read_bytes())
    buffers = [memory_of(path.with_suffix(f".{i}")) for i in range(count)]
    return Reply(data and Parcel(data, buffers), trace)


def _copied(path: Path) -> bytearray:
    return bytearray(_mapped(path))


def _mapped(path: Path) -> mmap.mmap:
    """Workers share its pages until one writes to them."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _work() -> None:
    (folder, replies), rank = sys.argv[1:3], find_cluster().rank
    del sys.argv[1:]
    call = _read(Path(folder, "call"), _mapped).parcel
    assert call is not None
    reply = function_calls.answer(call)
    _write(Path(replies, str(rank)), reply)
    sys.exit(0 if reply.trace is None else 1)
