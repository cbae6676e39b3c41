"""`tf-crossdev bench`: times all-reduce on the user's own cluster."""

import argparse
import contextlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from tf_crossdev.cli.arguments import whole_number
from tf_crossdev.cluster.spec import ENGINES, MAX_WORKERS_PER_HOST
from tf_crossdev.errors import CrossDevError
from tf_crossdev.launcher.supervisor import supervise
from tf_crossdev.launcher.workers import local_workers

_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "complex64")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_LARGEST = 16 << 30


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time all-reduce on your cluster",
        description="Times a checked all-reduce inside a tf.function. In a cluster, run it on "
        "every worker in place of your script; on one host, give -n. Lists are comma-separated.",
    )
    parser.add_argument("-n", "--workers", type=whole_number(1, MAX_WORKERS_PER_HOST), metavar="N")
    parser.add_argument("--sizes", type=_list_of(_bytes), default="4,4KiB,256KiB,4MiB,64MiB")
    parser.add_argument("--dtypes", type=_list_of(_one_of(_DTYPES)), default="float32")
    parser.add_argument(
        "--engines",
        type=_list_of(_one_of(ENGINES)),
        default="auto",
        help="a named engine joins all workers directly",
    )
    parser.add_argument("--repeats", type=whole_number(1, 1_000_000), default=20)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(main=_main)


def _list_of(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [read(word.strip().lower()) for word in text.split(",")]


def _one_of(choices: tuple[str, ...]) -> Callable[[str], str]:
    def read(word: str) -> str:
        if word not in choices:
            raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return word

    return read


def _bytes(word: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}) *([kmg]?)(?:i?b)?", word)
    if not match or not 0 < (size := int(match[1]) * _UNITS[match[2]]) <= _LARGEST:
        raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 4KiB, of at most 16GiB")
    return size


def _main(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if arguments.workers:
        command = [sys.executable, "-m", "tf_crossdev", "bench", *["--json"] * arguments.json]
        for name in ("sizes", "dtypes", "engines"):
            command.append(f"--{name}={','.join(map(str, getattr(arguments, name)))}")
        command.append(f"--repeats={arguments.repeats}")
        return supervise(command, local_workers(arguments.workers), prefix_stdout=False).status
    from tf_crossdev.cross_device.collective import CollectiveAllReduce

    rank, rows = 0, []
    for engine in arguments.engines:
        ops = CollectiveAllReduce(engine=engine, hierarchical=engine == "auto")
        with contextlib.closing(ops):
            rank = ops.rank
            for dtype in arguments.dtypes:
                rows += [_measure(ops, dtype, size, arguments.repeats) for size in arguments.sizes]
    if rank == 0:
        print(json.dumps(rows, indent=1) if arguments.json else _table(rows))
    return 0


def _measure(ops: Any, dtype: str, size: int, repeats: int) -> dict[str, Any]:
    import tensorflow as tf

    workers, element_bytes = ops.num_workers, tf.as_dtype(dtype).size
    pattern = tf.range(max(1, size // element_bytes), dtype=tf.int64) % 3
    own = tf.cast(pattern * (ops.rank % 2 + 1), dtype)
    expected = tf.cast(pattern * (workers + workers // 2), dtype)
    reduce = tf.function(lambda: ops.reduce("SUM", own, own), autograph=False)
    times = []
    for _ in range(repeats + 2):
        ops.reduce("SUM", 0, own)  # A barrier, so that another worker's check is not timed.
        start = time.perf_counter()
        total = reduce()
        times.append(time.perf_counter() - start)
        if not tf.reduce_all(total == expected):
            raise CrossDevError(f"The all-reduce of {size} bytes of {dtype} gave a wrong result.")
    seconds, moved = statistics.median(times[2:]), len(pattern) * element_bytes
    return {
        "engine": ops.group.comm.engine,
        "workers": workers,
        "dtype": dtype,
        "bytes": moved,
        "microseconds": round(seconds * 1e6, 1),
        # What each worker's link carries in the best algorithm; compare it with the link's speed.
        "bus_gigabytes_a_second": round(moved * 2 * (workers - 1) / workers / seconds / 1e9, 4),
    }


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [("engine", "workers", "dtype", "bytes", "microseconds", "bus GB/s")]
    lines += [tuple(row.values()) for row in rows]
    return "\n".join("{:<16}{:>7}  {:<10}{:>12}{:>14}{:>10}".format(*line) for line in lines)
