"""conda's Python is built for an old C library, and lacks the functions that need a newer one."""

import os
import re
import signal
from pathlib import Path

import tf_crossdev
from tests import workers

LACKS = {
    os: ["memfd_create", "pidfd_open", "copy_file_range", "MFD_CLOEXEC", "MFD_ALLOW_SEALING"],
    signal: ["pidfd_send_signal"],
}


def test_workers_share_memory_without_those_functions():
    def work(rank):
        for module, names in LACKS.items():
            for name in names:
                vars(module).pop(name, None)
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
        return strategy.engine, int(strategy.reduce("SUM", rank + 1, None))

    assert workers.run(work, 2) == [("shm", 3)] * 2


def test_no_module_uses_them():
    used = re.compile("|".join(rf"{x.__name__}\.({'|'.join(LACKS[x])})" for x in LACKS))
    paths = Path(tf_crossdev.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if used.search(path.read_text())] == []
