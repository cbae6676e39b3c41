"""`tf-crossdev resize`: changes the number of workers of a running job."""

import argparse
from typing import Any

from tf_crossdev.cli.arguments import whole_number
from tf_crossdev.cluster.spec import MAX_WORKERS_PER_HOST
from tf_crossdev.errors import CrossDevError
from tf_crossdev.launcher import reports


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "resize",
        allow_abbrev=False,
        help="add or retire workers of a running job",
        description="Changes the number of workers on this host of a job that `tf-crossdev run` "
        "has started with min_workers. It returns at once, and the job says when it has changed.",
    )
    count = whole_number(0, MAX_WORKERS_PER_HOST)
    parser.add_argument(
        "-n", "--workers", type=count, metavar="N", required=True, help="on this host"
    )
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="if you run several: the launcher's process id, or a part of its command",
    )
    parser.set_defaults(main=_main)


def _main(arguments: argparse.Namespace) -> int:
    running, name = reports.running_jobs(), (arguments.job or "").strip()
    if not running:
        raise CrossDevError("you have no job of `tf-crossdev run` on this host.")
    jobs = [x for x in running if str(x) == name] or [x for x in running if name in running[x]]
    if len(jobs) != 1:
        problem = "name one of your jobs" if jobs else f"no job matches {name!r:.100}. There are"
        raise CrossDevError(
            "\n  ".join([f"{problem}:", *(f"{x}  {running[x]}" for x in jobs or running)])
        )
    job, count = jobs[0], arguments.workers
    before, is_in_fit = reports.resize(job, count)
    when = "" if is_in_fit or count <= before else ", once it runs a fit"
    print(f"tf-crossdev: job {job} has {before} of its workers here, and will have {count}{when}.")
    return 0
