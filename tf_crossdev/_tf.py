"""Everything private that we import from TensorFlow. tests/test_contracts.py pins it."""

from tensorflow.python.autograph.impl.api import autograph_artifact as unconverted
from tensorflow.python.data.ops.dataset_ops import DatasetV2 as Dataset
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
from tensorflow.python.eager.context import anonymous_name, context, eager_mode
from tensorflow.python.eager.def_function import Function
from tensorflow.python.framework.composite_tensor import CompositeTensor
from tensorflow.python.framework.ops import colocate_with, executing_eagerly_outside_functions
from tensorflow.python.ops.nccl_ops import all_sum as nccl_all_sum
from tensorflow.python.trackable.base import CheckpointInitialValue

# `unconverted` marks a function of ours that users call from a tf.function. AutoGraph leaves it
# and all that it calls alone, yet still converts the user's functions that pass through it.

__all__ = [
    "CheckpointInitialValue",
    "CompositeTensor",
    "Dataset",
    "DistributedVariable",
    "Function",
    "Mirrored",
    "MirroredExtended",
    "MirroredVariable",
    "PerReplica",
    "PerReplicaSpec",
    "StrategyExtendedV1",
    "SyncOnReadVariable",
    "anonymous_name",
    "colocate_with",
    "context",
    "current_device",
    "distribute_utils",
    "eager_mode",
    "executing_eagerly_outside_functions",
    "get_update_replica_id",
    "is_saving_non_distributed",
    "mirrored_run",
    "nccl_all_sum",
    "unconverted",
]
