"""Chooses the source of batches for whatever the user has passed to one of Keras's loops."""

import contextlib
import time
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import log
from tf_crossdev._util.patching import Original
from tf_crossdev.data import distributing, random_seeds
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.datasets import DistributedDataset
from tf_crossdev.data.divided.arrays import DividedArrays
from tf_crossdev.data.divided.sequences import DividedSequence
from tf_crossdev.keras import compat
from tf_crossdev.keras.loop import own_data
from tf_crossdev.keras.loop.common_order import CommonOrder
from tf_crossdev.keras.loop.passes import Passes, current_loop
from tf_crossdev.strategy.extended import Extended

_MAY_KEEP_STATE = (
    "a PyDataset may keep state. If each of its batches depends on its index alone, pass "
    "divide_input=True."
)
_KERAS_TOO_OLD = "this Keras cannot load a part of a PyDataset's batches. The newest can."
_SLOW = (
    "worker {} spends over a third of each step waiting for its input. Add prefetch and "
    "num_parallel_calls to the pipeline, make sure that it is divided, or store the examples in a "
    "form that is quicker to read."
)
_MIN_STEPS, _MIN_SECONDS = 4, 0.2  # Before the input is called slow.


def is_dataset(original: Original, x: Any) -> bool:
    """Keras knows distributed datasets only by the names of TensorFlow's own classes."""
    return isinstance(x, DistributedDataset) or original(x)


def init_epochs(
    original: Original, epochs: Any, distribute_strategy: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Replaces the constructor of Keras's iterator over an epoch's batches."""
    if not isinstance(extended := getattr(distribute_strategy, "extended", None), Extended):
        original(epochs, distribute_strategy, *args, **kwargs)
        return
    if (loop := current_loop()) is not None and loop.is_per_worker(len(loop.inputs)):
        return own_data.init_epochs(epochs, distribute_strategy, **kwargs)
    compat.init_epoch_iterator(epochs, distribute_strategy, *args, **kwargs)
    setting, comm = extended.input, cast(Any, extended.comm)
    with comm.apart() if loop is not None and loop.is_behind else contextlib.nullcontext():
        order = CommonOrder.if_needed(epochs.data_adapter, comm)
        with order.in_new_pipelines() if order else contextlib.nullcontext():
            passes = _distribute(epochs, setting)
    passes.order = order
    compat.set_batches(epochs, passes)


def _distribute(epochs: Any, setting: InputConfig) -> Passes:
    adapter = epochs.data_adapter
    is_arrays, is_sequence = compat.arrays_of(adapter) is not None, hasattr(adapter, "py_dataset")
    data: Any = _divided_arrays(adapter, setting) if setting.divide else None
    if is_sequence and not setting.comm.is_lone and setting.divide:
        if setting.divide is True and setting.comm.is_elastic:
            setting.warn_once(f"every worker loads all of a PyDataset: {distributing.NO_TURNS}")
        elif setting.divide is True and compat.can_shard_py_dataset(adapter):
            epochs.data_adapter = _RoundRobinAdapter(adapter, setting)
            data = epochs.data_adapter.source
        else:
            why = _MAY_KEEP_STATE if compat.can_shard_py_dataset(adapter) else _KERAS_TOO_OLD
            distributing.report_undivided(setting, why)
    if is_sequence and adapter.shuffle and not compat.can_shard_py_dataset(adapter):
        # An older Keras shuffles with that.
        random_seeds.broadcast_python_random_state(setting.comm)
    if data is None:
        data = adapter.get_tf_dataset()
        if is_arrays or is_sequence:  # Keras's own pipeline has no work to divide.
            setting = setting._replace(is_users_pipeline=False)
        if is_sequence or hasattr(adapter, "generator"):
            data = distributing.from_python(data, setting)
        elif not isinstance(data, tf.distribute.DistributedDataset):
            data = distributing.from_global(data, setting)
        compat.count_batches_of(epochs, data)
    return Passes(epochs, adapter, data, is_by_index=is_arrays or is_sequence)


def _divided_arrays(adapter: Any, setting: InputConfig) -> DividedArrays | None:
    """Returns None unless the input is nothing but NumPy arrays of numbers, with some rows."""
    given = keras.tree.lists_to_tuples(compat.arrays_of(adapter))
    arrays = [leaf for leaf in tf.nest.flatten(given) if leaf is not None]
    are_numbers = all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in arrays)
    if not (arrays and are_numbers and len(arrays[0])):
        return None
    order, batch_size = compat.row_numbers(adapter, len(arrays[0]))
    return DividedArrays(given, keras.config.floatx(), order, batch_size, setting)


class _RoundRobinAdapter:
    """Wraps Keras's adapter of a `PyDataset`, and has that load only every Nth batch."""

    def __init__(self, adapter: Any, setting: InputConfig) -> None:
        self.adapter = adapter
        if self.num_batches == 0:
            raise ValueError("The PyDataset has length 0")
        first = compat.first_batch(adapter)
        compat.shard_py_dataset(adapter, setting.comm.rank, setting.comm.size, first)
        own = distributing.without_optionals(adapter.get_tf_dataset())
        self.source = DividedSequence(adapter.py_dataset, own, setting)
        self.source.require_same_order()
        self.source.require_same_first(first, lambda: compat.first_batch(adapter))

    @property
    def num_batches(self) -> Any:
        return self.adapter.py_dataset.num_batches

    def on_epoch_begin(self) -> None:
        self.adapter.on_epoch_begin()
        self.source.require_same_order()

    def on_epoch_end(self) -> None:
        self.adapter.on_epoch_end()


class SlowInputMonitor:
    """Warns, once for each worker, if the steps of `fit` wait long for their input."""

    def __init__(self, extended: Extended) -> None:
        self._clock, self._rank = extended.input_clock, extended.process_group.rank
        self._last: tuple[Any, float, float] = None, 0.0, 0.0
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0

    def note_step(self, iterator: Any) -> None:
        """The first step of a pass does not count: it traces, and fills buffers."""
        last_iterator, ended, waited = self._last
        self._last = iterator, time.perf_counter(), self._clock.eager_seconds
        if last_iterator != iterator or self._clock.was_reported:
            return
        self._steps += 1
        self._seconds += self._last[1] - ended
        self._waited += self._last[2] - waited
        is_known = self._steps >= _MIN_STEPS and self._seconds >= _MIN_SECONDS
        if is_known and self._waited > self._seconds / 3:
            self._clock.was_reported = True
            log.warning(_SLOW.format(self._rank))
