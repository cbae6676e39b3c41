"""A table whose rows are divided among the workers by a hash of their ids."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import CrossDevError
from tf_crossdev.tables.shard import Shard


class Table(_tf.Trackable):
    def __init__(
        self, name: str, blank: tf.Tensor, height: int | None, comm: Callable[[], Communicator]
    ) -> None:
        """`name` is for messages. Ids lie below `height`, if there is one.

        `comm()` returns the current communicator, which must keep the same workers.
        """
        self.name, self.height, self.shard = name, height, Shard(blank)
        self.move_to(comm)
        self._texts: Any = None

    @property
    def comm(self) -> Communicator:
        if (comm := self._comm()).size != self.workers:
            raise CrossDevError(
                f"The rows of {self.name} lie on all {self.workers} workers, so all must take "
                "part in using or saving it. That cannot be done inside strategy.alone(); for a "
                "model that one worker can use, have all call tf_crossdev.unshard."
            )
        return comm

    def move_to(self, comm: Callable[[], Communicator]) -> None:
        """Gives it other workers. Its rows must then be loaded again."""
        self._comm, self.workers = comm, comm().size
        comm().rule_out("a sharded table")

    def barrier(self, action: str) -> None:
        """Waits for all workers, so that one that is here alone gets an error that names `action`.

        No label has the table's name: Keras numbers names by what else a worker has built.
        """
        self.comm.barrier(f"{action} a sharded table, which every worker must call")

    @property
    def has_texts(self) -> bool:
        return self._texts is not None

    @property
    def texts(self) -> Any:
        """The hash table from this worker's ids to the strings that they stand for."""
        if self._texts is None:
            with tf.init_scope(), tf.device("/device:CPU:0"):
                kind = tf.lookup.experimental.MutableHashTable
                self._texts = kind(tf.int64, tf.string, "", checkpoint=False)
        return self._texts

    def _trackable_children(self, save_type: Any = "checkpoint", **_: Any) -> dict[str, Any]:
        if save_type == "savedmodel":
            raise CrossDevError(
                f"A SavedModel cannot hold {self.name}. Export tf_crossdev.unshard(model) instead."
            )
        return {}


def id_of(texts: tf.Tensor) -> tf.Tensor:
    """Returns the ids for a vector of strings. Saved tables depend on this hash."""
    return tf.bitcast(tf.fingerprint(texts, "farmhash64"), tf.int64)
