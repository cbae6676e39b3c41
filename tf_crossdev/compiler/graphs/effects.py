"""What an op does besides computing its outputs from its inputs."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf

# TensorFlow calls these stateful, but they change nothing.
_READS = (
    "Assert",
    "LookupTableFind",
    "LookupTableSize",
    "ReadVariableOp",
    "ResourceGather",
    "VariableShape",
)
_WRITES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceSparse", "ResourceStrided")
_DRAWS = ("Random", "TruncatedNormal", "Multinomial", "Shuffle")


def is_pure(op: tf.Operation) -> bool:
    """Whether it leaves no trace, and draws no random numbers."""
    return not any(_has_effect(kind) or any(w in kind for w in _DRAWS) for kind in kinds(op))


def is_unpredictable(op: tf.Operation) -> bool:
    """Whether equal inputs and variables can give different results."""
    return any(_has_effect(kind) and not kind.startswith(_WRITES) for kind in kinds(op))


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """The handles of the variables that it changes."""
    if not any(kind.startswith(_WRITES) for kind in kinds(op)):
        return []
    _, written = _tf.get_read_write_resource_inputs(op)
    return [handle for handle in op.inputs if handle in written]


def has_loops(graph: tf.Graph) -> bool:
    return any(op.type.endswith("While") for op in graph.get_operations())


def picks_a_row(graph: tf.Graph) -> bool:
    """As code does that loops over the rows, and takes an unknown number of them for 1."""
    slices = (op for op in graph.get_operations() if op.type == "StridedSlice")
    cut = (op.inputs[0].shape for op in slices if op.get_attr("shrink_axis_mask") & 1)
    return any((shape.rank or 0) > 1 and shape[0] is None for shape in cut)


def captured(graph: tf.Graph) -> dict[Any, Any]:
    """What a function's placeholders stand for, by their `ref()`."""
    return {inner.ref(): outer for outer, inner in getattr(graph, "captures", ())}


def variables_in(graph: tf.Graph) -> dict[Any, Any]:
    """The distributed variables that a function uses, by the `ref()` of their handles there."""
    found = {key: _tf.owner_of(outer) for key, outer in captured(graph).items()}
    return {key: variable for key, variable in found.items() if variable is not None}


def writes(graph: tf.Graph) -> Iterator[tuple[tf.Operation, Any]]:
    """The ops that change a mirrored variable, each with that variable."""
    variables = variables_in(graph)
    for op in graph.get_operations():
        for handle in written_by(op):
            if isinstance(variable := variables.get(handle.ref()), _tf.MirroredVariable):
                yield op, variable


def needed_for(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
    """The ops whose results reach `tensors`, in the order in which they were made."""
    found: set[tf.Operation] = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending.extend(tensor.op for tensor in op.inputs)
    return sorted(found, key=_tf.position_of)


def kinds(op: tf.Operation) -> Iterable[str]:
    """Its type, or the types of the ops in the functions that it calls."""
    return _kinds_in(op.node_def) if _calls(op.type) else [op.type]


def _kinds_in(node: Any) -> Iterator[str]:
    if not _calls(node.op):
        yield node.op
        return
    for attribute in node.attr.values():
        for name in filter(None, (f.name for f in (attribute.func, *attribute.list.func))):
            for inner in _tf.context().get_function_def(name).node_def:
                yield from _kinds_in(inner)


@functools.cache
def _calls(kind: str) -> bool:
    definition = _tf.op_definition(kind)
    return definition is not None and any("func" in a.type for a in definition.attr)


@functools.cache
def _has_effect(kind: str) -> bool:
    definition = _tf.op_definition(kind)
    return definition is None or (definition.is_stateful and not kind.startswith(_READS))
