"""The engine on TensorFlow's collective ops. It has no authentication, so "auto" skips it."""

import abc
import functools
import gc
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from tf_crossdev._util import _tf, log
from tf_crossdev.cluster import Address, Cluster, ReservedPort
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.cluster.control.watchdog import Progress, interruption
from tf_crossdev.comm import labels
from tf_crossdev.comm.communicator import Communicator, Tensors
from tf_crossdev.comm.engines.collective_ops import CollectiveOpBuilder
from tf_crossdev.comm.ordering import ProgramOrder
from tf_crossdev.errors import ClusterConfigError, CrossDevError, WorkerLostError

PORT_VARIABLE = "TF_CROSSDEV_ENGINE_PORT"
_SECONDS_FOR_DIAGNOSIS = 5.0  # For the watchdog to find out who has broken a connection.

Body = Callable[[CollectiveOpBuilder, list[tf.Tensor]], list[tf.Tensor]]


class _TensorFlowCommunicator(Communicator):
    engine = "collective"
    _gpu: str | None = None

    @abc.abstractmethod
    def _run(
        self, operation: str, label: str, body: Body, tensors: Tensors, optional: bool = False
    ) -> Tensors: ...

    def _all_reduce(
        self, tensors: list[tf.Tensor], divisor: int, label: str, widen: bool = True
    ) -> Tensors:
        body = functools.partial(
            CollectiveOpBuilder.all_reduce, divisor=divisor, label=label, widen=widen, gpu=self._gpu
        )
        return self._run("all-reduce", label, body, tensors)

    def _all_reduce_narrow(self, tensors: list[tf.Tensor], label: str) -> Tensors:
        return self._all_reduce(tensors, 1, label, widen=False)

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        body = functools.partial(CollectiveOpBuilder.all_gather, optional=optional, label=label)
        *joined, rows = self._run("all-gather", label, body, tensors, optional)
        return joined, rows

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        body = functools.partial(CollectiveOpBuilder.broadcast, root=root, label=label)
        return self._run("broadcast", label, body, tensors)


class SessionCommunicator(_TensorFlowCommunicator):
    """Adds ops to a session's graph, for servers that already run. It starts and holds nothing."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self.rank, self.size, self._timeout = cluster.rank, cluster.size, timeout
        self._names = [cluster.name(rank) for rank in range(cluster.size)]
        self._device = "/job:{}/task:{}/device:CPU:0".format(*cluster.task(cluster.rank))

    def _run(
        self, operation: str, label: str, body: Body, tensors: Tensors, optional: bool = False
    ) -> Tensors:
        # Collectives are matched by their number in the graph, so they may run in any order. An
        # optional one may be missing on other workers, so it shares the next one's number.
        with tf.init_scope():
            graph = tf.compat.v1.get_default_graph()
        earlier = graph.get_collection_ref(("tf_crossdev", self._device, "collectives"))
        last_optional = tf.compat.v1.get_collection_ref(("tf_crossdev", self._device, "optional"))
        ops = CollectiveOpBuilder(
            self.rank, self._names, len(earlier) + 1, len(earlier), self._timeout
        )
        with tf.device(self._device), tf.control_dependencies(last_optional):
            results = body(ops, list(tensors))
        last_optional[:] = results if optional else []
        if not optional:
            earlier.append(label)
        return results

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds


class CollectiveCommunicator(_TensorFlowCommunicator):
    """Runs each collective eagerly, also in a `tf.function`, so that failures can be named."""

    def __init__(self, rank: int, names: Sequence[str]) -> None:
        self.rank, self.size, self._names = rank, len(names), names
        self._order = ProgramOrder()
        self._running = threading.Lock()
        self._failed = threading.Event()
        self._failure: CrossDevError | None = None
        self._progress = Progress(waited=[0.0] * self.size)
        self._process = os.getpid()

    def use_gpu(self, device: str) -> None:
        self._gpu = device

    def _run(
        self, operation: str, label: str, body: Body, tensors: Tensors, optional: bool = False
    ) -> Tensors:
        def eagerly(*own: tf.Tensor) -> list[tf.Tensor]:
            with tf.device("/device:CPU:0"), _tf.stop_recording():
                return self._guarded(labels.title(operation, label), body, list(own), optional)

        if tf.executing_eagerly():
            return eagerly(*tensors)
        dtypes = [x.dtype for x in tensors] + [tf.int64] * (operation == "all-gather")

        def call() -> list[tf.Tensor]:
            with tf.device(self._gpu):
                own = [tf.stop_gradient(tensor) for tensor in tensors]
                return list(tf.py_function(_tf.unconverted(eagerly), own, dtypes))

        return self._order.enclose(call)

    def _guarded(self, title: str, body: Body, tensors: list[tf.Tensor], optional: bool) -> Any:
        """Runs `body`, counts its progress, and turns whatever it raises into our failure."""
        me = self._names[self.rank]
        if os.getpid() != self._process:
            raise CrossDevError("A forked process cannot take part in its parent's reductions.")
        if not self._running.acquire(blocking=False):
            advice = "Run all reductions from one thread."
            self.abort(CrossDevError(f"{me} started two collectives at once.\n{advice}"))
        if self._failure:
            raise self._failure
        before, start = self._progress, time.monotonic()
        place = f"collective {before.collectives + 1} ({title})"
        self._progress = before._replace(steps=before.steps + 1, busy=True, place=place)
        ops, completed = CollectiveOpBuilder(self.rank, self._names, before.collectives + 1), False
        try:
            results = body(ops, tensors)
            completed = not (optional and results[-1][0, 0] < 0)
            return results
        except CrossDevError as error:
            self._record(error)
        except tf.errors.OpError as error:
            self._failed.wait(_SECONDS_FOR_DIAGNOSIS)
            self.abort(WorkerLostError(f"{me} lost a connection in {place}: {error.message}"))
        except BaseException:
            self.abort(interruption(me, place))
            raise
        finally:
            waited = list(before.waited)
            waited[self.rank] += time.monotonic() - start
            count, sent = before.collectives + completed, before.bytes_sent + ops.bytes_sent
            steps = before.steps + 2
            self._progress = Progress(count, sent, waited, steps, False, place, sum(waited))
            self._running.release()
        assert self._failure is not None
        raise self._failure

    def _record(self, error: CrossDevError) -> None:
        if not self._failed.is_set():
            self._failure = error
            self._failed.set()

    def failure(self) -> CrossDevError | None:
        return self._failure

    def abort(self, error: CrossDevError) -> None:
        self._record(error)
        if self._progress.busy:
            _tf.context().abort_collective_ops(tf.errors.ABORTED, str(error))

    def progress(self) -> Progress:
        return self._progress

    def close(self) -> None:
        self.abort(CrossDevError(f"{self._names[self.rank]} has closed this group of workers."))
        if _server.user is self:
            _server.user = None


class _Server:
    """TensorFlow's server for this process. It cannot stop, but it can join another group."""

    def __init__(self) -> None:
        self.port: int | None = None
        self.task: int | None = None
        self._reserved: ReservedPort | None = None
        self.user: CollectiveCommunicator | None = None

    def choose_port(self, task: int) -> int:
        if self.user is not None and self.user.failure() is None:
            raise CrossDevError(
                "The collective engine serves one cluster at a time; close the other."
            )
        if task != self.task:
            gc.collect()
            if any(
                issubclass(type(item), tf.Variable | tf.data.Dataset) for item in gc.get_objects()
            ):
                raise CrossDevError(
                    "The collective engine renames this process's devices, which would break the "
                    "variables and datasets that already exist. Make the strategy first."
                )
        if self.port is not None:
            return self.port
        if given := os.environ.get(PORT_VARIABLE, "").strip():
            return Address.parse(f"localhost:{given}", f"With {PORT_VARIABLE}, the address").port
        self._reserved = ReservedPort()
        return self._reserved.number

    def join(self, task: int, addresses: Sequence[Address]) -> None:
        hosts, port = [address.host for address in addresses], addresses[task].port
        inherited = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [inherited, *hosts]))  # noqa: SIM112
        context = _tf.context()
        context.ensure_initialized()
        config = context.config
        config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
        config.device_filters[:] = [f"/job:worker/task:{task}"]
        definition = tf.train.ServerDef(
            cluster=tf.train.ClusterSpec({"worker": list(map(str, addresses))}).as_cluster_def(),
            job_name="worker",
            task_index=task,
            protocol="grpc",
            default_session_config=config,
            port=port,
        )
        # TensorFlow warns of the danger that `choose_port` has ruled out.
        is_relevant = lambda record: "after program startup" not in record.getMessage()  # noqa: E731
        logging.get_absl_logger().addFilter(is_relevant)
        try:
            context.enable_collective_ops(definition)
        except tf.errors.OpError as error:
            raise ClusterConfigError(
                f"TensorFlow's server cannot start on port {port} ({error.message}). "
                f"Set {PORT_VARIABLE} to a free one, or leave it unset."
            ) from None
        finally:
            logging.get_absl_logger().removeFilter(is_relevant)
        if self.port is None:
            log.warning(
                f'engine="collective" has opened TensorFlow\'s gRPC server on port {port} of every '
                "interface, until this process ends. It asks for no key and runs any graph that "
                "it is sent, so keep strangers from that port."
            )
        self.port, self.task, self._reserved = port, task, None


_server = _Server()


def connect(rendezvous: Rendezvous, members: Sequence[int]) -> CollectiveCommunicator | None:
    """All workers call it, but only the members get a Communicator."""
    if rendezvous.rank not in members:
        rendezvous.share("collective", 1, schemas.port)  # Nobody will call that.
        rendezvous.share("serving", None)
        return None
    task = members.index(rendezvous.rank)
    ports = rendezvous.share("collective", _server.choose_port(task), schemas.port)
    _server.join(task, [Address(rendezvous.ips[rank], ports[rank]) for rank in members])
    rendezvous.share("serving", None)
    _server.user = CollectiveCommunicator(task, [rendezvous.names[rank] for rank in members])
    return _server.user
