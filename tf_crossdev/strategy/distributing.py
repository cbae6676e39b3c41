"""Makes distributed datasets out of users' datasets."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.comm.base import Communicator
from tf_crossdev.errors import MismatchError
from tf_crossdev.strategy.batches import PER_WORKER_ADVICE, GlobalReader, PerWorkerReader
from tf_crossdev.strategy.datasets import DistributedDataset
from tf_crossdev.transforms import rows
from tf_crossdev.transforms.packing import even_bounds

# Where TensorFlow's dataset classes keep what decides which examples they hold.
_SOURCES = ("_tensors", "_filenames", "_index", "_num_shards", "_count", "_start", "_stop", "_step")


def from_global(dataset: Any, comm: Communicator, devices: Sequence[str]) -> DistributedDataset:
    """For a dataset of global batches, which every worker holds."""
    dataset = _prepared(dataset)
    specs = tf.nest.flatten(dataset.element_spec)
    if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in specs):
        raise ValueError(
            f"The dataset yields scalars ({dataset.element_spec}), which cannot be divided among "
            "replicas. Batch it, by the global batch size."
        )
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy == tf.data.experimental.AutoShardPolicy.OFF and comm.size > 1:
        return from_per_worker(_in_pieces(dataset, comm.size * len(devices)), comm, devices)
    cardinality = tf.data.UNKNOWN_CARDINALITY
    if tf.executing_eagerly():
        cardinality = int(dataset.cardinality())
        if comm.size > 1:
            _require_same_source(dataset, cardinality, comm)
    return DistributedDataset(
        dataset, GlobalReader(dataset.element_spec, comm, devices), cardinality
    )


def from_per_worker(dataset: Any, comm: Communicator, devices: Sequence[str]) -> DistributedDataset:
    """For a dataset of per-replica batches, which differs by worker."""
    dataset = _prepared(dataset)
    reader = PerWorkerReader(dataset.element_spec, comm, devices)
    return DistributedDataset(dataset, reader, tf.data.UNKNOWN_CARDINALITY)


def _prepared(dataset: Any) -> tf.data.Dataset:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"Expected a tf.data.Dataset, not {type(dataset).__name__}.")
    if not any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return dataset

    def without_optionals(*batch: Any) -> Any:  # They are how Keras's generators say None.
        whole = batch if isinstance(dataset.element_spec, tuple) else batch[0]
        return tf.nest.map_structure(lambda leaf: leaf if rows.is_tensor(leaf) else None, whole)

    return dataset.map(_tf.unconverted(without_optionals))


def _in_pieces(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Cuts each batch into `count`, so that a step of all replicas is still one global batch."""

    def pieces(_: tf.Tensor, batch: Any) -> tf.data.Dataset:
        bounds = tf.convert_to_tensor(even_bounds(rows.count_rows(batch), count), tf.int64)
        filled = tf.data.Dataset.range(count).take(tf.cast(rows.count_rows(batch), tf.int64))
        return filled.map(
            _tf.unconverted(lambda i: rows.slice_rows(batch, bounds[i], bounds[i + 1]))
        )

    return dataset.enumerate().flat_map(_tf.unconverted(pieces))


def _require_same_source(dataset: tf.data.Dataset, cardinality: int, comm: Communicator) -> None:
    """Comparing batches cannot tell different data from the same data in another order."""
    summary = hashlib.sha256(str(cardinality).encode())
    for tensor in _source_tensors(dataset):
        if tensor.dtype == tf.string:  # Files may lie in other folders, and be listed in any order.
            names = tf.strings.regex_replace(tf.reshape(tensor, [-1]), ".*/", "")
            tensor = tf.sort(tf.strings.to_hash_bucket_fast(names, 2**62))
        summary.update(rows.digest(tensor).numpy().tobytes())
    own = tf.constant(np.frombuffer(summary.digest(), np.int64)[None])
    summaries = comm.all_gather([own], label="a new dataset").tensors[0].numpy()
    if others := [f"worker {i}" for i, one in enumerate(summaries) if (one != summaries[0]).any()]:
        raise MismatchError(
            f"{', '.join(others)} and worker 0 were given different data.\nEvery worker must pass "
            "the same arrays or dataset, which the strategy then divides. Seed whatever split or "
            f"shuffle made them; or use per-worker datasets: {PER_WORKER_ADVICE}."
        )


def _source_tensors(dataset: tf.data.Dataset) -> Iterator[tf.Tensor]:
    pending = [dataset]
    while pending:
        node = pending.pop()
        pending.extend(node._inputs())
        for leaf in tf.nest.flatten([vars(node).get(name) for name in _SOURCES]):
            if isinstance(leaf, tf.data.Dataset):
                pending.append(leaf)
            elif isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.variant, tf.resource):
                yield leaf
