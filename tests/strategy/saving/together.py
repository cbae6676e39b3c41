"""All workers save to one path, and load at once."""

from pathlib import Path

import pytest
import tensorflow as tf

from tests import workers
from tests.strategy.saving import watching, ways
from tests.strategy.saving.ways import fill
from tf_crossdev.strategy.saving import writer_election


def saved_by_all(strategy, chosen, root):
    """Saves values that differ by worker: first all at once, then with one worker late."""
    found = {}
    for i, (name, way) in enumerate(chosen.items()):
        thing, folder = ways.made(way, strategy), f"{root}/{i}"
        tf.io.gfile.makedirs(folder)
        save, done = way.saver(thing, folder), Path(str(folder).removeprefix("file://") + ".done")
        for late in (None, i % strategy.num_workers):
            fill(thing, value := strategy.rank + (10 if late is None else 20))
            strategy.barrier()
            if late == strategy.rank:
                workers.wait_for(done.exists)
            with watching.commits() as commits, pytest.MonkeyPatch.context() as patch:
                patch.setattr(
                    writer_election, "_HEAD_START_SECONDS", 0
                )  # So that their claims race.
                save()
            if late is not None:
                done.touch()
            found[name, late] = value, len(commits), way.read(thing, folder)
    strategy.barrier()
    return found


def assert_one_writer(results, root):
    for case in results[0]:
        values, commits, loaded = zip(*(found[case] for found in results), strict=True)
        assert sum(commits) == 1 and commits.index(1) != case[1], case
        assert loaded == ({values[commits.index(1)]},) * len(results), case
    assert not [x for x in root.rglob("*") if x.name.startswith(".") or x.is_symlink()]
