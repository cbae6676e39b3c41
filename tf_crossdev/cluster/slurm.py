"""Expands SLURM's compact lists of nodes and of tasks per node."""

import itertools
import re
from collections.abc import Iterator

from tf_crossdev.cluster.spec import MAX_WORKERS
from tf_crossdev.errors import ClusterConfigError

_NAME = re.compile(r"(?:[\w.-]|\[[^][]*\])+", re.ASCII)
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_COUNT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")
_MAX_CHARACTERS = 1 << 16
_MAX_BRACKETS = 8


def expand_nodes(text: str, field: str) -> list[str]:
    """Expands 'gpu[08-10],login1' to gpu08, gpu09, gpu10 and login1."""
    if len(text) > _MAX_CHARACTERS:
        raise ClusterConfigError(f"{field} exceeds the limit of {_MAX_CHARACTERS} characters.")
    tidy = re.sub(r"\s*([][,])\s*", r"\1", " ".join(text.lower().split()))
    patterns = _NAME.findall(tidy)
    if not patterns or ",".join(patterns) != tidy.rstrip(","):
        raise _malformed(field, text, "gpu[08-10,12],login1")
    return _limited((name for pattern in patterns for name in _expand(pattern, field, text)), field)


def _expand(pattern: str, field: str, text: str) -> Iterator[str]:
    pieces = re.split(r"[][]", pattern)  # The ranges are at the odd positions.
    if len(pieces) > 2 * _MAX_BRACKETS + 1:
        raise ClusterConfigError(f"A name in {field} has more than {_MAX_BRACKETS} brackets.")
    choices = [
        _limited(_numbers(piece, field, text), field) if i % 2 else [piece]
        for i, piece in enumerate(pieces)
    ]
    return map("".join, itertools.product(*choices))


def _numbers(ranges: str, field: str, text: str) -> Iterator[str]:
    for one in ranges.split(","):
        match = _RANGE.fullmatch(one.replace(" - ", "-"))
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _malformed(field, text, "gpu[08-10,12],login1")
        for number in range(int(match[1]), int(match[2] or match[1]) + 1):
            yield str(number).zfill(len(match[1]))


def expand_counts(text: str, field: str) -> list[int]:
    """Expands '2(x3),1' to 2, 2, 2 and 1."""
    matches = [_COUNT.fullmatch(part) for part in "".join(text.lower().split()).split(",")]
    if not all(matches):
        raise _malformed(field, text, "2(x4),1")
    counts = (match[1] for match in filter(None, matches) for _ in range(int(match[2] or 1)))
    return [int(count) for count in _limited(counts, field)]


def _limited(items: Iterator[str], field: str) -> list[str]:
    listed = list(itertools.islice(items, MAX_WORKERS + 1))
    if len(listed) > MAX_WORKERS:
        raise ClusterConfigError(f"{field} expands to more than the limit of {MAX_WORKERS} nodes.")
    return listed


def _malformed(field: str, text: str, example: str) -> ClusterConfigError:
    return ClusterConfigError(f"{field} is {text!r:.200}, not a list such as {example}.")
