"""Makes distributed datasets out of users' datasets, and decides how their work is divided."""

import functools
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.packing import even_bounds
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import caching, interleaving, randomness
from tf_crossdev.data.aligning import Aligned
from tf_crossdev.data.batches import GlobalReader, PerWorkerReader
from tf_crossdev.data.contents import Files
from tf_crossdev.data.datasets import DistributedDataset, Stream
from tf_crossdev.data.functions import mapped
from tf_crossdev.data.pipelines import PipelineReader
from tf_crossdev.data.rebuilding import Rebuilt, rebuilt
from tf_crossdev.data.setting import Setting
from tf_crossdev.data.splitting import Split, Splitter
from tf_crossdev.data.stages import Stage, is_symbolic
from tf_crossdev.data.variation import Variation, holds_other_examples, variation_of
from tf_crossdev.errors import MismatchError

_MOST_LEVELS = 200  # To split a pipeline takes recursion, and Python's stack is not much deeper.
_CHIEF_ALONE = (
    "only one process may write a cache file or a snapshot, so worker 0 runs the input pipeline "
    "alone and sends its batches to all. A loop that finds a cache file complete divides the rest."
)


def from_global(dataset: Any, setting: Setting) -> DistributedDataset:
    """For a dataset of global batches, which every worker holds."""
    _require_dataset(dataset)
    specs = tf.nest.flatten(dataset.element_spec)
    if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in specs):
        raise ValueError(
            f"The dataset yields scalars ({dataset.element_spec}), which cannot be divided among "
            "replicas. Batch it, by the global batch size."
        )
    known = *rows.SPECS, _tf.NoneTensorSpec, tf.OptionalSpec
    if setting.replicas > 1 and (odd := [x for x in specs if not isinstance(x, known)]):
        raise TypeError(
            f"The dataset yields {odd[0]}, which cannot be divided among replicas. Map it to "
            "dense, ragged or sparse tensors."
        )
    if is_symbolic(dataset):
        if _divides(setting):
            not_divided(setting, "it was made inside a graph. Make it eagerly.")
        return DistributedDataset(_whole(dataset, setting, None), tf.data.UNKNOWN_CARDINALITY)
    with tf.init_scope():  # Even if a tf.function is dividing it.
        make = functools.partial(_stream, dataset, setting)
        try:
            return DistributedDataset(make(None), int(dataset.cardinality()), make)
        except MismatchError:
            if not (_is_off(dataset) and holds_other_examples(Stage(dataset), setting.comm)):
                raise
    return from_per_worker(_in_pieces(without_optionals(dataset), setting.replicas), setting)


def from_python(dataset: tf.data.Dataset, setting: Setting) -> DistributedDataset:
    """For the dataset that Keras makes of a generator or a `PyDataset`."""
    top = Stage(dataset)
    if setting.comm.size == 1:
        return from_global(dataset, setting)
    if prefetches := top.kind == "prefetch":
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        dataset = top.inputs[0].dataset.with_options(options)

    def make(earlier: Any) -> Stream:
        return _stream(dataset, setting, earlier, taps=False)._replace(reads_ahead=prefetches)

    return DistributedDataset(make(None), int(dataset.cardinality()), make)


def _stream(dataset: tf.data.Dataset, setting: Setting, earlier: Any, taps: bool = True) -> Stream:
    comm = setting.comm
    aligned = Aligned(dataset, comm, earlier)
    top, cores = aligned.top, interleaving.set_cycle_lengths(aligned.top, comm, earlier)
    variation = variation_of(top, setting, taps)
    whole = rebuilt(top)
    stream = _whole(whole[top], setting, variation)._replace(aligned=aligned, cores=cores)
    if comm.size == 1:
        return stream
    files = Files(top, comm)
    if not setting.takes_chiefs or _is_off(dataset):
        files.require_same_sample()
    if caching.has_shared_writer(top, comm):
        variation.leave_to_chief()
        stream.reader.different_batches.message = _CHIEF_ALONE
        return stream if comm.rank == 0 else stream._replace(head=stream.head.take(0))
    if not _divides(setting) or (split := _split(aligned, whole, files, setting)) is None:
        return stream
    for function in split.functions:
        randomness.give_own_seeds(function, comm.rank if function.impurity() else 0)
    reader = PipelineReader(dataset.element_spec, setting, split, variation, aligned.folders_differ)
    return stream._replace(reader=reader, head=split.head)


def _is_off(dataset: tf.data.Dataset) -> bool:
    policy = dataset.options().experimental_distribute.auto_shard_policy
    return bool(policy == tf.data.experimental.AutoShardPolicy.OFF)


def _divides(setting: Setting) -> bool:
    return bool(setting.divide) and setting.is_users and setting.comm.size > 1


def from_per_worker(dataset: Any, setting: Setting) -> DistributedDataset:
    """For a dataset of per-replica batches, which differs by worker."""
    _require_dataset(dataset)
    dataset = without_optionals(dataset)
    reader = PerWorkerReader(dataset.element_spec, setting)
    return DistributedDataset(Stream(reader, dataset), tf.data.UNKNOWN_CARDINALITY)


def not_divided(setting: Setting, why: str) -> None:
    if setting.divide is True:
        raise ValueError(f"With divide_input=True, this input cannot be divided: {why}")
    setting.warn_once(f"every worker runs the whole input pipeline, because {why}")


def _whole(dataset: tf.data.Dataset, setting: Setting, variation: Variation | None) -> Stream:
    dataset = without_optionals(dataset)
    return Stream(GlobalReader(dataset.element_spec, setting, variation), dataset)


def _split(aligned: Aligned, whole: Rebuilt, files: Files, setting: Setting) -> Split | None:
    """None if the pipeline runs whole. All workers decide alike."""
    trusts = setting.divide is True
    if aligned.top.depth > _MOST_LEVELS:
        not_divided(setting, f"it is more than {_MOST_LEVELS} stages long.")
        return None
    split = Splitter(whole, trusts).split(aligned.top).of_batches()
    obstacles = sorted(split.obstacles, key=lambda obstacle: not obstacle.is_costly)
    why = _difference(aligned, split, files, setting)
    if not split.put_off and not obstacles:  # There is no work to divide.
        return None
    if obstacles and (not split.put_off or (trusts and obstacles[0].is_costly)):
        why = obstacles[0].message
    elif not why and split.needs_all_rows and not (trusts or split.is_costly):
        why = (
            f"{split.needs_all_rows} needs the whole batch. Map the examples before batching them."
        )
    elif not why and not all(map(_can_be_compared, tf.nest.flatten(split.head.element_spec))):
        why = f"{split.put_off[0]} takes what is no plain tensor, such as a window."
    if why:
        not_divided(setting, why)
        return None
    if not trusts and _reads_files(split):
        files.require_same(setting.warn_once)
    if obstacles and obstacles[0].is_costly:
        setting.warn_once(f"only the end of the input pipeline is divided: {obstacles[0].message}")
    elif split.needs_all_rows:
        setting.warn_once(
            f"{split.needs_all_rows} needs the whole batch, so the workers take turns at making "
            "batches, and send them to each other. To save the sending, map the examples before "
            "batching them, and pad them to a fixed length."
        )
    return split


def _difference(aligned: Aligned, split: Split, files: Files, setting: Setting) -> str:
    """Why it may matter which worker does the work."""
    trusts = setting.divide is True
    plan = [stage.kind for stage in split.put_off], split.needs_all_rows is None
    own = plan, [0 if trusts else function.digest() for function in split.functions]
    (chiefs_plan, chiefs), *others = any_tensor.share(setting.comm, own, "how to divide a dataset")
    if aligned.obstacle or any(theirs != chiefs_plan for theirs, _ in others):
        return f"{aligned.obstacle or 'the workers have different pipelines'}. Make them alike."
    for i, stage in enumerate(split.put_off):
        if any(theirs[i] != chiefs[i] for _, theirs in others):
            return f"{stage} has other constants or tables on some workers. Make them alike."
    if not trusts and _reads_files(split) and not files.can_be_compared():
        return (
            "its files get their names in a map, so the workers cannot compare them. Put the whole "
            "names into the source, or pass divide_input=True."
        )
    if aligned.folders_differ and not trusts:
        return "the workers' files lie in different folders. For copies, pass divide_input=True."
    return ""


def _reads_files(split: Split) -> bool:
    return any(function.kinds & {"ReadFile", "TFRecordDataset"} for function in split.functions)


def _can_be_compared(spec: Any) -> bool:
    is_plain = rows.specs_of(spec) and spec.dtype not in (tf.variant, tf.resource)
    return bool(is_plain) or isinstance(spec, _tf.NoneTensorSpec)


def _require_dataset(dataset: Any) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"Expected a tf.data.Dataset, not {type(dataset).__name__}.")


def without_optionals(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """They are how Keras's generators say None."""
    if not any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return dataset
    return mapped(
        dataset, lambda x: tf.nest.map_structure(lambda y: y if rows.is_tensor(y) else None, x)
    )


def _in_pieces(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Cuts each batch into `count`, so that a step of all replicas is still one global batch."""

    def pieces(_: tf.Tensor, batch: Any) -> tf.data.Dataset:
        bounds = tf.convert_to_tensor(even_bounds(rows.count_rows(batch), count), tf.int64)
        filled = tf.data.Dataset.range(count).take(tf.cast(rows.count_rows(batch), tf.int64))
        return filled.map(
            _tf.unconverted(lambda i: rows.slice_rows(batch, bounds[i], bounds[i + 1]))
        )

    return dataset.enumerate().flat_map(_tf.unconverted(pieces))
