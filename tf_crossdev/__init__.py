"""Fast, exact multi-worker training for TensorFlow and Keras 3."""

import importlib
from typing import TYPE_CHECKING, Any

from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    MismatchError,
    WorkerLostError,
    WorkerTimeoutError,
)

if TYPE_CHECKING:
    from tf_crossdev import compression, kvstore, testing
    from tf_crossdev import ray as ray
    from tf_crossdev.cross_device.collective import CollectiveAllReduce
    from tf_crossdev.cross_device.in_graph import MultiWorkerAllReduce
    from tf_crossdev.cross_device.in_process import (
        AllReduce,
        HierarchicalAllReduce,
        ReductionToOneDevice,
        choose_the_best,
    )
    from tf_crossdev.keras.sharded.embedding import ShardedEmbedding
    from tf_crossdev.keras.sharded.unsharding import unshard
    from tf_crossdev.kvstore import KVStore
    from tf_crossdev.launcher.launch import launch
    from tf_crossdev.multi_worker_strategy import MultiWorkerStrategy

__version__ = "0.2.0"

__all__ = [
    "AllReduce",
    "ClusterConfigError",
    "CollectiveAllReduce",
    "CrossDevError",
    "HierarchicalAllReduce",
    "KVStore",
    "MismatchError",
    "MultiWorkerAllReduce",
    "MultiWorkerStrategy",
    "ReductionToOneDevice",
    "ShardedEmbedding",
    "WorkerLostError",
    "WorkerTimeoutError",
    "choose_the_best",
    "compression",
    "kvstore",
    "launch",
    "testing",
    "unshard",
]

# These load on first use, so that the launcher starts without TensorFlow.
_SUBMODULES = ("compression", "kvstore", "ray", "testing")
_HOMES = {
    "AllReduce": "cross_device.in_process",
    "CollectiveAllReduce": "cross_device.collective",
    "HierarchicalAllReduce": "cross_device.in_process",
    "KVStore": "kvstore",
    "MultiWorkerAllReduce": "cross_device.in_graph",
    "MultiWorkerStrategy": "multi_worker_strategy",
    "ReductionToOneDevice": "cross_device.in_process",
    "ShardedEmbedding": "keras.sharded.embedding",
    "choose_the_best": "cross_device.in_process",
    "launch": "launcher.launch",
    "unshard": "keras.sharded.unsharding",
}


def __getattr__(name: str) -> Any:
    try:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name == "tensorflow":
            error.msg += ". Install it, with `pip install tensorflow` or `tensorflow-cpu`."
        raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
