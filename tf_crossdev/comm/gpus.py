"""Which of a host's GPUs each worker takes. Nothing here has run on a GPU."""

import contextlib
import ctypes
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf


class Offer(NamedTuple):
    """The GPUs that a worker could use, by names that mean the same in all processes.

    The name of a MIG slice is that of its GPU, a slash, and more.
    """

    gpus: Sequence[str] = ()
    is_chosen: bool = False  # By the user, so they are not divided further.


def divide(offers: Sequence[Offer]) -> list[list[str]]:
    """Each worker's GPUs. Those that see the same ones get equal shares, and at least one each."""
    rivals, taken, shares = Counter(frozenset(x.gpus) for x in offers), Counter[object](), []
    for gpus, is_chosen in offers:
        key = frozenset(gpus)
        if gpus and not is_chosen:
            each = max(1, len(gpus) // rivals[key])
            first = taken[key] * each % len(gpus)
            gpus = gpus[first : first + each]
        taken[key] += 1
        shares.append(list(gpus))
    return shares


def have_one_owner(shares: Sequence[Sequence[str]]) -> bool:
    """Returns whether each worker has GPUs to itself. NCCL refuses two ranks on one GPU."""
    owners = Counter(gpu for share in shares for gpu in set(map(physical, share)))
    return all(shares) and max(owners.values()) == 1


def physical(gpu: str) -> str:
    """Returns the name of the whole GPU, which is the same for all its MIG slices."""
    return gpu.partition("/")[0]


def visible() -> dict[str, tf.config.PhysicalDevice]:
    devices = tf.config.get_visible_devices("GPU")
    return {_identity(int(device.name.rpartition(":")[2])): device for device in devices}


def by_logical_index() -> list[str]:
    """For each of TensorFlow's devices `/gpu:i`, the GPU that it lies on."""
    return [
        gpu
        for gpu, device in visible().items()
        for _ in tf.config.get_logical_device_configuration(device) or [device]
    ]


def open_only(own: Sequence[str], *, with_others: bool) -> str | None:
    """Keeps TensorFlow from taking the memory of other workers. Says so if it is too late."""
    devices = [device for gpu, device in visible().items() if gpu in own]
    try:
        tf.config.set_visible_devices(devices, "GPU")
        for device in devices if with_others else ():
            if not tf.config.get_logical_device_configuration(device):
                tf.config.experimental.set_memory_growth(device, True)
    except RuntimeError:
        if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
            return (
                "TensorFlow has already started, and may hold all the memory of GPUs that other "
                "workers need. Make the strategy first, or set TF_FORCE_GPU_ALLOW_GROWTH=true."
            )
    return None


def _identity(index: int) -> str:
    """A scheduler that confines each worker to its own GPUs numbers them from 0 for each."""
    with contextlib.suppress(OSError, AttributeError):  # They are not NVIDIA's.
        cuda, device, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_char * 16)()
        failed = cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), index)
        bus = ctypes.create_string_buffer(32)  # NCCL tells GPUs apart by it; slices share it.
        failed = failed or cuda.cuDeviceGetPCIBusId(bus, len(bus), device)
        if not (failed or cuda.cuDeviceGetUuid_v2(uuid, device)):
            return f"{bus.value.decode()}/{uuid.raw.hex()}"
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = "".join(listed[index : index + 1]).strip() or str(index)
    # "MIG-GPU-<uuid>/1/0" names its GPU. "MIG-<uuid>" does not, so all those count as one.
    return f"MIG/{name}" if name.startswith("MIG-") and "/" not in name else name
