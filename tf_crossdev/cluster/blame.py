"""Tells the launcher which workers this one blames for its failure.

When a worker fails, the others fail too, and they may exit first. Their failures are secondary,
and the launcher reports one only if it sees no other.
"""

import atexit
import contextlib
import json
import os
import sys
from pathlib import Path

from tf_crossdev.errors import CrossDevError, WorkerLostError, WorkerTimeoutError

FILE_VARIABLE = "TF_CROSSDEV_BLAME_FILE"

ranks: list[int] | None = None  # Empty if the network is to blame.


def record(error: BaseException | None) -> None:
    """Remembers whom the error blames, if it is about the job's workers."""
    global ranks
    is_a_failed_wait = isinstance(error, WorkerLostError | WorkerTimeoutError)
    if isinstance(error, CrossDevError) and (error.ranks or is_a_failed_wait):
        ranks = list(error.ranks)


def is_secondary(rank: int | None, blamed: list[int] | None) -> bool:
    return blamed is not None and rank not in blamed


@atexit.register  # On import, so that it runs after the process groups have closed.
def _write() -> None:
    record(getattr(sys, "last_value", None))  # The exception that ends the program.
    if ranks is not None and FILE_VARIABLE in os.environ:
        with contextlib.suppress(OSError):  # The launcher then goes by the order of the exits.
            Path(os.environ[FILE_VARIABLE]).write_text(json.dumps(ranks))
