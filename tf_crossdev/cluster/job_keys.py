"""Finds the secret that a job's workers share, and derives the job's key from it."""

import contextlib
import functools
import os
import secrets
import shlex
import stat
import tempfile
import time
from pathlib import Path

from tf_crossdev._util import log
from tf_crossdev.cluster.spec import JOB_VARIABLE, Cluster, derive_key
from tf_crossdev.errors import ClusterConfigError

_MIN_CHARACTERS = 16
_MAX_FILE_BYTES = 4096
_SECONDS_TO_APPEAR = 3.0  # On a network file system, after another host has made the file.
_USE_THE_VARIABLE = (
    f"set {JOB_VARIABLE} on every host to the same secret, such as one from `openssl rand -hex 32`"
)


def job_key(cluster: Cluster, *, local: bool = False) -> str:
    """Returns the key that this worker proves to the others. It must never be sent.

    A `local` job needs no key file, since its Unix sockets admit only their own user.
    """
    try:
        secret = cluster.secret or _secret_in(key_file())
    except ClusterConfigError:
        if not local:
            raise
        secret = ""
    if not local and len(secret) < _MIN_CHARACTERS:
        _warn_of_a_short_secret(cluster.rank)
    return derive_key(secret, "key", cluster.description)


def key_file() -> Path:
    """Returns the path of this user's key file, which may not exist yet."""
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    if not os.path.isabs(folder):
        raise ClusterConfigError(
            f"This user has no home folder for the job's key, so {_USE_THE_VARIABLE}."
        )
    return Path(folder, "tf_crossdev", "key")


def key_sharing_advice(cluster: Cluster) -> str:
    """Returns advice on where this worker's key comes from, and how to give it to all workers."""
    if not cluster.secret:
        with contextlib.suppress(ClusterConfigError):
            return (
                f"The key here comes from {key_file()}. Copy that file from one host to all "
                f"others (scp -p keeps its mode), or {_USE_THE_VARIABLE}."
            )
    source = f"The key here comes from {JOB_VARIABLE}. " if cluster.secret else ""
    return f"{source}To make the keys equal, {_USE_THE_VARIABLE}."


def _secret_in(path: Path) -> str:
    try:
        if not os.path.lexists(path):
            _create(path)
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (text := _read(path)) and time.monotonic() < deadline:
            time.sleep(0.05)
    except OSError as error:
        raise _unusable(path, f"cannot be made or read ({error.strerror})", "Fix that") from None
    if len(text) < _MIN_CHARACTERS:
        raise _unusable(path, f"holds fewer than {_MIN_CHARACTERS} characters", "Delete it")
    return text


def _create(path: Path) -> None:
    """Makes the file unless another process does. Nobody's key is ever replaced."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    text = f"{secrets.token_hex(32)}\n".encode()
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".key-", buffering=0) as temporary:
        temporary.write(text)
        os.fsync(temporary.fileno())
        with contextlib.suppress(OSError):
            return os.link(temporary.name, path)
    # Another process was first, or this file system has no hard links.
    private = functools.partial(os.open, mode=0o600)
    with contextlib.suppress(FileExistsError), open(path, "xb", opener=private) as file:
        file.write(text)


def _read(path: Path) -> str:
    """Returns the file's text, which is empty while another process is making it."""
    try:
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    except FileNotFoundError:
        return ""
    with file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise _unusable(path, f"is not a file of at most {_MAX_FILE_BYTES} bytes", "Delete it")
        if status.st_uid != os.geteuid():
            raise _unusable(path, "belongs to another user", "Delete it")
        if status.st_mode & 0o077:
            raise _unusable(
                path,
                f"is open to other users (mode {stat.S_IMODE(status.st_mode):o})",
                f"Delete it, or run `chmod 600 {shlex.quote(str(path))}` if nobody has read it",
            )
        return os.fsdecode(file.read()).strip()


def _unusable(path: Path, why: str, remedy: str) -> ClusterConfigError:
    return ClusterConfigError(f"The key file {path} {why}. {remedy}, or {_USE_THE_VARIABLE}.")


@functools.cache
def _warn_of_a_short_secret(rank: int) -> None:
    message = (
        f"{JOB_VARIABLE} has fewer than {_MIN_CHARACTERS} characters, and whoever guesses it can "
        f"join the job. Unset it to use the key file, or {_USE_THE_VARIABLE}."
    )
    log.job_warning(message, rank)
