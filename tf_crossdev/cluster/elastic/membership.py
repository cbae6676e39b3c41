"""Agrees on the workers of the next generation, with no worker that all depend on.

A generation has a number and a roster, its members in rank order. When its collectives have failed,
each member says that it is waiting. The first of those on the roster proposes the next, and the
others adopt any higher number that they hear of. Until a generation's rendezvous is over, some may
not have heard of it, so a proposal needs a quorum of the earlier rosters too.
"""

import time
from collections.abc import Callable
from typing import Any

from tf_crossdev.cluster.control import messages, schemas
from tf_crossdev.cluster.elastic.links import MEMBER, Links, Member, Peer
from tf_crossdev.cluster.elastic.quorum import has_quorum
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import MAX_ELASTIC_WORKERS, Address, Cluster
from tf_crossdev.errors import CrossDevError, Fault, WorkerLostError

WORKING, JOINING = "working", "joining"
WAITING, PAUSING = "waiting", "pausing"  # For the next generation: after a failure, or as planned.
LEFT, OUT = "left", "out"  # The first ends the job. The others can go on without the second.

_SECONDS_OF_GRACE = 0.5  # For a member that has had its timeout already.
_SECONDS_BETWEEN_BEATS, _SECONDS_OF_SILENCE = 0.2, 1.0  # While it waits.
_MOST_ATTEMPTS = 4  # At a rendezvous of the same members.
_STATUS = schemas.record(
    number=schemas.integer(),
    roster=schemas.list_of(MEMBER),
    port=schemas.integer(0, 65535),  # Of the rendezvous.
    state=schemas.matching("|".join([WORKING, JOINING, WAITING, PAUSING, LEFT, OUT])),
    cause=schemas.optional(messages.error_report),
    retires=schemas.boolean,
    done=schemas.integer(),  # Transactions.
    loop=schemas.integer(),  # The number of the loop that it runs, or is ready to join.
    notice=schemas.anything,  # What a newcomer must know of that loop.
    ping=schemas.integer(),
    pong=schemas.integer(),
)


class DismissedError(WorkerLostError):
    """This worker no longer belongs to the job."""


class JobEndedError(WorkerLostError):
    """No generation is going to follow. `done` counts the transactions of a member that left."""

    done = 0


class Membership:
    def __init__(
        self, key: str, host: str | None, label: int, least: int, alarm: Callable[[Any], None]
    ) -> None:
        """`alarm` gets an error, in any thread, when this generation has failed elsewhere."""
        self._key, self._least, self._alarm = key, least, alarm
        self.number, self._rosters = 0, [list[Member]()]  # The last is the current one.
        self._dismissal = ""
        self._links = links = Links(key, host, label, _STATUS, self._on_news)
        self.me, self.publish = links.me, links.publish
        self.publish(number=0, roster=[], port=0, state=JOINING, cause=None, retires=False)
        self.publish(done=0, loop=0, notice=None)

    @property
    def roster(self) -> list[Member]:
        return self._rosters[-1]

    @property
    def is_dismissed(self) -> bool:
        return bool(self._dismissal)

    def name(self, member: Member) -> str:
        return member.name(self.roster.index(member))

    def _peers(self, roster: list[Member]) -> list[Peer]:
        return [self._links.link(member) for member in roster if member != self.me]

    def _on_news(self, peer: Peer) -> None:
        status = peer.status
        if self.me not in self.roster:
            self._peers(_roster_of(status))
        elif status["number"] > self.number and self.me not in _roster_of(status):
            is_news = not (self._dismissal or self._links.status["retires"])
            self._dismissal = self._dismissal or (
                f"The other workers have gone on without {self.name(self.me)}, so it stops, and "
                "writes nothing more."
            )
            if is_news:
                self._alarm(DismissedError(self._dismissal))
        elif status["cause"] and status["number"] >= self.number and peer.member in self.roster:
            rank = self.roster.index(peer.member)
            self._alarm(messages.error_from(status["cause"], rank, self.name(peer.member)))

    # Entering a generation

    def adopt(self, number: int, roster: list[Member], port: int = 0) -> None:
        with self._links.changed:
            self.number, self._rosters = number, [*filter(None, self._rosters), roster]
            self.publish(number=number, roster=roster, port=port, state=WORKING, cause=None)
            self._peers(roster)

    def cluster(self) -> Cluster:
        """Returns the cluster as which the current generation meets."""
        first = Address(self.roster[0].address.host, self._links.status["port"])
        return Cluster(
            (first, *(member.address for member in self.roster[1:])),
            self.roster.index(self.me),
            job=f"generation {self.number}",
            is_regrouped=True,
            secret=self._key,
        )

    def require_all_coming(self) -> None:
        """Raises if a member is not going to finish the current generation's rendezvous."""
        self._require_undismissed()
        for peer in self._peers(self.roster):
            status, own = peer.status, self._links.status
            is_elsewhere = status.get("number", 0) >= self.number and any(
                status[key] != own[key] for key in ("number", "port", "cause")
            )
            if is_elsewhere or peer.is_cut or peer.has_died:
                message = f"{self.name(peer.member)} has not come to the rendezvous."
                raise WorkerLostError(message, ranks=[self.roster.index(peer.member)])

    def call_all(self) -> None:
        """Returns when it has called every member, or knows that it cannot."""
        with self._links.changed:
            peers = self._peers(self.roster)
            self._links.changed.wait_for(lambda: all(x.is_called or x.is_cut for x in peers))

    def confirm(self) -> list[Member]:
        """Follows a collective, which shows that all have adopted the generation.

        Returns the roster that was confirmed before.
        """
        with self._links.changed:
            former = {member for roster in self._rosters for member in roster} - {*self.roster}
            before, self._rosters = self._rosters[0], [self.roster]
            for member in former:
                self._links.drop(self._links.link(member))
        return before

    # Leaving a generation

    def regroup(
        self, cause: CrossDevError | None, timeout: float, done: int, retires: bool = False
    ) -> None:
        """Returns when it has adopted the next generation. Without a `cause`, that is planned."""
        state, report = (WAITING, messages.report_of(cause)) if cause else (PAUSING, None)
        patience = _SECONDS_OF_GRACE if cause and cause.fault is Fault.TIMEOUT else timeout
        start = beat = time.monotonic()
        with self._links.changed:
            self.publish(state=state, cause=report, done=done, retires=retires)
            while not self._adopt_newer():
                now = time.monotonic()
                present, missing = self._roll_call(now)
                is_hopeless = all(x.is_cut for x in missing) and now - start > _SECONDS_OF_GRACE
                is_due = not missing or is_hopeless or now - start > patience
                if is_due and self._propose(present, missing, is_planned=cause is None):
                    return
                if now - beat > _SECONDS_BETWEEN_BEATS:
                    beat = now
                    self.publish()
                self._links.changed.wait(_SECONDS_BETWEEN_BEATS / 4)

    def _adopt_newer(self) -> bool:
        self._require_undismissed()
        statuses = (peer.status for peer in self._links.peers.values() if peer.status)
        newest = max(statuses, key=lambda status: status["number"], default={"number": 0})
        if newest["number"] <= self.number or self.me not in _roster_of(newest):
            return False
        self.adopt(newest["number"], _roster_of(newest), newest["port"])
        return True

    def _require_undismissed(self) -> None:
        if self._dismissal:
            raise DismissedError(self._dismissal)

    def _gone(self) -> set[Member]:
        peers = self._links.peers.values()
        return {x.member for x in peers if x.has_died or x.status.get("state") in (LEFT, OUT)}

    def _roll_call(self, now: float) -> tuple[list[Member], list[Peer]]:
        """Returns the members that wait, and those that may still come. Raises if too few can."""
        gone, peers = self._gone(), self._peers(self.roster)
        for peer in (x for x in peers if x.status.get("state") == LEFT):
            error = JobEndedError(f"{self.name(peer.member)} has ended its part of the job.")
            error.done = peer.status["done"]
            raise error
        self._require_enough([member for member in self.roster if member not in gone])
        missing = [
            peer
            for peer in peers
            if peer.member not in gone
            and not (
                peer.status.get("state") in (WAITING, PAUSING)
                and peer.status["number"] == self.number
                and now - peer.heard_at < _SECONDS_OF_SILENCE
            )
        ]
        absent = gone.union(peer.member for peer in missing)
        return [member for member in self.roster if member not in absent], missing

    def _require_enough(self, members: list[Member]) -> None:
        if len(members) < self._least:
            raise JobEndedError(
                f"That leaves {len(members)} of the workers, and min_workers is {self._least}."
            )

    def _propose(self, present: list[Member], missing: list[Peer], *, is_planned: bool) -> bool:
        """Returns False if that is another member's turn."""
        retiring = {x.member for x in self._peers(present) if x.status["retires"]}
        retiring |= {self.me} if self._links.status["retires"] else set()
        staying = [member for member in present if member not in retiring]
        staying = staying if len(staying) >= self._least else present
        if len(self._rosters) > 2:  # A newcomer may be what has kept them from meeting, twice.
            staying = [member for member in staying if member in self._rosters[0]] or staying
        if staying[0] != self.me:
            return False
        if not all(has_quorum(roster, present, self._gone()) for roster in self._rosters):
            self._dismissal = (
                f"{self.name(self.me)} stops, and writes nothing more. It cannot reach "
                f"{', '.join(self.name(x.member) for x in missing) or 'enough of the workers'}, "
                "and that side may be going on. After a silence only the majority does, or the "
                "half that has the lowest rank."
            )
            raise DismissedError(self._dismissal)
        self._require_enough(staying)
        if self._rosters.count(staying) > _MOST_ATTEMPTS:
            raise JobEndedError("The workers that are left cannot all reach each other.")
        self._reserved = ReservedPort()
        roster = [*staying, *(self.newcomers() if is_planned else ())][:MAX_ELASTIC_WORKERS]
        self.adopt(self.number + 1, roster, self._reserved.number)
        return True

    def require_member(self, timeout: float) -> None:
        """Asks whether the others have gone on without this worker. It must precede a write."""
        with self._links.changed:
            ping = self._links.status["ping"] + 1
            self.publish(ping=ping)

            def is_answered() -> bool:
                self._require_undismissed()
                peers = self._links.peers.values()
                present = {self.me, *(x.member for x in peers if x.status.get("pong", 0) >= ping)}
                return all(has_quorum(roster, present, self._gone()) for roster in self._rosters)

            if self.me in self.roster and not self._links.changed.wait_for(is_answered, timeout):
                self._dismissal = (
                    f"{self.name(self.me)} stops, and writes nothing more. It has not reached the "
                    f"other workers in {timeout:g} s, and they may have gone on without it."
                )
                self._alarm(DismissedError(self._dismissal))
                raise DismissedError(self._dismissal)

    def leave(self, state: str, done: int) -> None:
        self.publish(state=state, cause=None, done=done)
        self._links.close()

    # Newcomers

    def newcomers(self) -> list[Member]:
        """Returns the workers that are ready to join the current loop."""
        with self._links.changed:
            return [
                peer.member
                for peer in self._links.peers.values()
                if peer.status.get("state") == JOINING
                and peer.status["loop"] == self._links.status["loop"] > 0
                and not (peer.has_died or peer.is_cut or peer.member in self.roster)
            ]

    def contact(self, members: list[Member]) -> None:
        """Has this newcomer follow the statuses of a job's members."""
        self._peers(members)

    def await_loop(self, loop: int) -> Any:
        """Returns the job's notice of that loop, or None if the job is past it."""
        with self._links.changed:
            while (job := self._job_status()).get("loop", 0) < loop:
                self._links.changed.wait()
            return job["notice"] if job["loop"] == loop else None

    def await_admission(self, loop: int) -> bool:
        """Returns whether it has adopted a generation. Otherwise the job is past the loop."""
        with self._links.changed:
            self.publish(loop=loop)
            while not self._adopt_newer():
                if self._job_status().get("loop", loop) != loop:
                    return False
                self._links.changed.wait()
            return True

    def _job_status(self) -> dict[str, Any]:
        """Returns the status of a member, or an empty one until any has answered."""
        gone, peers = self._gone(), self._links.peers.values()
        alive = [x for x in peers if x.member not in gone and not x.is_cut]
        alive = [x for x in alive if x.status.get("state") != JOINING]
        if not alive:
            raise JobEndedError("The job has ended, or cannot be reached, so nothing joins it.")
        return max((x.status for x in alive), key=lambda x: (x.get("number", 0), x.get("loop", 0)))


def _roster_of(status: dict[str, Any]) -> list[Member]:
    return [Member(*fields) for fields in status["roster"]]
