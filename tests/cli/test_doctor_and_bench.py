import contextlib
import io
import json

import pytest

from tests import workers
from tf_crossdev import cli


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return cli.main(arguments), output.getvalue()


def test_the_doctor_finds_a_healthy_cluster_healthy():
    for status, report in workers.run(lambda _: command("doctor"), 2):
        assert status == 0
        for words in (
            "sums with",
            "worker 1 (localhost:",
            "2 of 2 workers answer, over shm",
            "right result",
        ):
            assert words in report


def test_the_doctor_names_a_missing_peer_and_a_bad_description(monkeypatch):
    with workers.started(lambda _: command("doctor", "--timeout", "0.5"), 2, ranks=[0]) as job:
        status, report = job[0].result()
    assert status == 1 and "for worker 1 (" in report and "Start every worker" in report
    monkeypatch.setenv("TF_CONFIG", "{'cluster': {}}")
    status, report = command("doctor")
    assert status == 1 and "PROBLEM: TF_CONFIG" in report and "A correct form" in report


def test_bench_reports_each_engine_dtype_and_size():
    options = ["--sizes=8, 1 KiB", "--dtypes=Float16,int64", "--engines=auto,gloo", "--repeats=1"]
    (status, report), other = workers.run(lambda _: command("bench", *options, "--json"), 2)
    assert status == 0 and other == (0, "")
    rows = [(row["engine"], row["dtype"], row["bytes"]) for row in json.loads(report)]
    assert rows == [
        (e, d, n) for e in ("shm", "gloo") for d in ("float16", "int64") for n in (8, 1024)
    ]
    first_row = command("bench", "--sizes", "4")[1].splitlines()[1]
    assert first_row.split()[:4] == ["local", "1", "float32", "4"]


def test_bench_refuses_a_size_it_cannot_read(capsys):
    with pytest.raises(SystemExit):
        command("bench", "--sizes", "4 parsecs")
    assert "not a size such as 4KiB" in capsys.readouterr().err
