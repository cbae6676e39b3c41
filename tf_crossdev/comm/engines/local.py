"""The engine of a worker that is alone."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import divide_and_narrow, widen
from tf_crossdev.comm.communicator import Communicator, Tensors


class LocalCommunicator(Communicator):
    engine = "local"
    rank = 0
    size = 1

    def count(self, numbers: Sequence[int], label: str) -> list[int]:
        return list(map(int, numbers))

    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return [
            x if x.dtype.is_integer else divide_and_narrow(widen(x), divisor, x.dtype)
            for x in tensors
        ]

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return tensors, tf.stack([tf.shape(tensor, tf.int64)[:1] for tensor in tensors])

    def _all_to_all(
        self, tensors: list[tf.Tensor], counts: tf.Tensor, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return tensors, counts

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        return tensors
