"""A peer for the gloo engine that sends back whatever it gets, so it acts as an equal worker."""

import contextlib
import socket
import struct
import threading

from tf_crossdev.comm.engines.gloo import GlooCommunicator

HEADER = struct.Struct("6Q")  # Gloo's: bytes in all, opcode, slot, offset, length, remote offset.
DATA, SEND_READY, RECEIVE_READY = 1, 2, 3


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def communicator(connection):
    """Worker 0 of two, on `connection`."""
    return GlooCommunicator(0, ["worker 0", "worker 1"], [-1, connection.fileno()])


@contextlib.contextmanager
def mirrored(change=lambda header, payload: HEADER.pack(*header) + payload):
    """Gives a Communicator whose peer answers each message with `change(header, payload)`."""
    ours, theirs = connected_pair()
    theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def reflect():
        with theirs, theirs.makefile("rb") as stream, contextlib.suppress(ConnectionError):
            while raw := stream.read(HEADER.size):
                header = HEADER.unpack(raw)
                theirs.sendall(change(header, stream.read(header[0] - HEADER.size)))

    peer = threading.Thread(target=reflect, daemon=True)
    peer.start()
    with ours:
        comm = communicator(ours)
    with contextlib.closing(comm):
        yield comm
    peer.join()


def replacing(old, new):
    """A `change` of those bytes, wherever a payload holds them."""
    return lambda header, payload: HEADER.pack(*header) + payload.replace(old, new)
