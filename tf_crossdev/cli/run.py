"""`tf-crossdev run`: starts a script as several workers."""

import argparse
import os
import sys
from typing import Any

from tf_crossdev.cli.arguments import whole_number
from tf_crossdev.cli.supervisor import supervise
from tf_crossdev.cluster.launching import MAX_WORKERS_A_HOST, local_workers


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        allow_abbrev=False,
        help="run a script on several workers",
        description="Runs a Python script on several workers, each with its share of the cores. "
        "When one fails, the rest are stopped and its exit status is returned.",
    )
    parser.add_argument(
        "-n",
        "--workers",
        type=whole_number(1, MAX_WORKERS_A_HOST),
        required=True,
        metavar="N",
        help="how many workers to start on this host",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="script.py ...", help="with its arguments"
    )
    parser.set_defaults(main=lambda arguments: _main(parser, arguments))


def _main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name the script to run")
    if not os.path.exists(command[0]):
        parser.error(f"there is no script {command[0]!r}; give its path, without `python`")
    return supervise([sys.executable, "--", *command], local_workers(arguments.workers))
