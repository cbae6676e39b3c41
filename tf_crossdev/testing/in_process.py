"""Starts a cluster of real gRPC servers inside this process."""

from typing import Any

from tf_crossdev._util import log
from tf_crossdev.cluster import ReservedPort

# With TensorFlow's default of one thread a core, ops that wait for each other can use them all up.
_INTER_OP_THREADS = 16

_servers: list[Any] = []  # TensorFlow cannot stop a server, and crashes if one is deleted.


def create_in_process_cluster(
    num_workers: int, num_ps: int = 0, has_chief: bool = False, devices_per_worker: int = 1
) -> dict[str, list[str]]:
    """Starts TensorFlow servers, ready for collectives, and returns their addresses by job.

    They run until the process ends. The chief and each worker have `devices_per_worker` CPUs.
    TensorFlow's servers listen on every interface and run any graph that they are sent, so call
    this only on a machine that strangers cannot reach.
    """
    import tensorflow as tf

    from tf_crossdev._util.tensors.packing import require_count

    require_count("num_workers", num_workers, 0 if has_chief else 1)
    require_count("num_ps", num_ps, 0)
    require_count("devices_per_worker", devices_per_worker, 1)
    sizes = {"chief": int(has_chief), "worker": num_workers, "ps": num_ps}
    reserved = [ReservedPort() for _ in range(sum(sizes.values()))]
    ports = (port.number for port in reserved)
    spec = {job: [f"localhost:{next(ports)}" for _ in range(n)] for job, n in sizes.items() if n}
    for job, addresses in spec.items():
        config = tf.compat.v1.ConfigProto(
            device_count={"CPU": 1 if job == "ps" else devices_per_worker, "GPU": 0},
            inter_op_parallelism_threads=_INTER_OP_THREADS,
        )
        leader = "chief" if has_chief else "worker"
        config.experimental.collective_group_leader = f"/job:{leader}/replica:0/task:0"
        for index in range(len(addresses)):
            _servers.append(tf.distribute.Server(spec, job, index, "grpc", config))
    listed = ", ".join(address for addresses in spec.values() for address in addresses)
    log.warning(
        f"TensorFlow's servers at {listed} listen on every interface until this process ends, "
        "and run any graph that anyone sends them."
    )
    return spec
