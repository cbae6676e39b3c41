"""`save`, through which every way to save writes its files: once, and atomically."""

import contextvars
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tf_crossdev._util import context
from tf_crossdev._util.files import StagingFolder, Target, filesystem
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.comm import shared_errors
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.strategy.saving import completion_markers, failed_steps, writer_election

# Whether this thread is inside `save`, so that what it writes goes into a staging folder already.
is_saving = contextvars.ContextVar("is_saving", default=False)
is_left_out = contextvars.ContextVar("is_left_out", default=False)
_saved_before_joining: set[str] = set()


def is_path(path: Any) -> bool:
    """Returns False for an open file or a repository of Hugging Face, which cannot be staged."""
    return isinstance(path, str | os.PathLike) and not str(path).startswith("hf://")


class FileLayout(NamedTuple):
    """Which files a way to save writes for the path that it is given."""

    is_folder: bool = False  # The path names a folder, whose other files stay.
    makes_folder: bool = False  # The folder that the path lies in is created if it is missing.
    main_file: str | None = None  # The name of a file that each save writes, if not the path's.
    kind: str = ""  # Tells apart the saves of different things that have the same main file.


class CollectiveSave(NamedTuple):
    """Describes a save that all workers must call, since reading its values takes collectives."""

    comm: Communicator
    take_part: Callable[[], Any]  # Runs the same collectives as the writer, and keeps nothing.


def save(
    path: Any,
    write: Callable[[Any], Any],
    layout: FileLayout = FileLayout(),  # noqa: B008
    collective: CollectiveSave | None = None,
    objects: Iterable[Any] = (),
    after_commit: Callable[[], Any] = lambda: None,
) -> bool:
    """Has one worker call `write` with a path in a staging folder. Returns whether this one did.

    On every worker that calls it, it returns when the files are in place. Without a `collective`,
    any workers may call it, and none waits for one that does not. It refuses `objects` that a
    failed step may have left half updated. The writer calls `after_commit` before another worker
    returns.
    """
    failed_steps.refuse_half_updated(objects)
    if is_left_out.get():
        return False
    writes_directly = is_saving.get() or not is_path(path)

    def commit(staged: StagingFolder) -> bool:
        write(staged.path)
        has_files = staged.commit()  # A user's method may write only on the chief.
        after_commit()
        return has_files

    with context.setting(is_saving, True):
        if writes_directly:
            write(path)
            after_commit()
            return True
        target = Target.of(path, is_folder=layout.is_folder)
        if collective is None or collective.comm.size == 1:
            return _save_unless_done(target, layout, commit)
        shared_errors.raise_on_all(
            collective.comm
        )  # A worker that calls by itself fails before it stages anything.
        with shared_errors.raising_on_all(collective.comm):
            _, tag = _prepare(target, layout)
            with writer_election.lowest_rank(target, tag, collective.comm) as staged:
                if staged is None:
                    collective.take_part()
                else:
                    commit(staged)
        return staged is not None


def _prepare(target: Target, layout: FileLayout) -> tuple[str, str]:
    """Readies the folder. Returns the main file's path, and the tag by which workers claim it."""
    if layout.makes_folder and not layout.is_folder:
        filesystem.make_folders(target.folder)
    target.remove_abandoned()
    name = layout.main_file or target.name
    main_file = target.folder if name is None else os.path.join(target.folder, name)
    return main_file, completion_markers.short_hash(
        completion_markers.counter.job_id, os.path.basename(main_file)
    )


def _save_unless_done(target: Target, layout: FileLayout, commit: Callable[..., bool]) -> bool:
    main_file, tag = _prepare(target, layout)
    if tickets.ticket() and main_file not in _saved_before_joining:
        if filesystem.exists(main_file):  # It is the job's, which is further on than this newcomer.
            return False
        _saved_before_joining.add(main_file)
    counter = completion_markers.counter
    marker = counter.next_marker(target, main_file, layout.kind)
    is_done = marker.exists if marker else lambda: False
    # The head start makes workers that call at about the same time save the chief's values.
    pattern = re.sub(r"\d+", "", main_file)
    waits_for_chief = marker and counter.rank > 0 and pattern not in counter.unshared_paths
    if waits_for_chief and not writer_election.give_head_start(target, tag, is_done):
        counter.unshared_paths.add(pattern)
    with writer_election.first_to_claim(target, tag, is_done, counter.timeout) as staged:
        if staged is not None and commit(staged) and marker:
            counter.write_marker(marker)
    return staged is not None
