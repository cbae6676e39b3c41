"""Lets a training loop finish its step when a scheduler sends SIGTERM."""

import signal
import threading
from typing import Any


class SigtermHandler:
    """A context in which SIGTERM sets `received` instead of ending the process."""

    received = False

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._is_installed = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._is_installed:
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, *_: Any) -> None:
        self.received = True

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._is_installed:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self.received and kind is None:  # It came after the last step.
                signal.raise_signal(signal.SIGTERM)
