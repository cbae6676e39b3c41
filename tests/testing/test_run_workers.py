import os
import signal
import time

import pytest

import tf_crossdev
from tf_crossdev.cluster import find_cluster
from tf_crossdev.testing import run_workers


def identify(scale):
    cluster = find_cluster()
    return cluster.rank * scale, cluster.size, os.getpid()


def misbehave(how):
    if find_cluster().rank == 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0 if find_cluster().rank == 0 else 60)


def test_results_come_by_rank_from_separate_processes():
    results = run_workers(identify, 2, args=(10,))
    assert [result[:2] for result in results] == [(0, 2), (10, 2)]
    assert len({os.getpid(), *(pid for _, _, pid in results)}) == 3


def test_a_workers_exception_arrives_with_its_traceback():
    with pytest.raises(KeyError, match="the cause") as raised:
        run_workers(misbehave, 2, args=("raise",))
    assert "worker 1 failed" in str(raised.value.__cause__)
    assert "in misbehave" in str(raised.value.__cause__)


def test_a_death_a_hang_and_a_lambda_are_named():
    with pytest.raises(tf_crossdev.WorkerLostError, match=r"worker 1 .*Killed"):
        run_workers(misbehave, 2, args=("die",))
    with pytest.raises(tf_crossdev.WorkerTimeoutError, match="worker 1 did not finish") as raised:
        run_workers(misbehave, 2, args=("hang",), timeout=2)
    assert 1 in raised.value.ranks
    with pytest.raises(TypeError, match="top level"):
        run_workers(lambda: None, 2)
