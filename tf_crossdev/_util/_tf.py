"""Everything private that we import from TensorFlow. tests/test_contracts.py pins it."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.autograph.core.converter import ConversionOptions
from tensorflow.python.autograph.impl.api import autograph_artifact as unconverted
from tensorflow.python.autograph.impl.api import converted_call
from tensorflow.python.checkpoint import checkpoint_management
from tensorflow.python.data.util import nest as data_nest
from tensorflow.python.data.util import structure as data_structure
from tensorflow.python.distribute import distribute_utils, mirrored_run
from tensorflow.python.distribute.device_util import current as current_device
from tensorflow.python.distribute.distribute_lib import (
    StrategyExtendedV1,
    UpdateContext,
    _CrossReplicaThreadMode,
    _DefaultReplicaThreadMode,
    _pop_per_thread_mode,
    _push_per_thread_mode,
    get_update_replica_id,
)
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended
from tensorflow.python.distribute.values import (
    DistributedVariable,
    Mirrored,
    MirroredVariable,
    PerReplica,
    PerReplicaSpec,
    SyncOnReadVariable,
)
from tensorflow.python.distribute.values_util import is_saving_non_distributed
from tensorflow.python.eager.context import Context, anonymous_name, context, eager_mode
from tensorflow.python.eager.def_function import Function
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.eager.record import (
    VariableWatcher,
    could_possibly_record,
    record_operation,
    stop_recording,
)
from tensorflow.python.framework import op_callbacks, random_seed
from tensorflow.python.framework.composite_tensor import CompositeTensor
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.op_def_registry import get as op_definition
from tensorflow.python.framework.ops import (
    _default_graph_stack,
    colocate_with,
    executing_eagerly_outside_functions,
)
from tensorflow.python.framework.tensor_util import constant_value_as_shape
from tensorflow.python.ops import gen_stateless_random_ops as stateless_ops
from tensorflow.python.ops import gen_stateless_random_ops_v2 as stateless_ops_v2
from tensorflow.python.ops import stateful_random_ops
from tensorflow.python.ops.cond_v2 import cond_v2 as cond
from tensorflow.python.ops.cond_v2 import get_func_graphs as branches_of
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.nccl_ops import all_sum as nccl_all_sum
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable
from tensorflow.python.ops.summary_ops_v2 import _summary_state as summary_state
from tensorflow.python.profiler import trace as profiler
from tensorflow.python.saved_model import nested_structure_coder
from tensorflow.python.saved_model import save as saved_model_save
from tensorflow.python.saved_model.registration import register_checkpoint_saver
from tensorflow.python.trackable.base import CheckpointInitialValue, Trackable
from tensorflow.python.util._pywrap_util_port import IsMklEnabled as uses_onednn
from tensorflow.python.util.nest import flatten_with_tuple_paths, map_structure_up_to

GENERATOR_KEY = tf.random.Generator, "_preprocess_key"
GENERATOR_ENTROPY = stateful_random_ops, "non_deterministic_ints"
OP_SEEDS, CLEAR_KERNELS = (random_seed, "get_seed"), (Context, "clear_kernel_cache")
NoneTensorSpec = type(data_structure.type_spec_from_value(None))

# `unconverted` marks a function of ours that users call from a tf.function. AutoGraph leaves it
# and all that it calls alone, yet still converts the user's functions that pass through it.


def call_flat(trace: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function on flat tensors that are known to fit. Checking them is slow."""
    return trace._call_flat(tensors, trace.captured_inputs)


def eager_caller(trace: Any, executor: str) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """Returns a quicker `call_flat` for eager code. Its results are flat, and no tape sees it."""
    name, count, captured = trace.name.decode(), len(trace.outputs), trace.captured_inputs

    def call(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        here = context()
        config = here.function_call_options.config_proto_serialized
        # Only the default executor shows its ops to the profiler.
        attrs = "executor_type", "" if profiler.enabled else executor, "config_proto", config
        return list(quick_execute(name, count, [*tensors, *captured], attrs, here) or ())

    return call


def dims_of(tensor: tf.Tensor) -> tuple[int, ...]:
    """Returns an eager tensor's shape, several times faster than its `shape` does."""
    return tuple(tensor._shape_tuple())


def global_seed() -> Any:
    return context()._seed


def graphs_being_built() -> list[Any]:
    """This thread's default graph and those around it, the outermost first."""
    return list(_default_graph_stack.stack)


@contextlib.contextmanager
def outside_of_replicas(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Code inside runs at once and for all of a worker's devices, even from a replica's trace."""
    with tf.init_scope(), contextlib.ExitStack() as stack:
        if tf.distribute.has_strategy():
            _push_per_thread_mode(_CrossReplicaThreadMode(strategy))
            stack.callback(_pop_per_thread_mode)
        with strategy.scope():
            yield


@contextlib.contextmanager
def without_strategy() -> Iterator[None]:
    """Suspends this thread's scope, so that new variables are plain and need no collective."""
    graph = tf.compat.v1.get_default_graph()
    creators, graph._variable_creator_stack = graph._variable_creator_stack, []
    _push_per_thread_mode(_DefaultReplicaThreadMode())
    try:
        yield
    finally:
        _pop_per_thread_mode()
        graph._variable_creator_stack = creators


def is_compiling_or_exporting() -> bool:
    """Whether the graph being built is for XLA or a SavedModel, which know none of our ops."""
    graph = tf.compat.v1.get_default_graph()
    return bool(GraphOrParentsInXlaContext(graph) or is_saving_non_distributed())


@contextlib.contextmanager
def calling_after_each_op(function: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Inside, `function` gets the type, inputs and outputs of each of this thread's eager ops."""

    def callback(kind: Any, inputs: Any, _: Any, outputs: Any, *more: Any, **named: Any) -> None:
        if tf.executing_eagerly():
            function(tf.compat.as_text(kind), inputs or (), outputs or ())

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@functools.cache
def body_of(api: Any) -> Any:
    """Returns an object whose `function` a public function calls, by whatever name it is known."""
    cell = api.__closure__[api.__code__.co_freevars.index("fn")]  # Of the filter of tracebacks.
    body: Any = types.ModuleType("body")
    body.function = cell.cell_contents
    cell.cell_contents = lambda *args, **kwargs: body.function(*args, **kwargs)
    return body


def position_of(op: tf.Operation) -> int:
    """Grows with every op that is added to a graph."""
    return int(op._id)


def connect(op: tf.Operation, tensor: tf.Tensor) -> None:
    """Makes a tensor the first input of an op, which may be older."""
    op._update_input(0, tensor)


def key_of(variable: tf.Variable) -> str:
    """By which optimizers know a variable."""
    return str(variable._unique_id)


def give_key(variable: tf.Variable, key: str) -> None:
    variable._unique_id = key


def mark_handles(variable: DistributedVariable) -> None:
    """For `owner_of`. TensorFlow leaves this out for a variable that is made during a trace."""
    for part in variable.values:
        part.handle._distributed_container = weakref.ref(variable)


def owner_of(captured: Any) -> Any:
    """The distributed variable behind something that a function has captured, or None."""
    if isinstance(captured, DistributedVariable):
        return captured
    owner = getattr(captured, "_distributed_container", None)
    return owner and owner()


def handle_of(captured: Any) -> Any:
    return captured.values[0].handle if isinstance(captured, DistributedVariable) else captured


def creating_variables_with(creator: Callable[..., Any]) -> Any:
    """A context that runs `creator` before a strategy's, also if its scope is entered later."""
    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, priority=200)


def identity_with_gradient(
    outputs: list[tf.Tensor], inputs: list[tf.Tensor], backward: Callable[..., Any]
) -> list[tf.Tensor]:
    """Unlike `tf.custom_gradient`, this does not keep `backward` for the life of the process."""

    def of_op(_: Any, *upstream: Any) -> list[Any]:
        pairs = zip(upstream, outputs, strict=False)
        given = [tf.zeros_like(x) if gradient is None else gradient for gradient, x in pairs]
        return [*(None for _ in outputs), *backward(*given)]

    with stop_recording():
        results = list(tf.identity_n([*outputs, *inputs]))[: len(outputs)]
    if not tf.executing_eagerly():
        results[0].op._gradient_function = of_op
    record_operation("Collective", results, inputs, backward)
    return results


def tensors_in(structure: Any) -> list[Any]:
    """Returns the flat tensors of a structure, as a concrete function takes and gives them."""
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


def with_tensors(structure: Any, tensors: list[Any]) -> Any:
    """The inverse of `tensors_in`."""
    remaining = iter(tensors)
    return tf.nest.map_structure(
        lambda x: x if x is None else next(remaining), structure, expand_composites=True
    )


def spec_of(value: Any) -> tf.TypeSpec:
    """Unlike `tf.type_spec_from_value`, it takes None as tf.data does."""
    return data_structure.type_spec_from_value(value)


def encode_structure(specs: Any) -> bytes:
    return bytes(nested_structure_coder.encode_structure(specs).SerializeToString())


def decode_structure(data: bytes) -> Any:
    return nested_structure_coder.decode_proto(StructuredValue.FromString(data))


def _function_named(op: tf.Operation, name: str) -> Any:
    graph = op.graph
    while graph is not None and not graph._is_function(name):
        graph = getattr(graph, "outer_graph", None)
    return graph and graph._get_function(name)


def function_called(op: tf.Operation, name: str) -> tuple[Any, Any]:
    """Returns the graph and the attributes of a function that an op names."""
    function = _function_named(op, name)
    if hasattr(function, "graph"):
        return function.graph, function.cached_definition.attr
    with op.graph.as_default():  # It is one of TensorFlow 1's, as in the CTC loss.
        return function_def_to_graph(function.definition), function.definition.attr


def is_function_call(op: tf.Operation) -> bool:
    """Whether its type is the name of a function, as in TensorFlow 1."""
    return op_definition(op.type) is None


def asks_for_xla(attributes: Any) -> bool:
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def copy_op(op: tf.Operation, inputs: list[tf.Tensor], attributes: Any) -> tf.Operation:
    """Adds an op of the same type and name to the default graph."""
    graph, dtypes = tf.compat.v1.get_default_graph(), [x.dtype for x in op.outputs]
    for name in (x.func.name for x in attributes.values() if x.HasField("func")):
        if hasattr(function := _function_named(op, name), "add_to_graph"):
            function.add_to_graph(graph)
    with graph.device(op.device) if op.device else contextlib.nullcontext():
        return graph._create_op_internal(
            op.type, list(inputs), dtypes, name=op.name, attrs=attributes, op_def=op.op_def
        )


def run_eagerly(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Runs an op of a graph on eager tensors."""
    if op.type == "Const":
        return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
    attributes = tuple(_attributes_of(op))
    return list(
        quick_execute(op.type.encode(), len(op.outputs), inputs, attributes, context()) or []
    )


def _attributes_of(op: tf.Operation) -> Iterator[Any]:
    def plain(kind: str, value: Any) -> Any:
        if "shape" in kind:
            return None if value.unknown_rank else [dim.size for dim in value.dim]
        return value.name if "func" in kind else value

    for attribute in op.op_def.attr:
        value, kind = op.get_attr(attribute.name), attribute.type
        yield attribute.name
        yield [plain(kind, x) for x in value] if "list" in kind else plain(kind, value)


def with_autograph(body: Callable[..., Any], features: Any = None) -> Callable[..., Any]:
    if tf.executing_eagerly():
        return body
    options = ConversionOptions(recursive=True, optional_features=features, user_requested=True)

    def converted(*args: Any, **kwargs: Any) -> Any:
        with ControlStatusCtx(Status.ENABLED):
            return converted_call(body, args, kwargs, None, options)

    return converted


__all__ = [
    "BaseResourceVariable",
    "CheckpointInitialValue",
    "CompositeTensor",
    "DistributedVariable",
    "FuncGraph",
    "Function",
    "Mirrored",
    "MirroredExtended",
    "MirroredVariable",
    "PerReplica",
    "PerReplicaSpec",
    "ResourceVariable",
    "StrategyExtendedV1",
    "SyncOnReadVariable",
    "Trackable",
    "UpdateContext",
    "VariableWatcher",
    "anonymous_name",
    "branches_of",
    "checkpoint_management",
    "colocate_with",
    "cond",
    "constant_value_as_shape",
    "context",
    "could_possibly_record",
    "current_device",
    "data_nest",
    "data_structure",
    "distribute_utils",
    "eager_mode",
    "executing_eagerly_outside_functions",
    "flatten_with_tuple_paths",
    "function_context",
    "get_update_replica_id",
    "is_op_determinism_enabled",
    "is_saving_non_distributed",
    "map_structure_up_to",
    "mirrored_run",
    "nccl_all_sum",
    "op_definition",
    "register_checkpoint_saver",
    "saved_model_save",
    "stateless_ops",
    "stateless_ops_v2",
    "stop_recording",
    "summary_state",
    "unconverted",
    "uses_onednn",
    "with_autograph",
]
