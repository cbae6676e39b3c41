"""Finds out which of several launchers is nearest to this process."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence

import psutil


def depth(environ: Mapping[str, str], names: Sequence[str]) -> int:
    """How many processes, from this one up, were started with these variables as they are now.

    It is 0 if this process has set them itself.
    """

    def is_same(theirs: Mapping[str, str]) -> bool:
        return all(theirs.get(name) == environ.get(name) for name in names)

    return sum(
        1 for _ in itertools.takewhile(is_same, _environments() if environ is os.environ else ())
    )


def _environments() -> Iterator[Mapping[str, str]]:
    with contextlib.suppress(psutil.Error):  # From here on they are another user's.
        own = psutil.Process()
        yield from (process.environ() for process in [own, *own.parents()])
