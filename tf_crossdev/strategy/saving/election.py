"""Chooses the one worker that writes a file, through the store that is to hold the file.

A draft is its writer's claim. So workers that see the same folder get one writer, and hosts with
folders of their own get one each.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

from tf_crossdev._util import log
from tf_crossdev._util.files import Draft, Target, drafts
from tf_crossdev.cluster.control.startup_wait import WARN_EVERY_SECONDS
from tf_crossdev.comm import outcomes
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import WorkerTimeoutError

SILENCE_SECONDS = 30.0  # Without a heartbeat for this long, a writer counts as dead.
_HEAD_START_SECONDS = 0.5
_chance = random.SystemRandom()  # Workers seed the global generator alike.


def another_comes(target: Target, topic: str, is_done: Callable[[], bool]) -> bool:
    """Gives the chief a moment to claim the save. Returns whether any worker has."""
    start = time.monotonic()
    while not (target.tagged(topic) or is_done()):
        if (waited := time.monotonic() - start) > _HEAD_START_SECONDS:
            return False
        time.sleep(0.002 + waited / 10)
    return True


@contextlib.contextmanager
def first_to_come(
    target: Target, topic: str, is_done: Callable[[], bool], timeout: float
) -> Iterator[Draft | None]:
    """Gives a draft if this worker must write, or None once another has done so.

    It waits only for a worker that is writing, never for one to come.
    """
    ended: set[str] = set()  # A store may still list them.
    while True:
        if rivals := target.tagged(topic).keys() - ended:
            _wait_for(min(rivals), timeout)
            ended.add(min(rivals))
            continue
        if is_done():
            yield None
            return
        start = time.monotonic()
        with Draft(target, topic) as draft:
            # Of two that claim at once, at least one sees the other, and steps back.
            if target.tagged(topic).keys() <= {draft.scratch, *ended}:
                yield None if is_done() else draft
                return
        time.sleep(_chance.uniform(0, 4 * (time.monotonic() - start)))


def _wait_for(scratch: str, timeout: float) -> None:
    """Returns when the draft is gone, and removes it if its writer has died."""
    start = heard = warned = time.monotonic()
    last = None
    while (beat := drafts.heartbeat(scratch)) is not None:
        now = time.monotonic()
        if beat != last:
            last, heard = beat, now
        if drafts.has_dead_owner(scratch) or now - heard > SILENCE_SECONDS:
            return drafts.discard(scratch)
        report = f"This worker has waited {now - start:.1f} s for another to write {scratch!r}."
        if now - start > timeout:
            raise WorkerTimeoutError(f"{report}\nIf that is only slow, pass a larger `timeout`.")
        if now - warned > WARN_EVERY_SECONDS:
            warned = now
            log.warning(report)
        time.sleep(min(0.002 + (now - start) / 20, 0.5))


@contextlib.contextmanager
def lowest_rank(target: Target, topic: str, comm: Communicator) -> Iterator[Draft | None]:
    """Gives a draft to the first of the workers that share the target. All must call it."""
    with Draft(target, f"{topic}.{comm.rank}") as draft:
        outcomes.check(comm)
        ranks = (int(tag.rpartition(".")[2]) for tag in target.tagged(f"{topic}.").values())
        is_first = min(ranks, default=comm.rank) >= comm.rank
        if not is_first:
            draft.close()
        outcomes.check(comm)
        yield draft if is_first else None
