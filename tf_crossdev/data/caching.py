"""Finds the stages that write a pipeline's elements to disk, which only one process may do."""

import collections
import os
from collections.abc import Iterator

import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.stages import Stage


def has_shared_writer(top: Stage, comm: Communicator) -> bool:
    """Whether several workers would write a cache or a snapshot to one path."""
    own = dict(found for stage in top.walk() for found in _targets(stage))
    everyones = any_tensor.share(comm, own, "the files that a dataset writes")
    users = collections.Counter(path for targets in everyones for path in targets)
    return any(
        users[path] > 1 and not is_complete
        for targets in everyones
        for path, is_complete in targets.items()
    )


def _targets(stage: Stage) -> Iterator[tuple[str, bool]]:
    """Yields each path, and whether it is known to be written already."""
    if path := stage.writes_to:
        is_complete = stage.kind == "cache" and tf.io.gfile.exists(f"{path}.index")
        yield path if "://" in path else os.path.realpath(path), is_complete
    for function in stage.functions:
        for _, (_, name, *_) in function.constant_inputs(r"(Cache|Snapshot)Dataset(V\d)?"):
            if name is None or tf.make_ndarray(name.attr["value"].tensor).item():
                yield "a path that a function makes", False
