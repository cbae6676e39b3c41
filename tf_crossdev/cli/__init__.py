"""The `tf-crossdev` command."""

import argparse
from collections.abc import Sequence

from tf_crossdev.cli import bench, doctor, run
from tf_crossdev.cli.verify import command as verify


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tf-crossdev", description="Multi-worker training for TensorFlow."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, verify, doctor, bench):
        command.add_command(commands)
    arguments = parser.parse_args(argv)
    return int(arguments.main(arguments))
