"""`tf_crossdev.ray.launch`: calls a function in the actors of a Ray placement group."""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tf_crossdev.cluster import blame
from tf_crossdev.cluster.elastic import membership, tickets
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import MAX_WORKERS, Address
from tf_crossdev.errors import ClusterConfigError
from tf_crossdev.launcher.function_calls import FunctionCall, Reply, checked_integer, execute
from tf_crossdev.launcher.serialization import Pickled
from tf_crossdev.launcher.workers import cluster_environment, default_environment

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ImportError('This needs Ray: pip install "tf_crossdev[ray]"') from error

_SECONDS_AFTER_A_FAILURE = 2.0  # The first failure to arrive may be a secondary one.


def launch(
    fn: Callable[..., Any],
    num_workers: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    max_restarts: int = 0,
    min_workers: int | None = None,
    resources_per_worker: Mapping[str, float] | None = None,
    timeout: float = 600.0,
) -> list[Any]:
    """Like `tf_crossdev.launch`, on the Ray cluster that this process is connected to.

    The workers are packed onto as few nodes as possible. As elsewhere in Ray, large arrays arrive
    read-only.

    Args:
      max_restarts: How often to start all workers again after one has failed, or its node has.
      min_workers: As for `MultiWorkerStrategy`. Only the workers that are left have results.
      resources_per_worker: Ray's resources, such as `{"CPU": 4, "GPU": 1}`; by default one CPU.
      timeout: Seconds to wait for Ray to find these resources.
    """
    count = checked_integer("num_workers", num_workers, 1, MAX_WORKERS)
    resources = {"CPU": 1.0, **(resources_per_worker or {})}
    call = FunctionCall(fn, args, kwargs, max_restarts, min_workers)
    environment = call.environment(count)
    stored = ray.put(_with_arrays(call.pickled, np.asarray))

    def attempt() -> dict[int, Reply]:
        with _actors(count, resources, timeout, environment) as actors:
            addresses, secret = [], secrets.token_hex(32)
            for rank, future in enumerate([actor.reserve_address.remote() for actor in actors]):
                try:
                    addresses.append(ray.get(future))
                except ray.exceptions.RayError as error:
                    return {rank: Reply(death=str(error))}
            calls = (x.run.remote(stored, addresses, rank, secret) for rank, x in enumerate(actors))
            return _wait_for_replies(list(calls), actors if environment else [])

    return call.run(attempt)


class _Actor:
    def reserve_address(self) -> Address:
        self._port = ReservedPort()
        return Address(ray.util.get_node_ip_address(), self._port.number)

    def run(self, call: Pickled, addresses: Sequence[Address], rank: int, secret: str) -> Reply:
        os.environ.update(cluster_environment(addresses, rank, secret))
        try:
            reply = execute(call)
        finally:  # Ray ends its actors without running the atexit handlers.
            if groups := sys.modules.get("tf_crossdev.comm.process_group"):
                groups.leave_all()
        pickled = _with_arrays(reply.pickled, np.asarray)
        is_secondary = blame.is_secondary(rank, blame.ranks)
        return reply._replace(pickled=pickled, is_secondary=is_secondary, report=self.report())

    def report(self) -> dict[str, Any]:
        return dict(tickets.latest_report)


def _with_arrays(pickled: Pickled | None, convert: Callable[[Any], Any]) -> Pickled | None:
    """Converts the buffers to NumPy arrays, which Ray keeps read-only in a node's shared memory."""
    return pickled and Pickled(pickled.data, [convert(buffer) for buffer in pickled.buffers])


@contextlib.contextmanager
def _actors(
    count: int, resources: dict[str, float], timeout: float, more: dict[str, str]
) -> Iterator[list[Any]]:
    group = ray.util.placement_group([resources] * count, "PACK")
    try:
        if not ray.wait([group.ready()], timeout=timeout)[0]:
            raise ClusterConfigError(
                f"In {timeout:g} s, Ray has found no room for {count} workers with {resources} "
                f"each. What is free: {ray.available_resources()}."
            )
        others, defaults = dict(resources), default_environment(max(1, int(resources["CPU"])))
        actor: Any = ray.remote(
            num_cpus=others.pop("CPU"),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
            runtime_env={"env_vars": {k: os.environ.get(k, x) for k, x in defaults.items()} | more},
            max_concurrency=2 if more else 1,  # An elastic job is asked for its `report` meanwhile.
        )(_Actor)
        bundles = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(count)]
        yield [actor.options(scheduling_strategy=bundle).remote() for bundle in bundles]
    finally:
        ray.util.remove_placement_group(group)  # That ends its actors.


def _wait_for_replies(futures: Sequence[Any], elastic: Sequence[Any]) -> dict[int, Reply]:
    """Returns the replies by rank, as they came. After a failure it waits only briefly for more.

    If the job's actors are `elastic`, those that it has outlived are left out.
    """
    pending = {future: rank for rank, future in enumerate(futures)}
    replies: dict[int, Reply] = {}
    lost: dict[int, Reply] = {}
    while pending:
        finished = [x.report for x in replies.values() if not x.has_failed and x.report]
        has_ended = any(reply.has_failed for reply in replies.values())
        has_ended |= bool(finished) and len(finished) == len(finished[0]["roster"])
        done, _ = ray.wait(list(pending), timeout=_SECONDS_AFTER_A_FAILURE)
        if has_ended and not done:
            break
        for future in done:
            rank, reply = pending.pop(future), _reply_of(future)
            is_lost = reply.report.get("state") == membership.OUT
            if reply.death and elastic:  # Before the job has formed, the others would wait for it.
                is_lost = bool(finished) or _has_formed([elastic[x] for x in pending.values()])
            (lost if is_lost else replies)[rank] = reply
    reports = [reply.report for reply in replies.values() if reply.report and not reply.has_failed]
    # Nobody has run what the function leaves to a chief that died after the last collective.
    has_chief = any(report["id"] == report["roster"][0][0] for report in reports)
    return replies if has_chief else replies | lost


def _reply_of(future: Any) -> Reply:
    try:
        reply: Reply = ray.get(future)
    except ray.exceptions.RayError as error:
        return Reply(death=str(error))
    return reply._replace(pickled=_with_arrays(reply.pickled, np.copy))


def _has_formed(actors: Sequence[Any]) -> bool:
    for actor in actors:
        with contextlib.suppress(ray.exceptions.RayError):
            return bool(ray.get(actor.report.remote(), timeout=10 * _SECONDS_AFTER_A_FAILURE))
    return False
