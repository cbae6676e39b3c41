"""A peer that has been admitted sends sizes and indices that no healthy worker would."""

import ctypes
import mmap
import os
import struct

import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.comm import mirror
from tf_crossdev import CrossDevError, _native
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.hierarchical import HierarchicalCommunicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.comm.engines.native import NativeCommunicator


def int64(*numbers):
    return np.array(numbers, np.int64).tobytes()


def int32(*numbers):
    return np.array(numbers, np.int32).tobytes()


@pytest.mark.parametrize("rows", [-1, -(2**63), 2**47, 2**62, 2**63 - 1])
@pytest.mark.parametrize("shape", [(7, 2), (7, 4, 0)], ids=str)
def test_a_count_of_rows_that_is_negative_or_too_large_is_refused(rows, shape):
    for collective in (Communicator.all_gather, lambda comm, x: comm.all_to_all(x, [[7, 0]])):
        with mirror.mirrored(mirror.replacing(int64(7), int64(rows))) as comm:
            with pytest.raises(CrossDevError, match=f"worker 1 sent malformed .* of {rows} rows"):
                collective(comm, [tf.ones(shape)])
            with pytest.raises(CrossDevError, match="malformed"):
                comm.barrier()


@pytest.mark.parametrize(
    ("opcode", "field", "value"),
    [
        (mirror.DATA, 4, 2**40),  # The length.
        (mirror.DATA, 4, 8),
        (mirror.DATA, 2, 5),  # The slot.
        (mirror.DATA, 1, 0),  # The opcode.
        (mirror.SEND_READY, 1, 2**32 + mirror.SEND_READY),
        (mirror.RECEIVE_READY, 1, mirror.DATA),
    ],
)
def test_a_header_of_gloo_that_does_not_fit_is_refused(opcode, field, value):
    def change(header, payload):
        if header[1] == opcode:
            header = (*header[:field], value, *header[field + 1 :])
        return mirror.HEADER.pack(*header) + payload

    with mirror.mirrored(change) as comm, pytest.raises(CrossDevError, match="1 sent malformed"):
        comm.barrier()


def test_announcements_cannot_pile_up():
    def flood(header, payload):
        return (mirror.HEADER.pack(*header) + payload) * 3

    with mirror.mirrored(flood) as comm, pytest.raises(CrossDevError, match="1 sent malformed"):
        comm.barrier()


def test_an_invalid_header_of_a_collective_is_refused():
    def change(header, payload):  # The fingerprint stays, and the flag after it turns from 1 to 2.
        return mirror.HEADER.pack(*header) + (payload and payload[:8] + int64(2))

    with mirror.mirrored(change) as comm, pytest.raises(CrossDevError, match="invalid header"):
        comm.all_gather([tf.ones([1])], optional=True)


def gathering(tensor):
    return lambda comm: any_tensor.gather(comm, [tensor()], "rows")


def on_two_levels(network):
    return HierarchicalCommunicator("both", 0, [[0], [1]], LocalCommunicator(), network)


def routed(comm):
    return on_two_levels(comm).all_to_all([tf.ones([3])], [[0, 3]])


def by_gathering(comm):
    return Communicator._all_to_all(comm, [tf.ones([7])], tf.constant([[2, 5]], tf.int64), "")


RAGGED = gathering(lambda: tf.RaggedTensor.from_row_splits(tf.ones([9]), [0, 5, 9], validate=False))
WORDS = gathering(lambda: tf.constant(["seven..", "three"]))
INSIDE_OF_TENSORS = {
    "splits beyond the values": (RAGGED, int64(0, 5, 9), int64(0, 5, 99)),
    "splits that fall": (RAGGED, int64(0, 5, 9), int64(0, 99, 9)),
    "splits that start late": (RAGGED, int64(0, 5, 9), int64(1, 5, 9)),
    "a negative length of a string": (WORDS, int32(7, 5), int32(13, -1)),
    "a string beyond the bytes": (WORDS, int32(7, 5), int32(7, 6)),
    "a negative receiver": (routed, int32(0, 1) * 3, int32(0, -1) * 3),
    "a sender that does not exist": (routed, int32(0, 1) * 3, int32(2, 0) * 3),
    "a negative count for a receiver": (by_gathering, int64(2, 5), int64(8, -1)),
}


@pytest.mark.parametrize("case", INSIDE_OF_TENSORS)
def test_lengths_and_ranks_inside_of_tensors_are_checked(case):
    collective, old, new = INSIDE_OF_TENSORS[case]
    # A mirror returns what was meant for worker 1 as meant for worker 0, so counts must be equal.
    balance = mirror.replacing(int64(0, 3, 0, 3), int64(3, 0, 3, 0))

    def change(header, payload):
        return balance(header, payload.replace(old, new))

    with mirror.mirrored(change) as comm:
        with pytest.raises(CrossDevError, match=r"sent malformed data: (lengths|rows|counts)"):
            collective(comm)
        with pytest.raises(tf.errors.InvalidArgumentError, match="sent malformed data"):
            tf.function(lambda: collective(comm), autograph=False)()


def test_a_hosts_counts_must_fit_its_rows():
    def change(header, payload):  # Only in the tensors, which come after the true counts.
        changed = payload.replace(int64(7), int64(-7)) if len(payload) > 16 else payload
        return mirror.HEADER.pack(*header) + changed

    with mirror.mirrored(change) as comm, pytest.raises(CrossDevError, match="do not fit its rows"):
        on_two_levels(comm).all_gather([tf.ones([7])])


class OnMemory(NativeCommunicator):
    """Worker 0 of two on a file, in which the test plays worker 1."""

    engine = "shm"

    def __init__(self, descriptor):
        super().__init__("shm", 0, ["worker 0", "worker 1"])
        self._open(self._native.crossdev_open_shm, descriptor, (ctypes.c_int * 2)(0, 1), False)


@pytest.fixture
def memory():
    functions, descriptor = _native.load("shm").functions, ctypes.c_int()
    assert not functions.crossdev_new_memory(2, descriptor)
    with pytest.raises(PermissionError):  # Or a peer could make our next access a bus error.
        os.ftruncate(descriptor.value, 0)
    with mmap.mmap(descriptor.value, 0) as mapped:
        comm = OnMemory(descriptor.value)
        yield comm, mapped, functions.crossdev_memory_bytes(1)
        comm.close()


def test_a_step_number_out_of_turn_is_refused(memory):
    comm, mapped, theirs = memory
    struct.pack_into("I", mapped, theirs, 1000)
    with pytest.raises(CrossDevError, match="worker 1 sent malformed data: a step number"):
        comm.barrier()


def test_a_peers_report_of_its_failure_may_be_any_bytes(memory):
    comm, mapped, theirs = memory
    mapped[theirs + 128 : theirs + 4096] = b"\xff" * (4096 - 128)
    kind, message = workers.error_of(comm.barrier)
    assert kind == "WorkerLostError" and "worker 1 has given up" in message


def test_shared_memory_that_is_too_small_is_refused(tmp_path):
    with pytest.raises(CrossDevError, match="too small"):
        OnMemory(os.open(tmp_path / "memory", os.O_RDWR | os.O_CREAT))
