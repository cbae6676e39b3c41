"""Feeds bytes to the control channel's parsers. Each must take them or raise one of `BROKEN`.

test_malformed.py calls these with drawn messages. To fuzz them, install atheris and run

    python -m tests.cluster.control.fuzzing -max_total_time=300
"""

import contextlib
import json
import socket
import sys

from tf_crossdev.cluster import Address, Cluster
from tf_crossdev.cluster.control import connections, handshake, messages
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.control.coordinator import Coordinator
from tf_crossdev.cluster.control.watchdog import Progress, Watchdog
from tf_crossdev.errors import CrossDevError

SIZE = 3
CLUSTER = Cluster((Address("127.0.0.1", 1),), size=SIZE, secret="not used by any connection")
SESSION = handshake.SessionKeys(b"", b"", b"key", b"key")
HELLO = {"version": messages.VERSION, "rank": 1, "left": ""}
ERROR = {"fault": 1, "ranks": [2], "text": "because"}
UPDATES = [
    {"status": {"seen": "0", "state": "moving"}, "generation": 0},
    {"status": {"seen": "4", "state": "away", "place": "collective 1"}},
    {"status": {"seen": "0", "state": "left", "place": "collective 1", "collectives": 1}},
    {"status": {"seen": "0", "state": "failed", "error": ERROR}},
    {"error": ERROR},
]
REQUESTS = [{"version": 0, "updates": updates, "awaits": ""} for updates in UPDATES]
ANSWERS = [
    {"version": 1, "posts": [[k, 2, x] for k, x in updates.items()], "gone": [], "silent": [2]}
    for updates in UPDATES
]


@contextlib.contextmanager
def connection_that_receives(text, *, signed=True):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        (connections.Connection(theirs, SESSION).send_bytes if signed else theirs.sendall)(text)
        theirs.shutdown(socket.SHUT_WR)
        yield connections.Connection(ours, SESSION)


def as_unsigned_bytes(data):
    """Returns how many of the parsers that face strangers were taken in."""
    taken = []
    with contextlib.suppress(*connections.BROKEN):
        taken.append(handshake.verify("key", handshake.new_greeting(""), data))
    with (
        contextlib.suppress(*connections.BROKEN),
        connection_that_receives(data, signed=False) as connection,
    ):
        taken.append(connection.receive(messages.MAX_REQUEST_BYTES))
    return len(taken)


def as_hello(text):
    coordinator = Coordinator(CLUSTER, 0, 1)
    with contextlib.suppress(*connections.BROKEN), connection_that_receives(text) as connection:
        coordinator._serve(connection, connection.receive(connections.MAX_HELLO_BYTES))
    _require_valid_answer(coordinator)


def as_request(text):
    coordinator = Coordinator(CLUSTER, 0, 1)
    with contextlib.suppress(*connections.BROKEN), connection_that_receives(text) as connection:
        coordinator._serve(connection, HELLO)
    _require_valid_answer(coordinator)


def _require_valid_answer(coordinator):
    """What worker 0 passes on must not make the others drop it."""
    answer = coordinator.exchange(0, {"version": 0, "updates": {}, "awaits": ""})
    assert messages.answer(SIZE)(json.loads(json.dumps(answer)))


class _Unconnected(Channel):
    def _meet(self, local):
        pass


class _Unstarted(Watchdog):
    def _watch(self):
        pass


class _Stuck:
    def progress(self):
        return Progress(busy=True)

    def failure(self):
        return None

    def abort(self, error):
        assert isinstance(error, CrossDevError)


def as_answer(text):
    channel = _Unconnected(Cluster(CLUSTER.addresses, 1, size=SIZE, secret=CLUSTER.secret), 1)
    watchdog = _Unstarted(channel, _Stuck(), _Stuck())
    with connection_that_receives(text) as channel._connection:
        try:
            watchdog._check()
            watchdog._since -= 2  # Now it is past its timeout, and looks for who is late.
            watchdog._check()
            with contextlib.suppress(CrossDevError):
                channel.raise_if_any_is_lost()
        finally:
            watchdog.leave()


def _variants(message, value):
    """The message with each of its parts in turn replaced by the value."""
    yield value
    if isinstance(message, dict):
        for name, part in message.items():
            yield from (message | {name: x} for x in _variants(part, value))
    elif isinstance(message, list):
        for i, part in enumerate(message):
            yield from ([*message[:i], x, *message[i + 1 :]] for x in _variants(part, value))


HOLE = b'"hole"'
# Correct messages, each with a hole in place of one part, and their parsers.
TEMPLATES = [
    (parse, json.dumps(variant).encode())
    for parse, correct in [(as_hello, [HELLO]), (as_request, REQUESTS), (as_answer, ANSWERS)]
    for message in correct
    for variant in _variants(message, "hole")
]


def _fuzz(data):
    """The first byte picks a template, and the rest fill its hole."""
    if data:
        parse, template = TEMPLATES[data[0] % len(TEMPLATES)]
        parse(template.replace(HOLE, data[1:]))
    assert not as_unsigned_bytes(data)


if __name__ == "__main__":
    import atheris

    from tf_crossdev._util import log

    log.logger.setLevel("ERROR")
    atheris.instrument_all()
    atheris.Setup(sys.argv, _fuzz)
    atheris.Fuzz()
