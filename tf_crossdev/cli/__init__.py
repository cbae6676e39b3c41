"""The `tf-crossdev` command."""

import argparse
import sys
from collections.abc import Sequence

from tf_crossdev.cli import bench, doctor, resize, run
from tf_crossdev.cli.verify import command as verify
from tf_crossdev.errors import CrossDevError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tf-crossdev", description="Multi-worker training for TensorFlow."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, resize, verify, doctor, bench):
        command.add_command(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.main(arguments))
    except CrossDevError as error:
        if getattr(arguments, "is_a_worker", False):  # The error is the script's own.
            raise
        print(f"tf-crossdev: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
