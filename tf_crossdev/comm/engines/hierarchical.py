"""A Communicator with two levels: within each host, and between the hosts' leaders."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import HALF_DTYPES, widen
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.comm import size_checks
from tf_crossdev.comm.communicator import (
    Communicator,
    CrossHostAllReduce,
    PendingAllReduce,
    RowBounds,
    Tensors,
)
from tf_crossdev.errors import CrossDevError


class HierarchicalCommunicator(Communicator):
    """Sends one copy of the data over the network for each host.

    Every collective is two on `local`, with one on `network` between them. Only a host's first
    worker, its leader, has a `network`.
    """

    def __init__(
        self,
        engine: str,
        rank: int,
        hosts: Sequence[Sequence[int]],
        local: Communicator,
        network: Communicator | None,
    ) -> None:
        """`hosts` lists the ranks of each host's workers."""
        self.engine, self.rank, self.size = engine, rank, sum(map(len, hosts))
        self._hosts, self._local, self._network = hosts, local, network
        self.host = local.host
        self._levels = [local] if network is None else [network, local]
        self._own_host = next(host for host in hosts if rank in host)
        self._ranks = [rank for host in hosts for rank in host]
        self._is_in_order = self._ranks == sorted(self._ranks)

    def count(self, numbers: Sequence[int], label: str) -> list[int]:
        sums = self._local.count(numbers, label)
        sums = [0] * len(sums) if self._network is None else self._network.count(sums, label)
        return self._local.count(sums, label)

    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return self._all_reduce_through(Communicator.all_reduce, tensors, divisor, label)

    def _all_reduce_through(
        self, crossing: CrossHostAllReduce, tensors: list[tf.Tensor], divisor: int, label: str
    ) -> Tensors:
        sums = self._local.all_reduce([widen(x) for x in tensors], label=_tagged(label, tensors))
        if self._network is not None:
            sums = crossing(self._network, sums, divisor=divisor, label=_tagged(label, tensors))
        return self._from_leader(sums, tensors, label)

    def start_all_reduce(
        self, tensors: Tensors, *, divisor: int, label: str, crossing: CrossHostAllReduce | None
    ) -> PendingAllReduce:
        tagged = _tagged(label, tensors)
        of_host = self._local.all_reduce([widen(x) for x in tensors], label=tagged)
        across = PendingAllReduce([], lambda _: of_host)
        if self._network is not None:
            across = self._network.start_all_reduce(
                of_host, divisor=divisor, label=tagged, crossing=crossing
            )

        def result(after: list[tf.Operation]) -> list[tf.Tensor]:
            sums = across.result(after)
            with tf.control_dependencies(after):  # The host's other workers wait in this one.
                return self._from_leader(sums, tensors, label)

        return PendingAllReduce([of_host[0], *across.started], result)

    def scattering(self, bounds: RowBounds) -> CrossHostAllReduce | None:
        """A leader gets the rows of its host, if those are one range."""
        if self._network is None or not self._is_in_order:
            return None
        firsts = [*(host[0] for host in self._hosts), self.size]
        return self._network.scattering([[own[x] for x in firsts if own] for own in bounds])

    def _from_leader(self, sums: Tensors, tensors: Tensors, label: str) -> list[tf.Tensor]:
        sums = [tf.cast(x, like.dtype) for x, like in zip(sums, tensors, strict=True)]
        return self._local.broadcast(sums, label=label)

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        label += f"\troot {root}"
        if root in self._own_host[1:]:
            tensors = self._local.broadcast(tensors, root=self._own_host.index(root), label=label)
        else:
            self._local.barrier(f"{label}\tbefore a broadcast")
        if self._network is not None:
            source = next(i for i, host in enumerate(self._hosts) if root in host)
            tensors = self._network.broadcast(tensors, root=source, label=label)
        return self._local.broadcast(tensors, label=label)

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        of_host, host_rows = self._local.all_gather(tensors, label=label, optional=optional)
        own = [*of_host, tf.transpose(host_rows)]  # The last has a row for each worker.

        def nothing() -> list[tf.Tensor]:
            return [x[:0] for x in own]

        def across() -> list[tf.Tensor]:
            if self._network is None:
                everything = nothing()
            else:
                everything = self._network.all_gather(own, label=label, optional=optional).tensors
            return self._local.all_gather(everything, label=label).tensors

        *joined, rows = tf.cond(host_rows[0, 0] < 0, nothing, across) if optional else across()
        count = tf.shape(rows)[0]
        cancelled = count == 0
        fit = size_checks.add_up(tf.transpose(rows), size_checks.heights(joined))
        fit &= (count == self.size) | (cancelled & optional)
        (rows,) = size_checks.required(fit, "counts that do not fit its rows", [rows])
        rows = tf.concat([rows, -tf.ones([self.size, len(tensors)], tf.int64)], 0)[: self.size]
        if not self._is_in_order:
            order = sorted(range(self.size), key=self._ranks.__getitem__)
            sizes = tf.where(cancelled, tf.zeros_like(rows), rows)
            parts = [tf.split(x, sizes[:, i], num=self.size) for i, x in enumerate(joined)]
            joined = [tf.concat([pieces[i] for i in order], 0) for pieces in parts]
            rows = tf.gather(rows, order)
        return joined, tf.transpose(rows)

    def _all_to_all(
        self, tensors: list[tf.Tensor], counts: tf.Tensor, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        """Routes rows through both hosts' leaders, each tagged with its sender and receiver."""
        host_of, place_of = ([0] * self.size for _ in range(2))
        for i, host in enumerate(self._hosts):
            for place, rank in enumerate(host):
                host_of[rank], place_of[rank] = i, place
        own = tf.constant([[self.rank, receiver] for receiver in range(self.size)])
        tags = [tf.repeat(own, counts[i], 0) for i in range(len(tensors))]
        for level, hop_of in (
            (self._local, [0] * self.size),
            (self._network, host_of),
            (self._local, place_of),
        ):
            if level is not None and level.size > 1:
                hops = [tf.gather(hop_of, x[:, 1]) for x in tags]
                moved = [*map(_sorted_by, hops, tensors), *map(_sorted_by, hops, tags)]
                sizes = [_histogram(x, level.size) for x in hops]
                received, _ = level.all_to_all(moved, tf.stack(sizes * 2), label=label)
                tensors, tags = received[: len(tags)], received[len(tags) :]
                ranks = tf.concat(tags, 0)
                fit = tf.reduce_all((ranks >= 0) & (ranks < self.size))
                fit &= size_checks.heights(tensors) == size_checks.heights(tags)
                tags = size_checks.required(fit, "rows without a valid sender and receiver", tags)
        senders = [x[:, 0] for x in tags]
        return list(map(_sorted_by, senders, tensors)), tf.stack(
            [_histogram(x, self.size) for x in senders]
        )

    def failure(self) -> CrossDevError | None:
        return next(filter(None, (level.failure() for level in self._levels)), None)

    def abort(self, error: CrossDevError) -> None:
        for level in self._levels:
            level.abort(error)

    def progress(self) -> Progress:
        levels = [level.progress() for level in self._levels]
        waited = [0.0] * self.size
        for rank, seconds in zip(self._own_host, levels[-1].waited, strict=True):
            waited[rank] = seconds
        if self._network is not None:
            waited[self.rank] = sum(levels[0].waited)
        return Progress(
            # Compression can take two collectives on the network, which only leaders see.
            levels[-1].collectives // 2 if len(self._own_host) > 1 else levels[0].collectives,
            sum(level.bytes_sent for level in levels),
            waited,
            sum(level.steps for level in levels),
            any(level.busy for level in levels),
            next((level for level in levels if level.busy), levels[0]).place,
            sum(level.blocked for level in levels),
        )

    def take_spans(self) -> list[tuple[float, float, str]]:
        return [span for level in self._levels for span in level.take_spans()]

    def close(self) -> None:
        for level in self._levels:
            level.close()


def _sorted_by(keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.gather(rows, tf.argsort(keys, stable=True))


def _histogram(numbers: tf.Tensor, count: int) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.ones_like(numbers, tf.int64), numbers, count)


def _tagged(label: str, tensors: Tensors) -> str:
    """Adds the 16-bit dtypes to a label, since widening would hide a disagreement on them."""
    halves = [(i, x.dtype.name) for i, x in enumerate(tensors, 1) if x.dtype in HALF_DTYPES]
    return label + "".join(f"\ttensor {i} is {name}" for i, name in halves)
