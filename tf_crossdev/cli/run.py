"""`tf-crossdev run`: starts a script as several workers."""

import argparse
import functools
import os
import shutil
import sys
from typing import Any

from tf_crossdev.cli.arguments import script_and_arguments, whole_number
from tf_crossdev.cluster import ENGINE_VARIABLE, Address
from tf_crossdev.cluster.discovery import DEFAULT_PORT, has_launcher
from tf_crossdev.cluster.spec import ENGINES, MAX_WORKERS, MAX_WORKERS_PER_HOST
from tf_crossdev.launcher import mpiexec
from tf_crossdev.launcher.supervisor import supervise_with_restarts
from tf_crossdev.launcher.unchanged import script as unchanged
from tf_crossdev.launcher.unchanged import seeds
from tf_crossdev.launcher.workers import local_workers, workers_of_host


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
        help="how often to start all workers again after a failure (default: 0)",
    )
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
    if arguments.engine:
        os.environ[ENGINE_VARIABLE] = arguments.engine
    if arguments.workers is None:
        if arguments.nnodes > 1 or arguments.max_restarts:
            parser.error("--nnodes and --max-restarts need -n; without it, another launcher counts")
        arguments.is_a_worker = True
        unchanged.run(script, is_module=arguments.module, is_plain=is_plain)
        return 0
    if arguments.nnodes > 1 and (arguments.node_rank is None or not arguments.master_addr):
        parser.error("--nnodes needs --node-rank and --master-addr")
    if (arguments.node_rank or 0) >= arguments.nnodes:
        parser.error(f"--node-rank must be below --nnodes, which is {arguments.nnodes}")
    os.environ[seeds.VARIABLE] = str(seeds.for_new_job())  # A restart has the same.
    runner = [] if is_plain else ["-m", unchanged.__name__]
    command = [sys.executable, *runner, "-m" if arguments.module else "--", *script]
    if arguments.engine == "mpi":
        workers = functools.partial(mpiexec.process_for, arguments.workers, command)
        command = _mpiexec_command(parser, arguments)
    elif arguments.nnodes == 1:
        workers = functools.partial(local_workers, arguments.workers)
    else:
        master = Address(arguments.master_addr.strip().strip("[]"), arguments.master_port)
        master = Address.parse(str(master), "--master-addr with its port")
        workers = functools.partial(
            workers_of_host, arguments.workers, master, arguments.node_rank, arguments.nnodes
        )
    return supervise_with_restarts(command, workers, arguments.max_restarts)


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
