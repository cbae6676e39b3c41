"""Merges the workers' output into one stream, with the worker's rank before each line."""

import codecs
import os
import re
import sys
from typing import Any

_PIECES = re.compile(rb"\r\n|\r|\n|[^\r\n]+")
_SECONDS_TO_FINISH_A_LINE = 0.5
_STDERR_TAIL_BYTES = 16384


class LineBuffer:
    """Holds back the start of a line for a moment: an unbuffered `print` writes word by word."""

    def __init__(self) -> None:
        self._held, self._due = b"", 0.0

    def add(self, data: bytes, now: float) -> bytes:
        """Takes new data, and returns what is ready to be shown at the time `now`."""
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        ready = self.flush() + data[:end] if end else b""
        if not self._held:
            self._due = now + _SECONDS_TO_FINISH_A_LINE
        self._held += data[end:]
        return ready + self.flush() if now >= self._due else ready

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


class PrefixedStream:
    """Writes "[rank] " before each line. It takes unfinished lines, so a progress bar moves."""

    def __init__(self, stream: Any, as_text: bool = False) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode if as_text else bytes
        self.is_broken = False  # Its reader has closed the pipe.
        self._on_line: int | None = None  # The rank whose unfinished line the cursor is on.
        self._at_margin = True

    def write(self, rank: int | None, data: bytes) -> None:
        """Writes a worker's data. Without a rank, the data passes as it is."""
        if rank is None:
            return self._emit(data)
        pieces = []
        # Keras erases its progress bar with backspaces, which would erase the prefix too.
        for piece in _PIECES.findall(data.replace(b"\b", b"")):
            if self._on_line not in (None, rank):
                pieces.append(b"\n")
                self._at_margin = True
            ends_line = piece.endswith(b"\n")
            if self._at_margin and piece != b"\r" and not (ends_line and self._on_line == rank):
                pieces.append(b"[%d] " % rank)
            pieces.append(piece)
            self._at_margin = ends_line or piece == b"\r"
            self._on_line = None if ends_line else rank
        self._emit(b"".join(pieces))

    def end_line(self) -> None:
        if self._on_line is not None:
            self._emit(b"\n")
        self._on_line, self._at_margin = None, True

    def _emit(self, data: bytes) -> None:
        try:
            self._stream.write(self._decode(data))
            self._stream.flush()
        except BrokenPipeError:
            self.is_broken = True


class JobOutput:
    """Copies the workers' standard output and standard error to those of this process."""

    def __init__(self, *, prefix_stdout: bool, as_text: bool = False) -> None:
        """`as_text` is for a notebook, whose `sys.stdout` is no file and takes no bytes."""
        self.stderr_tails: dict[int | None, bytes] = {}  # By rank.
        self._prefix_stdout = prefix_stdout
        files = sys.stdout, sys.stderr
        self._out, self._err = (PrefixedStream(x if as_text else x.buffer, as_text) for x in files)
        if not as_text and os.path.sameopenfile(*(file.fileno() for file in files)):
            self._err = self._out  # They share a cursor.

    @property
    def is_broken(self) -> bool:
        return self._out.is_broken or self._err.is_broken

    def write(self, rank: int | None, data: bytes, *, is_stderr: bool) -> None:
        if data and is_stderr:
            self._err.write(rank, data)
            tail = self.stderr_tails.get(rank, b"") + data
            self.stderr_tails[rank] = tail[-_STDERR_TAIL_BYTES:]
        elif data:
            self._out.write(rank if self._prefix_stdout else None, data)

    def end_lines(self) -> None:
        self._out.end_line()
        self._err.end_line()
