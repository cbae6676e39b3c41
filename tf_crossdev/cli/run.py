"""`tf-crossdev run`: starts a script as several workers."""

import argparse
import functools
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

from tf_crossdev.cli.arguments import script_and_arguments, whole_number
from tf_crossdev.cluster import ENGINE_VARIABLE, Address
from tf_crossdev.cluster.discovery import DEFAULT_PORT, has_launcher
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.cluster.spec import (
    BALANCE_VARIABLE,
    ENGINES,
    JOB_OPTIONS,
    MAX_ELASTIC_WORKERS,
    MAX_WORKERS,
    MAX_WORKERS_PER_HOST,
    MIN_WORKERS_VARIABLE,
    TIMELINE_VARIABLE,
)
from tf_crossdev.launcher import mpiexec
from tf_crossdev.launcher.supervisor import supervise_with_restarts
from tf_crossdev.launcher.unchanged import script as unchanged
from tf_crossdev.launcher.unchanged import seeds
from tf_crossdev.launcher.workers import WorkerSpec, joining_workers, local_workers, workers_of_host

_SECONDS_TO_REGROUP = 3.0  # By then the other hosts know whether they go on without this one.


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        allow_abbrev=False,
        help="run a script on several workers",
        description="Runs a Python script on several workers, each with its share of the cores. "
        "Its Keras models are divided among them, and it needs no change for that. "
        "When one fails, the rest are stopped and its exit status is returned. For several hosts, "
        "run it on each. Under srun, mpiexec or torchrun, leave out -n: each of their processes is "
        "then one worker.",
    )

    def option(*names: str, **settings: Any) -> None:
        """Adds an option, and its spelling with underscores, which torchrun takes too."""
        action = parser.add_argument(*names, **settings)
        if others := [f"--{name[2:].replace('-', '_')}" for name in names if "-" in name[2:]]:
            hidden = {"dest": action.dest, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            parser.add_argument(*others, **{**settings, **hidden})

    count = whole_number(1, MAX_WORKERS_PER_HOST)
    option("-n", "--workers", "--nproc-per-node", type=count, metavar="N", help="on this host")
    option("--nnodes", type=whole_number(1, MAX_WORKERS), default=1, help="hosts (default: 1)")
    option("--node-rank", type=whole_number(0, MAX_WORKERS), help="this host's number, from 0")
    option("--master-addr", help="the address of host 0")
    option(
        "--master-port",
        type=whole_number(1, 65535),
        default=DEFAULT_PORT,
        help=f"a free port on host 0 (default: {DEFAULT_PORT})",
    )
    option("--engine", choices=ENGINES, help='for scripts that leave it at "auto"')
    option(
        "--max-restarts",
        type=whole_number(0, 1_000_000),
        default=0,
        metavar="K",
        help="how often to start all workers again after a failure, or with --min-workers to "
        "replace a lost one (default: 0)",
    )
    option(
        "--min-workers",
        type=whole_number(1, MAX_ELASTIC_WORKERS),
        metavar="K",
        help="go on when workers are lost, as long as K are left on all hosts; and let others join",
    )
    option("--balance", action="store_true", help="give faster workers more rows of each batch")
    option("--timeline", metavar="FILE", help="write a Chrome trace of all workers")
    option(
        "--plain",
        action="store_true",
        help="only start the workers: no strategy, no common seed, and all output shown",
    )
    option("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="script.py ...", help="with its arguments"
    )
    parser.set_defaults(main=lambda arguments: _main(parser, arguments))


def _main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.workers is None and not has_launcher():
        parser.error("say how many workers to start on this host, as in -n 2")
    script = script_and_arguments(parser, arguments, is_module=arguments.module)
    is_plain = arguments.plain or (arguments.module and script[0] == "tf_crossdev")
    if arguments.workers is not None and os.environ.pop(tickets.LAUNCHER_VARIABLE, ""):
        for name in JOB_OPTIONS:  # They are those of the job whose worker has started this one.
            os.environ.pop(name, None)
    if arguments.engine:
        os.environ[ENGINE_VARIABLE] = arguments.engine
    if arguments.min_workers:
        os.environ[MIN_WORKERS_VARIABLE] = str(arguments.min_workers)
    if arguments.balance:
        os.environ[BALANCE_VARIABLE] = "1"
    if arguments.timeline is not None:
        path = os.environ[TIMELINE_VARIABLE] = os.path.abspath(
            os.path.expanduser(arguments.timeline)
        )
        if not arguments.node_rank and (
            os.path.isdir(path) or not os.path.isdir(os.path.dirname(path))
        ):
            parser.error(
                f"--timeline needs a file in a folder that exists, not {arguments.timeline!r}"
            )
    if arguments.workers is None:
        if arguments.nnodes > 1 or arguments.max_restarts:
            parser.error("--nnodes and --max-restarts need -n; without it, another launcher counts")
        arguments.is_a_worker = True
        unchanged.run(script, is_module=arguments.module, is_plain=is_plain)
        return 0
    if arguments.nnodes > 1 and (arguments.node_rank is None or not arguments.master_addr):
        parser.error("--nnodes needs --node-rank and --master-addr")
    is_open = bool(arguments.min_workers and arguments.master_addr)  # To further hosts.
    if (arguments.node_rank or 0) >= arguments.nnodes and not is_open:
        parser.error(f"--node-rank must be below --nnodes, which is {arguments.nnodes}")
    if arguments.nnodes == 1 and not is_open and (arguments.min_workers or 0) > arguments.workers:
        parser.error(f"--min-workers must be at most -n, which is {arguments.workers}")
    os.environ[seeds.VARIABLE] = str(seeds.for_new_job())  # A restart has the same.
    runner = [] if is_plain else ["-m", unchanged.__name__]
    command = [sys.executable, *runner, "-m" if arguments.module else "--", *script]
    if arguments.engine == "mpi":
        mpiexec_command = _mpiexec_command(parser, arguments)
        return supervise_with_restarts(
            mpiexec_command,
            lambda _: mpiexec.process_for(arguments.workers, command),
            arguments.max_restarts,
        )
    workers = functools.partial(_workers, arguments, is_open)
    port = arguments.master_port if is_open else None
    return supervise_with_restarts(command, workers, arguments.max_restarts, port)


def _workers(
    arguments: argparse.Namespace, is_open: bool, hosts: Sequence[str]
) -> list[WorkerSpec]:
    """Returns the workers of a new job, or newcomers to one that may still run on `hosts`."""
    count, rank = arguments.workers, arguments.node_rank or 0
    if arguments.nnodes == 1 and not is_open:
        return local_workers(count)
    master = Address(arguments.master_addr.strip().strip("[]"), arguments.master_port)
    master = Address.parse(str(master), "--master-addr with its port")
    if is_open:
        time.sleep(_SECONDS_TO_REGROUP if len(hosts) > 1 else 0)
        # A rendezvous shows that the first hosts have all stopped, but nothing of a further one.
        must_join = max(rank + 1, len(hosts)) > arguments.nnodes
        if found := joining_workers(count, [master.host, *hosts], master.port, must_join=must_join):
            return found
    return workers_of_host(count, master, rank, arguments.nnodes)


def _mpiexec_command(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    # An environment's own mpiexec belongs to the MPI that its mpi4py finds.
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if (program := shutil.which("mpiexec", path=folders)) is None:
        parser.error("--engine mpi needs mpiexec; install an MPI, such as `pip install mpich`")
    if arguments.nnodes > 1:
        parser.error(
            "mpiexec starts the workers of all hosts itself; run it once, as in "
            "`mpiexec -hosts node-a,node-b -n 4 python train.py`"
        )
    return [program, "-n", str(arguments.workers), sys.executable, "-m", mpiexec.__name__]
