"""Whatever happens to a connection, Gloo must raise an error and leave the process alive."""

import ctypes
import os
import select
import socket
import struct
import threading

import tensorflow as tf

from tests import workers
from tests.comm import mirror
from tf_crossdev import _native
from tf_crossdev.errors import WorkerLostError

_M_PERTURB = -6


def in_a_new_process(function):
    with workers.ended([workers.Process(function)]) as (process,):
        return process.result()


def test_a_connection_is_taken_over_whatever_the_heap_holds():
    # Gloo never initializes its context's timeout, and a negative one fails the socket's setup.
    def work():
        _native.load("gloo")
        totals = []
        for byte in (0x01, 0x7F, 0xFE):  # malloc returns memory full of the complement.
            ctypes.CDLL(None).mallopt(_M_PERTURB, byte)
            for _ in range(10):
                with mirror.mirrored() as comm:
                    totals += comm.count([21], "sum")
        return totals

    assert in_a_new_process(work) == [42] * 30


def test_a_connection_that_is_reset_just_before_it_is_taken_over_is_an_error():
    def work():
        ours, theirs = mirror.connected_pair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        theirs.close()
        select.select([ours], [], [], 30)
        return workers.error_of(mirror.communicator, ours)

    kind, message = in_a_new_process(work)
    assert kind == "CrossDevError" and "the connection to worker 1 is broken" in message


def test_gloo_has_no_thread_in_which_it_could_throw_and_no_socket_but_the_given_one():
    def work():
        def counts():
            return [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]

        _native.load("gloo")
        ours, _ = mirror.connected_pair()
        before = counts()
        comm = mirror.communicator(ours)
        during = counts()
        comm.close()
        return [[x - y for x, y in zip(now, before, strict=True)] for now in (during, counts())]

    assert in_a_new_process(work) == [[0, 1], [0, 0]]


def test_an_abort_ends_the_wait_for_a_message_that_was_cut_off():
    cut = threading.Event()

    def cut_off(header, payload):
        if len(payload) == 4000:
            cut.set()
        return mirror.HEADER.pack(*header) + payload[:2000]

    with mirror.mirrored(cut_off) as comm:
        workers.when(cut.is_set, comm.abort, WorkerLostError("worker 1 died"))
        error = workers.error_of(comm.all_reduce, [tf.ones([1000])])
    assert error == ("WorkerLostError", "worker 1 died")
