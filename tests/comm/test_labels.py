"""The native engines and the `collective` engine word a disagreement alike."""

import contextlib

import pytest
import tensorflow as tf

from tests import workers
from tf_crossdev.cluster import find_cluster
from tf_crossdev.comm.process_group import GroupHandle

# For each worker a label and the lengths of its tensors; then the message's three variable parts.
CASES = [
    (
        [("the loss\tshared\trate 1", [2]), ("the loss\tshared\trate 2", [2])],
        [" (all-reduce for the loss)", "rate 1", "rate 2"],
    ),
    (
        [("the loss", [2]), ("the loss\tMEAN", [2])],
        [" (all-reduce for the loss)", "nothing of the kind", "MEAN"],
    ),
    (
        [("the loss\trate 1", [2, 3]), ("the loss\trate 2", [2, 4])],
        [" (all-reduce for the loss, tensor 2 of 2)", "float32[3]", "float32[4]"],
    ),
    (
        [("the loss\trate 1", [2]), ("a\nmetric", [3])],
        ["", "float32[2], all-reduce for the loss", "float32[3], all-reduce for a metric"],
    ),
]


@pytest.mark.parametrize("engine", ["shm", "collective"])
def test_details_are_shown_only_when_nothing_else_differs(engine):
    def work(rank):
        cluster = find_cluster()
        for requests, (where, *versions) in CASES:
            label, lengths = requests[rank]
            with contextlib.closing(GroupHandle(cluster, engine, 60, hierarchical=False)) as group:
                group.comm.barrier("the start\tof this case")
                assert group.comm.progress().place == "collective 1 (all-reduce for the start)"
                tensors = [tf.ones([length]) for length in lengths]
                _, message = workers.error_of(group.comm.all_reduce, tensors, label=label)
            assert message.splitlines()[-3:] == [
                *(f"  {cluster.name(r)}: {version}" for r, version in enumerate(versions)),
                "Every worker must run the same reductions in the same order.",
            ]
            assert message.splitlines()[0].endswith(f"workers disagree in collective 2{where}:")

    workers.run(work, 2)
