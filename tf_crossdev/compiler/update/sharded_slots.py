"""Optimizer state that is sharded over the workers of several hosts, and still reads as a whole.

A compiled step updates only this worker's shard of a slot. The slot's own variable is then hollow,
and fetches its value from all workers when anything else uses it. `strategy/sharded_state.py`
shards it again before the next step.
"""

import contextlib
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.packing import even_bounds
from tf_crossdev.comm.process_group import ProcessGroup
from tf_crossdev.comm.shard_server import ShardServer
from tf_crossdev.compiler import owned_rows, primitives
from tf_crossdev.compiler.update import shared_variables
from tf_crossdev.errors import CrossDevError

# The new weights cross the network after the backward pass, which cannot hide them as it hides the
# gradients. That pays only where the state is large.
LEAST_STATE_BYTES = 128 << 20


class State:
    """What the slots of one optimizer share. The shards are served for as long as it lives."""

    server: ShardServer

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.shards: list[tf.Variable] = []
        self.is_captured = False  # By a graph of this worker that did not go through the compiler.
        self.stays_whole = False  # All workers know that it is captured on one of them.
        self.lock = threading.RLock()  # Keeps a step from beginning.
        self.is_in_step = False

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Encloses a use of the state, during which no worker changes a shard."""
        with self.lock:
            if self.is_in_step:
                raise CrossDevError(
                    "The optimizer's state is sharded over the hosts, so another thread or a "
                    "py_function cannot use it while a step runs. Do that in a callback."
                )
            yield

    def start_serving(self) -> None:
        """All workers call it together."""
        if not hasattr(self, "server"):
            self.server = self.group.serve(self.shards)
            weakref.finalize(self, self.server.release).atexit = False


class Slot:
    def __init__(self, variable: Any, state: State, rows: int) -> None:
        self.state, self.shape, self.rows = state, variable.shape, rows
        self.handle, self._dtype = variable.handle, variable.dtype
        self.bytes = self.shape.num_elements() * self._dtype.size
        self.has_own_rows = rows == self.shape[0]  # Or leading axes are merged, as a convolution's.
        self.row_shape = (
            list(self.shape[1:]) if self.has_own_rows else [self.shape.num_elements() // rows]
        )
        self._bounds, self._index = even_bounds(rows, state.group.size), len(state.shards)
        self.own_rows = slice(*self._bounds[state.group.rank :][:2])
        width = self.bytes // rows // 4  # In words of 4 bytes.
        self.own_words = (
            self.own_rows.start * width,
            (self.own_rows.stop - self.own_rows.start) * width,
        )
        empty = tf.zeros([0], self._dtype)
        self.shard = _tf.ResourceVariable(empty, False, shape=tf.TensorShape(None))
        state.shards.append(self.shard)
        self.is_sharded = False  # The same on all workers.
        self.is_hollow = False  # On this worker, only the shards have its value.

    def as_rows(self, whole: tf.Tensor) -> tf.Tensor:
        """Reshapes a tensor of the slot's shape, so that its first axis is the sharded one."""
        return whole if self.has_own_rows else tf.reshape(whole, [self.rows, *self.row_shape])

    def fetch(self) -> tf.Tensor:
        """Returns the whole value of the shards. The other workers need do nothing for it."""
        with self.state.at_rest(), _at_once():
            parts = [
                self.state.server.read(rank, self._index, [end - begin, *self.row_shape])
                for rank, (begin, end) in enumerate(itertools.pairwise(self._bounds))
            ]
            return tf.reshape(tf.concat(parts, 0), self.shape)

    def fill(self) -> None:
        """Gives the variable its value, if it is hollow."""
        if self.is_hollow:
            with self.state.at_rest(), _at_once():
                tf.raw_ops.AssignVariableOp(resource=self.handle, value=self.fetch())
                self.is_hollow = False

    def hollow(self) -> None:
        """Keeps only this worker's shard of the variable's value. Nobody may be fetching it."""
        with _at_once():
            whole = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self._dtype)
            # A mere slice would keep the whole buffer alive.
            self.shard.assign(tf.raw_ops.DeepCopy(x=self.as_rows(whole)[self.own_rows]))
            zeros = shared_variables.untouched_zeros(whole)
            tf.raw_ops.AssignVariableOp(resource=self.handle, value=zeros)
        self.is_sharded = self.is_hollow = True


@contextlib.contextmanager
def _at_once() -> Iterator[None]:
    with _tf.eager_mode(), _tf.stop_recording(), tf.device(None):
        yield


class _GuardedVariable(_tf.BaseResourceVariable):
    """Whatever reaches its handle finds its value there. The overrides only spare some fetches."""

    crossdev_slot: Slot

    @property
    def _handle(self) -> tf.Tensor:
        if not primitives.is_tracing():
            self.crossdev_slot.fill()
            self.crossdev_slot.state.is_captured |= not tf.executing_eagerly()
        return vars(self)["_handle"]

    @property
    def device(self) -> str:
        return str(vars(self)["_handle"].device)

    @property
    def graph(self) -> tf.Graph:
        return vars(self)["_handle"].graph

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if self.crossdev_slot.is_hollow and tf.executing_eagerly():
            return self.crossdev_slot.fetch()
        return super()._read_variable_op(no_copy)

    def _lazy_read(self, op: Any) -> Any:
        """TensorFlow's result of an assignment would have the handle, and no guard."""
        return self if tf.executing_eagerly() else super()._lazy_read(op)

    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        slot = self.crossdev_slot
        if not (slot.is_hollow and tf.executing_eagerly()):
            return super().assign(value, use_locking, name, read_value)
        with slot.state.at_rest():
            value = tf.convert_to_tensor(value, self.dtype)
            slot.is_hollow = value.shape != self.shape
            return super().assign(value, use_locking, name, read_value)


def guard(variable: Any, state: State) -> None:
    """Makes a new slot fit to be sharded, if it is large. Nothing may have its handle yet."""
    least = owned_rows.LEAST_ROWS_EACH * state.group.size
    rows = next((x for x in itertools.accumulate(variable.shape, operator.mul) if x >= least), 0)
    if rows and shared_variables.is_large(variable):
        with _at_once():
            variable.crossdev_slot = Slot(variable, state, rows)
        variable.__class__ = _guarded(variable.__class__)


@functools.cache
def _guarded(kind: type) -> type:
    """A variable that is made during a trace has another class."""
    return type(kind.__name__, (_GuardedVariable, kind), {})


def slot_of(variable: Any) -> Slot | None:
    """Takes a distributed variable, or one of its copies."""
    own = variable.values[0] if isinstance(variable, _tf.DistributedVariable) else variable
    return own.crossdev_slot if isinstance(own, _GuardedVariable) else None


def worth_sharding(slots_by_weight: Sequence[Sequence[Any]]) -> list[list[Slot]]:
    """Returns, for each weight of an update, all of its slots or none."""
    found = [[slot for slot in map(slot_of, own) if slot] for own in slots_by_weight]
    found = [x if len(x) == len(y) else [] for x, y in zip(found, slots_by_weight, strict=True)]
    is_large = sum(slot.bytes for own in found for slot in own) >= LEAST_STATE_BYTES
    return [own if is_large else [] for own in found]
