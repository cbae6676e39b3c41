"""Describes where a late worker's Python is, for the error of the workers that wait for it."""

import os
import sys
import threading
import traceback
from collections.abc import Callable

_MOST_CHARACTERS = 2000  # What the shm engine has room for.
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SECONDS_BETWEEN_LOOKS = 0.2


def of_thread(thread: int) -> str:
    """Returns the innermost frames that fit. Of libraries, only the last few are shown."""
    if (frame := sys._current_frames().get(thread)) is None:
        return ""
    frames = traceback.extract_stack(frame)
    kept = [x for x in frames[:-3] if not _is_of_a_library(x.filename)] + frames[-3:]
    lines = [x.rstrip().replace("\n", "\n    ") for x in traceback.format_list(kept)]
    while len(lines) > 1 and sum(len(x) + 5 for x in lines) > _MOST_CHARACTERS - 60:
        del lines[0]
    text = "\n    ".join(["", "Its Python stack (most recent call last):", *lines])
    return text[:_MOST_CHARACTERS]


def _is_of_a_library(path: str) -> bool:
    return "-packages" in path or path.startswith((_OWN, "<frozen"))


class StackReporter:
    """Reports the stack of the thread that has made it, while other workers wait for that."""

    def __init__(self, is_awaited: Callable[[], bool], report: Callable[[str], None]) -> None:
        self._stopping, watched = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
                if is_awaited() and not self._stopping.wait(0.05) and is_awaited():
                    report(of_thread(watched))

        threading.Thread(target=watch, name="tf_crossdev stacks", daemon=True).start()

    def close(self) -> None:
        self._stopping.set()
