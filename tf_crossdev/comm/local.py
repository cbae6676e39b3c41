"""The engine of a worker that is alone."""

from typing import Any

import tensorflow as tf

from tf_crossdev.comm.base import Communicator, Tensors, make_stats
from tf_crossdev.errors import CrossDevError
from tf_crossdev.transforms.numbers import finish, widen


class LocalCommunicator(Communicator):
    engine = "local"
    rank = local_rank = 0
    size = local_size = 1

    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return [x if x.dtype.is_integer else finish(widen(x), divisor, x.dtype) for x in tensors]

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return tensors, tf.stack([tf.shape(tensor, tf.int64)[:1] for tensor in tensors])

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        return tensors

    def failure(self) -> CrossDevError | None:
        return None

    def abort(self, error: CrossDevError) -> None:
        """Nothing waits."""

    def set_timeout(self, seconds: float) -> None:
        """Nothing waits."""

    def stats(self) -> dict[str, Any]:
        return make_stats(0, 0, [0.0])

    def close(self) -> None:
        """Nothing is held."""
