"""A table whose rows are divided among the workers by a hash of their ids."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import CrossDevError
from tf_crossdev.tables.shard import VALUES, Shard


class Table(_tf.Trackable):
    def __init__(
        self, name: str, blank: tf.Tensor, height: int | None, comm: Callable[[], Communicator]
    ) -> None:
        """`name` is for messages. Ids lie below `height`, if there is one.

        `comm()` is whom this worker works with just now. That must stay the same group.
        """
        self.name, self.height, self._comm = name, height, comm
        self.shard, self._workers = Shard(blank), comm().size
        self.sample: Callable[[], Any] = lambda: None  # See `Shard.read`.
        self._texts: Any = None
        self.has_loaded_state = False  # For an optimizer that has not come yet.

    @property
    def comm(self) -> Communicator:
        if (comm := self._comm()).size != self._workers:
            raise CrossDevError(
                f"The rows of {self.name} lie on all {self._workers} workers, so all must take "
                "part in using or saving it. That cannot be done inside strategy.alone(); for a "
                "model that one worker can use, have all call tf_crossdev.unshard."
            )
        return comm

    def meet(self, action: str) -> None:
        """Whichever error a worker gets that has come here by itself, it shows this label.

        No label has the table's name: workers that have built other things count names differently.
        """
        self.comm.barrier(f"{action} a sharded table, which every worker must call")

    def values(self, ids: tf.Tensor) -> tf.Tensor:
        """Of ids that this worker owns."""
        return self.shard.read(VALUES, ids, self.sample())

    def count(self) -> int:
        return self.comm.count([len(self.shard)], "counting the rows of a sharded table")[0]

    @property
    def has_texts(self) -> bool:
        return self._texts is not None

    @property
    def texts(self) -> Any:
        """For ids that stand for strings: the strings of those that this worker owns."""
        if self._texts is None:
            with tf.init_scope(), tf.device("/device:CPU:0"):
                kind = tf.lookup.experimental.MutableHashTable
                self._texts = kind(tf.int64, tf.string, "", checkpoint=False)
        return self._texts

    def state_of(self, kind: str, blanks: Sequence[tf.Tensor], *, keeps: bool) -> list[str]:
        """Names the columns for the state of an optimizer, which replaces that of any other.

        With `keeps`, what they hold stays. `kind` is its class: its name differs from run to run.
        """
        names = [f"{kind}/{i}" for i in range(len(blanks))]
        held = [name for name in self.shard.columns if name != VALUES]
        if names and not (keeps and set(names) <= set(held)):
            for name, blank in zip(names, blanks, strict=True):
                self.shard.add_column(name, blank)
        for name in set(held).difference(names) if names else ():
            self.shard.drop_column(name)
        self.has_loaded_state = False
        return names

    def _trackable_children(self, save_type: Any = "checkpoint", **_: Any) -> dict[str, Any]:
        if save_type == "savedmodel":
            raise CrossDevError(
                f"A SavedModel cannot hold {self.name}. Export tf_crossdev.unshard(model) instead."
            )
        return {}


def id_of(texts: tf.Tensor) -> tf.Tensor:
    """For a vector of strings. Saved tables depend on this hash."""
    return tf.bitcast(tf.fingerprint(texts, "farmhash64"), tf.int64)
