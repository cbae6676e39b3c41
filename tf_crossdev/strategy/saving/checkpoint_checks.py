"""Validates a TensorFlow checkpoint before a restore, which could otherwise fail halfway."""

import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from tf_crossdev.strategy.saving.failed_steps import unwrap
from tf_crossdev.tables import checkpoints as table_checkpoints
from tf_crossdev.tables.table import Table

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_ELEMENTS_PER_READ = 1 << 24


def check(checkpoint: Any, prefix: str, io_device: str | None) -> None:
    """Reads all of the checkpoint, and compares it with the objects that it is for."""
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    shapes, graph = reader.get_variable_to_shape_map(), TrackableObjectGraph()
    if _GRAPH_KEY in shapes:
        graph.ParseFromString(reader.get_tensor(_GRAPH_KEY))
    # Of a sharded table, each worker reads only its own shards.
    tables = tuple(f"{x.registered_saver.object_name}/" for x in graph.nodes if _is_table(x))
    dtypes = reader.get_variable_to_dtype_map()
    for keys in _batches({key: x for key, x in shapes.items() if not key.startswith(tables)}):
        with tf.device(io_device), tf.device("/device:CPU:0"):  # Reading verifies checksums.
            tf.raw_ops.RestoreV2(
                prefix=prefix,
                tensor_names=keys,
                shape_and_slices=[""] * len(keys),
                dtypes=[dtypes[key] for key in keys],
            )
    for node, live in _matches(graph, checkpoint._saver._graph_view):
        if isinstance(live, Table) and _is_table(node):
            table_checkpoints.check(live, reader, prefix, node.registered_saver.object_name)
        if not isinstance(variable := unwrap(live), tf.Variable):
            continue
        for key in (x.checkpoint_key for x in node.attributes if x.name == "VARIABLE_VALUE"):
            if key in shapes and not variable.shape.is_compatible_with(shapes[key]):
                raise ValueError(
                    f"{prefix!r} has the incompatible shape {tuple(shapes[key])} for {key}, whose "
                    f"variable has the shape {variable.shape}. Nothing was restored."
                )


def _is_table(node: Any) -> bool:
    return bool(node.registered_saver.name == table_checkpoints.SAVER)


def _batches(shapes: dict[str, list[int]]) -> Iterator[list[str]]:
    """Yields the keys in batches that are small enough to read at once."""
    keys, elements = list[str](), 0
    for key, shape in sorted(shapes.items()):
        if keys and elements + math.prod(shape) > _ELEMENTS_PER_READ:
            yield keys
            keys, elements = [], 0
        keys.append(key)
        elements += math.prod(shape)
    if keys:
        yield keys


def _matches(graph: Any, view: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs each saved object with the live one that the same names lead to."""
    queue, seen = [(0, view.root)] if graph.nodes else [], {0}
    for number, live in queue:
        yield graph.nodes[number], live
        children = {x.name: x.ref for x in view.list_children(live)}
        for child in graph.nodes[number].children:
            if child.node_id not in seen and child.local_name in children:
                seen.add(child.node_id)
                queue.append((child.node_id, children[child.local_name]))
