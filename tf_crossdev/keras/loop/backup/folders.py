"""Gives each `fit` its own folder within the `backup_dir` of a `BackupAndRestore`.

The first takes `backup_dir` itself. One that finds another fit's backup there takes the subfolder
`fit-1`, `fit-2` and so on. `fit.json` holds the fingerprint of a folder's owner. A backup of an
earlier format, without that file, matches any `fit`.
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
from tf_crossdev.keras.loop.backup import fingerprints

WEIGHTS, METADATA, PREVIOUS = "latest.weights.h5", "training_metadata.json", ".bkp"
_OWNER_FILE = "fit.json"
_READ_ERRORS = (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile, tf.errors.OpError)


class BackupError(CrossDevError, OSError):
    """A backup could not be written or restored."""


@contextlib.contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        cause = " ".join(str(error).split())[:500]
        raise BackupError(
            f"The backup's file {path!r} is damaged, or not of this model: {cause}.\nIt is left as "
            "it is. To start from the beginning, move the folder away."
        ) from error


class BackupFolder:
    def __init__(self, root: str, fingerprint: fingerprints.Fingerprint) -> None:
        """Finds the folder of this `fit`, or a free one. It writes nothing."""
        self._root, self.fingerprint = root, fingerprint
        self.csv_logs: Any = None  # Their snapshot from the start of the fit's first run.
        self._is_claimed = False
        subfolders = sorted(x for x in filesystem.names_in(root) if re.fullmatch(r"fit-[0-9]+", x))
        differing: dict[str, list[str]] = {}
        for path in (*(os.path.join(root, name) for name in subfolders), root):
            self.path = path
            if filesystem.exists(owner := self.file(_OWNER_FILE)):
                with reporting_damage(owner), tf.io.gfile.GFile(owner) as file:
                    stored = json.load(file)
                    theirs = dict(stored["fingerprint"])
                    differing[path] = fingerprints.differences(fingerprint, theirs)
                    if not differing[path]:
                        self.csv_logs, self._is_claimed = stored["logs"], True
                        return
        if root not in differing and self.has_backup():
            return
        candidates = (os.path.join(root, f"fit-{i}") if i else root for i in itertools.count())
        self.path = next(path for path in candidates if path not in differing)
        if differing:
            path, topics = min(differing.items(), key=lambda pair: len(pair[1]))
            log.warning(
                f"the backup in {path!r} belongs to another fit, which differs in: "
                f"{', '.join(topics)}. It is left as it is. This fit starts from the beginning, "
                f"with its backup in {self.path!r}."
            )

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def has_backup(self) -> bool:
        return any(filesystem.exists(self.file(WEIGHTS + suffix)) for suffix in ("", PREVIOUS))

    def claim(self, csv_logs: Any = None) -> None:
        """Marks the folder as this fit's. It must precede the first backup."""
        filesystem.make_folders(self.path)
        if not (self._is_claimed and filesystem.exists(self.file(_OWNER_FILE))):
            with files.replacing(self.file(_OWNER_FILE)) as path:
                path.write_text(json.dumps({"fingerprint": self.fingerprint, "logs": csv_logs}))
            self._is_claimed = True

    def delete(self) -> None:
        """Deletes a finished fit's files, in an order that leaves the latest backup or none."""
        own = (x for x in filesystem.names_in(self.path) if x.startswith((WEIGHTS, METADATA)))
        for name in (*sorted(own, key=lambda x: (x == METADATA, x == WEIGHTS)), _OWNER_FILE):
            filesystem.remove(self.file(name))
        files.Target.of(self.path, is_folder=True).remove_abandoned()
        for folder in (self.path, self._root):
            if not filesystem.is_remote(folder):
                with contextlib.suppress(OSError):  # It holds something else.
                    os.rmdir(filesystem.strip_file_scheme(folder))
            elif not filesystem.names_in(folder):
                filesystem.remove(folder)
        fingerprints.note_finished(self._root, self.fingerprint)
