"""Sends TensorFlow's checkpoints and SavedModels through the one way to save."""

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

from tf_crossdev._util import _tf
from tf_crossdev._util.files import Target, filesystem
from tf_crossdev._util.patching import Original, Patch, Patches
from tf_crossdev.comm import outcomes
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.strategy.saving import checkpoint_checks, reading, writing
from tf_crossdev.strategy.saving.failed_steps import require_whole_step
from tf_crossdev.strategy.saving.writing import Layout, Team
from tf_crossdev.strategy.variables import SyncOnReadVariable
from tf_crossdev.tables import checkpoints as table_checkpoints
from tf_crossdev.tables.table import Table

_STATE_FILE = "checkpoint"
_only_in_memory = contextvars.ContextVar("only_in_memory", default=False)


def _patches() -> list[Patch]:
    checkpoint, management = tf.train.Checkpoint, _tf.checkpoint_management
    return [
        Patch(checkpoint, "_write", _write),
        Patch(checkpoint, "read", _read),
        Patch(checkpoint, "save", _without_async),
        Patch(checkpoint, "restore", _without_async),
        Patch(checkpoint, "_maybe_create_save_counter", _without_strategy),
        Patch(management, "update_checkpoint_state_internal", _unless_only_in_memory),
        Patch(management, "_delete_file_if_exists", _unless_only_in_memory),
        Patch(_tf.saved_model_save, "save_and_return_nodes", _export),
    ]


served = Patches(_patches).applied


def group_that_holds(objects: Iterable[Any]) -> Communicator:
    """Returns the workers that must all take part in reading the objects."""
    for one in objects:
        variable = getattr(one, "__dict__", {}).get("_value", one)  # Keras's variables wrap one.
        if isinstance(one, Table) and one.comm.size > 1:
            return one.comm
        if isinstance(variable, SyncOnReadVariable):
            comm: Communicator = variable.distribute_strategy.extended.comm
            if comm.size > 1:
                return comm
    return LocalCommunicator()


def _objects_of(checkpoint: Any) -> list[Any]:
    return list(checkpoint._saver._graph_view.breadth_first_traversal()[0])


def _synchronous(options: Any) -> Any:
    """When a save returns, every worker may load it, so none can go on in the background."""
    options = copy.copy(options) or tf.train.CheckpointOptions()
    options.enable_async = options.experimental_enable_async_checkpoint = False
    return options


def _through_this_host(options: Any) -> Any:
    """A draft may be on this host's disk, which the remote devices of a cluster do not see."""
    jobs = {tf.DeviceSpec.from_string(x.name).job for x in tf.config.list_logical_devices()}
    if "localhost" in jobs and len(jobs) > 1 and not options.experimental_io_device:
        options = copy.copy(options)
        options.experimental_io_device = "/job:localhost"
    return options


def _without_async(original: Original, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    options = args[1] if args[1:] else kwargs.pop("options", None)
    return original(checkpoint, *args[:1], options=options and _synchronous(options), **kwargs)


def _without_strategy(original: Original, checkpoint: Any) -> None:
    """One worker alone may save, also inside the scope."""
    with _tf.without_strategy() if tf.executing_eagerly() else contextlib.nullcontext():
        original(checkpoint)


def _unless_only_in_memory(original: Original, *args: Any, **kwargs: Any) -> None:
    if not _only_in_memory.get():
        original(*args, **kwargs)


def _write(
    original: Original, checkpoint: Any, file_prefix: Any, options: Any = None, **more: Any
) -> Any:
    options = _through_this_host(_synchronous(options))
    if tf.inside_function() and not (writing.is_saving() or _tf.is_compiling_or_exporting()):
        in_graph = functools.partial(original, checkpoint, options=options, **more)
        return _write_in_graph(in_graph, file_prefix, _objects_of(checkpoint))
    if not tf.executing_eagerly():
        return original(checkpoint, file_prefix, options, **more)
    prefix = _as_text(file_prefix)
    callbacks = [*(options.experimental_write_callbacks or ()), *filter(None, more.values())]
    options.experimental_write_callbacks = None
    # Those of `save` and of a manager write the state file, and delete old checkpoints.
    own = [x for x in callbacks if str(getattr(x, "__module__", "")).startswith("tensorflow.")]

    def assist() -> None:
        registered = checkpoint._saver._gather_serialized_tensors()[2]
        table_checkpoints.assist(registered)

    require_whole_step(objects := _objects_of(checkpoint))
    comm = group_that_holds(objects)
    write = functools.partial(original, checkpoint, options=options)
    if not _save(prefix, write, Team(comm, assist), own):
        in_memory = contextvars.copy_context()
        in_memory.run(_only_in_memory.set, True)
        in_memory.run(_call, own, prefix)
    _call([x for x in callbacks if x not in own], prefix)
    return prefix


def _as_text(path: Any) -> str:
    return os.fsdecode(tf.convert_to_tensor(path).numpy() if tf.is_tensor(path) else path)


def _call(callbacks: list[Any], prefix: str) -> None:
    for callback in callbacks:
        callback(*[prefix][: len(inspect.signature(callback).parameters)])


def _save(prefix: str, write: Callable[[str], Any], team: Team | None, records: list[Any]) -> bool:
    target, name = Target.of(prefix), os.path.basename(prefix)
    written: set[str] = set()

    def write_draft(draft: str) -> None:
        write(draft)
        # Without links, a remote commit is atomic only if the index is all that it replaces.
        while filesystem.is_remote(prefix) and _data_files(draft) & _data_files(prefix):
            _add_data_file(draft)
        written.update(_data_files(draft))

    def afterwards() -> None:
        for stale in _data_files(prefix) - written:
            filesystem.remove(os.path.join(target.folder, stale))
        _call(records, prefix)

    anchor, kind = (_STATE_FILE, name.rpartition("-")[0]) if records else (f"{name}.index", "")
    layout = Layout(makes_folder=True, anchor=anchor, kind=kind)
    return writing.save(prefix, write_draft, layout, team, afterwards)


def _data_files(prefix: str) -> set[str]:
    folder, name = Target.of(prefix)
    start, length = f"{name}.data-", len(f"{name}.data-00000-of-00001")
    return {x for x in filesystem.names_in(folder) if x.startswith(start) and len(x) == length}


def _add_data_file(prefix: str) -> None:
    """Changes the names of all data files, which hold their number."""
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
    """The graph's ops order the reads among its updates, so each worker runs them."""

    def commit(written: tf.Tensor, prefix: tf.Tensor) -> tf.Tensor:
        try:
            require_whole_step(objects)
            _save(_as_text(prefix), lambda x: _move_checkpoint(_as_text(written), x), None, [])
        finally:
            shutil.rmtree(os.path.dirname(_as_text(written)))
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
            with outcomes.shared(comm):
                checkpoint_checks.check(checkpoint, prefix, options.experimental_io_device)
            return original(checkpoint, prefix, options)

    return load() if comm.size > 1 else reading.consistently(f"{prefix}.index", load)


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

    def assist() -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(folder)

    objects = tf.train.TrackableView(obj).descendants()
    require_whole_step(objects)
    comm = group_that_holds(x for x in objects if not isinstance(x, Table))  # A table refuses.
    with _tf.without_strategy():  # Keras makes a variable for each that it exports.
        writing.save(export_dir, write, Layout(is_folder=True), Team(comm, assist))
    return results[-1]
