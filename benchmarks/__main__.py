"""Runs every benchmark, prints its table, and draws the all-reduce chart."""

import os
from pathlib import Path

from benchmarks import (
    all_reduce,
    chart,
    compiling,
    growth,
    memory,
    one_process,
    sharded,
    training,
    whole_fit,
)

chart.draw(all_reduce.two_workers(), Path(__file__).parents[1] / "docs" / "all_reduce.svg")
all_reduce.sharing_cores()
growth.main()
training.main()
whole_fit.main()
compiling.main()
memory.main()
sharded.main()
one_process.main()
if os.geteuid() == 0:
    from benchmarks import across_hosts, elastic, overlap, overlap_by_launcher

    across_hosts.main()
    overlap.main()
    overlap_by_launcher.main()
    elastic.main(["costs"])
else:
    print("\nThe benchmark between hosts is left out: its network namespaces need root.")
