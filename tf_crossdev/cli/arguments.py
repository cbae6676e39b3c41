"""Parses and checks the arguments that several commands share."""

import argparse
import os
from collections.abc import Callable


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r:.40}") from None
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {value}")
        return value

    return number


def seconds(text: str) -> float:
    if not (value := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return value


def script_and_arguments(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, *, is_module: bool = False
) -> list[str]:
    script = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not script:
        parser.error("name the script to run")
    if not (is_module or os.path.exists(script[0])):
        parser.error(f"there is no script {script[0]!r}; give its path, without `python`")
    return list(script)
