"""`tf-crossdev verify`: checks that a script gives one process's result on several workers."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_crossdev.cli.arguments import script_and_arguments, whole_number
from tf_crossdev.cli.verify import verdict
from tf_crossdev.cluster.spec import MAX_WORKERS_PER_HOST
from tf_crossdev.launcher.supervisor import supervise
from tf_crossdev.launcher.workers import local_workers


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        allow_abbrev=False,
        help="compare a script on several workers with one process",
        description="Runs a script alone and on several workers of this host, for a few steps of "
        "its first fit or of its own loop, and compares losses and variables after each. The "
        "status is 0 if they differ by rounding only, and 1 otherwise.",
    )
    workers = whole_number(2, MAX_WORKERS_PER_HOST)
    parser.add_argument("-n", "--workers", type=workers, default=2, metavar="N", help="default: 2")
    steps = whole_number(1, 10_000)
    parser.add_argument("--steps", type=steps, default=10, metavar="K", help="default: 10")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="script.py ...", help="with its arguments"
    )
    parser.set_defaults(main=lambda given: _main(given, script_and_arguments(parser, given)))


def _main(arguments: argparse.Namespace, script: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="tf-crossdev-verify-") as folder:
        alone = _run(1, folder, arguments.steps, script)
        has_failed = verdict.failure(alone, "alone")
        ours = None if has_failed else _run(arguments.workers, folder, arguments.steps, script)
    result = verdict.verdict(arguments.workers, alone, ours)
    print(json.dumps(result) if arguments.json else verdict.as_text(result))
    return 0 if result["ok"] else 1


def _run(count: int, folder: str, steps: int, script: Sequence[str]) -> verdict.RunReport | None:
    """Runs the script on `count` workers. Returns their report, or None if one has died."""
    runner = [sys.executable, "-m", "tf_crossdev.cli.verify.script_runner", folder, str(steps)]
    workers = local_workers(count)
    if count == 1:  # With TensorFlow's own numbers of threads, as under plain `python`.
        cluster = {"TF_CONFIG": workers[0].environment["TF_CONFIG"]}
        workers = [workers[0]._replace(environment={"PYTHONHASHSEED": "0", **os.environ} | cluster)]
    with contextlib.redirect_stdout(sys.stderr):  # Only the result goes to standard output.
        result = supervise([*runner, *script], workers)
    if result.was_stopped:
        sys.exit(result.status or 130)
    path = Path(folder, f"{count}.json")
    report = json.loads(path.read_text()) if path.exists() else None
    return None if result.status and not (report and report["error"]) else report
