"""The messages of the control channel.

A worker says hello and is welcomed. From then on it sends requests, each with its updated values
by topic, and worker 0 answers each with the posts of all workers that are new to that worker.
"""

from typing import Any

from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.schemas import Schema, integer, list_of, record, text
from tf_crossdev.cluster.spec import MAX_WORKERS
from tf_crossdev.errors import CrossDevError, Fault

VERSION = 6  # Of the messages between workers, and of their shared memory's layout.
MAX_REQUEST_BYTES = 4 << 20
MAX_ANSWER_BYTES = 1 << 30
MAX_TOPICS = 64  # For each worker.

token = schemas.matching("[0-9a-f]{32}")
welcome = schemas.one_of(record(token=token), record(error=text), record(later=schemas.boolean))

error_report = record(
    fault=integer(1, len(Fault)), ranks=list_of(integer(0, MAX_WORKERS - 1)), text=text
)
_seen = schemas.matching("[0-9a-f]{1,1024}")
_STATUS_BY_STATE = {
    "moving": record(state=text, seen=_seen),
    "waiting": record(state=text, seen=_seen, place=text),
    "away": record(state=text, seen=_seen, place=text, stack=text),
    "left": record(state=text, seen=_seen, place=text, collectives=schemas.optional(integer())),
    "failed": record(state=text, seen=_seen, error=error_report),
}


def report_of(error: CrossDevError) -> dict[str, Any]:
    return {"fault": int(error.fault), "ranks": list(error.ranks), "text": str(error)}


def error_from(report: dict[str, Any], rank: int, name: str) -> CrossDevError:
    """Returns the error for a worker's report. If the fault is only its own, it counts as lost."""
    is_common = report["fault"] in (Fault.MISMATCH, Fault.TIMEOUT, Fault.CONFIG)
    fault = Fault(report["fault"]) if is_common else Fault.LOST
    return fault.error(f"{name} has given up: {report['text']}", report["ranks"] or [rank])


def _is_post(topic: Any, value: Any) -> bool:
    """Checks the two topics that are read whenever they change. `Channel.share` checks the rest."""
    if topic == "status":
        schema = isinstance(value, dict) and _STATUS_BY_STATE.get(str(value.get("state")))
        return bool(schema and schema(value))
    return error_report(value) if topic == "error" else isinstance(topic, str)


def _are_updates(updates: Any) -> bool:
    return isinstance(updates, dict) and all(_is_post(*item) for item in updates.items())


request = record(version=integer(), updates=_are_updates, awaits=text)


def hello(size: int) -> Schema:
    return record(version=integer(), rank=integer(1, size - 1), left=text)


def answer(size: int) -> Schema:
    rank = integer(0, size - 1)

    def post(x: Any) -> bool:
        return isinstance(x, list) and len(x) == 3 and rank(x[1]) and _is_post(x[0], x[2])

    return record(version=integer(), posts=list_of(post), gone=list_of(rank), silent=list_of(rank))
