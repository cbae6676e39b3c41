"""Jobs under Debian's SLURM: a controller and two nodes."""

import contextlib
import functools
import os
import secrets
import subprocess
import sys
import time

import pytest

from tests.launcher.schedulers.conftest import ROOT
from tests.workers import wait_for

pytestmark = pytest.mark.launchers

JOB = ["python", "-m", "tests.launcher.schedulers.job"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName=node[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(site):
    """Runs a command on the login host."""
    folder = site.folder
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    site.environment["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{name}" for option, name in files.items()]
    with contextlib.ExitStack() as stack, open(folder / "daemons.log", "w") as log:
        for name, *command in [
            ["login", "munged", "--foreground", "--force", *munge],
            ["login", "slurmctld", "-D"],
            *([node, "slurmd", "-D"] for node in site.names[1:]),
        ]:
            daemon = stack.enter_context(site.start(name, *command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists)

        def run(*command, **options):
            return site.run("login", *command, **options)

        wait_for(lambda: run("sh", "-c", "sinfo -h -t idle -o %D; true").strip() == "2")
        stack.callback(wait_for, lambda: not run("squeue", "-h"))
        stack.callback(run, "scancel", "--partition=all")
        yield run


@pytest.mark.parametrize(("layout", "nodes"), [("block", "1122"), ("cyclic", "1212")])
def test_srun_starts_workers_whose_nodes_are_named_rightly(slurm, reports, layout, nodes, tmp_path):
    slurm("srun", "-N2", "--ntasks-per-node=2", "-m", layout, *JOB, tmp_path)
    seen = reports(tmp_path, 4, "shm+gloo")
    named = [address.partition(":")[0] for address in seen[0]["named"]]
    assert [one["host"] for one in seen] == named == [f"node{digit}" for digit in nodes]


def test_our_launcher_inside_srun_with_pmi(slurm, reports, tmp_path):
    launcher = (
        'tf-crossdev run -n 2 --nnodes 2 --node-rank "$SLURM_PROCID" --master-addr node1 "$@"'
    )
    script = ROOT / "tests/launcher/schedulers/job.py"
    slurm("srun", "-N2", "--mpi=pmi2", "sh", "-c", launcher, "-", script, tmp_path)
    reports(tmp_path, 4, "shm+gloo")


def test_a_program_in_sruns_terminal_is_alone_but_not_a_further_srun(slurm, reports, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    job = " ".join(JOB)
    typed = f'[ "$SLURM_PROCID" != 0 ] || {{ {job} "$0" && srun --overlap -n2 {job} "$1"; true; }}'
    command = ["srun", "-N1", "-n4", "--pty", "bash", "-c", typed, str(tmp_path), str(inner)]
    slurm(sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *command, input="")
    reports(tmp_path, 1, "local")
    reports(inner, 2, "shm")


def test_the_example_goes_on_from_its_backup_after_its_time_limit(slurm, tmp_path):
    os.symlink(ROOT / "examples", tmp_path / "examples")
    output = tmp_path / "output"
    text = functools.partial(output.read_text, "latin-1")  # srun's labels can split a character.
    size = ["--ntasks-per-node=1", "--cpus-per-task=1", f"--output={output}", "--parsable"]
    script = ["examples/cluster/slurm.sbatch", "--epochs=500", "--examples=2000"]
    job = slurm("sbatch", *size, *script, cwd=tmp_path).strip()
    wait_for(lambda: output.exists() and "Epoch 3/" in text(), 120)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # The warning is due at once.
    wait_for(lambda: "SIGTERM: saved a backup" in text(), 120)
    while "PENDING" not in slurm("squeue", "-h", "-j", job, "-o", "%T"):
        assert slurm("squeue", "-h", "-j", job), "it has not been requeued"
        time.sleep(0.5)
    before = text()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now")
    wait_for(lambda: "Epoch " in text()[len(before) :], 300)
    epoch = before.rpartition("steps of epoch ")[2].partition(".")[0]
    assert text()[len(before) :].partition("Epoch ")[2].startswith(f"{epoch}/500")
    slurm("scancel", job)
    wait_for(lambda: not slurm("squeue", "-h", stderr=subprocess.DEVNULL))
