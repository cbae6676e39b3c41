"""Finds the side effects of a TensorFlow op, and of the functions that it calls."""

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
_DRAWS = ("Random", "TruncatedNormal", "Multinomial", "Shuffle")


def is_pure(op: tf.Operation) -> bool:
    """Whether it leaves no trace, and draws no random numbers."""
    return not any(_has_effect(kind) or any(w in kind for w in _DRAWS) for kind in kinds(op))


def captured(graph: tf.Graph) -> dict[Any, Any]:
    """What a function's placeholders stand for, by their `ref()`."""
    return {inner.ref(): outer for outer, inner in getattr(graph, "captures", ())}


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
