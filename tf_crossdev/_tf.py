"""Everything private that we import from TensorFlow. tests/test_contracts.py pins it."""

from typing import Any

from tensorflow.python.autograph.impl.api import autograph_artifact as unconverted
from tensorflow.python.distribute import distribute_utils, mirrored_run
from tensorflow.python.distribute.device_util import current as current_device
from tensorflow.python.distribute.distribute_lib import (
    StrategyExtendedV1,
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
from tensorflow.python.eager.context import anonymous_name, context
from tensorflow.python.eager.def_function import Function
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework.composite_tensor import CompositeTensor
from tensorflow.python.framework.ops import (
    _default_graph_stack,
    colocate_with,
    executing_eagerly_outside_functions,
)
from tensorflow.python.ops.nccl_ops import all_sum as nccl_all_sum
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.trackable.base import CheckpointInitialValue

# `unconverted` marks a function of ours that users call from a tf.function. AutoGraph leaves it
# and all that it calls alone, yet still converts the user's functions that pass through it.


def call_trace(trace: Any, *args: Any) -> Any:
    """Calls a concrete function with arguments known to fit. Checking costs more than a step."""
    signature = trace.function_type
    return trace._call_flat(signature.unpack_inputs(signature.bind(*args)), trace.captured_inputs)


def graphs_being_built() -> list[Any]:
    """This thread's default graph and those around it, the outermost first."""
    return list(_default_graph_stack.stack)


__all__ = [
    "CheckpointInitialValue",
    "CompositeTensor",
    "DistributedVariable",
    "Function",
    "Mirrored",
    "MirroredExtended",
    "MirroredVariable",
    "PerReplica",
    "PerReplicaSpec",
    "ResourceVariable",
    "StrategyExtendedV1",
    "SyncOnReadVariable",
    "anonymous_name",
    "colocate_with",
    "context",
    "current_device",
    "distribute_utils",
    "executing_eagerly_outside_functions",
    "get_update_replica_id",
    "is_saving_non_distributed",
    "mirrored_run",
    "nccl_all_sum",
    "stop_recording",
    "unconverted",
]
