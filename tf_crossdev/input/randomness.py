"""Workers that have set one seed must not add the same noise to their different examples."""

import functools
import re
from typing import Any

import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.input.functions import Function, nodes_in

_STRIDE = 1_000_003
_GENERATOR_STATE = re.compile("seed_generator_state|StateVar")  # Keras's, and TensorFlow's.


def give_own_seeds(function: Function, rank: int) -> None:
    if not (rank and function.draws):
        return
    for variable in function.trace.graph.variables:
        if variable.dtype.is_integer and _GENERATOR_STATE.search(variable.name):
            variable.assign_add(tf.fill(variable.shape, tf.cast(rank * _STRIDE, variable.dtype)))
    graph = function.trace.graph.as_graph_def()
    seeded = [n.attr for n in nodes_in(graph) if "seed2" in n.attr and _is_seeded(n.attr)]
    for attributes in seeded:
        attributes["seed2"].i += rank * _STRIDE
    if seeded:
        _rename_functions(graph, f"_of_worker_{rank}")
        function.flat_call = functools.partial(_call, function.trace, graph)


def _is_seeded(attributes: Any) -> bool:
    return any(name in attributes and attributes[name].i for name in ("seed", "seed2"))


def _rename_functions(graph: Any, ending: str) -> None:
    """TensorFlow knows a function by its name, and would run the unchanged one."""
    names = {function.signature.name for function in graph.library.function}
    for function in graph.library.function:
        function.signature.name += ending
    for node in nodes_in(graph):
        for attribute in node.attr.values():
            for called in (attribute.func, *attribute.list.func):
                if called.name in names:
                    called.name += ending
    for function in graph.library.function:
        if not _tf.context().has_function(function.signature.name):
            _tf.context().add_function_def(function)


def _call(trace: Any, graph: Any, arguments: Any) -> list[tf.Tensor]:
    given = [tf.convert_to_tensor(x) for x in (*arguments, *trace.captured_inputs)]
    capture = tf.compat.v1.get_default_graph().capture
    inputs = {x.name: capture(value) for x, value in zip(trace.inputs, given, strict=True)}
    outputs = [x.name for x in trace.outputs]
    return list(tf.graph_util.import_graph_def(graph, inputs, outputs))
