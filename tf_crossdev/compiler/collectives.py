"""The collectives of a compiled step, among all replicas: a worker's devices, and the workers."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors.packing import Count, even_bound
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator, CrossHostAllReduce
from tf_crossdev.comm.compression import Compressor
from tf_crossdev.compiler import buckets, overlap

Parts = list[tf.Tensor]  # One for each of this worker's replicas; or one, of a whole tensor.


class Gradient(NamedTuple):
    """The tag of a weight's dense gradient, which may travel compressed."""

    key: Hashable
    loss_scale: Callable[[], Any] | None


class Term(NamedTuple):
    """A tensor to be summed over all replicas."""

    parts: Parts
    bytes: int
    gradient: Gradient | None
    bounds: Sequence[int] = ()  # Of the workers' rows, if each needs only its own of the sum.


def _add_here(values: Sequence[Parts]) -> list[tf.Tensor]:
    return [tf.add_n(parts) for parts in values]


@dataclasses.dataclass
class Collectives:
    comm: Communicator
    devices: Sequence[str]
    label: str  # What the user knows the step as.
    add_here: Callable[[Sequence[Parts]], list[tf.Tensor]] = _add_here  # Over the devices.
    add_rows: Any = None  # Sums a list of `IndexedSlices` over the workers.
    compressor: Compressor | None = None
    # Hands a primitive the terms that wait for an all-reduce, and takes their sums, in case it
    # can add them in a collective of its own.
    carry: Callable[[Callable[[list[tf.Tensor]], list[tf.Tensor]]], None] | None = None
    # In a graph for any generation: this worker's rank and the number of workers, as tensors.
    place: tuple[tf.Tensor, tf.Tensor] | None = None
    planned: int = 0  # The most replicas that the plan must suit. By default, those there are.

    @property
    def rank(self) -> Count:
        return self.comm.rank if self.place is None else self.place[0]

    @property
    def replicas(self) -> Count:
        return (self.comm.size if self.place is None else self.place[1]) * len(self.devices)

    @property
    def planned_replicas(self) -> int:
        return int(self.planned or self.replicas)

    @property
    def is_single(self) -> bool:
        """Whether there is one replica for good."""
        return self.comm.is_lone and len(self.devices) == 1

    @property
    def is_one_host(self) -> bool:
        """Whether the update's own collective can sum the gradients."""
        return self.comm.is_one_host and self.compressor is None

    def position(self, local_id: int) -> Count:
        """Returns the number of one of this worker's replicas among all."""
        return self.rank * len(self.devices) + local_id

    def even_share(self, rows: Count, local_id: int = 0) -> Share:
        position = self.position(local_id)
        begin, end = (even_bound(rows, self.replicas, position + i) for i in (0, 1))
        return Share(begin, end - begin, rows)

    def all_reduce(self, terms: Sequence[Term]) -> list[tf.Tensor]:
        """Sums terms that come in the order in which they are computed."""
        parts = [term.parts for term in terms]
        own = self.add_here(parts) if len(self.devices) > 1 else [x for (x,) in parts]
        if self.comm.is_lone:
            return own
        sizes = {i: term.bytes for i, term in enumerate(terms)}
        early = buckets.cut(dict(enumerate(own)), sizes) if self.comm.crosses_hosts else []
        sent = list(itertools.chain(*early))
        late = sorted(set(sizes).difference(sent))
        sums = []
        if early:
            sums = overlap.all_reduce(
                self.comm,
                [own[i] for i in sent],
                overlap.BucketPlan(early, [own[i] for i in late]),
                1,
                f"{self.label}\t",
                lambda span: self._crossing([terms[i] for i in sent[span]]),
            )
        crossing = self._crossing([terms[i] for i in late])
        sums += self.comm.all_reduce([own[i] for i in late], label=self.label, crossing=crossing)
        by_place = dict(zip(sent + late, sums, strict=True))
        return [by_place[i] for i in sizes]

    def _crossing(self, terms: Sequence[Term]) -> CrossHostAllReduce | None:
        gradients = [term.gradient for term in terms if term.gradient]
        if self.compressor is None or not gradients:
            bounds = [term.bounds for term in terms]
            return self.comm.scattering(bounds) if any(bounds) else None
        keys = [term.gradient and term.gradient.key for term in terms]
        return self.compressor.crossing(keys, gradients[0].loss_scale)

    def all_gather(self, values: Sequence[Parts]) -> list[tf.Tensor]:
        """Joins each value's parts along the first axis, in the order of the replicas."""
        own = [tf.concat(parts, 0) if parts[1:] else parts[0] for parts in values]
        return any_tensor.gather(self.comm, own, self.label)

    def broadcast(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns worker 0's tensors, whatever the shapes of the others'."""
        return any_tensor.from_one(self.comm, tensors, self.label, self.rank == 0)
