"""Inspects, edits and calls the traced functions of a pipeline's stages, such as a map's."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums
from tf_crossdev.compiler import rowwise

HANDLE_DTYPES = (tf.resource, tf.variant)  # Their contents cannot be read.
# TensorFlow calls these stateful, yet their results follow from their inputs.
_HARMLESS = re.compile("Assert|ReadFile|LookupTable(Find|Size).*|If|While|Case|.*PartitionedCall")
_COSTLY = re.compile(
    "ReadFile|Decode|Parse|PyFunc|Record|Resize|Image|Adjust|HSV|String|Regex|Unicode|Lookup|FFT"
    "|Spectrogram|Mfcc|Conv|MatMul"
)
_RANDOM = re.compile("Random|TruncatedNormal|Multinomial|Distorted|Rng")


class StageFunction:
    def __init__(self, wrapper: Any) -> None:
        """`wrapper` is what tf.data has made of the user's function."""
        self.wrapper, self.trace = wrapper, wrapper.function
        self.input_spec, self.output_spec = wrapper._input_structure, wrapper.output_structure
        self.name = getattr(wrapper._func, "__name__", type(wrapper._func).__name__)
        self._call: Callable[[list[Any]], Any] = functools.partial(_tf.call_flat, self.trace)

    def __call__(self, element: Any) -> Any:
        """Calls the trace. The user's Python, whose variables may have changed, does not run."""
        flat = self._call(_tf.data_structure.to_tensor_list(self.input_spec, element))
        return _tf.data_structure.from_compatible_tensor_list(self.output_spec, flat)

    @functools.cached_property
    def _graph(self) -> Any:
        return self.trace.graph.as_graph_def()

    def _bodies(self) -> list[Any]:
        return [self._graph.node, *(x.node_def for x in self._graph.library.function)]

    @functools.cached_property
    def nodes(self) -> list[Any]:
        """Editable copies of its ops, and of the ops of the functions that it calls."""
        return [node for body in self._bodies() for node in body]

    @property
    def constants(self) -> list[Any]:
        return [node.attr["value"].tensor for node in self.nodes if node.op == "Const"]

    def constant_inputs(self, pattern: str) -> Iterator[tuple[Any, list[Any]]]:
        """Yields each node of a matching op, and its inputs: a `Const` node, or else None."""
        for body in self._bodies():
            constants = {node.name: node for node in body if node.op == "Const"}
            for node in (node for node in body if re.fullmatch(pattern, node.op)):
                names = [name.split(":")[0] for name in node.input if not name.startswith("^")]
                yield node, [constants.get(name) for name in names]

    def apply_edits(self, suffix: str) -> None:
        """Makes later calls run `nodes` as they are now. `suffix` must identify the edits."""
        # TensorFlow knows a function by its name, and would run the unchanged one.
        library = self._graph.library.function
        names = {function.signature.name for function in library}
        for function in library:
            function.signature.name += suffix
        for attribute in (x for node in self.nodes for x in node.attr.values()):
            for called in (attribute.func, *attribute.list.func):
                if called.name in names:
                    called.name += suffix
        for function in library:
            if not _tf.context().has_function(function.signature.name):
                _tf.context().add_function_def(function)
        self._call = functools.partial(_call_graph, self.trace, self._graph)

    @functools.cached_property
    def op_types(self) -> set[str]:
        return {node.op for node in self.nodes}

    @property
    def is_random(self) -> bool:
        return any(map(_RANDOM.search, self.op_types))

    @property
    def is_costly(self) -> bool:
        """Whether its result is likely cheaper to send than to compute."""
        return any(map(_COSTLY.search, self.op_types))

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether it provably computes each row of a batch from that row alone."""
        specs = tf.nest.flatten((self.input_spec, self.output_spec))
        is_dense = all(isinstance(spec, tf.TensorSpec | _tf.NoneTensorSpec) for spec in specs)
        return is_dense and rowwise.is_rowwise(self.trace)

    def impurity(self) -> str:
        """Returns why its result may depend on more than its argument, or an empty string."""
        if any("PyFunc" in op for op in self.op_types):
            return "calls Python"
        stateful = sorted(filter(_keeps_state, self.op_types))
        if stateful and self.is_random:
            return "draws random numbers"
        if any("Variable" in op for op in stateful):
            return "uses a variable"
        return f"has the stateful op {stateful[0]}" if stateful else ""

    def checksum(self) -> int:
        """Returns a checksum of its ops, constants and lookup tables, but not of their names."""
        parts = sorted(
            node.op.encode()
            + (node.attr["value"].SerializeToString() if node.op == "Const" else b"")
            for node in self.nodes
        )
        captured = [number for x in self.trace.captured_inputs for number in self._checksums(x)]
        return checksums.of_array([checksums.of_bytes(b"".join(parts)), *captured])

    def fixed_tensors(self) -> Iterator[tf.Tensor]:
        """Yields its constants, and the plain tensors that it has captured."""
        for proto in self.constants:
            if proto.dtype not in HANDLE_DTYPES:
                yield tf.io.parse_tensor(proto.SerializeToString(), proto.dtype)
        yield from (x for x in self.trace.captured_inputs if x.dtype not in HANDLE_DTYPES)

    def _checksums(self, captured: Any) -> Iterator[int]:
        if captured.dtype not in HANDLE_DTYPES:
            yield checksums.of_tensor(captured)
            return
        finds = [node.attr for node in self.nodes if node.op == "LookupTableFindV2"]
        for keys, values in sorted({(find["Tin"].type, find["Tout"].type) for find in finds}):
            if _is_table_of(captured, keys, values):
                entries = tf.raw_ops.LookupTableExportV2(
                    table_handle=captured, Tkeys=keys, Tvalues=values
                )
                yield checksums.of_table(*entries)


def _is_table_of(handle: tf.Tensor, keys: Any, values: Any) -> bool:
    """Exporting a table with other types would abort the process. A lookup checks them first."""
    try:
        tf.raw_ops.LookupTableFindV2(
            table_handle=handle, keys=tf.zeros([0], keys), default_value=tf.zeros([], values)
        )
    except tf.errors.OpError as error:  # Its shapes are checked last.
        return isinstance(error, tf.errors.InvalidArgumentError) and "shape" in error.message
    return True


def _call_graph(trace: Any, graph: Any, arguments: Any) -> list[tf.Tensor]:
    given = [tf.convert_to_tensor(x) for x in (*arguments, *trace.captured_inputs)]
    capture = tf.compat.v1.get_default_graph().capture
    inputs = {x.name: capture(value) for x, value in zip(trace.inputs, given, strict=True)}
    outputs = [x.name for x in trace.outputs]
    return list(tf.graph_util.import_graph_def(graph, inputs, outputs))


def _keeps_state(op: str) -> bool:
    definition = _tf.op_definition(op)
    return not _HARMLESS.fullmatch(op) and (definition is None or definition.is_stateful)


def on_elements(spec: Any, function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Adapts a function of one element to `dataset.map` and its like, which unpack a tuple."""
    is_tuple = type(spec) is tuple
    return _tf.unconverted(lambda *parts: function(parts if is_tuple else parts[0]))


def mapped(dataset: tf.data.Dataset, function: Callable[[Any], Any], calls: Any = None) -> Any:
    return dataset.map(on_elements(dataset.element_spec, function), num_parallel_calls=calls)
