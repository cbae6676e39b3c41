import logging

from tests import workers
from tf_crossdev._util import log


def test_a_long_warning_is_wrapped_and_its_paths_and_line_breaks_are_kept(caplog):
    path = "/data/" + "a-long-folder/" * 10 + "file.keras"
    message = f"{'word ' * 40}in {path} at 100%s\n  worker 1: late"
    with caplog.at_level(logging.WARNING, "tf_crossdev"):
        log.warning(message)
    (record,) = caplog.records
    lines = record.getMessage().splitlines()
    assert (record.name, record.pathname, record.unwrapped) == ("tf_crossdev", __file__, message)
    assert " ".join(lines).split() == ["tf_crossdev:", *message.split()]
    assert [line for line in lines if len(line) > 100] == [f"  {path}"]
    assert all(line.startswith("  ") for line in lines[1:]) and lines[-1] == "  worker 1: late"


def test_a_job_prints_a_common_warning_once_and_each_workers_own_warning():
    def warn(strategy):
        for _ in range(2):
            strategy.extended.warn_once("all find this")
        log.warning(f"only worker {strategy.rank} finds this")

    with workers.started(workers.with_strategy(warn, 1, {}), 2) as job:
        workers.results(job)
        outputs = [process.output() for process in job]
    assert [text.count("tf_crossdev: all find this") for text in outputs] == [1, 0]
    assert all(f"only worker {rank} finds this" in text for rank, text in enumerate(outputs))
