"""Staging folders, in which a save is written beside its target before it is committed.

No lock guards them, since locks may not span hosts. A staging folder's name tells which process
of which machine owns it, and that process rewrites a heartbeat file in it every second.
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
from tf_crossdev._util.files.commits import PREFIX

HEARTBEAT_SECONDS = 1.0
_HEARTBEAT = "heartbeat"
_ABANDONED_SECONDS = 3600.0  # Far more than the clocks of two hosts differ.
_NAME = re.compile(rf"{re.escape(PREFIX)}([0-9a-f]{{8}})-([0-9]{{1,9}})-([^-]*)-[0-9a-f]+")

# Each is called before a commit, and raises if this process must no longer write.
guards: list[Callable[[], None]] = []


def require_leave_to_write() -> None:
    for guard in list(guards):
        guard()


class Target(NamedTuple):
    """Where a save goes: files in `folder` that are named after `name`, or all of `folder`."""

    folder: str
    name: str | None

    @classmethod
    def of(cls, path: filesystem.AnyPath, *, is_folder: bool = False) -> "Target":
        path = filesystem.strip_file_scheme(path)
        folder, name = (path, None) if is_folder else os.path.split(path)
        if filesystem.is_remote(path):
            return cls(folder.rstrip("/") if "://" in folder else f"{folder}//", name)
        return cls(os.path.realpath(folder), name)

    def remove_abandoned(self) -> None:
        """Removes the staging folders and completion markers that dead processes have left."""
        for path in filter(_is_abandoned, self._temporary_paths()):
            with contextlib.suppress(OSError):  # It may be another user's.
                discard(path)

    def tags(self, prefix: str) -> dict[str, str]:
        """Maps staging folders and completion markers to their tags, if those have the prefix."""
        matches = {x: _NAME.fullmatch(os.path.basename(x)) for x in self._temporary_paths()}
        return {path: x[3] for path, x in matches.items() if x and x[3].startswith(prefix)}

    def _temporary_paths(self) -> Iterator[str]:
        folders = [self.folder]
        if self.name is None and not filesystem.is_remote(self.folder):
            folders.append(os.path.dirname(self.folder))  # A new folder is staged in its parent.
        for folder in folders:
            names = filesystem.names_in(folder)
            yield from (os.path.join(folder, x) for x in names if x.startswith(PREFIX))


def temporary_name(tag: str) -> str:
    return f"{PREFIX}{filesystem.machine_id('pid')}-{os.getpid()}-{tag}-{secrets.token_hex(4)}"


def has_dead_owner(staging: str) -> bool:
    """Returns whether the owner is certainly dead, which only its own machine can tell."""
    match = _NAME.fullmatch(os.path.basename(staging))
    if not match or match[1] != filesystem.machine_id("pid"):
        return False
    try:
        return bool(psutil.Process(int(match[2])).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def heartbeat(staging: str) -> tuple[int, ...] | None:
    """Returns a `filesystem.version` that keeps changing while the owner runs."""
    return filesystem.version(f"{staging}/{_HEARTBEAT}") or filesystem.version(staging)


def _is_abandoned(staging: str) -> bool:
    nanoseconds = (heartbeat(staging) or (0,))[0]  # Object stores give folders no time.
    return has_dead_owner(staging) or 0 < nanoseconds / 1e9 < time.time() - _ABANDONED_SECONDS


def discard(staging: str) -> None:
    """Removes a staging folder, but never the only copy of a file that was committed."""
    if not filesystem.is_remote(staging):
        commits.replace_links(Path(staging))
    if not filesystem.holds_files(f"{staging}/{commits.SET_ASIDE}"):
        filesystem.remove(staging)


class StagingFolder(contextlib.ExitStack):
    """A context in which a save writes to the local `path` in place of its target."""

    def __init__(self, target: Target, tag: str = "") -> None:
        """Other workers find it by its `tag`. The folder of a target with a name must exist."""
        super().__init__()
        self._destination, name = target
        parent, is_remote = target.folder, filesystem.is_remote(target.folder)
        if name is None and not is_remote and not os.path.lexists(parent):
            os.makedirs(parent := os.path.dirname(parent), exist_ok=True)
        self.root = os.path.join(parent, temporary_name(tag))
        with contextlib.ExitStack() as stack:
            if is_remote:
                filesystem.make_folders(self.root)
                self._written = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                self._written = Path(self.root, commits.NEW)
                try:
                    os.mkdir(self.root)
                except OSError as error:
                    users_path = os.path.join(target.folder, name or "")
                    raise OSError(error.errno, error.strerror, users_path) from None
            stack.callback(discard, self.root)
            self._written.mkdir(exist_ok=True)
            stack.enter_context(_writing_heartbeats(f"{self.root}/{_HEARTBEAT}"))
            self.push(stack.pop_all())
        self.path = str(self._written) if name is None else os.path.join(self._written, name)

    def commit(self, before_commit: Callable[[], None] = lambda: None) -> bool:
        """Moves the written files into place, atomically and durably. Returns if there were any."""
        if not (filesystem.exists(f"{self.root}/{_HEARTBEAT}") and self._written.is_dir()):
            message = "Nothing was saved, since another process has removed the staging folder"
            raise FileNotFoundError(errno.ENOENT, message, self.root)
        require_leave_to_write()
        has_files = any(self._written.iterdir())
        if filesystem.is_remote(self.root):
            commits.commit_remote(self._written, self.root, self._destination, before_commit)
        else:
            commits.commit(Path(self.root), Path(self._destination), before_commit)
        return has_files


@contextlib.contextmanager
def _writing_heartbeats(path: str) -> Iterator[None]:
    def beat() -> None:
        while not has_ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # The store's fault will fail the save itself.
                if filesystem.exists(path):
                    filesystem.write_text(path, ".")

    filesystem.write_text(path, ".")
    has_ended = threading.Event()
    thread = threading.Thread(target=beat, name="tf_crossdev save heartbeat", daemon=True)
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
    `before_commit` is called when the new files are on the disk, or uploaded.
    """
    target = Target.of(path)
    target.remove_abandoned()
    with StagingFolder(target) as staged:
        yield Path(staged.path)
        staged.commit(before_commit)
