"""A Communicator whose workers go on when one is lost, and take in new ones.

Work that makes collectives is a transaction, and ends with a barrier. After a loss the survivors
form the next generation, and compare how many transactions each has seen end. If one has seen this
one end, all have its result. Otherwise they repeat it.

So between two transactions one worker may already be in the next generation, and another not. Code
there must not let the rank, the size or the generation decide which collectives it makes.
"""

import collections
import contextlib
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import tensorflow as tf

from tf_crossdev._util import context, log
from tf_crossdev._util.files import staging
from tf_crossdev.cluster import job_keys
from tf_crossdev.cluster.control import listening, startup_wait
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.cluster.elastic import membership, tickets
from tf_crossdev.cluster.elastic.links import Member
from tf_crossdev.cluster.elastic.membership import DismissedError, JobEndedError, Membership
from tf_crossdev.cluster.spec import Cluster, derive_key
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator, Result
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.comm.engines.portable import PortableCommunicator
from tf_crossdev.errors import CrossDevError, Fault

# Gives all workers the result of the worker with this rank, which also passes its own.
CatchUp = Callable[[int, Any], Any]

_LOSSES = (Fault.LOST, Fault.TIMEOUT)
_loops = collections.Counter[Cluster]()  # Over all strategies that the script has made.


def cannot_go_on(what: str) -> str:
    return (
        f"min_workers has no effect with {what}. If a worker is lost the job stops, and a restart "
        "resumes from its BackupAndRestore."
    )


class ElasticCommunicator:
    """Stands for the Communicator of the current generation, whose `ProcessGroup` it replaces."""

    is_elastic, is_lone, is_in_transaction = True, False, False

    def __init__(self, group: Any, min_workers: int, ticket: tickets.Ticket | None) -> None:
        """All workers of the group make it together. With a `ticket`, the group is a newcomer's."""
        self.group, self.min_workers = group, min_workers
        self.done = self.joined_at = 0  # Transactions.
        self.obstacle = ""  # What keeps the job from going on after a loss.
        self.is_newcomer = ticket is not None  # Until it has the job's state.
        self.has_left = self._can_grow = False
        self.on_becoming_chief: list[Callable[[], None]] = []
        self._apart: Communicator | None = None
        self._portable, self._process = PortableCommunicator(), os.getpid()
        self._earlier = Progress(waited=[0.0])  # The totals of earlier generations.
        label = f"a new strategy\tmin_workers={min_workers}"
        self._token = token = (
            ticket.token
            if ticket
            else any_tensor.share(group.comm, secrets.token_hex(16), label)[0]
        )
        secret = group.origin.secret or job_keys.job_key(group.cluster, local=group.ip is None)
        key, host = derive_key(secret, "members", token), listening.interface_address() or group.ip
        ports = [address.port for address in group.origin.addresses]
        port = ports[group.rank] if ports[group.rank :] and not ticket else 1 + os.getpid() % 65535
        self._first_size = ticket.first_size if ticket else group.origin.size
        self.members = Membership(key, host, port, min_workers, self._on_alarm)
        if ticket:
            self.members.contact(ticket.roster)
        else:
            everyone = any_tensor.share(group.comm, self.members.me, label)
            self.members.adopt(1, [Member(*fields) for fields in everyone])
            self.members.call_all()
            group.comm.barrier(label)
            self._report()
        staging.guards.append(self.require_member)

    def _on_alarm(self, error: CrossDevError) -> None:
        self.group.comm.abort(error)
        if isinstance(error, DismissedError):  # The launcher must know, also if the script hangs.
            threading.Thread(target=self._report, args=[membership.OUT], daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._apart or self.group.comm, name)

    @property
    def generation(self) -> int:
        return -1 if self._apart else self.members.number

    @property
    def job_id(self) -> int:
        return int(self._token[:15], 16)

    @property
    def moment(self) -> int:
        return self.done

    def own_errors(self) -> contextlib.AbstractContextManager[None]:
        return Communicator.own_errors(cast(Communicator, self))

    def portable(self) -> Communicator | None:
        if self.obstacle or not self.is_one_host:
            return None
        self._portable.follow(self.group.comm)
        return self._portable

    def rule_out(self, what: str) -> None:
        if self.is_newcomer:
            raise CrossDevError(f"No worker can join a job with {what}.")
        if not self.obstacle:
            self.obstacle = what
            log.job_warning(cannot_go_on(what), self.rank)
            self._report()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Encloses what a newcomer does by itself, since the others have done it already."""
        before, self._apart = self._apart, LocalCommunicator()
        try:
            yield
        finally:
            self._apart = before

    def progress(self) -> Progress:
        now, earlier = self.group.comm.progress(), self._earlier
        waited = list(now.waited)
        waited[self.group.comm.rank] += earlier.waited[0]
        return now._replace(
            collectives=now.collectives + earlier.collectives,
            bytes_sent=now.bytes_sent + earlier.bytes_sent,
            waited=waited,
            blocked=now.blocked + earlier.blocked,
        )

    def stats(self) -> dict[str, Any]:
        return Communicator.stats(cast(Communicator, self))

    # Transactions

    def transact(self, work: Callable[[], Result], catch_up: CatchUp | None = None) -> Result:
        """Work that cannot be done twice needs `catch_up`, for when only some have finished it."""
        if self.is_in_transaction or self.obstacle or self._apart or not tf.executing_eagerly():
            return work()
        results: list[Any] = []  # One, once the work is done.
        root = None
        while True:
            self.is_in_transaction = True
            try:
                if root is not None and catch_up is not None:
                    results = [catch_up(root, results[0] if results else None)]
                else:
                    results = []
                    results.append(work())
                self.group.comm.count([0], "the end of a transaction")
                break
            except (CrossDevError, tf.errors.OpError):
                if (failure := self.failure()) is None:
                    raise
            finally:
                self.is_in_transaction = False
            has_ended, root = self._recover(failure, bool(results))
            if has_ended:
                break
        self.done += 1
        return cast(Result, results[0])

    def _recover(self, failure: CrossDevError, has_result: bool) -> tuple[bool, int | None]:
        """Returns whether the transaction has ended anywhere, and a rank that has its result."""
        if self.has_left or self.obstacle or failure.fault not in _LOSSES:
            self.leave()
            raise failure from None
        try:
            self._regroup(failure)
            dones, have_results = self._meet(failure, has_result)
        except JobEndedError as ending:
            self.leave()
            if ending.done > self.done:  # That worker needed nothing more of the job.
                return True, None
            raise failure.fault.error(f"{failure}\n{ending}", failure.ranks) from None
        except DismissedError as dismissal:
            self.leave()
            cause = "" if str(failure) == str(dismissal) else f"{failure}\n"
            raise failure.fault.error(f"{cause}{dismissal}", failure.ranks) from None
        return max(dones) > self.done, have_results.index(1) if any(have_results) else None

    # Changing the workers

    def resize(self, generation: int, *, retires: bool) -> None:
        """Admits the newcomers that are ready, and ends the workers that retire.

        All workers call it after a transaction of that generation.
        """
        if generation != self.generation:  # A loss has come between, and they have met already.
            return
        try:
            self._regroup(None, retires)
            self._meet(None, False)
        except (DismissedError, JobEndedError) as error:
            self.leave(retires=retires and isinstance(error, DismissedError))
            if not retires:
                raise
            sys.exit(128 + signal.SIGTERM)

    @property
    def loops(self) -> int:
        """How many loops that can be joined the script has begun."""
        return _loops[self.group.origin]

    def begin_loop(self) -> int:
        _loops[self.group.origin] += 1
        return self.loops

    def advertise(self, loop: int, notice: Any) -> None:
        """Tells newcomers which loop they can join, and what they need to get ready for it."""
        self.members.publish(loop=loop, notice=notice)
        if not self._can_grow:
            self._can_grow = True
            self._report()

    def join(self, loop: int) -> bool:
        """Waits until the job admits this newcomer to that loop. Returns False if it is past it."""
        if is_admitted := self.members.await_admission(loop):
            self.done = max(self._meet(None, False)[0])
        return is_admitted

    def note_state_taken(self) -> None:
        self.is_newcomer = False
        os.environ.pop(tickets.TICKET_VARIABLE, None)
        self._report()

    def _regroup(self, cause: CrossDevError | None, retires: bool = False) -> None:
        start = time.monotonic()
        self.members.regroup(cause, self.group.timeout, self.done, retires)
        self._add_waiting(time.monotonic() - start)

    def _meet(self, cause: CrossDevError | None, has_result: bool) -> tuple[list[int], list[int]]:
        """Connects the adopted generation, or a later one. Returns two lists of `_compare`."""
        was_chief = self.group.is_chief
        while True:
            try:
                self._connect()
                dones, have_results, are_new = self._compare(has_result)
                break
            except DismissedError:
                raise
            except CrossDevError as error:
                if error.fault not in _LOSSES:
                    self.leave()
                    raise
                self._regroup(error)
        if are_new[0]:
            raise JobEndedError("No worker that has the job's state is left.")
        self._announce(self.members.confirm(), cause)
        self._report()
        if self.group.is_chief and not was_chief:
            for observer in self.on_becoming_chief:
                observer()
        return dones, have_results

    def _connect(self) -> None:
        start, totals = time.monotonic(), self.progress()
        with context.setting(startup_wait.guard, self.members.require_all_coming):
            self.group = self.group.successor(self.members.cluster())
        self.members.call_all()
        self._earlier = totals._replace(waited=[sum(totals.waited)])
        self._add_waiting(time.monotonic() - start)

    def _compare(self, has_result: bool) -> list[list[int]]:
        """Returns, by rank, the transactions that have ended, who has a result, and who is new."""
        own, size = [0 if self.is_newcomer else self.done, has_result, self.is_newcomer], self.size
        sums = self.count([x * (i == self.rank) for x in own for i in range(size)], "a new group")
        return [sums[i * size : (i + 1) * size] for i in range(len(own))]

    def _add_waiting(self, seconds: float) -> None:
        (waited,), blocked = self._earlier.waited, self._earlier.blocked
        self._earlier = self._earlier._replace(waited=[waited + seconds], blocked=blocked + seconds)

    def _announce(self, before: list[Member], cause: CrossDevError | None) -> None:
        now = self.members.roster
        names = [x.name(rank) for rank, x in enumerate(before) if x not in now]
        joined = len(now) - len(before) + len(names)
        changes = [f"{'lost' if cause else 'retired'} {', '.join(names)}"] if names else []
        changes += [f"admitted {joined} more"] if joined else []
        chief = ""
        if now[0] in before[1:]:
            chief = f" The chief is now the former worker {before.index(now[0])}."
        message = (
            f"{' and '.join(changes) or 'connected anew'}. The job goes on with {len(now)} "
            f"worker{'s' * (len(now) > 1)}.{chief}"
        )
        log.job_warning(message + (f"\nThe cause: {cause}" if cause else ""), self.rank)

    def _report(self, state: str = membership.WORKING) -> None:
        members = self.members
        tickets.report(
            {
                "state": membership.JOINING if self.is_newcomer else state,
                "id": members.me.id,
                "token": self._token,
                "number": members.number,
                "roster": members.roster,
                "first_size": self._first_size,
                "min_workers": self.min_workers,
                "obstacle": self.obstacle,
                "can_grow": self._can_grow,
            }
        )

    def require_member(self) -> None:
        """Raises unless this worker may still write the job's files."""
        if os.getpid() == self._process and (self.members.is_dismissed or not self.has_left):
            self.members.require_member(self.group.timeout)

    def leave(self, *, retires: bool = False) -> None:
        """Tells the others, who then stop too, unless they can do without this worker."""
        if self.has_left or os.getpid() != self._process:
            return
        self.has_left = True
        state = membership.OUT if self.members.is_dismissed or self.is_newcomer else membership.LEFT
        self._report(tickets.RETIRED if retires else state)
        self.members.leave(state, self.done)
        if not self.members.is_dismissed:
            staging.guards.remove(self.require_member)
