"""Pins what we rely on inside TensorFlow and Keras, and the layers of this package."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest
import tensorflow as tf

import tf_crossdev
from tf_crossdev._util import _tf
from tf_crossdev.compiler.update import sharded_slots
from tf_crossdev.cross_device.base import BaseOps
from tf_crossdev.keras import install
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
    (
        sharded_slots._GuardedVariable,
        _tf.BaseResourceVariable,
    ): "_read_variable_op _lazy_read assign",
    (BaseOps, tf.distribute.CrossDeviceOps): "reduce batch_reduce broadcast _gather",
}


@pytest.mark.parametrize("classes", OVERRIDES, ids=lambda classes: classes[0].__name__)
def test_what_we_override_is_there_with_as_many_parameters(classes):
    for name in OVERRIDES[classes].split():
        assert name in vars(classes[0])
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in classes)
        assert len(ours) == len(theirs), name


def test_this_keras_is_as_we_know_it():
    assert install.why_unsupported() is None


LAYERS = [
    {"errors"},
    {"_native"},
    {"_util"},
    {"cluster"},
    {"comm"},
    {"compiler", "compression"},
    {"cross_device"},
    {"tables"},
    {"data"},
    {"strategy"},
    {"keras"},
    {"kvstore", "multi_worker_strategy"},
    {"launcher"},
    {"cli", "ray", "testing"},
    {"__init__", "__main__"},
]


def test_the_manual_shows_the_packages_in_their_order_and_the_tests_mirror_them():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert len(packages - {"_native", "_util"}) <= 12
    root = Path(__file__).parents[1]
    picture = (root / "docs/architecture.md").read_text().split("```")[1]
    shown = re.findall(r"(\w+)/", picture)
    assert set(shown) == packages == {x.parent.name for x in root.glob("tests/*/__init__.py")}
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    assert shown == sorted(shown, key=level.get, reverse=True)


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
            assert not name.startswith("keras.src") or path.name == "compat.py", path


KERAS_LAYERS = [
    {"compat", "loop_arguments"},
    {"pickling", "sharded.placeholders", "sharded.row_optimizer"},
    {"loading", "saving"},
    {"adapters"},
    {"loop"},
    {"sharded"},
    {"adoption"},
    {"install", "v2"},
    {"sharded.embedding", "sharded.unsharding"},
]


def modules():
    names = {
        path: ".".join(path.relative_to(PACKAGE.parent).parts) for path in PACKAGE.rglob("*.py")
    }
    return {name.removesuffix(".py"): path for path, name in names.items()}


def test_no_modules_import_each_other_in_a_circle():
    paths = modules()
    graph = {
        name: {one for i in imported_by(path) for one in (i, i.rpartition(".")[0]) if one in paths}
        for name, path in paths.items()
    }
    assert "tf_crossdev.keras.compat" in graph["tf_crossdev.keras.install"]
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_down_inside_the_keras_package_too():
    levels = {name: i for i, layer in enumerate(KERAS_LAYERS) for name in layer}

    def level(name):
        parts = name.split(".")[2:4]
        return levels.get(".".join(parts), levels[parts[0]])

    for name, path in modules().items():
        if name.startswith("tf_crossdev.keras.") and path.name != "__init__.py":
            inside = [x for x in imported_by(path) if x.startswith("tf_crossdev.keras.")]
            assert all(level(other) <= level(name) for other in inside), name


def private_names(path):
    """Attributes of other objects, and texts that could name one, that start with an underscore."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    endings = [x for node in nodes if isinstance(node, ast.JoinedStr) for x in node.values[1:]]
    for node in set(nodes) - set(endings):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            name = node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value
        else:
            continue
        if re.fullmatch(r"_[a-z]\w*", name) and name != "_replace":
            yield name


def test_private_names_of_keras_stay_in_one_file():
    paths = [path for path in (PACKAGE / "keras").rglob("*.py") if path.parent.name != "v2"]
    found = {path.name: set(private_names(path)) for path in paths}
    assert "_flatten_layers" in found.pop("compat.py")
    assert not {name: private for name, private in found.items() if private}


def test_every_public_name_loads():
    assert all(getattr(tf_crossdev, name) for name in tf_crossdev.__all__)
