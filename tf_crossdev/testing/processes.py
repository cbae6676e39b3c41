"""Runs a function in real worker processes."""

import multiprocessing.spawn
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from tf_crossdev.launcher import local_launch
from tf_crossdev.launcher.function_calls import FunctionCall


def run_workers(
    fn: Callable[..., Any], num_workers: int, *, args: Sequence[Any] = (), timeout: float = 120.0
) -> list[Any]:
    """Calls `fn(*args)` in each of `num_workers` new processes, and returns the results by rank.

    Each process has its TF_CONFIG, and `fn` makes its own strategy. As with `multiprocessing`, `fn`
    must be defined at the top level of a module, and a script needs an
    `if __name__ == "__main__":` guard.

    Raises:
      Exception: The error of the worker at fault, with that worker's traceback as its cause.
      WorkerLostError: A worker has died.
      WorkerTimeoutError: Some have not finished in `timeout` seconds. No process is left running.
    """
    try:
        call = pickle.dumps((fn, tuple(args)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"fn and args must be picklable, so define fn at the top level of a module: {error}"
        ) from None
    preparation = multiprocessing.spawn.get_preparation_data("worker")
    del preparation["authkey"]
    spawned = FunctionCall(_call_as_spawned, (preparation, call), is_plain=True)
    return local_launch.run(spawned, num_workers, timeout=timeout, prefix_stdout=False)


def _call_as_spawned(preparation: dict[str, Any], call: bytes) -> Any:
    # Makes a script without a main guard fail, rather than start workers without end.
    vars(multiprocessing.current_process())["_inheriting"] = True
    multiprocessing.spawn.prepare(preparation)
    del vars(multiprocessing.current_process())["_inheriting"]
    fn, args = pickle.loads(call)
    return fn(*args)
