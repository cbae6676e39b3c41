"""The messages of the control channel.

A worker says hello and is welcomed. From then on it sends requests, each with its news by topic,
and worker 0 answers each with the notices that are new to that worker.
"""

from typing import Any

from tf_crossdev.membership.schemas import (
    Schema,
    anything,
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

_topic = matching(r"[\w -]{1,64}")
_seen = matching("[0-9a-f]{1,1024}")
# These are read whenever they change. `Channel.share` checks the others.
_BY_TOPIC = {
    "error": tuple_of(text, text),
    "status": one_of(
        record(seen=_seen, state=matching("moving")),
        record(seen=_seen, state=matching("waiting|away"), place=text),
        record(seen=_seen, state=matching("left"), place=text, rounds=optional(integer())),
        record(seen=_seen, state=matching("failed"), kind=text, why=text),
    ),
}


def hello(size: int) -> Schema:
    return record(version=integer(), rank=integer(1, size - 1), left=text)


def _is_notice(topic: Any, value: Any) -> bool:
    return _topic(topic) and _BY_TOPIC.get(topic, anything)(value)


def _is_news(news: Any) -> bool:
    return isinstance(news, dict) and all(_is_notice(*item) for item in news.items())


request = record(version=integer(), news=_is_news, awaits=text)


def answer(size: int) -> Schema:
    rank = integer(0, size - 1)
    triple = tuple_of(anything, rank, anything)
    notices = list_of(lambda notice: triple(notice) and _is_notice(notice[0], notice[2]))
    return record(version=integer(), notices=notices, gone=list_of(rank), silent=list_of(rank))
