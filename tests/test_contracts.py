"""Pins what we rely on inside TensorFlow and Keras, and the layers of this package."""

import ast
import inspect
from pathlib import Path

import pytest
import tensorflow as tf

import tf_crossdev
from tf_crossdev import _tf
from tf_crossdev.cross_device.base import Ops
from tf_crossdev.keras import hooks
from tf_crossdev.strategy import extended, replica, variables

PACKAGE = Path(tf_crossdev.__file__).parent

OVERRIDES = {
    (extended.Extended, _tf.MirroredExtended): """_scope _create_variable _call_for_each_replica
        _use_merge_call _replica_ctx_all_reduce _replica_ctx_update _batch_reduce_to _reduce
        _gather_to_implementation _broadcast_to _experimental_distribute_dataset
        _distribute_datasets_from_function _experimental_distribute_values_from_function
        _get_replica_id_in_sync_group _get_local_replica_id _in_multi_worker_mode""",
    (replica.Replica, tf.distribute.ReplicaContext): "_merge_call all_reduce all_gather",
    (variables.MirroredVariable, _tf.MirroredVariable): "_update_replica",
    (variables.SyncOnReadVariable, _tf.SyncOnReadVariable): "_get_cross_replica value assign",
    (Ops, tf.distribute.CrossDeviceOps): "reduce batch_reduce broadcast _gather",
}


@pytest.mark.parametrize("classes", OVERRIDES, ids=lambda classes: classes[0].__name__)
def test_what_we_override_is_there_with_as_many_parameters(classes):
    for name in OVERRIDES[classes].split():
        assert name in vars(classes[0])
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in classes)
        assert len(ours) == len(theirs), name


def test_this_keras_is_as_we_know_it():
    assert hooks.why_unsupported() is None


LAYERS = [
    {"errors", "_tf"},
    {"cluster"},
    {"_native"},
    {"transforms"},
    {"comm"},
    {"cross_device", "compression"},
    {"strategy"},
    {"keras", "kvstore"},
    {"multi_worker"},
    {"cli", "testing"},
    {"__init__", "__main__"},
]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_and_private_ones_stay_in_their_files():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported_by(path):
            top, _, rest = name.partition(".")
            part = rest.partition(".")[0]
            assert top != "tf_crossdev" or part == own or level[part] < level[own], (path, name)
            assert not name.startswith("tensorflow.python") or path.name == "_tf.py", path
            assert not name.startswith("keras.src") or path.name == "internals.py", path


def test_every_public_name_loads():
    assert all(getattr(tf_crossdev, name) for name in tf_crossdev.__all__)
