"""Replaces files so that nobody ever sees half of one."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCK = ".saving-", ".lock"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write in place of `path`, and then renames what was written.

    So any number of workers may save to one path without waiting for each other, and one that is
    killed meanwhile leaves the previous file as it was. Links and modes stay.
    """
    beside = path.resolve().parent  # A rename cannot leave its file system.
    _remove_abandoned(beside)
    with _scratch_in(beside) as scratch:
        yield scratch / path.name
        for written in sorted(scratch.rglob("*")):  # Some formats have several files.
            target = (path.parent / written.relative_to(scratch)).resolve()
            if written.is_dir():
                target.mkdir(exist_ok=True)
            elif written != scratch / _LOCK:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(target, written)
                shutil.move(written, target)


def sync(path: Path) -> None:
    """Returns when the file, or the folder's list of files, is on the disk."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Against other processes, on a file system that can lock a folder."""
    with opened(folder) as descriptor:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def opened(path: Path | bytes) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Locked while it is in use. The system drops the lock of a process that dies."""
    while True:
        scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
        with _locked(scratch) as is_ours:
            if is_ours is False:  # Another worker took it for abandoned, in the instant before.
                continue
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            return


def _remove_abandoned(folder: Path) -> None:
    for scratch in folder.glob(f"{_PREFIX}*"):
        with _locked(scratch) as is_ours:
            if is_ours:
                shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked(scratch: Path) -> Iterator[bool | None]:
    """Whether this process has got the folder's lock; None on a file system that has no locks."""
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(open(scratch / _LOCK, "a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours: bool | None = os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:
            is_ours = None
        yield is_ours
