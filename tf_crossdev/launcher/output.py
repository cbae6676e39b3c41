"""Merges the workers' output into one stream, each line under its worker's label."""

import codecs
import os
import re
import sys
from typing import Any, TextIO

_PIECES = re.compile(rb"\r\n|\r|\n|[^\r\n]+")
_SECONDS_TO_FINISH_A_LINE = 0.5
_KEPT_BYTES = 16384  # Of each worker's standard error.


class WholeLines:
    """Holds back the start of a line for a moment: an unbuffered `print` writes word by word."""

    def __init__(self) -> None:
        self._held = b""
        self._due = 0.0

    def take(self, data: bytes, now: float) -> bytes:
        """What is ready at the time `now`, given that `data` has arrived."""
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        ready = b""
        if end:
            ready, self._held = self._held + data[:end], b""
        if not self._held:
            self._due = now + _SECONDS_TO_FINISH_A_LINE
        self._held += data[end:]
        return ready + self.rest() if now >= self._due else ready

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return held


class LabelledStream:
    """Takes unfinished lines too, so that a progress bar moves."""

    def __init__(self, stream: Any) -> None:
        """`stream` takes bytes."""
        self._stream = stream
        self.is_broken = False  # Its reader has gone.
        self._on_line: int | None = None  # Whose unfinished line the cursor is on.
        self._at_margin = True

    def write(self, rank: int | None, data: bytes) -> None:
        """Without a rank, the data passes as it is."""
        if rank is None:
            self._emit(data)
            return
        pieces = []
        # Keras rubs out its bar before it returns to the margin, and would take the label along.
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
            self._stream.write(data)
            self._stream.flush()
        except BrokenPipeError:
            self.is_broken = True


class _Decoding:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self.flush = stream, stream.flush
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes) -> None:
        self._stream.write(self._decoder.decode(data))


class Output:
    """Where a job's standard output and error go."""

    def __init__(self, out: LabelledStream, err: LabelledStream, label_stdout: bool) -> None:
        self._out, self._err, self._label_stdout = out, err, label_stdout
        self._errors: dict[int | None, bytes] = {}

    @classmethod
    def to_terminal(cls, *, label_stdout: bool) -> "Output":
        out = LabelledStream(sys.stdout.buffer)
        shared = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        return cls(out, out if shared else LabelledStream(sys.stderr.buffer), label_stdout)

    @classmethod
    def to_python(cls, *, label_stdout: bool) -> "Output":
        """To `sys.stdout` and `sys.stderr`, which in a notebook are a cell's, and take text."""
        out, err = (LabelledStream(_Decoding(stream)) for stream in (sys.stdout, sys.stderr))
        return cls(out, err, label_stdout)

    @property
    def is_broken(self) -> bool:
        return self._out.is_broken or self._err.is_broken

    def write(self, rank: int | None, data: bytes, *, is_error: bool) -> None:
        if is_error:
            self._err.write(rank, data)
            self._errors[rank] = (self._errors.get(rank, b"") + data)[-_KEPT_BYTES:]
        else:
            self._out.write(rank if self._label_stdout else None, data)

    def last_errors(self, rank: int | None) -> str:
        return self._errors.get(rank, b"").decode(errors="replace")

    def end_lines(self) -> None:
        self._out.end_line()
        self._err.end_line()
