"""Infers symbolic shapes, so that the planner can prove which axes follow the batch size."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev.compiler import constants, dims, rules, tensor_lists
from tf_crossdev.compiler.graph import Facts, Graph, Node, Value


def infer(graph: Graph, parameters: Sequence[Value], shapes: Sequence[Any]) -> None:
    """Sets the facts of every value, and the signature of every node that has a rule."""
    for value, shape in zip(parameters, shapes, strict=True):
        _assign(value, Facts(None if shape is None else tuple(shape)))
    for node in graph.walk():
        for value in node.inputs:
            if value.captured is not None:
                _assign(value, Facts(content=constants.of_tensor(value.captured)))
    _infer(graph, constants.Evaluator())


def _infer(graph: Graph, evaluator: constants.Evaluator) -> None:
    for node in graph.nodes:
        if node.type == "While":
            found = _of_loop(node, evaluator)
        elif node.bodies:
            for body in node.bodies:
                _infer(body, evaluator)
            results = zip(*([x.facts for x in y.exit.inputs] for y in node.bodies), strict=True)
            found = [functools.reduce(_common, options) for options in results]
        elif node.primitive is not None:
            found = node.primitive.infer(node)
        elif any(x.dtype == tf.variant for x in (*node.inputs, *node.outputs)):
            found = tensor_lists.infer(node, _common)
        else:
            node.signature = rules.signature_of(node)
            shapes = node.signature.output_shapes(node) if node.signature else []
            shapes += [None] * (len(node.outputs) - len(shapes))
            found = list(map(Facts, shapes, evaluator.contents(node)))
        for value, facts in zip(node.outputs, found, strict=True):
            _assign(value, facts)


def _of_loop(node: Node, evaluator: constants.Evaluator) -> list[Facts]:
    """Assumes that nothing changes, and gives up assumptions until the body keeps the rest."""
    mark, assumed = dims.checkpoint(), [value.facts for value in node.inputs]
    while True:
        for variable, facts in zip(node.variables, assumed, strict=True):
            _assign(variable, facts)
        _infer(node.bodies[1], evaluator)
        results = [older(value.facts, mark) for value in node.bodies[1].exit.inputs]
        kept = list(map(_common, assumed, results))
        if all(map(_same, kept, assumed)):
            _infer(node.bodies[0], evaluator)
            return kept
        assumed = kept


def _assign(value: Value, facts: Facts) -> None:
    """Adds what TensorFlow knows, and names each size that is still unknown."""
    shape, static = facts.shape, value.static_shape
    if facts.content is not None:
        shape = facts.content.shape
    if shape is None or (static is not None and len(static) != len(shape)):
        shape = static
    if shape is not None and not (shape is static and None not in shape):
        sizes = map(dims.most_telling, zip(shape, static or shape, strict=True))
        shape = tuple(dims.new_symbol() if size is None else size for size in sizes)
    value.facts = Facts(shape, facts.content, facts.item)


def _common(a: Facts, b: Facts) -> Facts:
    """Returns what holds for both."""
    shape = content = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    if a.content is not None and b.content is not None and a.content.shape == b.content.shape:
        content = np.where(a.content == b.content, a.content, np.array(None))
    item = _common(a.item, b.item) if a.item and b.item else a.item or b.item
    return Facts(shape, content, item)


def older(facts: Facts, mark: int) -> Facts:
    """Forgets the sizes that were named inside a loop, since each iteration has its own."""

    def kept(dim: Any) -> Any:
        return dim if dims.is_older(dim, mark) else None

    shape, content, item = facts
    if content is not None:
        content = np.asarray(np.frompyfunc(kept, 1, 1)(content), object)
    return Facts(shape and tuple(map(kept, shape)), content, item and older(item, mark))


def _same(a: Facts | None, b: Facts | None) -> bool:
    if a is None or b is None:
        return a is b
    first, second = (None if x.content is None else x.content.tolist() for x in (a, b))
    return a.shape == b.shape and first == second and _same(a.item, b.item)
