import contextlib
import os
import subprocess
import sys

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_crossdev
from tests import workers
from tests.keras.parity import data, network
from tf_crossdev._util.patching import Patch, Patches
from tf_crossdev.cluster import cores, cpu_quota
from tf_crossdev.keras import compat
from tf_crossdev.launcher.workers import local_workers


@given(st.integers(1, 35), st.integers(1, 2), st.integers(1, 64))
def test_workers_get_equal_and_separate_shares_of_whole_cores(count, threads, size):
    all_cores = [range(first, count * threads, count) for first in range(count)]
    shares = [cores.cpus_of_worker(all_cores, index, size) for index in range(size)]
    assert len({len(share) for share in shares}) == 1
    if size <= count * threads:
        assert len({cpu for share in shares for cpu in share}) == size * len(shares[0])
    if size <= count:
        assert {len({cpu % count for cpu in share}) for share in shares} == {count // size}
        assert len(shares[0]) == count // size * threads


def test_hyperthreads_are_grouped_into_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert cores.cores(str(tmp_path)) == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert cores.cores(str(tmp_path / "nothing")) == [[cpu] for cpu in range(8)]


def test_threads_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr(cores, "cores", lambda: [[cpu] for cpu in range(64)])
    monkeypatch.setattr(cores, "usable_cpus", lambda: list(range(64)))
    monkeypatch.setattr(cpu_quota, "find", lambda: cpu_quota.CpuQuota(4, 1))
    assert [cores.threads_for(count) for count in (1, 2, 8)] == [4, 2, 1]


@pytest.mark.parametrize(
    ("groups", "mount", "files", "cpus"),
    [
        ("0::/a/b", "/ cgroup2 rw", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 1"}, 3),
        ("0::/a/b", "/ cgroup2 rw", {"cpu.max": "8 1", "a/b/cpu.max": "2 1"}, 2),
        ("0::/pod/a", "/pod cgroup2 rw", {"a/cpu.max": "5 1"}, 5),
        ("0::/a", "/ cgroup2 rw", {"b/cpu.max": "5 1"}, None),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a/b",
            "/ cgroup rw,cpu,cpuacct",
            {"a/cpu.cfs_quota_us": "4\n", "a/cpu.cfs_period_us": "1\n"}
            | {"a/b/cpu.cfs_quota_us": "-1\n", "a/b/cpu.cfs_period_us": "1\n"},
            4,
        ),
    ],
)
def test_the_smallest_quota_of_nested_groups_counts(groups, mount, files, cpus, tmp_path):
    root, kind, options = mount.split()
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 0:1 / / rw - ext4 a rw\n2 1 0:2 {root} {tmp_path}/x\\040y rw - {kind} a {options}\n"
    )
    for name, text in files.items():
        (path := tmp_path / "x y" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    found = cpu_quota.find(tmp_path)
    assert (found and found.cpus) == cpus


def test_workers_of_another_launcher_share_a_quota():
    def work(rank):
        cores.usable_cpus, cpu_quota.find = (
            lambda: list(range(64)),
            lambda: cpu_quota.CpuQuota(6, 1),
        )
        del os.environ["TF_NUM_INTRAOP_THREADS"]
        tf_crossdev.MultiWorkerStrategy().close()
        return tf.config.threading.get_intra_op_parallelism_threads()

    assert workers.run(work, 2) == [3, 3]


def test_a_worker_with_one_cpu_has_no_autotuner_to_wait_for():
    def work(rank):
        os.sched_setaffinity(0, cores.usable_cpus()[:1])
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        strategy, are_tuned = tf_crossdev.MultiWorkerStrategy(), []

        def note(original, dataset):
            iterator = original(dataset)
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.raw_ops.IteratorGetModelProto(iterator=iterator._iterator_resource)
                are_tuned.append(True)
            return iterator

        with strategy.scope():
            model = network()
            model.compile("sgd", "mse")
        dataset = tf.data.Dataset.from_tensor_slices(data(8)).map(lambda x, y: (x, y)).batch(4)
        compat.traces_for_first_batch()  # It iterates over three numbers.
        with Patches(lambda: [Patch(tf.data.Dataset, "__iter__", note)]).applied():
            model.fit(*data(8), validation_data=dataset, verbose=0)
            list(strategy.experimental_distribute_dataset(dataset))
            ours = len(are_tuned)
            iter(dataset)
        threads = map(int, os.listdir("/proc/self/task"))
        return ours, len(are_tuned), set(map(os.sched_getscheduler, threads))

    assert workers.run(work, 2) == [(0, 1, {os.SCHED_BATCH})] * 2


def test_the_launcher_runs_a_worker_under_sched_batch():
    code = "import os; print(os.sched_getscheduler(0))"
    worker = local_workers(1)[0].start([sys.executable, "-c", code], stdout=subprocess.PIPE)
    assert int(worker.communicate()[0]) == os.SCHED_BATCH
