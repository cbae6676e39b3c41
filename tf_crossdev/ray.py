"""Calls a function on workers that a Ray cluster starts. It needs the extra "ray"."""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import JOB_VARIABLE, MAX_WORKERS
from tf_crossdev.cluster.tf_config import format_tf_config
from tf_crossdev.errors import ClusterConfigError, WorkerLostError
from tf_crossdev.launcher import function_calls
from tf_crossdev.launcher.function_calls import Call, Failed, Reply
from tf_crossdev.launcher.serialization import Parcel
from tf_crossdev.launcher.workers import addresses_on, settings_for

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ImportError('This needs Ray: pip install "tf_crossdev[ray]"') from error

__all__ = ["launch"]

_SECONDS_FOR_THE_CAUSE = 2.0  # If one of its victims was quicker.


def launch(
    fn: Callable[..., Any],
    num_workers: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    max_restarts: int = 0,
    resources_per_worker: Mapping[str, float] | None = None,
    timeout: float = 600.0,
) -> list[Any]:
    """Like `tf_crossdev.launch`, on the Ray cluster that this process is connected to.

    The workers are packed onto as few nodes as possible. As elsewhere in Ray, large arrays arrive
    read-only.

    Args:
      fn: Any function, a closure or a lambda too.
      num_workers: How many workers to start.
      args: For `fn`.
      kwargs: For `fn`.
      max_restarts: How often to start all workers again after one has failed, or its node has.
      resources_per_worker: In Ray's words, such as `{"CPU": 4, "GPU": 1}`; by default one CPU.
      timeout: Seconds to wait for Ray to find these resources.
    """
    count = function_calls.whole_number("num_workers", num_workers, 1, MAX_WORKERS)
    max_restarts = function_calls.whole_number("max_restarts", max_restarts, 0, 1_000_000)
    resources = {"CPU": 1.0, **(resources_per_worker or {})}
    call = Call(fn, args, kwargs)
    parcel = ray.put(_for_ray(call.parcel))

    def attempt() -> list[Reply]:
        with _workers(count, resources, timeout) as workers:
            (port,) = _gather([workers[0].reserve_port.remote()], call)
            hosts = _gather([worker.host.remote() for worker in workers], call)
            addresses, secret = addresses_on(hosts, port), secrets.token_hex(32)
            places = [
                {"TF_CONFIG": format_tf_config(addresses, rank), JOB_VARIABLE: secret}
                for rank in range(count)
            ]
            pairs = zip(workers, places, strict=True)
            return _gather([worker.answer.remote(parcel, place) for worker, place in pairs], call)

    return call.results(attempt, max_restarts)


class _Worker:
    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    def reserve_port(self) -> int:
        self._port = ReservedPort()
        return self._port.number

    def answer(self, call: Parcel, environment: dict[str, str]) -> Reply:
        os.environ.update(environment)
        try:
            reply = function_calls.answer(call)
        finally:  # Ray ends its workers without the handlers for a program's exit.
            if groups := sys.modules.get("tf_crossdev.comm.process_group"):
                groups.leave_all()
        return reply._replace(parcel=reply.parcel and _for_ray(reply.parcel))


def _for_ray(parcel: Parcel) -> Parcel:
    """Ray keeps arrays in shared memory, once for each node."""
    return Parcel(parcel.data, [np.frombuffer(buffer, np.uint8) for buffer in parcel.buffers])


@contextlib.contextmanager
def _workers(count: int, resources: dict[str, float], timeout: float) -> Iterator[list[Any]]:
    group = ray.util.placement_group([resources] * count, "PACK")
    try:
        if not ray.wait([group.ready()], timeout=timeout)[0]:
            raise ClusterConfigError(
                f"In {timeout:g} s, Ray has found no room for {count} workers with {resources} "
                f"each. What is free: {ray.available_resources()}."
            )
        others = dict(resources)
        threads = settings_for(max(1, int(resources["CPU"])))
        options: dict[str, Any] = {
            "num_cpus": others.pop("CPU"),
            "num_gpus": others.pop("GPU", 0),
            "memory": others.pop("memory", None),
            "resources": others,
            "runtime_env": {"env_vars": {k: os.environ.get(k, x) for k, x in threads.items()}},
        }
        actor: Any = ray.remote(_Worker)
        places = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(count)]
        yield [actor.options(**options, scheduling_strategy=x).remote() for x in places]
    finally:
        ray.util.remove_placement_group(group)  # That ends its workers.


def _gather(futures: Sequence[Any], call: Call) -> list[Any]:
    """By rank."""
    ranks = {future: rank for rank, future in enumerate(futures)}
    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    while ranks:
        done, _ = ray.wait(list(ranks), timeout=_SECONDS_FOR_THE_CAUSE)
        if errors and not done:
            break
        for future in done:
            rank = ranks.pop(future)
            try:
                results[rank] = result = ray.get(future)
            except ray.exceptions.RayError as error:
                errors.append(WorkerLostError(f"worker {rank} ended without a result. {error}"))
                continue
            if isinstance(result, Reply) and result.trace is not None:
                errors.append(call.error_in(rank, result))
    if errors:
        raise Failed(errors)
    return [_writable(results[rank]) for rank in range(len(futures))]


def _writable(result: Any) -> Any:
    if not isinstance(result, Reply) or result.parcel is None:
        return result
    return Reply(Parcel(result.parcel.data, [x.copy() for x in result.parcel.buffers]))
