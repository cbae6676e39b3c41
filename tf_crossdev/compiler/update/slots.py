"""An optimizer's state for one weight, kept once for all the workers of a host."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm.engines.shm import Region, ShmCommunicator
from tf_crossdev.compiler.update.expressions import is_reading_a_rule


class SharedSlot(_tf.ResourceVariable):
    """A variable whose value lies in a region of shared memory, and whose own buffer is empty.

    TensorFlow replaces a variable's buffer whenever it likes, so the buffer cannot be the region.
    Instead, reading copies the region, and whoever asks for the handle first gets the buffer
    filled. The next divided update takes in what was assigned to it, and empties it again. If the
    handle went into a graph, which could use it at any time, the update keeps the buffer whole.

    Before its first update a slot has no region. Empty then means zeros.
    """

    region: Region | None = None
    _is_pinned = False

    @classmethod
    def take_over(cls, variable: Any, *, is_pinned: bool) -> None:
        """Turns a variable into one. It `is_pinned` if a graph may have its handle already.

        A deferred restore may have set it, so its value is read.
        """
        with tf.init_scope():
            is_zeros = not np.asarray(variable.value()).any()
            variable.__class__, variable._is_pinned = cls, is_pinned
            if is_zeros and not is_pinned:
                variable._hold(tf.zeros([0]))

    def share(self, host: ShmCommunicator) -> Region:
        """Returns its region. All of a host's workers call it for the same slots, in one order."""
        if self.region is None:
            self.region = host.new_region(self.shape.num_elements())
            if self._is_pinned:
                self.region.pin()
        return self.region

    def peek(self) -> np.ndarray:
        """Returns its value without a copy. The next update changes the array."""
        return self._shared() if self._is_empty() else np.asarray(super()._read_variable_op())

    def equals_shared_copy(self) -> bool:
        """Returns whether its value is that in shared memory, and so the same across the host."""
        if self._is_empty():
            return True
        own = np.asarray(super()._read_variable_op()).ravel().view(np.int32)
        return np.array_equal(own, self._shared().ravel().view(np.int32))

    # TensorFlow gets these two from the handle, whenever a mirrored variable is read.
    @property
    def device(self) -> str:
        return str(self._handle.device)

    @property
    def graph(self) -> Any:
        return self._handle.graph

    @property
    def bare_handle(self) -> tf.Tensor:
        return self._handle

    @property
    def handle(self) -> tf.Tensor:
        # A SavedModel's graph takes only the handle's type; the value is read eagerly.
        is_exported = not _tf.executing_eagerly_outside_functions()
        if not (self._is_pinned or is_reading_a_rule() or is_exported):
            self._is_pinned = not tf.executing_eagerly()
            if self._is_pinned and self.region is not None:
                self.region.pin()
            with tf.init_scope():
                if self._is_empty():
                    self._hold(tf.constant(self._shared().copy()))
        return self._handle

    def _read_variable_op(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        if tf.executing_eagerly() and self._is_empty():
            return tf.constant(self._shared().copy())
        return super()._read_variable_op(*args, **kwargs)

    def _shared(self) -> np.ndarray:
        if self.region is None:
            return np.zeros(self.shape, np.float32)
        return self.region.floats.reshape(self.shape)

    def _is_empty(self) -> bool:
        return tf.raw_ops.VariableShape(input=self._handle).numpy().tolist() == [0]

    def _hold(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)
