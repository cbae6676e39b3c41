"""The traced functions that a pipeline's stages apply: what they do, and how to call them."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.transforms import digests

# TensorFlow calls these stateful, yet their results follow from their inputs.
_HARMLESS = re.compile("Assert|ReadFile|LookupTable(Find|Size).*|If|While|Case|.*PartitionedCall")
_COSTLY = re.compile(
    "ReadFile|Decode|Parse|PyFunc|Record|Resize|Image|Adjust|HSV|String|Regex|Unicode|Lookup|FFT"
    "|Spectrogram|Mfcc|Conv|MatMul"
)
_DRAWS = re.compile("Random|TruncatedNormal|Multinomial|Distorted|Rng")


def nodes_in(graph: Any) -> Iterator[Any]:
    """Of a `GraphDef`, and of the functions that it calls."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


class Function:
    def __init__(self, wrapper: Any) -> None:
        """`wrapper` is what tf.data has made of the user's function."""
        self.trace = wrapper.function
        self.takes, self.gives = wrapper._input_structure, wrapper.output_structure
        self.name = getattr(wrapper._func, "__name__", type(wrapper._func).__name__)
        self.flat_call: Callable[[list[Any]], Any] = functools.partial(_tf.call_flat, self.trace)

    def __call__(self, element: Any) -> Any:
        """Calls the trace. The user's Python, whose variables may have changed, does not run."""
        flat = self.flat_call(_tf.data_structure.to_tensor_list(self.takes, element))
        return _tf.data_structure.from_compatible_tensor_list(self.gives, flat)

    @functools.cached_property
    def nodes(self) -> list[Any]:
        return list(nodes_in(self.trace.graph.as_graph_def()))

    @functools.cached_property
    def kinds(self) -> set[str]:
        return {node.op for node in self.nodes}

    @property
    def draws(self) -> bool:
        return any(map(_DRAWS.search, self.kinds))

    @property
    def is_costly(self) -> bool:
        """Whether its result is likely cheaper to send than to compute."""
        return any(map(_COSTLY.search, self.kinds))

    def impurity(self) -> str:
        """Why its result may depend on more than its argument, if it may."""
        if any("PyFunc" in kind for kind in self.kinds):
            return "calls Python"
        stateful = sorted(filter(_keeps_state, self.kinds))
        if stateful and self.draws:
            return "draws random numbers"
        if any("Variable" in kind for kind in stateful):
            return "uses a variable"
        return f"has the stateful op {stateful[0]}" if stateful else ""

    def digest(self) -> int:
        """Of its ops, constants and lookup tables, and of none of their names."""
        parts = sorted(
            node.op.encode()
            + (node.attr["value"].SerializeToString() if node.op == "Const" else b"")
            for node in self.nodes
        )
        captured = [number for x in self.trace.captured_inputs for number in self._digests_of(x)]
        return digests.of_array([digests.of_bytes(b"".join(parts)), *captured])

    def _digests_of(self, captured: Any) -> Iterator[int]:
        if captured.dtype not in (tf.resource, tf.variant):
            yield digests.of_tensor(captured)
            return
        finds = [node.attr for node in self.nodes if node.op == "LookupTableFindV2"]
        for keys, values in sorted({(find["Tin"].type, find["Tout"].type) for find in finds}):
            with contextlib.suppress(tf.errors.OpError):  # It is not a table of these types.
                entries = tf.raw_ops.LookupTableExportV2(
                    table_handle=captured, Tkeys=keys, Tvalues=values
                )
                yield digests.of_table(*entries)


def _keeps_state(kind: str) -> bool:
    definition = _tf.op_definition(kind)
    return not _HARMLESS.fullmatch(kind) and (definition is None or definition.is_stateful)


def on_elements(dataset: tf.data.Dataset, function: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function` as `dataset.map` and its like want it: they take a tuple apart."""
    is_tuple = type(dataset.element_spec) is tuple
    return _tf.unconverted(lambda *parts: function(parts if is_tuple else parts[0]))


def mapped(dataset: tf.data.Dataset, function: Callable[[Any], Any], calls: Any = None) -> Any:
    return dataset.map(on_elements(dataset, function), num_parallel_calls=calls)
