"""What our launcher and the workers of an elastic job tell each other."""

import contextlib
import json
import os
from typing import Any, NamedTuple

from tf_crossdev.cluster.control import connections, messages, schemas
from tf_crossdev.cluster.elastic.links import MEMBER, Member
from tf_crossdev.cluster.spec import MAX_WORKERS_PER_HOST
from tf_crossdev.errors import ClusterConfigError

LAUNCHER_VARIABLE = "TF_CROSSDEV_LAUNCHER"  # The launcher's name, and its number for the worker.
TICKET_VARIABLE = "TF_CROSSDEV_TICKET"
LAUNCHER_KEY = "launcher"  # It need not be secret: a local socket admits only its own user.

TICKET = schemas.record(
    token=messages.token,
    roster=schemas.list_of(MEMBER),
    first_size=schemas.integer(1),
    local_rank=schemas.integer(0, MAX_WORKERS_PER_HOST),
)
REPORT = schemas.record(
    state=schemas.text,  # One of `membership`'s, or RETIRED.
    id=messages.token,
    token=messages.token,
    number=schemas.integer(),  # Of the generation.
    roster=schemas.list_of(MEMBER),
    first_size=schemas.integer(1),
    min_workers=schemas.integer(1),
    obstacle=schemas.text,
    can_grow=schemas.boolean,
)
RETIRED = "retired"

latest_report: dict[str, Any] = {}  # This worker's.


class Ticket(NamedTuple):
    """What a newcomer needs to find a running job. It holds no secret."""

    token: str
    roster: list[Member]
    first_size: int  # The number of workers that the script has seen at its start.
    local_rank: int


def setting(name: str) -> str:
    """Returns a variable of the job's, except to a worker's child that has left the cluster."""
    is_apart = LAUNCHER_VARIABLE in os.environ and "TF_CONFIG" not in os.environ
    is_under_mpiexec = os.environ.get(LAUNCHER_VARIABLE, "").endswith("None")
    return "" if is_apart and not is_under_mpiexec else os.environ.get(name, "").strip()


def ticket_from(report: dict[str, Any]) -> dict[str, Any]:
    return {key: report[key] for key in ("token", "roster", "first_size")} | {"local_rank": 0}


def ticket() -> Ticket | None:
    """Returns the ticket of a worker that was started to join a running job."""
    if not (text := setting(TICKET_VARIABLE)):
        return None
    try:
        given = schemas.require(json.loads(text), TICKET, "its value")
    except ValueError as error:
        raise ClusterConfigError(f"{TICKET_VARIABLE} is the launcher's: {error}.") from None
    return Ticket(**given | {"roster": [Member(*fields) for fields in given["roster"]]})


def socket_of(launcher: str) -> str:
    return connections.local_name(f"job-{launcher}")


def own_number() -> int | None:
    """Returns the number before this worker's lines in the launcher's output."""
    number = setting(LAUNCHER_VARIABLE).partition(" ")[2]
    return int(number) if number.isdecimal() else None


def report(message: dict[str, Any]) -> None:
    """Returns when the launcher, if there is one, has taken note."""
    latest_report.update(message)
    if (number := own_number()) is not None:
        where = socket_of(os.environ[LAUNCHER_VARIABLE].partition(" ")[0])
        with contextlib.suppress(*connections.BROKEN):  # It then stops the job after a loss.
            connection, _ = connections.call(where, LAUNCHER_KEY, {"worker": number})
            with contextlib.closing(connection):
                connection.send(message)
                connection.receive(connections.MAX_HELLO_BYTES, connections.HANDSHAKE_SECONDS)
