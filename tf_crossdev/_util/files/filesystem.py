"""File operations that take a local path or a URL. Only a URL needs TensorFlow."""

import contextlib
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import google_crc32c

AnyPath = str | os.PathLike[str]
_READ_BYTES = 1 << 20


def gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile


def is_remote(path: AnyPath) -> bool:
    return "://" in strip_file_scheme(path)


def strip_file_scheme(path: AnyPath) -> str:
    """Returns the path as a string, without "file://", which stands for a local file."""
    return os.fspath(path).removeprefix("file://")


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """Ignores the error for a file that is not there, from either kind of store."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ not in ("FileNotFoundError", "NotADirectoryError", "NotFoundError"):
            raise


def names_in(folder: str) -> list[str]:
    """Lists a folder. One that is missing or cannot be read has no names."""
    with _unless_missing(), contextlib.suppress(PermissionError):
        names = gfile().listdir(folder) if is_remote(folder) else os.listdir(folder)
        return [name.strip("/") for name in names]
    return []


def exists(path: str) -> bool:
    return bool(gfile().exists(path)) if is_remote(path) else os.path.exists(path)


def holds_files(folder: str) -> bool:
    walk = gfile().walk if is_remote(folder) else os.walk
    return exists(folder) and any(names for _, _, names in walk(folder))


def make_folders(path: str) -> None:
    if is_remote(path):
        gfile().makedirs(path)
    else:
        os.makedirs(path, exist_ok=True)


def write_text(path: str, text: str) -> None:
    with gfile().GFile(path, "w") if is_remote(path) else open(path, "w") as file:
        file.write(text)


def rename(source: str, target: str) -> None:
    if is_remote(source):
        gfile().rename(source, target, overwrite=True)
    else:
        os.replace(source, target)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    with _unless_missing():
        if is_remote(path):
            (gfile().rmtree if gfile().isdir(path) else gfile().remove)(path)
        elif os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


def version(path: str) -> tuple[int, ...] | None:
    """Returns a file's time in nanoseconds, and more that changes when it is replaced, or None."""
    with _unless_missing(), contextlib.suppress(PermissionError):
        if not is_remote(path):
            local = os.stat(path)
            return local.st_mtime_ns, local.st_ino
        if exists(path):  # For a path that leads through a file, `stat` has no error of its own.
            remote = gfile().stat(path)
            return remote.mtime_nsec, remote.length
    return None


@contextlib.contextmanager
def local_copy(path: AnyPath, name: str | None = None) -> Iterator[str]:
    """Gives a local path to read the file at, which ends in `name` if that is given."""
    path = strip_file_scheme(path)
    name = name or os.path.basename(path)
    if not is_remote(path) and os.path.basename(path) == name:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        gfile().copy(path, copy := os.path.join(folder, name))
        yield copy


def crc32c(path: AnyPath | bytes, size: int | None = None) -> int:
    """Returns the CRC-32C of a local file, or of its first `size` bytes."""
    crc, left = 0, os.path.getsize(path) if size is None else size
    with open(path, "rb", buffering=0) as file:
        while data := file.read(min(_READ_BYTES, left)):
            crc, left = google_crc32c.extend(crc, data), left - len(data)
    return crc


def machine_id(namespace: Literal["pid", "mnt"]) -> str:
    """Returns an id that processes share if they see the same process ids, or the same mounts."""
    parts = [socket.gethostname(), "", ""]
    with contextlib.suppress(OSError):
        parts[1] = Path("/proc/sys/kernel/random/boot_id").read_text()
        parts[2] = os.readlink(f"/proc/self/ns/{namespace}")
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def sync(path: Path) -> None:
    """Returns when the file, or the folder's list of files, is on the disk."""
    # Some file systems cannot sync a folder, and that needs the permission to read it.
    ignored = [OSError] if path.is_dir() else []
    with contextlib.suppress(*ignored), opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def opened(path: Path | bytes) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
