import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_crossdev import ClusterConfigError
from tf_crossdev.cluster import Address, Cluster, find_cluster, mpi_world, slurm

TWO = ["node-a:2222", "[::1]:2222"]
CLEAN = Cluster((Address("node-a", 2222), Address("::1", 2222)), 1)


def config(cluster=None, **task):
    return {"cluster": cluster or {"worker": TWO}, "task": {"type": "worker", "index": 1, **task}}


def read(text):
    return find_cluster(environ={"TF_CONFIG": text if isinstance(text, str) else json.dumps(text)})


@pytest.mark.parametrize(
    "text",
    [
        config(),
        config(index="1"),
        config(type=" Worker"),
        config({"Worker": [" Node-A : 2222\t", "grpc://[::1]:2222"]}),
        config({"worker": {"1": TWO[1], "0": TWO[0]}}),
        config({"worker": TWO, "ps": [], "evaluator": ["node-c:1"]}),
        json.dumps(config(), indent=2).replace("\n", "\r\n"),
        "\ufeff" + json.dumps(config()).upper() + "\n",
    ],
)
def test_ordinary_forms_read_as_the_clean_one(text):
    assert read(text) == CLEAN


@pytest.mark.parametrize("job", ["chief", "master"])
def test_a_chief_is_worker_0(job):
    jobs = {"worker": TWO[1:], job: TWO[:1]}
    worker, chief = read(config(jobs, index=0)), read(config(jobs, type=job, index=0))
    assert (worker.addresses, worker.rank, chief.rank) == (CLEAN.addresses, 1, 0)
    assert [worker.task(rank) for rank in (0, 1)] == [(job, 0), ("worker", 0)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (str(config()), "double quotes"),
        (config(index=2), "task.index is 2.*0 to 1"),
        (config(index=-1), "task.index"),
        (config(index=True), "task.index"),
        (config(type="boss"), "task.type"),
        ({"cluster": {"worker": TWO}}, "task.type"),
        (config({"worker": ["node-a", "node-b:1"]}), r"cluster.worker\[0\].*port"),
        (config({"worker": ["a:1", "a:65536"]}), r"cluster.worker\[1\]"),
        (config({"worker": "a:1,b:1"}), "not a list"),
        (config({"worker": ["a:1", "A:1"]}), "a:1 2 times"),
        (config({"worker": TWO, "ps": ["node-c:1"]}), "cluster.ps"),
        (config({"chief": TWO}), "cluster.chief"),
        (config({"chief": TWO[:1], "master": TWO[1:]}), "both a chief and a master"),
        ({"sparseCluster": {"worker": {"0": TWO[0]}}, "task": {"index": 0}}, "sparseCluster"),
        ({"worker": TWO}, 'no field "cluster"'),
        ('{"cluster": {}, "Cluster": {}}', "twice"),
        (config({"worker": [f"a:{i + 1}" for i in range(4097)]}), "limit is 4096"),
        (" " * 2**20 + "{}", "limit is 1048576"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_tf_config_names_the_field_and_shows_a_correct_form(text, words):
    with pytest.raises(ClusterConfigError, match=words) as raised:
        read(text)
    assert read(str(raised.value).partition("A correct form: ")[2]).size == 2


@pytest.mark.parametrize("text", ["", " ", "{}"])
def test_a_lone_worker(text):
    assert read(text) == Cluster()


def test_an_evaluator_is_a_lone_worker_that_knows_what_it_is():
    cluster = read(config(type="evaluator", index=0))
    assert (cluster.size, cluster.task(0)) == (1, ("evaluator", 0))


def test_a_cluster_resolver():
    spec = tf.train.ClusterSpec({"worker": TWO})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="worker", task_id=1
    )
    assert find_cluster(resolver, {"TF_CONFIG": "ignored"}) == CLEAN


SLURM = {
    "SLURM_STEP_NODELIST": "gpu[08-10,12],login1",
    "SLURM_STEP_TASKS_PER_NODE": "2(x4),1",
    "SLURM_PROCID": "3",
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
}
MASTER = {"MASTER_ADDR": "node-a", "MASTER_PORT": "2222"}


def test_slurm():
    cluster = find_cluster(environ=SLURM)
    nodes = ["gpu08", "gpu09", "gpu10", "gpu12"]
    assert [address.host for address in cluster.addresses] == [*sorted(nodes * 2), "login1"]
    assert (cluster.size, cluster.rank, len(set(cluster.addresses))) == (9, 3, 9)
    assert cluster.addresses[0] != find_cluster(environ=SLURM | {"SLURM_JOB_ID": "78"}).addresses[0]
    untidy = {
        "SLURM_STEP_NODELIST": " GPU[08 - 10, 12], login1\r\n",
        "SLURM_STEP_TASKS_PER_NODE": "2 (X4), 1\n",
    }
    assert find_cluster(environ=SLURM | untidy | {"PMI_RANK": "3", "PMI_SIZE": "9"}) == cluster
    assert slurm.expand_nodes("r[1-2]n[9-10]", "") == ["r1n9", "r1n10", "r2n9", "r2n10"]
    assert find_cluster(environ={"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) == Cluster()  # sbatch


@pytest.mark.parametrize(
    ("layout", "nodes"), [("block:cyclic", "aabbc"), ("cyclic", "abcab"), ("plane", "a")]
)
def test_only_the_nodes_that_follow_from_sruns_layout_are_named(layout, nodes):
    own = {"SLURM_STEP_NODELIST": "a,b,c", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}
    cluster = find_cluster(environ=SLURM | own | {"SLURM_DISTRIBUTION": layout})
    assert "".join(address.host for address in cluster.addresses) == nodes and cluster.size == 5


def test_a_program_that_is_typed_into_sruns_terminal_is_a_lone_worker():
    terminal = SLURM | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4711"}
    assert find_cluster(environ=terminal | {"SLURM_TASK_PID": "1"}) == Cluster()
    assert find_cluster(environ=terminal | {"SLURM_TASK_PID": str(os.getpid())}).size == 9


def test_nodes_that_have_restarted_unequally_often_are_one_job():
    torchrun = MASTER | {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}
    first, second = (torchrun | {"TORCHELASTIC_RESTART_COUNT": count} for count in "01")
    assert find_cluster(environ=first).identity == find_cluster(environ=second).identity


POD = {"TF_CONFIG": json.dumps(config())}
TORCHRUN = MASTER | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}
MPIEXEC = MASTER | {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALNRANKS": "3"}


@pytest.mark.parametrize(
    ("layers", "size"),
    [
        ([POD, TORCHRUN], 4),
        ([TORCHRUN, POD], 2),
        ([MPIEXEC, POD], 2),
        ([TORCHRUN, MPIEXEC], 3),
        ([POD, SLURM], 9),
        ([POD, MPIEXEC | {"PMI_RANK": "0", "PMI_SIZE": "1"}], 2),
    ],
)
def test_the_innermost_launcher_counts(layers, size):
    program = "from tf_crossdev.cluster import find_cluster; print(find_cluster().size)"
    command = [sys.executable, "-c", program]
    for layer in reversed(layers):  # Each shell stays, as a launcher does.
        command = [
            "env",
            *(f"{k}={v}" for k, v in layer.items()),
            "sh",
            "-c",
            '"$@"; true',
            "-",
            *command,
        ]
    assert int(subprocess.check_output(command)) == size


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "2", "WORLD_SIZE": " 4\n", **SLURM},
        {"PMIX_RANK": "2", "WORLD_SIZE": "4"},
        TORCHRUN | POD,
        {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2", **SLURM},
        {
            "RANK": "2",
            "WORLD_SIZE": "4",
            "MASTER_PORT": "2221",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        },
    ],
)
def test_torchrun_and_mpi(variables):
    assert find_cluster(environ=MASTER | variables) == Cluster(
        (Address("node-a", 2222),), 2, size=4
    )


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "4", "WORLD_SIZE": "4", **MASTER}, "RANK is '4'.*0 to 3"),
        ({"RANK": "0", "WORLD_SIZE": "4"}, "MASTER_ADDR"),
        ({"RANK": "0", "WORLD_SIZE": "99999", **MASTER}, "1 to 4096"),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[10-08]"}, "SLURM_STEP_NODELIST"),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[1-2"}, "SLURM_STEP_NODELIST"),
        (SLURM | {"SLURM_STEP_NODELIST": "a[1-999999999]"}, "limit of 4096"),
        (SLURM | {"SLURM_STEP_NODELIST": "a" + "[1-999]" * 8}, "limit of 4096"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x999999999)"}, "limit of 4096"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2,1"}, "the 5 nodes"),
    ],
)
def test_bad_launcher_variables_are_named(variables, words):
    with pytest.raises(ClusterConfigError, match=words):
        find_cluster(environ=variables)


def cluster_or_refusal(environ):
    try:
        cluster = find_cluster(environ=environ)
    except ClusterConfigError:
        return
    assert 0 <= cluster.rank < cluster.size and cluster.identity


words = st.sampled_from(
    ["cluster", "task", "type", "index", "worker", "chief", "ps", "0", "1", *TWO]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | words | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=100)
@given(values, values, values, st.integers(0, 99), st.text(max_size=3))
def test_any_tf_config_gives_a_cluster_or_our_error(jobs, kind, index, position, noise):
    clean = json.dumps(config())
    for text in (
        json.dumps(jobs),
        json.dumps(config(jobs)),
        json.dumps(config({"worker": jobs})),
        json.dumps(config(type=kind, index=index)),
        clean[:position] + noise + clean[position + 1 :],
    ):
        cluster_or_refusal({"TF_CONFIG": text})


@settings(max_examples=200)
@given(st.text("ab019-,[] \n", max_size=14), st.text("0123(x), ", max_size=8))
def test_any_node_list_gives_a_cluster_or_our_error(nodes, counts):
    for tasks in (counts, "4"):
        cluster_or_refusal(
            SLURM | {"SLURM_STEP_NODELIST": nodes, "SLURM_STEP_TASKS_PER_NODE": tasks}
        )


def test_a_launcher_that_tells_only_the_rank_never_makes_lone_workers(monkeypatch):
    monkeypatch.setattr(mpi_world, "why_unavailable", lambda _: "It lacks mpi4py.")
    with pytest.raises(ClusterConfigError, match=r"PMIX_RANK.*Set WORLD_SIZE"):
        find_cluster(environ={"PMIX_RANK": "0"})


def test_the_package_the_cluster_and_the_command_load_without_tensorflow():
    script = (
        "import sys, tf_crossdev.cli, tf_crossdev.testing; assert 'tensorflow' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
