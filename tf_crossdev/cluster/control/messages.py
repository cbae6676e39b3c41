"""The messages of the control channel.

A worker says hello and is welcomed. From then on it sends requests, each with its news by topic,
and worker 0 answers each with the notices that are new to that worker.
"""

from typing import Any

from tf_crossdev.cluster.control.schemas import (
    Schema,
    boolean,
    integer,
    list_of,
    matching,
    one_of,
    optional,
    record,
    text,
    tuple_of,
)

VERSION = 3  # Of the messages between workers, and of their shared memory's layout.
MAX_REQUEST_BYTES = 4 << 20
MAX_ANSWER_BYTES = 1 << 30
MAX_TOPICS = 64  # Of each worker.

token = matching("[0-9a-f]{32}")
welcome = one_of(record(token=token), record(error=text), record(later=boolean))

_seen = matching("[0-9a-f]{1,1024}")
_STATUS_BY_STATE = {
    "moving": record(state=text, seen=_seen),
    "waiting": record(state=text, seen=_seen, place=text),
    "away": record(state=text, seen=_seen, place=text),
    "left": record(state=text, seen=_seen, place=text, rounds=optional(integer())),
    "failed": record(state=text, seen=_seen, kind=text, why=text),
}
_error = tuple_of(text, text)


def _is_notice(topic: Any, value: Any) -> bool:
    """Checks the two topics that are read whenever they change. `Channel.share` checks the rest."""
    if topic == "status":
        schema = isinstance(value, dict) and _STATUS_BY_STATE.get(str(value.get("state")))
        return bool(schema and schema(value))
    return _error(value) if topic == "error" else isinstance(topic, str)


def _is_news(news: Any) -> bool:
    return isinstance(news, dict) and all(_is_notice(*item) for item in news.items())


request = record(version=integer(), news=_is_news, awaits=text)


def hello(size: int) -> Schema:
    return record(version=integer(), rank=integer(1, size - 1), left=text)


def answer(size: int) -> Schema:
    rank = integer(0, size - 1)

    def notice(x: Any) -> bool:
        return isinstance(x, list) and len(x) == 3 and rank(x[1]) and _is_notice(x[0], x[2])

    ranks = list_of(rank)
    return record(version=integer(), notices=list_of(notice), gone=ranks, silent=ranks)
