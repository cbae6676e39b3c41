"""Compares the files that the workers' pipelines read, and finds those that they would write."""

import collections
import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import files
from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import errors
from tf_crossdev.data.tf_data.stages import Stage

_FILES_TO_IDENTIFY = 4096
_FILES_TO_SAMPLE, _BYTES_TO_SAMPLE = 64, 256
_FILES_PER_COLLECTIVE = 64  # So that no worker gets far ahead, and then waits past its timeout.


class InputFiles:
    """The strings in a pipeline's sources, which may name files. Its methods are collectives."""

    def __init__(self, top: Stage, comm: Communicator) -> None:
        self._comm = comm
        self._strings = [tf.reshape(x, [-1]) for one in top.walk() for x in one.source_strings()]
        view = files.machine_id("mnt") + os.getcwd()  # Where it is equal, a name means one file.
        names = sum(int(checksums.of_rows(x).sum()) for x in self._strings)
        own = view, names, sum(map(len, self._strings))
        by_rank = any_tensor.share(comm, own, "comparing the names of input files")
        self._has_same_view, self._has_same_names, self._has_same_count = (
            len(set(values)) == 1 for values in zip(*by_rank, strict=True)
        )

    def require_same_sample(self) -> None:
        """Compares the sizes and a few bytes of some files. Raises `MismatchError`."""
        if self._may_be_copies:
            self._compare(_sample(self._names, _FILES_TO_SAMPLE), sampled_checksum)

    def require_same(self, warn: Callable[[str], None]) -> None:
        """Compares every byte, unless all workers see the very same files."""
        if not self._may_be_copies:
            return
        if len(self._names) > _FILES_TO_IDENTIFY or sum(map(_size, self._names)) > 1 << 30:
            warn(
                "the workers have their own copies of the files, and read them once to compare "
                "them. If you know that they are equal, divide_input=True saves that."
            )
        for start in range(0, len(self._names), _FILES_PER_COLLECTIVE):
            names = self._names[start : start + _FILES_PER_COLLECTIVE]
            self._compare(names, lambda name: _full_checksum(name, identity(name)))

    def can_be_compared(self) -> bool:
        """Returns False if the workers may see different files, and the sources name none."""
        if self._has_same_view:
            return True
        some = _sample(self._names, _FILES_TO_SAMPLE)
        has_files = any(b"://" in name or identity(name) for name in some)
        return self._comm.count([has_files], "finding a dataset's input files")[0] > 0

    @functools.cached_property
    def _names(self) -> list[bytes]:
        """The names in an order that pairs the workers' files, also if their folders differ."""
        names = sorted(name for x in self._strings for name in x.numpy())
        return names if self._has_same_names else sorted(names, key=os.path.basename)

    @functools.cached_property
    def _may_be_copies(self) -> bool:
        if (self._has_same_view and self._has_same_names) or not self._has_same_count:
            return False
        found = [identity(name) for name in _sample(self._names, _FILES_TO_IDENTIFY)]
        if any(found) and len(self._names) > _FILES_TO_IDENTIFY:
            # The same folder holds the same files, and a file server is slow to answer for each.
            folders = dict.fromkeys(os.path.dirname(name) or b"." for name in self._names)
            found += [(_status(x) or os.stat("/")).st_ino for x in folders]
        own = checksums.of_bytes(repr(found).encode())
        return len(set(any_tensor.share(self._comm, own, "finding shared input files"))) > 1

    def _compare(self, names: list[bytes], checksum: Callable[[bytes], int]) -> None:
        own = tf.constant([[checksum(name) for name in names]], tf.int64)
        table = any_tensor.gather(self._comm, [own], "comparing input files")[0].numpy()
        for i in np.flatnonzero(np.any(table != table[0], axis=0)):
            raise errors.different_data([], f": {os.fsdecode(names[i])!r} is not the same on all")


def has_shared_writer(top: Stage, comm: Communicator) -> bool:
    """Returns whether several workers would write a cache or a snapshot to one path."""
    own = dict(found for stage in top.walk() for found in _written_paths(stage))
    by_rank = any_tensor.share(comm, own, "comparing a dataset's cache files")
    users = collections.Counter(path for paths in by_rank for path in paths)
    return any(users[path] > 1 and not paths[path] for paths in by_rank for path in paths)


def _written_paths(stage: Stage) -> Iterator[tuple[str, bool]]:
    """Yields each path, and whether it is known to be complete already."""
    if path := stage.writes_to:
        is_complete = stage.kind == "cache" and tf.io.gfile.exists(f"{path}.index")
        yield path if "://" in path else os.path.realpath(path), is_complete
    for function in stage.functions:
        for _, (_, name, *_) in function.constant_inputs(r"(Cache|Snapshot)Dataset(V\d)?"):
            if name is None or tf.make_ndarray(name.attr["value"].tensor).item():
                yield "a path that a function makes", False


def identity(name: Any) -> Any:
    """Returns what is equal on two hosts only for one file that they share; None for no file."""
    if (status := _status(name)) is None or not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sampled_checksum(name: bytes) -> int:
    """Returns a checksum of a file's size and a few of its bytes; 0 if it cannot be read."""
    if (size := _size(name)) >= 0:
        with contextlib.suppress(OSError), open(name, "rb", buffering=0) as file:
            file.seek(size // 2)
            return checksums.of_bytes(b"%d " % size + file.read(_BYTES_TO_SAMPLE))
    return 0


@functools.cache
def _full_checksum(name: bytes, version: Any) -> int:
    try:
        return files.crc32c(name) if version else -1
    except OSError:
        return 0


def _sample(names: list[bytes], limit: int) -> list[bytes]:
    return names[:: -(-len(names) // limit) or 1]


def _size(name: bytes) -> int:
    return int(found[1]) if (found := identity(name)) else -1


def _status(name: Any) -> os.stat_result | None:
    try:
        return os.stat(name)
    except (OSError, ValueError):  # The latter is for a string with a null byte.
        return None
