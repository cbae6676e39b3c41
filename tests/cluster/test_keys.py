import dataclasses
import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import workers
from tf_crossdev import ClusterConfigError
from tf_crossdev.cluster import Address, Cluster, job_keys

CLUSTER = Cluster((Address("node-a", 2222),), size=2, job="77.0")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".config/tf_crossdev/key"


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_workers_that_make_the_key_file_at_once_get_one_key(path, monkeypatch, has_hard_links):
    together, link = threading.Barrier(16), os.link if has_hard_links else failing_with(errno.EPERM)
    monkeypatch.setattr(os, "link", lambda *names: (together.wait(60), link(*names)))
    with ThreadPoolExecutor(16) as threads:
        assert len(set(threads.map(job_keys.job_key, [CLUSTER] * 16))) == 1
    assert list(path.parent.iterdir()) == [path] and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_key_follows_the_secret_and_the_job(path):
    first, secret = job_keys.job_key(CLUSTER), path.read_text().strip()
    assert job_keys.job_key(dataclasses.replace(CLUSTER, rank=1)) == first
    assert job_keys.job_key(dataclasses.replace(CLUSTER, job="78.0")) != first
    path.unlink()
    by_variable = dataclasses.replace(CLUSTER, secret=secret)
    assert job_keys.job_key(by_variable) == first and not path.exists()
    assert job_keys.job_key(CLUSTER) != first
    public = repr(by_variable) + by_variable.description + by_variable.identity
    assert secret not in public and by_variable.identity not in first


FAULTS = {
    "open to other users .mode 640.*chmod 600": lambda path, _: path.chmod(0o640),
    "fewer than 16 characters": lambda path, _: path.write_text("password\n"),
    "not a file of at most 4096": lambda path, _: (path.unlink(), os.mkfifo(path, 0o600)),
    "belongs to another user": lambda path, patch: patch.setattr(os, "geteuid", lambda: 12345),
    "cannot be made or read .Read-only": lambda path, patch: (
        path.unlink(),
        patch.setattr(job_keys.tempfile, "NamedTemporaryFile", failing_with(errno.EROFS)),
    ),
    "no home folder": lambda _, patch: patch.setattr(os.path, "expanduser", lambda text: text),
}


@pytest.mark.parametrize("words", FAULTS)
def test_an_unusable_key_file_stops_only_a_job_that_opens_a_port(path, monkeypatch, words):
    usual = job_keys.job_key(CLUSTER)
    assert job_keys.job_key(CLUSTER, local=True) == usual
    FAULTS[words](path, monkeypatch)
    with pytest.raises(ClusterConfigError, match=f"{words}.*set TF_CROSSDEV_JOB"):
        job_keys.job_key(CLUSTER)
    assert job_keys.job_key(CLUSTER, local=True) != usual


def test_a_secret_that_can_be_guessed_is_pointed_out():
    job_keys._warn_of_a_short_secret.cache_clear()
    with workers.logged() as said:
        job_keys.job_key(dataclasses.replace(CLUSTER, secret="run-17"))
    assert "whoever guesses it" in said[0] and "run-17" not in said[0]
