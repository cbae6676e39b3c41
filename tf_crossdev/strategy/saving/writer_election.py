"""Elects the worker that writes a save, through the target's file system.

A worker claims a save by making a staging folder with the save's tag. So workers that see the same
folder get one writer, and hosts with folders of their own get one each.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

from tf_crossdev._util import log
from tf_crossdev._util.files import StagingFolder, Target, staging
from tf_crossdev.cluster.control.startup_wait import WARN_EVERY_SECONDS
from tf_crossdev.comm import shared_errors
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import WorkerTimeoutError

_SILENCE_SECONDS = 30.0  # Without a heartbeat for this long, a writer counts as dead.
_HEAD_START_SECONDS = 0.5
_random = random.SystemRandom()  # Workers seed the global generator alike.


def give_head_start(target: Target, tag: str, is_done: Callable[[], bool]) -> bool:
    """Gives the chief a moment to claim the save. Returns whether any worker has claimed it."""
    start = time.monotonic()
    while not (target.tags(tag) or is_done()):
        if (waited := time.monotonic() - start) > _HEAD_START_SECONDS:
            return False
        time.sleep(0.002 + waited / 10)
    return True


@contextlib.contextmanager
def first_to_claim(
    target: Target, tag: str, is_done: Callable[[], bool], timeout: float
) -> Iterator[StagingFolder | None]:
    """Gives a staging folder if this worker must write, or None once another has written.

    It waits only for a worker that is writing, never for one that has yet to call.
    """
    ended: set[str] = set()  # A store may still list these staging folders.
    while True:
        if claims := target.tags(tag).keys() - ended:
            _wait_for_writer(min(claims), timeout)
            ended.add(min(claims))
            continue
        if is_done():
            yield None
            return
        start = time.monotonic()
        with StagingFolder(target, tag) as staged:
            # Of two workers that claim at once, at least one sees the other, and backs off.
            if target.tags(tag).keys() <= {staged.root, *ended}:
                yield None if is_done() else staged
                return
        time.sleep(_random.uniform(0, 4 * (time.monotonic() - start)))


def _wait_for_writer(folder: str, timeout: float) -> None:
    """Returns when the staging folder is gone, and removes it if its writer has died."""
    start = heard = warned = time.monotonic()
    last = None
    while (beat := staging.heartbeat(folder)) is not None:
        now = time.monotonic()
        if beat != last:
            last, heard = beat, now
        if staging.has_dead_owner(folder) or now - heard > _SILENCE_SECONDS:
            return staging.discard(folder)
        report = f"This worker has waited {now - start:.1f} s for another to write {folder!r}."
        if now - start > timeout:
            raise WorkerTimeoutError(f"{report}\nIf that is only slow, pass a larger `timeout`.")
        if now - warned > WARN_EVERY_SECONDS:
            warned = now
            log.warning(report)
        time.sleep(min(0.002 + (now - start) / 20, 0.5))


@contextlib.contextmanager
def lowest_rank(target: Target, tag: str, comm: Communicator) -> Iterator[StagingFolder | None]:
    """Gives a staging folder to the lowest rank among those that share the target. All call it."""
    with StagingFolder(target, f"{tag}.{comm.rank}") as staged:
        shared_errors.raise_on_all(comm)
        ranks = (int(claim.rpartition(".")[2]) for claim in target.tags(f"{tag}.").values())
        is_lowest = min(ranks, default=comm.rank) >= comm.rank
        if not is_lowest:
            staged.close()
        shared_errors.raise_on_all(comm)
        yield staged if is_lowest else None
