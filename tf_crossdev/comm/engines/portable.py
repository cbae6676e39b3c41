"""The shm engine for graphs that stay valid when the workers of a host change."""

from typing import Any

import tensorflow as tf

from tf_crossdev.comm.communicator import Gathered, Tensors
from tf_crossdev.comm.engines.native import NativeCommunicator
from tf_crossdev.comm.engines.shm import Region, ShmCommunicator


class NotPortableError(Exception):
    """A graph would hold the rank or the number of workers as a constant."""


class PortableCommunicator(NativeCommunicator):
    """Its ops run in the group that it last `follow`ed. It has neither a rank nor a size."""

    engine, is_lone, is_elastic = "shm", False, True

    def __init__(self) -> None:
        super().__init__("shm", 0, [])
        del self.rank, self.size
        self.host = self
        self.placed: list[Region] = []  # Whoever builds a graph takes them from here.

    def __getattr__(self, name: str) -> Any:
        raise (NotPortableError if name in ("rank", "size") else AttributeError)(name)

    def follow(self, comm: ShmCommunicator) -> None:
        self._followed = comm
        self.group_id = self._native.crossdev_alias(comm.group_id, self.group_id)

    def place(self, region: Region) -> None:
        self.placed.append(region)
        self._followed.place(region)

    def _gathered(self, results: Tensors, rows: tf.Tensor, tensors: Tensors) -> Gathered:
        return self._with_shapes(results, rows, tensors, None)
