import json
import socket
import subprocess
import sys

from tf_crossdev.cluster import ReservedPort, find_cluster
from tf_crossdev.cluster.tf_config import format_tf_config
from tf_crossdev.launcher.workers import local_workers


def test_a_reserved_port_goes_to_nobody_else_but_can_be_listened_on():
    reserved = [ReservedPort() for _ in range(64)]
    jobs = [local_workers(8) for _ in range(8)]
    numbers = {port.number for port in reserved} | {
        find_cluster(environ={"TF_CONFIG": x.environment["TF_CONFIG"]}).addresses[x.rank].port
        for job in jobs
        for x in job
    }
    assert len(numbers) == 128
    for _ in range(2000):  # If they were not reserved, dozens of these would hit one.
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in numbers
    socket.create_server(("127.0.0.1", reserved[0].number)).close()


def test_two_workers_may_have_the_same_ephemeral_port():
    config = format_tf_config(["node-a:40001", "node-a:51234", "node-a:40001"], 2)
    cluster = find_cluster(environ={"TF_CONFIG": config})
    assert (cluster.size, cluster.rank) == (3, 2)


def test_64_tasks_of_one_node_meet_by_the_manuals_lines_for_spark():
    output = subprocess.check_output([sys.executable, "-m", "tests.launcher.crowded"], timeout=300)
    assert json.loads(output) == [list(range(64))] * 64
