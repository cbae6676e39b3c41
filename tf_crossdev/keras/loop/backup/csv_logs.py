"""Keeps the files of `CSVLogger`s at one line for each epoch, across a restart."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import files


class CsvLogs:
    """Takes snapshots of the files of one fit's loggers, on the chief, and rolls them back."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        loggers = [x for x in callbacks if isinstance(x, keras.callbacks.CSVLogger)]
        self._appends = {x: x.append for x in loggers if not _is_a_device(x.filename)}

    @contextlib.contextmanager
    def appending(self) -> Iterator[None]:
        """Keeps the loggers from emptying their files, for a job that resumes."""
        for logger in self._appends:
            logger.append = True
        try:
            yield
        finally:
            for logger, appends in self._appends.items():
                logger.append, logger.append_header = appends, True

    def snapshot(self) -> list[dict[str, Any]]:
        return [{"text": _read(x.filename), "keys": x.keys} for x in self._appends]

    def snapshot_at_start(self) -> list[dict[str, Any]] | None:
        """Returns None if no logger appends, so that a restart begins each file anew anyway."""
        if not any(self._appends.values()):
            return None
        texts = (_read(x.filename) if appends else "" for x, appends in self._appends.items())
        return [{"text": text, "keys": None} for text in texts]

    def roll_back(self, snapshot: list[dict[str, Any]] | None, epoch: int) -> None:
        """Leaves the files as they were before `epoch`, and has the loggers append to them."""
        for i, (logger, appends) in enumerate(self._appends.items()):
            old = _read(logger.filename)
            own = snapshot[i] if snapshot and i < len(snapshot) else None
            if own is None:  # The backup is of an earlier format, or of a fit with no logger.
                new = _lines_before(epoch, old, logger.sep)
            else:
                others = _lines_of_others(old, own["text"], epoch, logger.sep) if appends else ""
                new = own["text"] + others
            logger.csv_file.close()
            if new != old:
                with files.replacing(logger.filename) as path:
                    path.write_bytes(new.encode(errors="surrogateescape"))
            keras.callbacks.CSVLogger.on_train_begin(logger)
            logger.keys = own and own["keys"]


def _lines_of_others(text: str, saved: str, epoch: int, separator: str) -> str:
    """Returns the lines after the `saved` text, without this fit's later epochs and repeats."""
    if not text.startswith(saved):
        return text if not saved.startswith(text) else ""
    lines, known = text[len(saved) :].splitlines(True), set(saved.splitlines(True))
    header = lines[:1] if not saved else []
    rows, epochs = lines[len(header) :], itertools.count(epoch)
    later = itertools.dropwhile(lambda row: _epoch_of(row, separator) == next(epochs), rows)
    return "".join([*header, *(row for row in later if row not in known)])


def _lines_before(epoch: int, text: str, separator: str) -> str:
    lines = text.splitlines(True)
    while lines and _epoch_of(lines[-1], separator) >= epoch:
        lines.pop()
    return "".join(lines)


def _epoch_of(line: str, separator: str) -> int:
    first = line.partition(separator)[0].strip()
    return int(first) if first.isdecimal() else -1


def _read(path: str) -> str:
    if not tf.io.gfile.exists(path):
        return ""
    with tf.io.gfile.GFile(path, "rb") as file:
        return str(file.read().decode(errors="surrogateescape"))


def _is_a_device(path: str) -> bool:
    return path.startswith("/dev/std") or (os.path.exists(path) and not os.path.isfile(path))
