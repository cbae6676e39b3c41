"""Batches of which each worker makes only a part."""

import abc
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.data import failures
from tf_crossdev.data.batches import Reader


class Part(NamedTuple):
    """What one worker has made of a global batch: its own rows, or all, or nothing."""

    numbers: Any  # Its `Facts`. From a pipeline they come as one tensor, for speed.
    batch: Any
    raw: Any  # What the whole batch is made from; or, outside of a pipeline, its error.


class Facts(NamedTuple):
    digest: Any  # Of `raw`.
    total: Any  # The rows of the global batch. It counts only if the part is cut.
    is_cut: Any  # It holds this worker's rows. Then every replica has some.
    is_whole: Any
    has_failed: Any


class PartReader(Reader, abc.ABC):
    """By rows, each worker makes its own; by turns, one makes the batch and sends it to all."""

    by_turns = False

    @abc.abstractmethod
    def whole_from(self, part: Part) -> Part:
        """A part like it, with all rows."""

    def nothing(self) -> Part:
        return Part(Facts(0, 0, False, False, False), super().nothing(), None)

    def explain(self, part: Part) -> Any:
        """The text of its failure."""
        return failures.describe(self.comm.rank, part.raw)

    def facts_of(self, part: Part) -> Facts:
        if not tf.executing_eagerly():
            return Facts(*tf.unstack(part.numbers))
        is_tensor = isinstance(part.numbers, tf.Tensor)
        return Facts(*part.numbers.numpy().tolist()) if is_tensor else Facts(*part.numbers)

    def from_chief(self, part: Part) -> tuple[Any, tf.Tensor]:
        """When the workers have read different things: the chief's batch, and any failure."""
        if is_chief := self.comm.rank == 0:
            self.different_batches.give()
            part = self.whole_from(part)
        failure = self.failure(part) if is_chief else failures.first_of(self.comm, tf.constant(""))
        return self.from_maker(part.batch, is_chief), failure

    def failure(self, part: Part) -> tf.Tensor:
        """That of any worker, in a round."""
        has_failed = tf.cast(self.facts_of(part).has_failed, tf.bool)
        own = tf.cond(has_failed, lambda: self.explain(part), lambda: "")
        return failures.first_of(self.comm, tf.convert_to_tensor(own))

    def from_maker(self, batch: Any, is_maker: Any) -> Any:
        return any_tensor.batch_from_one(self.comm, batch, "a batch", is_maker)
