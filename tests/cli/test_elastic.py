"""`run --min-workers` and `resize`. Most of these stand in for workers, which is much quicker."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests import workers
from tests.marks import exhaustive
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.launcher.workers import local_workers

COMMAND = [sys.executable, "-m", "tf_crossdev"]

# A job's roster is the files in its folder. A member reports each change, as a real one does.
STAND_IN = """
import os, signal, sys, time
from pathlib import Path
from tf_crossdev.cluster import find_cluster
from tf_crossdev.cluster.elastic import tickets

me, folder = tickets.own_number(), Path(__file__).parent
def roster():
    return sorted(int(x.suffix[1:]) for x in folder.glob("member.*"))
def report(state="working", members=None):
    members = roster() if members is None else members
    tickets.report({
        "state": state, "id": f"{me:032x}", "token": "0" * 32, "number": time.time_ns(),
        "roster": [[f"{x:032x}", None, 0, 1] for x in members],
        "first_size": 3, "min_workers": 2, "obstacle": "", "can_grow": True,
    })
def retire(*_):
    (folder / f"member.{me}").unlink()
    report("retired")
    sys.exit(143)
def die(is_noticed=True):
    if is_noticed:
        (folder / f"member.{me}").unlink()
    os.kill(os.getpid(), signal.SIGKILL)
def work_until(condition):
    known = None
    while not condition():
        if known != (known := roster()):
            report(members=known)
        time.sleep(0.01)
def finish(status=0):
    report("left")
    sys.exit(status)

signal.signal(signal.SIGTERM, retire)
(folder / f"member.{me}").touch()
report()
(folder / f"started.{me}").touch()
work_until(lambda: len(list(folder.glob("started.*"))) >= 3)
"""


def started(tmp_path, rest, *options):
    (script := tmp_path / "job.py").write_text(STAND_IN + textwrap.dedent(rest))
    command = [*COMMAND, "run", "--plain", "-n", "3", *options, str(script)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def ending(job):
    try:
        text = job.communicate(timeout=120)[1]
        return job.returncode, text
    finally:
        job.kill()


def resize(*words):
    done = subprocess.run([*COMMAND, "resize", *map(str, words)], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("rest", "status", "words"),
    [
        ("me or die(); work_until(lambda: roster() == [1, 2]); finish()", 0, ""),
        ("me == 1 and die(False); time.sleep(0.5); finish()", 0, ""),
        ("me or die(False); time.sleep(0.5); finish()", 137, "worker 0 was ended by signal 9"),
        (
            "me == 1 and die(False); time.sleep(0.5); finish(1)",
            137,
            "worker 1 was ended by signal 9",
        ),
        ("me == 2 and finish(7); time.sleep(0.5); finish()", 7, "worker 2 exited with status 7"),
        (
            "me or (folder / 'member.0').unlink() or time.sleep(99); time.sleep(0.5); finish()",
            0,
            "",
        ),
        exhaustive("me < 2 and time.sleep(99); report('out'); sys.exit(5)", 5, "with status 5"),
    ],
    ids=["outlived", "last", "the chief last", "too few", "an error", "given up", "the rest hang"],
)
def test_the_status_is_0_if_the_job_has_outlived_its_losses(tmp_path, rest, status, words):
    found, text = ending(started(tmp_path, rest))
    assert found == status and words in text


def test_a_lost_worker_is_replaced_while_the_others_go_on(tmp_path):
    rest = """
        assert bool(tickets.ticket()) == (me == 3)
        assert me < 3 or (find_cluster().rank, tickets.ticket().local_rank) == (2, 2)
        me == 1 and die()
        work_until(lambda: roster() == [0, 2, 3])
        finish()
    """
    status, text = ending(started(tmp_path, rest, "--max-restarts", "1"))
    assert (status, text) == (0, "tf-crossdev: restart 1 of 1, in place of worker 1.\n")


def test_resize_adds_and_retires_workers_within_the_limits(tmp_path):
    def has(*members):
        return lambda: (
            {x.name for x in tmp_path.glob("member.*")} == {f"member.{x}" for x in members}
        )

    job = started(tmp_path, "work_until((folder / 'end').exists); finish()", "--max-restarts", "9")
    try:
        workers.wait_for(lambda: len(list(tmp_path.glob("started.*"))) == 3)
        status, text = resize("-n", 1, job.pid)
        assert status == 1 and "needs 2 (its min_workers)" in text
        assert resize("-n", 4, tmp_path)[0] == 0
        workers.wait_for(has(0, 1, 2, 3))
        assert resize("-n", 2, job.pid)[0] == 0
        workers.wait_for(has(0, 1))
        status, text = resize("-n", 2, "no such job")
        assert status == 1 and re.search(f"{job.pid} +run .*job.py", text)
    finally:
        (tmp_path / "end").touch()
    assert ending(job) == (0, "tf-crossdev: retiring [2].\ntf-crossdev: retiring [3].\n")


def test_a_workers_child_that_leaves_the_cluster_gets_none_of_the_jobs_options(monkeypatch):
    monkeypatch.setenv(tickets.LAUNCHER_VARIABLE, "1-a 0")
    monkeypatch.setenv("TF_CROSSDEV_MIN_WORKERS", "2")
    assert "TF_CROSSDEV_MIN_WORKERS" not in local_workers(1)[0].environment
    assert (tickets.setting("TF_CROSSDEV_MIN_WORKERS"), tickets.own_number()) == ("", None)


TRAINING = """
import json, os, sys, time
from pathlib import Path
import keras, numpy as np

folder = Path(sys.argv[1])
keras.utils.set_random_seed(0)
x = np.random.normal(size=(96, 4))
layers = keras.layers
hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1)]
model = keras.Sequential([keras.Input([4]), *hidden, layers.Dense(1)])
model.compile(keras.optimizers.SGD(1e-3), "mse")

def pace(*_, **__):
    if (folder / "slowly").exists():
        if model.distribute_strategy.is_chief and not (folder / "chief").exists():
            (folder / "chief").write_text(str(os.getpid()))
        (folder / f"on {model.distribute_strategy.num_workers}").touch()
        time.sleep(0.4)

pacing = keras.callbacks.LambdaCallback(on_train_batch_begin=pace)
more = [pacing, keras.callbacks.CSVLogger(folder / "log")]
history = model.fit(x, x.sum(1), 12, 60, validation_split=0.25, verbose=0, callbacks=more).history
print(json.dumps([[x.tolist() for x in model.get_weights()], history["loss"], history["val_loss"]]))
"""


class Training:
    """An unchanged script, which runs slowly until it is told to finish."""

    def __init__(self, folder):
        self.folder, self.jobs = folder, []
        (folder / "train.py").write_text(TRAINING)
        self.arguments = [str(folder / "train.py"), str(folder)]
        self.expected = subprocess.check_output([sys.executable, *self.arguments], text=True)
        (folder / "slowly").touch()

    def start(self, *options, around=lambda *x: x):
        command = around(*COMMAND, "run", "--min-workers", "1", *map(str, options), *self.arguments)
        self.jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return self.jobs[-1]

    def reaches(self, count):
        (self.folder / f"on {count}").unlink(missing_ok=True)
        workers.wait_for((self.folder / f"on {count}").exists)

    def ends_as_one_process(self, job):
        (self.folder / "slowly").unlink()
        (line,) = job.communicate(timeout=120)[0].splitlines()
        found, expected = (
            json.loads(x.split("] ", 1)[-1] if x[1] != "[" else x) for x in (line, self.expected)
        )
        for ours, theirs in zip(
            [*found[0], *found[1:]], [*expected[0], *expected[1:]], strict=True
        ):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
        assert job.returncode == 0
        assert np.loadtxt(self.folder / "log", delimiter=",", skiprows=1)[:, 0].tolist() == [
            *range(60)
        ]


@pytest.fixture
def training(tmp_path):
    yield (made := Training(tmp_path))
    for job in made.jobs:
        job.kill()
        job.wait()


@pytest.mark.exhaustive
def test_a_fit_goes_from_2_workers_to_4_to_1_to_3(training):
    job = training.start("-n", 2)
    training.reaches(2)
    for count in (4, 1, 3):
        assert resize("-n", count, job.pid)[0] == 0
        training.reaches(count)
    training.ends_as_one_process(job)


@pytest.mark.exhaustive
def test_a_killed_chief_is_replaced_and_the_timeline_shows_all_three(training):
    trace = training.folder / "trace.json"
    job = training.start("-n", 2, "--max-restarts", 1, "--balance", "--timeline", trace)
    for _ in range(3):  # The timeline then has some of its steps.
        training.reaches(2)
    os.kill(int((training.folder / "chief").read_text()), signal.SIGKILL)
    training.reaches(1)
    training.reaches(2)
    training.ends_as_one_process(job)
    events = json.loads(trace.read_text())["traceEvents"]
    assert {x["pid"] for x in events if x["name"] == "a training step"} == {0, 1, 2}


@pytest.mark.exhaustive
def test_a_further_host_joins_with_the_same_command_and_the_first_ones_retire(training, hosts):
    def start(host):
        options = ["-n", 1, "--nnodes", 2, "--node-rank", host, "--master-addr", hosts.addresses[0]]
        return training.start(*options, around=lambda *x: hosts.command_on(host, *x))

    first = [start(0), start(1)]
    training.reaches(2)
    last = start(2)
    for count, job in zip((3, 2), first, strict=True):
        training.reaches(count)
        job.send_signal(signal.SIGTERM)
        assert job.wait(30) == 0
    training.ends_as_one_process(last)
