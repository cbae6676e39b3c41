"""Runs a function in real worker processes."""

import multiprocessing.spawn
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import Popen
from typing import Any

from tf_crossdev.cluster.model import MAX_WORKERS_A_HOST
from tf_crossdev.errors import CrossDevError, WorkerLostError, WorkerTimeoutError
from tf_crossdev.launching.workers import local_workers

_WORKER = "import sys; from tf_crossdev.testing.processes import _work; _work(*sys.argv[1:])"
_GRACE_SECONDS = 2.0  # For the worker at fault to report, if one of its victims was quicker.


def run_workers(
    fn: Callable[..., Any], num_workers: int, *, args: Sequence[Any] = (), timeout: float = 120.0
) -> list[Any]:
    """Calls `fn(*args)` in each of `num_workers` new processes, and returns the results by rank.

    Each process has its TF_CONFIG. As with `multiprocessing`, `fn` must be defined at the top
    level of a module, and a script needs an `if __name__ == "__main__":` guard.

    Raises:
      The exception of the worker that failed first, with that worker's traceback as its cause;
      `WorkerLostError` if one died; `WorkerTimeoutError` if some have not finished in `timeout`
      seconds. No process is left running.
    """
    if not isinstance(num_workers, int) or not 1 <= num_workers <= MAX_WORKERS_A_HOST:
        raise ValueError(
            f"num_workers must be from 1 to {MAX_WORKERS_A_HOST}, not {num_workers!r}."
        )
    try:
        call = pickle.dumps((fn, tuple(args)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"fn and args must be picklable, so define fn at the top level of a module: {error}"
        ) from None
    preparation = multiprocessing.spawn.get_preparation_data("worker")
    del preparation["authkey"]
    processes: list[Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((preparation, call)))
        try:
            for worker in local_workers(num_workers):
                command = [sys.executable, "-c", _WORKER, folder, str(worker.rank)]
                processes.append(worker.start(command))
            return _collect(processes, Path(folder), timeout)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _collect(processes: Sequence["Popen[bytes]"], folder: Path, timeout: float) -> list[Any]:
    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    pending, deadline = dict(enumerate(processes)), time.monotonic() + timeout
    while pending and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank, process in list(pending.items()):
            if process.poll() is not None:
                del pending[rank]
                try:
                    results[rank] = _result_of(rank, process.returncode, folder / str(rank))
                except Exception as error:
                    errors.append(error)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, WorkerLostError))
    if pending:
        late = ", ".join(f"worker {rank}" for rank in pending)
        raise WorkerTimeoutError(f"{late} did not finish within {timeout} s.")
    return [results[rank] for rank in range(len(processes))]


def _result_of(rank: int, status: int, path: Path) -> Any:
    if not path.exists():
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise WorkerLostError(f"worker {rank} ended without a result ({how}).")
    payload, trace = pickle.loads(path.read_bytes())
    if trace is None:
        return pickle.loads(payload)
    remote = CrossDevError(f"worker {rank} failed:\n{trace}")
    try:
        error = pickle.loads(payload)
    except Exception:  # Not every exception survives pickling.
        raise remote from None
    raise error from remote


def _work(folder: str, rank: str) -> None:
    preparation, call = pickle.loads(Path(folder, "call").read_bytes())
    try:
        # Makes a script without a main guard fail, rather than start workers without end.
        vars(multiprocessing.current_process())["_inheriting"] = True
        multiprocessing.spawn.prepare(preparation)
        del vars(multiprocessing.current_process())["_inheriting"]
        fn, args = pickle.loads(call)
        payload, trace = pickle.dumps(fn(*args)), None
    except Exception as error:
        trace = traceback.format_exc()
        try:
            payload = pickle.dumps(error)
        except Exception:
            payload = b""
    scratch = Path(folder, f"{rank}.part")
    scratch.write_bytes(pickle.dumps((payload, trace)))
    scratch.replace(Path(folder, rank))
