"""Holds back what a worker other than the first prints, and shows it if that worker fails.

Native libraries' standard error passes, and so do our own warnings: they may name a late worker.
"""

import logging
import os
import sys
import tempfile
import threading
from typing import IO

from tf_crossdev._util import log

# A file that our launcher has opened. It shows what is left there by a worker that has died.
FILE_VARIABLE = "TF_CROSSDEV_OUTPUT_FD"

_KEPT_BYTES = 1 << 20
_SECONDS_BETWEEN_TRIMS = 10.0


def new_file() -> IO[bytes]:
    return tempfile.TemporaryFile("a+b", buffering=0)


def take_end(descriptor: int) -> bytes:
    """Empties the file, and returns the end of what it held."""
    size = os.fstat(descriptor).st_size
    end = os.pread(descriptor, _KEPT_BYTES, max(0, size - _KEPT_BYTES))
    os.ftruncate(descriptor, 0)
    return end


class HeldOutput:
    def __init__(self) -> None:
        given = os.environ.pop(FILE_VARIABLE, None)
        self._file = new_file() if given is None else os.fdopen(int(given), "a+b", buffering=0)
        self._is_released = threading.Event()
        self._handler = logging.StreamHandler(sys.stderr)
        self._handler.setLevel(logging.WARNING)
        log.logger.addHandler(self._handler)
        sys.stdout.flush()
        self._stdout, self._stderr = os.dup(1), os.dup(self._file.fileno())
        os.dup2(self._file.fileno(), 1)
        sys.stderr = os.fdopen(self._stderr, "w", 1, sys.stderr.encoding, "backslashreplace")
        threading.Thread(target=self._trim, name="tf_crossdev output", daemon=True).start()

    def _trim(self) -> None:
        while not self._is_released.wait(_SECONDS_BETWEEN_TRIMS):
            if os.fstat(self._file.fileno()).st_size > 8 * _KEPT_BYTES:
                self._file.write(take_end(self._file.fileno()))

    def release(self, to: int | None) -> None:
        """Lets the output pass again. What was held goes to the descriptor `to`, or is dropped."""
        if self._is_released.is_set():
            return
        self._is_released.set()
        log.logger.removeHandler(self._handler)
        for stream in (x for x in (sys.stdout, sys.stderr) if not x.closed):
            stream.flush()
        os.dup2(self._stdout, 1)
        os.dup2(2, self._stderr)
        held = take_end(self._file.fileno())
        if to is not None:
            with os.fdopen(to, "wb", closefd=False) as file:
                file.write(held)
