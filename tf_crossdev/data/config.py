"""A strategy's input settings, its latest batch size, and its time spent waiting for input."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.packing import Count
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.row_shares import RowShares
from tf_crossdev.errors import CrossDevError


def plain_variable(dtype: tf.DType) -> Any:
    """Returns a scalar variable that starts at 0, and that no strategy mirrors."""
    with tf.init_scope(), tf.device("/cpu:0"):
        return _tf.ResourceVariable(0, False, dtype=dtype)


class LatestBatchSize:
    """The size of the global batch that a user's loop has read last."""

    def __init__(self) -> None:
        self._rows: Any = None

    def _variable(self) -> Any:
        if self._rows is None and _tf.executing_eagerly_outside_functions():
            self._rows = plain_variable(tf.int64)
        return self._rows

    def note(self, total: Count) -> None:
        if (variable := self._variable()) is not None:
            variable.assign(tf.cast(total, tf.int64), read_value=False)

    def rows(self) -> tf.Tensor | None:
        """Returns None where a shape cannot come from a variable, as under XLA."""
        variable = None if _tf.is_compiling_or_exporting() else self._variable()
        return None if variable is None else variable.value()


class InputClock:
    """Adds up how long this worker has waited for its own input."""

    def __init__(self) -> None:
        self.eager_seconds = 0.0
        self._traced_seconds: Any = None
        self.was_reported = False  # Whether the user has been told that the input is slow.
        self.note_span: Callable[[str, float], None] | None = None  # For the timeline.

    @property
    def seconds(self) -> float:
        traced = 0 if self._traced_seconds is None else self._traced_seconds.numpy()
        return self.eager_seconds + float(traced)

    def timed(self, read: Callable[..., Any], *args: Any) -> Any:
        if tf.executing_eagerly():
            start = time.perf_counter()
            try:
                return read(*args)
            finally:
                self.eager_seconds += time.perf_counter() - start
                if self.note_span is not None:
                    self.note_span("input", start)
        if not _tf.executing_eagerly_outside_functions():
            return read(*args)
        if self._traced_seconds is None:
            self._traced_seconds = plain_variable(tf.float64)
        begun = _now()
        with tf.control_dependencies([begun]):
            result = read(*args)
        with tf.control_dependencies(tf.nest.flatten(result, expand_composites=True)):
            self._traced_seconds.assign_add(_now() - begun, read_value=False)
        return result


def _now() -> tf.Tensor:
    if _tf.is_op_determinism_enabled():  # Which forbids TensorFlow's clock.
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()


class InputConfig(NamedTuple):
    comm: Communicator
    devices: Sequence[str]
    shares: RowShares
    clock: InputClock
    latest: LatestBatchSize
    divide: bool | str  # The strategy's `divide_input`.
    warn_once: Callable[[str], None]  # For what all workers find alike.
    cpus: int  # How many this worker has to itself.
    workers_now: Callable[[], int]  # `comm` may be older, and from inside `alone()`.
    is_users_pipeline: bool = (
        True  # False for a pipeline that Keras has made: it has no work to divide.
    )

    @property
    def accepts_chiefs_batches(self) -> bool:
        """Whether the user accepts worker 0's batches in place of any others."""
        return self.divide is False

    @property
    def replicas(self) -> int:
        return self.comm.size * len(self.devices)

    @property
    def has_one_replica(self) -> bool:
        return self.comm.is_lone and len(self.devices) == 1

    def require_usable(self) -> None:
        if self.comm.is_lone and self.workers_now() > 1:
            raise CrossDevError(
                "This dataset was distributed inside strategy.alone(), so every worker would get "
                "all rows. Distribute it again outside."
            )
