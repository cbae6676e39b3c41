import io
import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest

from tests import workers
from tests.keras.parity import assert_close, data, network, trained
from tests.workers import wait_for
from tf_crossdev import cli
from tf_crossdev.cluster import job_keys
from tf_crossdev.launcher.output import LineBuffer, PrefixedStream

COMMAND = [sys.executable, "-m", "tf_crossdev"]
PRELUDE = """\
import json, os, pathlib, signal, sys, time
from tf_crossdev.cluster import find_cluster
cluster = find_cluster()
rank = cluster.rank
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)

    def write(body):
        Path("a script.py").write_text(PRELUDE + textwrap.dedent(body))
        return "a script.py"

    return write


def start(*arguments, before=()):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [*before, *COMMAND, *map(str, arguments)], preexec_fn=as_in_a_terminal, **pipes
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    print(out, err)
    return process.returncode, out, err


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_each_worker_gets_its_rank_its_cores_and_the_arguments_as_they_are(script):
    name = script(
        "print(json.dumps([rank, cluster.size, sorted(os.sched_getaffinity(0)), sys.argv[1:]]))"
    )
    arguments = ["-n", "7", "--help", "a b", "$(touch x); `y`", "--", ""]
    status, out, _ = finish(start("run", "-n", 2, "--plain", name, *arguments))
    lines = sorted(out.splitlines())
    seen = [json.loads(line.removeprefix(f"[{rank}] ")) for rank, line in enumerate(lines)]
    assert status == 0
    assert [(rank, size, given) for rank, size, _, given in seen] == [
        (r, 2, arguments) for r in (0, 1)
    ]
    assert len(os.sched_getaffinity(0)) < 2 or not set(seen[0][2]) & set(seen[1][2])


def test_workers_do_not_inherit_the_rank_of_their_launcher(script, monkeypatch):
    for name, value in {"PMI_RANK": "0", "PMI_SIZE": "2", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    name = script(
        "from tf_crossdev.cluster import mpi_world; print(rank, mpi_world.why_unavailable())"
    )
    lines = sorted(finish(start("run", "-n", 2, "--plain", name))[1].splitlines())
    assert lines == [f"[{rank}] {rank} It was not started by mpiexec." for rank in (0, 1)]


def test_all_workers_order_a_set_of_strings_alike(script, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    out = finish(start("run", "-n", 2, "--plain", script("print(*set('abcdefghijklmnop'))")))[1]
    assert len(out.splitlines()) == 2 and len({line[3:] for line in out.splitlines()}) == 1


def test_a_failure_stops_the_rest_and_the_last_lines_name_its_cause(script, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    name = script(
        """
        from tf_crossdev import CrossDevError
        from tf_crossdev.cluster import blame

        if rank == 0:
            pathlib.Path("draft").write_text(str(os.getpid()))
            os.rename("draft", "first")
            raise CrossDevError("any words", ranks=[1])
        if rank == 1:  # It fails only when the launcher has seen the secondary failure.
            first = pathlib.Path("first")
            while not first.exists() or os.path.exists(f"/proc/{first.read_text()}"):
                time.sleep(0.01)
            print("ValueError: the real cause, and no WorkerLostError", file=sys.stderr)
            sys.exit(7)
        time.sleep(100)
        """
    )
    status, _, err = finish(start("run", "-n", 3, name))
    assert status == 7
    assert err.endswith(
        "tf-crossdev: worker 1 failed first, with status 7:\n"
        "  ValueError: the real cause, and no WorkerLostError\n"
    )
    assert sorted(os.listdir()) == ["a script.py", "first"]


def test_workers_restart_after_a_preemption_and_after_an_error_until_they_succeed(script):
    name = script(
        """
        earlier = len(list(pathlib.Path().glob("start *")))
        pathlib.Path(f"start {earlier}").touch()
        sys.exit([143, 5, 0][earlier])
        """
    )
    status, _, err = finish(start("run", "-n", 1, "--max-restarts", 9, name))
    assert status == 0
    assert [line.removeprefix("tf-crossdev: ") for line in err.splitlines()] == [
        "the job was stopped by SIGTERM.",
        "restart 1 of 9.",
        "worker 0 exited with status 5.",
        "restart 2 of 9.",
    ]


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 3), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_to_the_launcher_ends_every_worker(script, sent, status):
    name = script(
        """
        try:
            pathlib.Path(f"pid{os.getpid()}").touch()
            time.sleep(100)
        except KeyboardInterrupt:
            sys.exit(3)
        """
    )
    launcher = start("run", "-n", 2, "--max-restarts", 5, name)
    wait_for(lambda: len(list(Path().glob("pid*"))) == 2)
    launcher.send_signal(sent)
    ended, _, err = finish(launcher)
    assert ended == status
    assert sent == signal.SIGKILL or err == f"tf-crossdev: the job was stopped by {sent.name}.\n"
    pids = [path.name.removeprefix("pid") for path in Path().glob("pid*")]
    wait_for(lambda: not any(map(is_running, pids)))
    assert len(pids) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-n", "0", "a script.py"], "from 1 to 64"),
        (["a script.py"], "how many workers"),
        (["-n", "2"], "name the script"),
        (["-n", "2", "python", "a script.py"], "no script 'python'"),
        (["-n", "2", "--nnodes", "2", "a script.py"], "--master-addr"),
        (["-n", "2", "--node_rank", "1", "a script.py"], "below --nnodes"),
    ],
)
def test_bad_arguments_are_explained(script, arguments, words, capsys):
    script("")
    with pytest.raises(SystemExit) as end:
        cli.main(["run", *arguments])
    assert end.value.code == 2 and words in capsys.readouterr().err


def test_lines_that_workers_print_at_the_same_time_stay_whole(script):
    name = script(
        """
        pathlib.Path(f"ready {rank}").touch()
        while len(list(pathlib.Path().glob("ready *"))) < cluster.size:
            time.sleep(0.01)
        for _ in range(200):
            print(*[rank] * 20)
        print("unfinished", end="")
        """
    )
    lines = finish(start("run", "-n", 3, "--plain", name))[1].splitlines()
    whole = [f"[{rank}]" + f" {rank}" * 20 for rank in range(3)] * 200
    assert sorted(lines) == sorted([*whole, *(f"[{rank}] unfinished" for rank in range(3))])


def test_an_unfinished_line_is_held_back_only_for_a_moment():
    lines = LineBuffer()
    assert lines.add(b"one\nt", 10.0) == b"one\n"
    assert lines.add(b"w", 10.1) == b""
    assert lines.add(b"o\r1/9", 10.4) == b"two\r"
    assert lines.add(b".", 10.8) == b""
    assert lines.add(b"", 11.0) == b"1/9."


def test_rank_prefixes_survive_progress_bars_and_interruptions():
    stream = io.BytesIO()
    prefixed = PrefixedStream(stream)
    for rank, piece in [
        (0, b"1/2"),
        (0, b"\b\b\b\r2/"),
        (0, b"2"),
        (1, b"a\n\nb\xff\r\n"),
        (0, b"c"),
    ]:
        prefixed.write(rank, piece)
    prefixed.end_line()
    assert stream.getvalue() == b"[0] 1/2\r[0] 2/2\n[1] a\n[1] \n[1] b\xff\r\n[0] c\n"


def test_mpiexec_starts_the_workers_on_request(script):
    name = script(
        "print(f'{rank} {cluster.size} {os.environ[\"PMI_RANK\"]} '"
        "f'{os.environ[\"TF_CROSSDEV_ENGINE\"]} {sys.argv[1:]}')"
    )
    status, out, _ = finish(start("run", "-n", 2, "--engine", "mpi", "--plain", name, ":", "x"))
    assert status == 0
    assert all(f"{rank} 2 {rank} mpi [':', 'x']" in out for rank in (0, 1))


TRAINING = """
    import keras, numpy as np, tf_crossdev
    from tests.keras.parity import data, network, trained

    def disturb(step, logs):
        for name, number, at in [("kill", signal.SIGKILL, 8), ("term", signal.SIGTERM, 11)]:
            if rank == 1 and model.optimizer.iterations == at and os.path.exists(name):
                os.remove(name)
                os.kill(os.getpid(), number)

    keras.utils.set_random_seed(0)
    strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
    with strategy.scope():
        model = network()
        model.compile("adam", "mse")
    hooks = [keras.callbacks.BackupAndRestore("backup")]
    hooks.append(keras.callbacks.LambdaCallback(on_train_batch_end=disturb))
    result = trained(model, *data(11), batch_size=4, epochs=4, callbacks=hooks)
    np.savez(f"state{rank}", *result["weights"], *result["optimizer"])
    print(strategy.engine)
"""


def assert_undisturbed():
    keras.utils.set_random_seed(0)
    model = network()
    model.compile("adam", "mse")
    undisturbed = trained(model, *data(11), batch_size=4, epochs=4)
    for rank in (0, 1):
        state = list(np.load(f"state{rank}.npz").values())
        assert_close(state, [*undisturbed["weights"], *undisturbed["optimizer"]])


@pytest.mark.exhaustive
def test_a_job_on_two_hosts_survives_a_kill(script, hosts):
    name = script(TRAINING)
    Path("kill").touch()
    cluster = ["--nnodes", 2, "--master-addr", hosts.addresses[0], "--master_port", 2345]
    launchers = [
        start(
            "run",
            "-n",
            1,
            *cluster,
            "--node-rank",
            host,
            "--max-restarts",
            1,
            name,
            before=hosts.command_on(host),
        )
        for host in (1, 0)
    ]
    (status_1, out, err), (status_0, _, _) = map(finish, launchers)
    assert (status_0, status_1) == (0, 0) and "[1] gloo" in out
    assert "worker 1 was ended by signal 9" in err and "restart 1 of 1" in err
    assert_undisturbed()


def test_a_job_on_one_host_survives_a_kill_and_a_preemption(script, tmp_path):
    name = script(TRAINING)
    Path("kill").touch()
    Path("term").touch()
    status, _, err = finish(start("run", "-n", 2, "--max-restarts", 1, name))
    assert status == 143
    assert "worker 1 was ended by signal 9" in err
    assert "saved a backup after 2 steps of epoch 4" in " ".join(err.split())
    assert "the job was stopped by SIGTERM" in err and "failed first" not in err

    def last_start(_):  # Forked workers need not import TensorFlow again.
        os.chdir(tmp_path)
        return runpy.run_path(name)["strategy"].engine

    assert workers.run(last_start, 2) == ["shm", "shm"]
    assert_undisturbed()


def test_launchers_with_the_same_key_file_give_their_workers_a_new_secret(script, hosts, tmp_path):
    name = script("print(rank, cluster.secret, *cluster.addresses)")

    def launcher(host, count, *environment):
        cluster = ["--nnodes", 2, "--master-addr", hosts.addresses[0], "--node-rank", host]
        before = hosts.command_on(host, "env", *environment)
        return start("run", "--nproc_per_node", count, *cluster, "--plain", name, before=before)

    first = launcher(0, 2)
    stranger = launcher(1, 1, f"XDG_CONFIG_HOME={tmp_path}")
    warning, key_file = "", f"{tmp_path}/tf_crossdev/key"
    while key_file not in warning and (line := stranger.stderr.readline()):
        warning += line
    stranger.terminate()
    assert "has another key" in " ".join(warning.split()) and key_file in warning
    assert finish(stranger)[1] == ""
    lines = sorted(
        line.split() for x in (launcher(1, 1), first) for line in finish(x)[1].splitlines()
    )
    secret, addresses = lines[0][2], ["10.77.0.1:29500", "10.77.0.1:29501", "10.77.0.2:29502"]
    assert lines == [[f"[{rank}]", str(rank), secret, *addresses] for rank in range(3)]
    assert len(secret) == 64 and secret not in job_keys.key_file().read_text()


def test_a_module_runs_by_name_and_worker_0_reads_standard_input(script):
    Path("package").mkdir()
    body = "secret = 41 + rank\nif rank == 0:\n    breakpoint()\nprint(__package__, sys.argv[1:])"
    Path(script(body)).rename("package/train.py")
    command = [*COMMAND, "run", "-n", "2", "-m", "package.train", "-m", "x"]
    done = subprocess.run(command, input="p secret + 1\nc\n", capture_output=True, text=True)
    assert done.returncode == 0 and "(Pdb) 42" in done.stdout
    assert done.stdout.count("package ['-m', 'x']") == 1


def test_a_reader_that_leaves_ends_the_job_quietly(script):
    launcher = start("run", "-n", 2, script("while True:\n    print(os.getpid())"))
    pid = launcher.stdout.readline().split()[1]
    launcher.stdout.close()
    assert launcher.wait(60) == 128 + signal.SIGPIPE
    assert launcher.stderr.read() == "" and not is_running(pid)
