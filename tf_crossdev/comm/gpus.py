"""Which of a host's GPUs each worker takes. Nothing here has run on a GPU."""

import contextlib
import ctypes
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_crossdev._util import log
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Rendezvous

_OFFER = schemas.tuple_of(schemas.list_of(schemas.text), schemas.boolean)


class UsableGpus(NamedTuple):
    """The GPUs that a worker could use, by names that mean the same in all processes.

    The name of a MIG slice is that of its GPU, a slash, and more.
    """

    gpus: Sequence[str] = ()
    is_chosen: bool = False  # Whether the user has chosen them, so that they are not divided.


def take_share(rendezvous: Rendezvous, offer: UsableGpus) -> tuple[list[str], bool]:
    """Returns this worker's GPUs, and whether every worker has GPUs to itself."""
    everyones = rendezvous.share("gpus", [list(offer.gpus), offer.is_chosen], _OFFER)
    shares = [divide([UsableGpus(*everyones[rank]) for rank in host]) for host in rendezvous.hosts]
    here = shares[rendezvous.hosts.index(rendezvous.own_host)]
    own = here[rendezvous.own_host.index(rendezvous.rank)]
    if own and not offer.is_chosen:
        open_only(own, with_others=not have_one_owner(here))
    return own, all(map(have_one_owner, shares))


def divide(offers: Sequence[UsableGpus]) -> list[list[str]]:
    """Returns each worker's GPUs. Those that see the same get equal shares, of at least one."""
    sharers, taken, shares = Counter(frozenset(x.gpus) for x in offers), Counter[object](), []
    for gpus, is_chosen in offers:
        key = frozenset(gpus)
        if gpus and not is_chosen:
            each = max(1, len(gpus) // sharers[key])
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
    """Returns the GPU that each of TensorFlow's devices `/gpu:i` lies on."""
    return [
        gpu
        for gpu, device in visible().items()
        for _ in tf.config.get_logical_device_configuration(device) or [device]
    ]


def open_only(own: Sequence[str], *, with_others: bool) -> None:
    """Keeps TensorFlow from taking the memory of other workers. Warns if it is too late."""
    devices = [device for gpu, device in visible().items() if gpu in own]
    try:
        tf.config.set_visible_devices(devices, "GPU")
        for device in devices if with_others else ():
            if not tf.config.get_logical_device_configuration(device):
                tf.config.experimental.set_memory_growth(device, True)
    except RuntimeError:
        if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
            log.warning(
                "TensorFlow has already started, and may hold all the memory of GPUs that other "
                "workers need. Make the strategy first, or set TF_FORCE_GPU_ALLOW_GROWTH=true."
            )


def _identity(index: int) -> str:
    """Returns a GPU's name. An index will not do: a scheduler counts from 0 for each worker."""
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
