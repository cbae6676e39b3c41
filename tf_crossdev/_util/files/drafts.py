"""Scratch folders beside a target, in which a save is written before it is committed.

No lock guards them, since locks may not span hosts. A scratch folder's name tells which process
of which machine owns it, and that process rewrites a file in it every second.
"""

import contextlib
import errno
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from tf_crossdev._util.files import commits, filesystem

PREFIX, _HEARTBEAT = ".saving-", "heartbeat"
HEARTBEAT_SECONDS = 1.0
_ABANDONED_SECONDS = 3600.0  # Far more than the clocks of two hosts differ.
_NAME = re.compile(rf"{re.escape(PREFIX)}([0-9a-f]{{8}})-([0-9]{{1,9}})-([^-]*)-[0-9a-f]+")


class Target(NamedTuple):
    """Where a save goes: files in `folder` that are named after `name`, or all of `folder`."""

    folder: str
    name: str | None

    @classmethod
    def of(cls, path: filesystem.AnyPath, *, is_folder: bool = False) -> "Target":
        path = filesystem.plain(path)
        folder, name = (path, None) if is_folder else os.path.split(path)
        if filesystem.is_remote(path):
            return cls(folder.rstrip("/") if "://" in folder else f"{folder}//", name)
        return cls(os.path.realpath(folder), name)

    def places(self) -> list[str]:
        """Returns the folders that can hold its drafts, of which the first that exists does."""
        if self.name is None and not filesystem.is_remote(self.folder):
            return [self.folder, os.path.dirname(self.folder)]
        return [self.folder]

    def tidy(self) -> None:
        """Removes what dead processes have left here."""
        for place in self.places():
            for name in filesystem.names_in(place):
                if name.startswith(PREFIX) and _is_abandoned(path := os.path.join(place, name)):
                    with contextlib.suppress(OSError):  # It may be another user's.
                        discard(path)

    def tagged(self, start: str) -> dict[str, str]:
        """Returns the tags that start so, by the paths of the drafts and notes that bear them."""
        return {
            os.path.join(place, name): match[3]
            for place in self.places()
            for name in filesystem.names_in(place)
            if (match := _NAME.fullmatch(name)) and match[3].startswith(start)
        }


def new_name(tag: str) -> str:
    return f"{PREFIX}{filesystem.machine_id('pid')}-{os.getpid()}-{tag}-{secrets.token_hex(4)}"


def has_dead_owner(scratch: str) -> bool:
    """Returns whether that is certain, which it can be only on the owner's machine."""
    match = _NAME.fullmatch(os.path.basename(scratch))
    if not match or match[1] != filesystem.machine_id("pid"):
        return False
    try:
        return bool(psutil.Process(int(match[2])).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def heartbeat(scratch: str) -> tuple[int, ...] | None:
    """Returns a value that keeps changing while the owner runs, led by the time of the change."""
    return filesystem.version(f"{scratch}/{_HEARTBEAT}") or filesystem.version(scratch)


def _is_abandoned(scratch: str) -> bool:
    if has_dead_owner(scratch):
        return True
    with contextlib.suppress(PermissionError):
        nanoseconds = (heartbeat(scratch) or (0,))[0]  # Object stores give folders no time.
        return 0 < nanoseconds / 1e9 < time.time() - _ABANDONED_SECONDS
    return False


def discard(scratch: str) -> None:
    """Removes a scratch folder, but never the only copy of a file that was committed."""
    if not filesystem.is_remote(scratch):
        commits.settle(Path(scratch))
    if not filesystem.holds_files(f"{scratch}/{commits.SET_ASIDE}"):
        filesystem.remove(scratch)


class Draft(contextlib.ExitStack):
    """A context in which `path` is a local path to write in place of the target's."""

    def __init__(self, target: Target, tag: str = "") -> None:
        """Others can find the draft by its `tag`. The folder of a target with a name must exist."""
        super().__init__()
        self._is_remote = filesystem.is_remote(target.folder)
        self._folder, name = target.folder, target.name
        place = target.folder
        if name is None and not self._is_remote and not os.path.lexists(place):
            os.makedirs(place := os.path.dirname(place), exist_ok=True)
        self.scratch = os.path.join(place, new_name(tag))
        with contextlib.ExitStack() as stack:
            if self._is_remote:
                filesystem.make_folders(self.scratch)
                self._written = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                self._written = Path(self.scratch, commits.NEW)
                try:
                    os.mkdir(self.scratch)
                except OSError as error:
                    shown = os.path.join(target.folder, name or "")
                    raise OSError(error.errno, error.strerror, shown) from None
            stack.callback(discard, self.scratch)
            self._written.mkdir(exist_ok=True)
            stack.enter_context(_beating(f"{self.scratch}/{_HEARTBEAT}"))
            self.push(stack.pop_all())
        self.path = str(self._written) if name is None else os.path.join(self._written, name)

    def is_empty(self) -> bool:
        return not any(self._written.glob("*"))

    def commit(self, when_ready: Callable[[], None] = lambda: None) -> None:
        """Moves all that was written into place, as one change that survives a power cut."""
        if not (filesystem.exists(f"{self.scratch}/{_HEARTBEAT}") and self._written.is_dir()):
            message = "Nothing was saved, since another process has removed the draft"
            raise FileNotFoundError(errno.ENOENT, message, self.scratch)
        if self._is_remote:
            commits.commit_remote(self._written, self.scratch, self._folder, when_ready)
        else:
            commits.commit(Path(self.scratch), Path(self._folder), when_ready)


@contextlib.contextmanager
def _beating(path: str) -> Iterator[None]:
    def beat() -> None:
        while not has_ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # The store's fault will fail the save itself.
                if filesystem.exists(path):
                    filesystem.write_text(path, ".")

    filesystem.write_text(path, ".")
    has_ended = threading.Event()
    thread = threading.Thread(target=beat, name="tf_crossdev draft", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


@contextlib.contextmanager
def replacing(
    path: filesystem.AnyPath, before_commit: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Gives a local path to write in place of a local or remote one, and commits it durably.

    Files that are written beside it are part of the same commit. A kill leaves the old files or the
    new ones. Links and modes stay. It needs no other worker, and any thread may use it.
    `before_commit` is called when the draft is on the disk, or uploaded.
    """
    target = Target.of(path)
    target.tidy()
    with Draft(target) as draft:
        yield Path(draft.path)
        draft.commit(before_commit)
