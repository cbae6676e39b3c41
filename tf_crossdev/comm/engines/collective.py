"""TensorFlow's collectives as an engine. Its server admits anyone, so "auto" never takes it."""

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
from tf_crossdev.cluster.control.rendezvous import Generation
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.comm.communicator import Communicator, Tensors
from tf_crossdev.comm.engines.collective_ops import CollectiveRound
from tf_crossdev.comm.ordering import Order
from tf_crossdev.errors import ClusterConfigError, CrossDevError, WorkerLostError

PORT_VARIABLE = "TF_CROSSDEV_ENGINE_PORT"
_SECONDS_FOR_A_VERDICT = 5.0  # From the control channel, on who has broken a connection.

Body = Callable[[CollectiveRound, list[tf.Tensor]], list[tf.Tensor]]


class _Collectives(Communicator):
    engine = "collective"
    _gpu: str | None = None

    def _run(self, operation: str, label: str, body: Body, tensors: list[tf.Tensor]) -> Tensors:
        raise NotImplementedError

    def _all_reduce(
        self, tensors: list[tf.Tensor], divisor: int, label: str, widen: bool = True
    ) -> Tensors:
        def body(round_: CollectiveRound, own: list[tf.Tensor]) -> list[tf.Tensor]:
            return round_.all_reduce(own, divisor, label, widen=widen, gpu=self._gpu)

        return self._run("all-reduce", label, body, tensors)

    def _all_reduce_narrow(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return self._all_reduce(tensors, divisor, label, widen=False)

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        operation = "optional all-gather" if optional else "all-gather"
        *joined, rows = self._run(
            operation, label, lambda round_, own: round_.all_gather(own, optional, label), tensors
        )
        return joined, rows

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        return self._run(
            "broadcast", label, lambda round_, own: round_.broadcast(own, root, label), tensors
        )


class SessionCommunicator(_Collectives):
    """Adds ops to a session's graph, for servers that already run. It starts and holds nothing."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self.rank, self.size, self._timeout = cluster.rank, cluster.size, timeout
        self._names = [cluster.name(rank) for rank in range(cluster.size)]
        self._device = "/job:{}/task:{}/device:CPU:0".format(*cluster.task(cluster.rank))

    def _run(self, operation: str, label: str, body: Body, tensors: list[tf.Tensor]) -> Tensors:
        # Rounds are matched by their number in the graph, so they may run in any order. An
        # optional round may be missing on other workers, so it shares the next one's number.
        with tf.init_scope():
            graph = tf.compat.v1.get_default_graph()
        earlier = graph.get_collection_ref(("tf_crossdev", self._device, "rounds"))
        optional = tf.compat.v1.get_collection_ref(("tf_crossdev", self._device, "optional"))
        round_ = CollectiveRound(
            self.rank, self._names, len(earlier) + 1, len(earlier), self._timeout
        )
        with tf.device(self._device), tf.control_dependencies(optional):
            results = body(round_, tensors)
        optional[:] = results if operation.startswith("optional") else []
        if not optional:
            earlier.append(label)
        return results

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds


class CollectiveCommunicator(_Collectives):
    """Runs each round eagerly, also from a `tf.function`, so that its failures can be named."""

    def __init__(self, rank: int, names: Sequence[str]) -> None:
        self.rank, self.size, self._names = rank, len(names), names
        self._order = Order()
        self._running = threading.Lock()
        self._failed = threading.Event()
        self._failure: CrossDevError | None = None
        self._progress = Progress(waited=[0.0] * self.size)
        self._process = os.getpid()

    def use_gpu(self, device: str) -> None:
        self._gpu = device if self.has_own_gpus else None

    def _run(self, operation: str, label: str, body: Body, tensors: list[tf.Tensor]) -> Tensors:
        def eagerly(*own: tf.Tensor) -> list[tf.Tensor]:
            with tf.device("/device:CPU:0"), _tf.stop_recording():
                return self._guarded(operation, label, lambda round_: body(round_, list(own)))

        if tf.executing_eagerly():
            return eagerly(*tensors)
        dtypes = [x.dtype for x in tensors] + [tf.int64] * operation.endswith("all-gather")

        def call() -> list[tf.Tensor]:
            with tf.device(self._gpu):
                own = [tf.stop_gradient(tensor) for tensor in tensors]
                return list(tf.py_function(_tf.unconverted(eagerly), own, dtypes))

        return self._order.enclose(call)

    def _guarded(self, operation: str, label: str, body: Callable[[CollectiveRound], Any]) -> Any:
        me = self._names[self.rank]
        if os.getpid() != self._process:
            raise CrossDevError("A forked process cannot take part in its parent's reductions.")
        if not self._running.acquire(blocking=False):
            self.abort(
                CrossDevError(
                    f"{me} started two rounds at once.\nRun all reductions from one thread."
                )
            )
        if self._failure:
            raise self._failure
        before, start = self._progress, time.monotonic()
        place = f"round {before.rounds + 1} ({', '.join(filter(None, [operation, label]))})"
        self._progress = before._replace(steps=before.steps + 1, busy=True, place=place)
        round_, completed = CollectiveRound(self.rank, self._names, before.rounds + 1), False
        try:
            results = body(round_)
            completed = not (operation.startswith("optional") and results[-1][0, 0] < 0)
            return results
        except CrossDevError as error:
            self._note(error)
        except tf.errors.OpError as error:
            self._failed.wait(_SECONDS_FOR_A_VERDICT)
            self.abort(WorkerLostError(f"{me} lost a connection in {place}: {error.message}"))
        except BaseException:
            self.abort(CrossDevError(f"{me} was interrupted in {place}."))
            raise
        finally:
            waited = list(before.waited)
            waited[self.rank] += time.monotonic() - start
            rounds, sent = before.rounds + completed, before.bytes_sent + round_.bytes_sent
            self._progress = Progress(rounds, sent, waited, before.steps + 2, False, place)
            self._running.release()
        assert self._failure is not None
        raise self._failure

    def _note(self, error: CrossDevError) -> None:
        if not self._failed.is_set():
            self._failure = error
            self._failed.set()

    def failure(self) -> CrossDevError | None:
        return self._failure

    def abort(self, error: CrossDevError) -> None:
        self._note(error)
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
        if self.port is None:
            given = os.environ.get(PORT_VARIABLE, "").strip()
            if not given:
                self._reserved = ReservedPort()
                return self._reserved.number
            return Address.parse(f"localhost:{given}", f"With {PORT_VARIABLE}, the address").port
        return self.port

    def join(self, task: int, addresses: Sequence[str]) -> None:
        hosts = [Address.parse(address, "address").host for address in addresses]
        inherited = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [inherited, *hosts]))  # noqa: SIM112
        context = _tf.context()
        context.ensure_initialized()
        config = context.config
        config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
        config.device_filters[:] = [f"/job:worker/task:{task}"]
        port = Address.parse(addresses[task], "address").port
        definition = tf.train.ServerDef(
            cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
            job_name="worker",
            task_index=task,
            protocol="grpc",
            default_session_config=config,
            port=port,
        )
        # TensorFlow warns of the danger that `choose_port` has ruled out.
        is_news = lambda record: "after program startup" not in record.getMessage()  # noqa: E731
        logging.get_absl_logger().addFilter(is_news)
        try:
            context.enable_collective_ops(definition)
        except tf.errors.OpError as error:
            raise ClusterConfigError(
                f"TensorFlow's server cannot start on port {port} ({error.message}). "
                f"Set {PORT_VARIABLE} to a free one, or leave it unset."
            ) from None
        finally:
            logging.get_absl_logger().removeFilter(is_news)
        if self.port is None:
            log.warning(
                f'engine="collective" has opened TensorFlow\'s gRPC server on port {port} of every '
                "interface, until this process ends. It asks for no key and runs any graph that "
                "it is sent, so keep strangers from that port."
            )
        self.port, self.task, self._reserved = port, task, None


_server = _Server()


def connect(generation: Generation, members: Sequence[int]) -> CollectiveCommunicator | None:
    """All workers call it, but only the members get a Communicator."""
    if generation.rank not in members:
        generation.share("collective", 1, schemas.port)  # Nobody will call that.
        generation.share("serving", None)
        return None
    task = members.index(generation.rank)
    ports = generation.share("collective", _server.choose_port(task), schemas.port)
    _server.join(task, [str(Address(generation.ips[rank], ports[rank])) for rank in members])
    generation.share("serving", None)
    _server.user = CollectiveCommunicator(task, [generation.names[rank] for rank in members])
    return _server.user
