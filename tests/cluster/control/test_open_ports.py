"""Finds all that a job with default settings listens on, and calls there without the key."""

import contextlib
import os
import subprocess

import pytest

import tf_crossdev
from tests import workers
from tf_crossdev import _native
from tf_crossdev.cluster import JOB_VARIABLE, Address, find_cluster, job_keys
from tf_crossdev.cluster.control import connections
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.comm import gpus
from tf_crossdev.cross_device import collective


def listening():
    """Returns where this process listens, as the system lists it."""
    found = set()
    for row in subprocess.check_output(["ss", "-Hlnp", "-tux"], text=True).splitlines():
        kind, _, _, _, where, *_ = row.split()
        if f"pid={os.getpid()}," in row:
            found.add((kind, where))
    return found


def call_without_key(kind, where, key):
    """Returns the error of a caller with another key."""
    place = "\0" + where[1:] if kind == "u_str" else Address.parse(where, "ss")
    return workers.error_of(connections.call, place, key, 1)[0]


def watch_a_start(rank, gpu_names, home):
    """Returns the engine, a sum, what each listener said to a stranger, and which of them stay."""
    inherited, answers = listening(), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", home)
        strangers_key = job_keys.job_key(find_cluster())

    def look():
        for listener in listening() - inherited - answers.keys():
            answers[listener] = call_without_key(*listener, strangers_key)

    def share(*args, **options):  # A listener is of use only once its address has been shared.
        values = real_share(*args, **options)
        look()
        return values

    real_share = Channel.share
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "share", share)
        patch.setattr(gpus, "visible", lambda: dict.fromkeys(gpu_names))
        patch.setattr(gpus, "open_only", lambda *_, **__: None)
        patch.setattr(collective, "devices_on", lambda _: collective.full_names(["/cpu:0"], ""))
        with contextlib.closing(tf_crossdev.MultiWorkerStrategy()) as strategy:
            assert list(strategy.extended.process_group.gpus) == [
                *gpu_names[strategy.local_rank :][:1]
            ]
            total = int(strategy.reduce("SUM", rank + 1, None))
            look()
            staying = sorted(listening() - inherited)
            strategy.barrier()
    return strategy.engine, total, [(x[0], answer) for x, answer in answers.items()], staying


@pytest.mark.parametrize(("placement", "engine"), [([0, 0], "shm"), ([0, 0, 1], "shm+gloo")])
def test_every_listener_refuses_a_process_without_the_key(hosts, placement, engine, tmp_path):
    def work(rank):
        count = placement.count(placement[rank])
        return [watch_a_start(rank, names, str(tmp_path)) for names in ("", "ab"[:count])]

    results = hosts.run(work, placement, **{JOB_VARIABLE: ""})
    crosses = engine != "shm"
    for rank, starts in enumerate(results):
        kinds = ["u_str"] + (rank == 0) * (["tcp", "tcp"] if crosses else ["u_str"])
        for used, total, answers, staying in starts:
            assert (used, total) == (engine, sum(range(len(placement) + 1)))
            assert sorted(answers) == [(kind, "AuthenticationError") for kind in sorted(kinds)]
            assert staying == [("tcp", "10.77.0.1:2000")] * (crosses and rank == 0)


def test_without_a_library_the_default_engine_takes_another_safe_one_or_refuses(tmp_path):
    def work(_):
        def without(*missing):
            _native.load.cache_clear()
            _native.path_of = lambda name: tmp_path / "none" if name in missing else path_of(name)

        path_of, inherited = _native.path_of, listening()
        without("shm", "gloo")
        refusal = workers.error_of(tf_crossdev.MultiWorkerStrategy)[1]
        opened = listening() - inherited
        without("shm")
        strategy = tf_crossdev.MultiWorkerStrategy()
        return refusal, opened, strategy.engine, int(strategy.reduce("SUM", 1, None))

    for refusal, *rest in workers.run(work, 2):
        assert "library was not built" in refusal and 'pass engine="collective"' in refusal
        assert rest == [set(), "gloo", 2]
