"""`save`, through which every route writes its files."""

import contextvars
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tf_crossdev._util.files import Draft, Target, filesystem
from tf_crossdev.comm import outcomes
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.strategy.saving import election, receipts

_is_saving = contextvars.ContextVar("is_saving", default=False)


def is_saving() -> bool:
    """Returns whether this thread is inside `save`, so that what it writes is part of a draft."""
    return _is_saving.get()


def is_path(path: Any) -> bool:
    """Returns whether it is a place for files, and no open file or repository of Hugging Face."""
    return isinstance(path, str | os.PathLike) and not str(path).startswith("hf://")


class Layout(NamedTuple):
    """How a route's files lie."""

    is_folder: bool = False  # The path names a folder, of which other files stay.
    makes_folder: bool = False  # The route creates the folder that the path lies in.
    anchor: str | None = None  # The name of a file that each save writes, if the path is none.
    kind: str = ""  # Tells apart the saves of different things that have one anchor.


class Team(NamedTuple):
    """For a save that reads values which lie on all workers."""

    comm: Communicator
    assist: Callable[[], Any]  # Makes the writer's collectives, and keeps nothing.


def save(
    path: Any,
    write: Callable[[Any], Any],
    layout: Layout = Layout(),  # noqa: B008
    team: Team | None = None,
    afterwards: Callable[[], Any] = lambda: None,
) -> bool:
    """Has one worker call `write` with the path of a draft, and commits that.

    On every worker that calls it, it returns when the files are in place. Without a `team`, any
    workers may call it, and none waits for one that does not. The writer calls `afterwards` after
    the commit, before any other worker returns. Returns whether this worker was the writer.
    """
    if is_saving():
        write(path)
        afterwards()
        return True
    token = _is_saving.set(True)
    try:
        if not is_path(path):
            write(path)
            return True
        target = Target.of(path, is_folder=layout.is_folder)

        def commit(draft: Draft) -> bool:
            """Returns whether there were files. A user's method may write only on the chief."""
            write(draft.path)
            has_files = not draft.is_empty()
            draft.commit()
            afterwards()
            return has_files

        if team is not None and team.comm.size > 1:
            return _save_together(target, layout, commit, team)
        return _save_unless_done(target, layout, commit)
    finally:
        _is_saving.reset(token)


def _prepare(target: Target, layout: Layout) -> tuple[str, str]:
    """Returns the path of the anchor, and the tag of the drafts that would replace it."""
    if layout.makes_folder and not layout.is_folder:
        filesystem.make_folders(target.folder)
    target.tidy()
    name = layout.anchor or target.name
    anchor = target.folder if name is None else os.path.join(target.folder, name)
    return anchor, receipts.digest(receipts.current_job().token, os.path.basename(anchor))


def _save_unless_done(target: Target, layout: Layout, commit: Callable[[Draft], bool]) -> bool:
    anchor, topic = _prepare(target, layout)
    job = receipts.current_job()
    ticket = job.next_ticket((anchor, layout.kind), target.name or "")

    def is_done() -> bool:
        return ticket is not None and receipts.has_receipt(ticket, target, anchor, layout.kind)

    # Workers that come at about the same time save the chief's values.
    pattern = re.sub(r"\d+", "", anchor)
    defers = ticket is not None and job.rank > 0 and pattern not in job.own_paths
    if defers and not election.another_comes(target, topic, is_done):
        job.own_paths.add(pattern)
    with election.first_to_come(target, topic, is_done, job.timeout) as draft:
        if draft is not None and commit(draft) and ticket is not None:
            job.leave_receipt(ticket, target, anchor, layout.kind)
    return draft is not None


def _save_together(
    target: Target, layout: Layout, commit: Callable[[Draft], bool], team: Team
) -> bool:
    outcomes.check(team.comm)  # A worker that is here by itself fails before it has made a draft.
    with outcomes.shared(team.comm):
        _, topic = _prepare(target, layout)
        with election.lowest_rank(target, topic, team.comm) as draft:
            if draft is None:
                team.assist()
            else:
                commit(draft)
    return draft is not None
