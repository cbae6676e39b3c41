"""Compares the files that the workers' pipelines name."""

import contextlib
import functools
import os
import socket
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import failures
from tf_crossdev.data.stages import Stage

_FILES_TO_IDENTIFY = 4096
_FILES_TO_SAMPLE, _BYTES_TO_SAMPLE = 64, 256
_FILES_A_ROUND = 64  # So that no worker gets far ahead, and then waits past its timeout.
_BYTES_AT_A_TIME = 1 << 20


class Files:
    """The strings in a pipeline's sources, which may be names of files. All methods are rounds."""

    def __init__(self, top: Stage, comm: Communicator) -> None:
        self._comm = comm
        self._tensors = [
            tf.reshape(x, [-1]) for stage in top.walk() for x in stage.source_strings()
        ]
        names = sum(int(checksums.of_rows(x).sum()) for x in self._tensors)
        own = _view(), names, sum(map(len, self._tensors))
        everyones = zip(*any_tensor.share(comm, own, "the names of files"), strict=True)
        self._is_one_view, self._has_same_names, self._has_as_many = (
            len(set(values)) == 1 for values in everyones
        )

    def require_same_sample(self) -> None:
        """Compares the sizes and a few bytes of some files. Raises `MismatchError`."""
        if self._may_be_copies:
            self._compare(_some(self._names, _FILES_TO_SAMPLE), sample_of)

    def require_same(self, warn: Callable[[str], None]) -> None:
        """Reads files whole that are not the very same on all workers."""
        if not self._may_be_copies:
            return
        if len(self._names) > _FILES_TO_IDENTIFY or sum(map(_size, self._names)) > 1 << 30:
            warn(
                "the workers have their own copies of the files, and read them once to compare "
                "them. If you know that they are equal, divide_input=True saves that."
            )
        for start in range(0, len(self._names), _FILES_A_ROUND):
            self._compare(self._names[start : start + _FILES_A_ROUND], _checksum)

    def can_be_compared(self) -> bool:
        """False if the workers may see other files, and the sources name none."""
        if self._is_one_view:
            return True
        some = _some(self._names, _FILES_TO_SAMPLE)
        has_files = any(b"://" in name or _size(name) >= 0 for name in some)
        return self._comm.count([has_files], "whether there are files")[0] > 0

    @functools.cached_property
    def _names(self) -> list[bytes]:
        """In an order that pairs the workers' files, also if their folders differ."""
        names = sorted(name for x in self._tensors for name in x.numpy())
        return names if self._has_same_names else sorted(names, key=os.path.basename)

    @functools.cached_property
    def _may_be_copies(self) -> bool:
        if (self._is_one_view and self._has_same_names) or not self._has_as_many:
            return False
        found = [identity(name) for name in _some(self._names, _FILES_TO_IDENTIFY)]
        if any(found) and len(self._names) > _FILES_TO_IDENTIFY:
            # The same folder holds the same files, and a file server is slow to answer for each.
            folders = dict.fromkeys(os.path.dirname(name) or b"." for name in self._names)
            found += [(_status(x) or os.stat("/")).st_ino for x in folders]
        own = checksums.of_bytes(repr(found).encode())
        return len(set(any_tensor.share(self._comm, own, "which files these are"))) > 1

    def _compare(self, names: list[bytes], digest: Callable[[bytes], int]) -> None:
        own = tf.constant([[digest(name) for name in names]], tf.int64)
        (table,) = any_tensor.gather(self._comm, [own], "the contents of files")
        for place in np.flatnonzero(np.any(table.numpy() != table.numpy()[0], axis=0)):
            raise failures.different_data(
                [], f": {os.fsdecode(names[place])!r} is not the same on all"
            )


def identity(name: Any) -> Any:
    """Returns what is equal on two hosts only for one file that they share; None for no file."""
    if (status := _status(name)) is None or not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sample_of(name: bytes) -> int:
    """Digests a file's size and a few of its bytes. It is 0 for what is no readable file."""
    if (size := _size(name)) >= 0:
        with contextlib.suppress(OSError), open(name, "rb", buffering=0) as file:
            file.seek(size // 2)
            return checksums.of_bytes(b"%d " % size + file.read(_BYTES_TO_SAMPLE))
    return 0


def _checksum(name: bytes) -> int:
    return _checksum_of_version(name, version) if (version := identity(name)) else -1


@functools.cache
def _checksum_of_version(name: bytes, _: Any) -> int:
    crc = 0
    with contextlib.suppress(OSError), open(name, "rb", buffering=0) as file:
        while data := file.read(_BYTES_AT_A_TIME):
            crc = google_crc32c.extend(crc, data)
    return crc


def _view() -> str:
    """Returns what is equal for workers to which a name means one file."""
    parts = [socket.gethostname(), os.getcwd()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/mnt"))
    return " ".join(parts)


def _some(names: list[bytes], most: int) -> list[bytes]:
    return names[:: -(-len(names) // most) or 1]


def _size(name: bytes) -> int:
    return int(found[1]) if (found := identity(name)) else -1


def _status(name: Any) -> os.stat_result | None:
    try:
        return os.stat(name)
    except (OSError, ValueError):  # The latter is for a string with a null byte.
        return None
