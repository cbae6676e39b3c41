"""Patches TensorFlow's checkpoints and SavedModels to go through `writing.save`."""

import contextlib
import contextvars
import copy
import functools
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf, context
from tf_crossdev._util.files import Target, filesystem
from tf_crossdev._util.patching import Original, Patch, Patches
from tf_crossdev.comm import shared_errors
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.strategy.saving import checkpoint_checks, load_retries, writing
from tf_crossdev.strategy.saving.failed_steps import unwrap
from tf_crossdev.strategy.saving.writing import CollectiveSave, FileLayout
from tf_crossdev.strategy.variables import SyncOnReadVariable
from tf_crossdev.tables import checkpoints as table_checkpoints
from tf_crossdev.tables.table import Table

_STATE_FILE = "checkpoint"
_leaves_files_alone = contextvars.ContextVar("leaves_files_alone", default=False)


def _patches() -> list[Patch]:
    checkpoint, management = tf.train.Checkpoint, _tf.checkpoint_management
    return [
        Patch(checkpoint, "_write", _write),
        Patch(checkpoint, "read", _read),
        Patch(checkpoint, "save", _without_async),
        Patch(checkpoint, "restore", _without_async),
        Patch(checkpoint, "_maybe_create_save_counter", without_strategy),
        Patch(management, "update_checkpoint_state_internal", _only_on_writer),
        Patch(management, "_delete_file_if_exists", _only_on_writer),
        Patch(_tf.saved_model_save, "save_and_return_nodes", _export),
    ]


patched = Patches(_patches).applied


def group_that_holds(objects: Iterable[Any]) -> Communicator:
    """Returns the workers that must all take part in reading the objects."""
    for one in objects:
        comm: Communicator | None = one.comm if isinstance(one, Table) else None
        if isinstance(variable := unwrap(one), SyncOnReadVariable) and not variable.is_whole:
            comm = variable.distribute_strategy.extended.comm
        if comm is not None and comm.size > 1:
            return comm
    return LocalCommunicator()


def _objects_of(checkpoint: Any) -> list[Any]:
    return list(checkpoint._saver._graph_view.breadth_first_traversal()[0])


def _synchronous(options: Any) -> Any:
    """Turns off background saving, since every worker may load a save as soon as it returns."""
    options = copy.copy(options) or tf.train.CheckpointOptions()
    options.enable_async = options.experimental_enable_async_checkpoint = False
    return options


def _through_this_host(options: Any) -> Any:
    """Does the I/O on this host, since remote devices may not see the staging folder."""
    jobs = {tf.DeviceSpec.from_string(x.name).job for x in tf.config.list_logical_devices()}
    if "localhost" in jobs and len(jobs) > 1 and not options.experimental_io_device:
        options = copy.copy(options)
        options.experimental_io_device = "/job:localhost"
    return options


def _without_async(original: Original, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    options = args[1] if args[1:] else kwargs.pop("options", None)
    return original(checkpoint, *args[:1], options=options and _synchronous(options), **kwargs)


def without_strategy(original: Original, *args: Any) -> Any:
    """Wraps a function that creates variables while saving, which one worker may do by itself."""
    with _tf.without_strategy() if tf.executing_eagerly() else contextlib.nullcontext():
        return original(*args)


def _only_on_writer(original: Original, *args: Any, **kwargs: Any) -> None:
    if not _leaves_files_alone.get():
        original(*args, **kwargs)


def _write(
    original: Original, checkpoint: Any, file_prefix: Any, options: Any = None, **more: Any
) -> Any:
    options = _through_this_host(_synchronous(options))
    write = functools.partial(original, checkpoint, options=options)
    if tf.inside_function() and not (writing.is_saving.get() or _tf.is_compiling_or_exporting()):
        return _write_in_graph(lambda x: write(x, **more), file_prefix, _objects_of(checkpoint))
    if not tf.executing_eagerly():
        return write(file_prefix, **more)
    prefix, objects = _as_text(file_prefix), _objects_of(checkpoint)
    callbacks = [*(options.experimental_write_callbacks or ()), *filter(None, more.values())]
    options.experimental_write_callbacks = None
    # TensorFlow's own callbacks write the state file, and delete a manager's old checkpoints.
    stock = [x for x in callbacks if str(getattr(x, "__module__", "")).startswith("tensorflow.")]

    def take_part() -> None:
        table_checkpoints.send_rows_to_writer(checkpoint._saver._gather_serialized_tensors()[2])

    if not _save(
        prefix, write, objects, CollectiveSave(group_that_holds(objects), take_part), stock
    ):
        with context.setting(_leaves_files_alone, True):  # A manager still updates its own list.
            _call(stock, prefix)
    _call([x for x in callbacks if x not in stock], prefix)
    return prefix


def _as_text(path: Any) -> str:
    return os.fsdecode(tf.convert_to_tensor(path).numpy() if tf.is_tensor(path) else path)


def _call(callbacks: list[Any], prefix: str) -> None:
    for callback in callbacks:
        callback(*[prefix][: len(inspect.signature(callback).parameters)])


def _save(
    prefix: str,
    write: Callable[[str], Any],
    objects: list[Any],
    collective: CollectiveSave | None,
    stock: Any,
) -> bool:
    """Saves a checkpoint, and has its writer call TensorFlow's `stock` callbacks."""
    folder, name = Target.of(prefix).folder, os.path.basename(prefix)
    written: set[str] = set()

    def write_staged(staged: str) -> None:
        write(staged)
        # Without links, a remote commit is atomic only if the index is all that it replaces.
        while filesystem.is_remote(prefix) and _data_files(staged) & _data_files(prefix):
            _add_data_file(staged)
        written.update(_data_files(staged))

    def after_commit() -> None:
        for stale in _data_files(prefix) - written:
            filesystem.remove(os.path.join(folder, stale))
        _call(stock, prefix)

    main_file, kind = (_STATE_FILE, name.rpartition("-")[0]) if stock else (f"{name}.index", "")
    layout = FileLayout(makes_folder=True, main_file=main_file, kind=kind)
    return writing.save(prefix, write_staged, layout, collective, objects, after_commit)


def _data_files(prefix: str) -> set[str]:
    folder, name = Target.of(prefix)
    start, length = f"{name}.data-", len(f"{name}.data-00000-of-00001")
    return {x for x in filesystem.names_in(folder) if x.startswith(start) and len(x) == length}


def _add_data_file(prefix: str) -> None:
    """Adds a dummy data file. That renames all of them, since each name holds their count."""
    before, extra = _data_files(prefix), f"{prefix}.extra"
    key = f"tf_crossdev/padding/{len(before)}"
    _move_checkpoint(prefix, old := f"{prefix}.old")
    with tf.device(None), tf.device("/device:CPU:0"):
        tf.raw_ops.SaveV2(prefix=extra, tensor_names=[key], shape_and_slices=[""], tensors=[0])
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[old, extra], destination_prefix=prefix, delete_old_dirs=False
        )


def _move_checkpoint(source: str, target: str) -> None:
    folder, name = os.path.split(source)
    for file in (*_data_files(source), f"{name}.index"):
        shutil.move(Path(folder, file), target + file.removeprefix(name))


def _write_in_graph(
    write: Callable[[tf.Tensor], tf.Tensor], prefix: Any, objects: list[Any]
) -> tf.Tensor:
    """Has each worker's graph write a temporary copy, in order with its updates, and saves one."""

    def commit(written: tf.Tensor, prefix: tf.Tensor) -> tf.Tensor:
        source = _as_text(written)
        try:
            _save(_as_text(prefix), lambda x: _move_checkpoint(source, x), objects, None, [])
        finally:
            shutil.rmtree(os.path.dirname(source))
        return prefix

    with tf.device("/device:CPU:0"):
        temporary = tf.py_function(lambda: os.path.join(tempfile.mkdtemp(), "x"), [], tf.string)
        written = write(tf.ensure_shape(temporary, []))
        return tf.ensure_shape(tf.py_function(commit, [written, prefix], tf.string), [])


def _read(original: Original, checkpoint: Any, save_path: Any, options: Any = None) -> Any:
    options = _synchronous(options)
    if not (tf.executing_eagerly() and writing.is_path(save_path)):
        return original(checkpoint, save_path, options)
    prefix = os.fspath(save_path)
    comm = group_that_holds(x for x in _objects_of(checkpoint) if isinstance(x, Table))

    def load() -> Any:
        with table_checkpoints.checking_once():
            with shared_errors.raising_on_all(comm):
                checkpoint_checks.check(checkpoint, prefix, options.experimental_io_device)
            return original(checkpoint, prefix, options)

    return load() if comm.size > 1 else load_retries.until_unchanged(f"{prefix}.index", load)


def _export(
    original: Original,
    obj: Any,
    export_dir: Any,
    signatures: Any = None,
    options: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not isinstance(obj, _tf.Trackable) or not tf.executing_eagerly():
        return original(obj, export_dir, signatures, options, *args, **kwargs)
    options = _through_this_host(options or tf.saved_model.SaveOptions())
    results: list[Any] = [([], {})]  # The nodes that were saved, and their paths.

    def write(path: str) -> None:
        results.append(original(obj, path, signatures, options, *args, **kwargs))

    def take_part() -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(folder)

    objects = tf.train.TrackableView(obj).descendants()
    # A sharded table refuses to be exported, so it must not make the workers wait for each other.
    comm = group_that_holds(x for x in objects if not isinstance(x, Table))
    with _tf.without_strategy():  # Keras creates a variable for each one that it exports.
        writing.save(
            export_dir, write, FileLayout(is_folder=True), CollectiveSave(comm, take_part), objects
        )
    return results[-1]
