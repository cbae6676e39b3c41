"""Gives each `fit` its own place in the folder of a `BackupAndRestore`.

The first takes the folder itself, and one that finds another's backup there takes `fit-1`, `fit-2`
and so on inside it. `fit.json` says whose a place is. A backup without one, of an earlier format,
is taken for that of any `fit`.
"""

import contextlib
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import files, log
from tf_crossdev._util.files import filesystem
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras.loop.fingerprints import Fingerprint, differences

WEIGHTS, METADATA, PREVIOUS = "latest.weights.h5", "training_metadata.json", ".bkp"
_OWNER = "fit.json"
_DAMAGE = (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile, tf.errors.OpError)


class BackupError(CrossDevError, OSError):
    """A backup could not be written or restored."""


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[:500]
        raise BackupError(
            f"The backup's file {path!r} is damaged, or not of this model: {cause}.\nIt is left as "
            "it is. To start from the beginning, move the folder away."
        ) from error


class Slot:
    def __init__(self, root: str, fingerprint: Fingerprint) -> None:
        """Finds the place of this `fit`, or a free one. It writes nothing."""
        self._root, self.fingerprint = root, fingerprint
        self.logs: Any = None  # The record of the CSV logs at the fit's start.
        self._is_claimed = False
        inner = sorted(x for x in filesystem.names_in(root) if re.fullmatch(r"fit-[0-9]+", x))
        foreign: dict[str, list[str]] = {}
        for path in (*(os.path.join(root, name) for name in inner), root):
            self.path = path
            if filesystem.exists(owner := self.file(_OWNER)):
                with blaming(owner), tf.io.gfile.GFile(owner) as file:
                    stored = json.load(file)
                    foreign[path] = differences(fingerprint, dict(stored["fingerprint"]))
                    if not foreign[path]:
                        self.logs, self._is_claimed = stored["logs"], True
                        return
        if root not in foreign and self.has_backup():
            return
        places = (os.path.join(root, f"fit-{i}") if i else root for i in itertools.count())
        self.path = next(path for path in places if path not in foreign)
        if foreign:
            path, topics = min(foreign.items(), key=lambda pair: len(pair[1]))
            log.warning(
                f"the backup in {path!r} belongs to another fit, which differs in: "
                f"{', '.join(topics)}. It is left as it is. This fit starts from the beginning, "
                f"with its backup in {self.path!r}."
            )

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def has_backup(self) -> bool:
        return any(filesystem.exists(self.file(WEIGHTS + ending)) for ending in ("", PREVIOUS))

    def claim(self, logs: Any = None) -> None:
        """Comes before the first backup is written."""
        filesystem.make_folders(self.path)
        if not (self._is_claimed and filesystem.exists(self.file(_OWNER))):
            with files.replacing(self.file(_OWNER)) as draft:
                draft.write_text(json.dumps({"fingerprint": self.fingerprint, "logs": logs}))
            self._is_claimed = True

    def delete(self) -> None:
        """In an order that leaves the latest backup or none, if it is cut short."""
        own = (x for x in filesystem.names_in(self.path) if x.startswith((WEIGHTS, METADATA)))
        for name in (*sorted(own, key=lambda x: (x == METADATA, x == WEIGHTS)), _OWNER):
            filesystem.remove(self.file(name))
        files.Target.of(self.path, is_folder=True).tidy()
        for folder in (self.path, self._root):
            if not files.is_remote(folder):
                with contextlib.suppress(OSError):  # It holds something else.
                    os.rmdir(filesystem.plain(folder))
            elif not filesystem.names_in(folder):
                filesystem.remove(folder)
