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
from tf_crossdev.cluster.control.server import Board
from tf_crossdev.cluster.control.watchdog import Progress, Watchdog
from tf_crossdev.errors import CrossDevError

SIZE = 3
CLUSTER = Cluster((Address("127.0.0.1", 1),), size=SIZE, secret="not used by any connection")
SESSION = handshake.Session(b"", b"", b"key", b"key")
HELLO = {"version": messages.VERSION, "rank": 1, "left": ""}
NEWS = [
    {"status": {"seen": "0", "state": "moving"}, "came": 0},
    {"status": {"seen": "4", "state": "away", "place": "round 1"}},
    {"status": {"seen": "0", "state": "left", "place": "round 1", "rounds": 1}},
    {"status": {"seen": "0", "state": "failed", "kind": "MismatchError", "why": "because"}},
    {"error": ["ClusterConfigError", "because"]},
]
REQUESTS = [{"version": 0, "news": news, "awaits": ""} for news in NEWS]
ANSWERS = [
    {"version": 1, "notices": [[k, 2, x] for k, x in news.items()], "gone": [], "silent": [2]}
    for news in NEWS
]


@contextlib.contextmanager
def line_that_receives(text, *, signed=True):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        (connections.Line(theirs, SESSION).send_bytes if signed else theirs.sendall)(text)
        theirs.shutdown(socket.SHUT_WR)
        yield connections.Line(ours, SESSION)


def as_unsigned_bytes(data):
    """Returns how many of the parsers that face strangers were taken in."""
    taken = []
    with contextlib.suppress(*connections.BROKEN):
        taken.append(handshake.verify("key", handshake.new_greeting(""), data))
    with contextlib.suppress(*connections.BROKEN), line_that_receives(data, signed=False) as line:
        taken.append(line.receive(messages.MAX_REQUEST_BYTES))
    return len(taken)


def as_hello(text):
    board = Board(CLUSTER, 0, 1)
    with contextlib.suppress(*connections.BROKEN), line_that_receives(text) as line:
        board._serve(line, line.receive(connections.MAX_HELLO_BYTES))
    _require_sound(board)


def as_request(text):
    board = Board(CLUSTER, 0, 1)
    with contextlib.suppress(*connections.BROKEN), line_that_receives(text) as line:
        board._serve(line, HELLO)
    _require_sound(board)


def _require_sound(board):
    """What worker 0 passes on must not make the others drop it."""
    answer = board.exchange(0, {"version": 0, "news": {}, "awaits": ""})
    assert messages.answer(SIZE)(json.loads(json.dumps(answer)))


class _Unmet(Channel):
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
    channel = _Unmet(Cluster(CLUSTER.addresses, 1, size=SIZE, secret=CLUSTER.secret), 1)
    watchdog = _Unstarted(channel, _Stuck(), _Stuck(), 1)
    with line_that_receives(text) as channel._line:
        try:
            watchdog._look()
            watchdog._since -= 2  # Now it is past its timeout, and looks for who is late.
            watchdog._look()
            with contextlib.suppress(CrossDevError):
                channel.require_all_there()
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
