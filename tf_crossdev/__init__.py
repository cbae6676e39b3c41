"""Fast, exact multi-worker training for TensorFlow and Keras 3."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_crossdev import compression as compression
    from tf_crossdev import kvstore as kvstore
    from tf_crossdev import ray as ray
    from tf_crossdev import testing as testing
    from tf_crossdev.cross_device.collective import CollectiveAllReduce as CollectiveAllReduce
    from tf_crossdev.cross_device.in_graph import MultiWorkerAllReduce as MultiWorkerAllReduce
    from tf_crossdev.cross_device.in_process import AllReduce as AllReduce
    from tf_crossdev.cross_device.in_process import HierarchicalAllReduce as HierarchicalAllReduce
    from tf_crossdev.cross_device.in_process import ReductionToOneDevice as ReductionToOneDevice
    from tf_crossdev.cross_device.in_process import choose_the_best as choose_the_best
    from tf_crossdev.errors import ClusterConfigError as ClusterConfigError
    from tf_crossdev.errors import CrossDevError as CrossDevError
    from tf_crossdev.errors import MismatchError as MismatchError
    from tf_crossdev.errors import WorkerLostError as WorkerLostError
    from tf_crossdev.errors import WorkerTimeoutError as WorkerTimeoutError
    from tf_crossdev.keras.sharded.embedding import ShardedEmbedding as ShardedEmbedding
    from tf_crossdev.keras.sharded.unsharding import unshard as unshard
    from tf_crossdev.kvstore import KVStore as KVStore
    from tf_crossdev.launcher.local_launch import launch as launch
    from tf_crossdev.multi_worker_strategy import MultiWorkerStrategy as MultiWorkerStrategy

__version__ = "0.2.0"

# The public names load on first use, so that the launcher starts without TensorFlow.
_SUBMODULES = ("compression", "kvstore", "testing")
_DEFINED_IN = {
    "AllReduce": "cross_device.in_process",
    "ClusterConfigError": "errors",
    "CollectiveAllReduce": "cross_device.collective",
    "CrossDevError": "errors",
    "HierarchicalAllReduce": "cross_device.in_process",
    "KVStore": "kvstore",
    "MismatchError": "errors",
    "MultiWorkerAllReduce": "cross_device.in_graph",
    "MultiWorkerStrategy": "multi_worker_strategy",
    "ReductionToOneDevice": "cross_device.in_process",
    "ShardedEmbedding": "keras.sharded.embedding",
    "WorkerLostError": "errors",
    "WorkerTimeoutError": "errors",
    "choose_the_best": "cross_device.in_process",
    "launch": "launcher.local_launch",
    "unshard": "keras.sharded.unsharding",
}
__all__ = [*_DEFINED_IN, *_SUBMODULES]  # Without `ray`, which needs an extra.


def __getattr__(name: str) -> Any:
    try:
        if name in (*_SUBMODULES, "ray"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in _DEFINED_IN:
            return getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name == "tensorflow":
            error.msg += ". Install it, with `pip install tensorflow` or `tensorflow-cpu`."
        raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
