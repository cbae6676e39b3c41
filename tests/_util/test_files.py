"""Staging folders and commits, in one process."""

import fcntl
import os
import shutil
import socket
import time

import pytest
import tensorflow as tf

from tests.strategy.saving import watching
from tf_crossdev._util import files
from tf_crossdev._util.files import staging

OLD = {"a": "old", "in/b": "old", "other": "stays"}
NEW = {"a": "new", "in/b": "new", "in/c": "new"}


def write(folder, texts):
    for name, text in texts.items():
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        with open(f"{folder}/{name}", "w") as file:
            file.write(text)


def read(folder):
    return {x: (folder / x).read_text() for x in {*OLD, *NEW} if (folder / x).exists()}


def save(folder, texts):
    with files.StagingFolder(files.Target.of(folder, is_folder=True)) as staged:
        write(staged.path, texts)
        staged.commit()


def has_no_leftovers(folder):
    return not any(x.is_symlink() or x.name.startswith(".") for x in folder.rglob("*"))


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_set_is_old_or_new_at_every_step_and_after_cleanup(has_hard_links, tmp_path, monkeypatch):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", watching.unsupported)
    write(folder := tmp_path / "model", OLD)
    with watching.snapshots(folder, tmp_path) as copies:
        save(folder, NEW)
    seen = [read(copy) for copy in copies]
    assert (
        seen == [OLD] * 3 + [OLD | NEW] * 4
        and read(folder) == OLD | NEW
        and has_no_leftovers(folder)
    )
    again = shutil.copytree(copies[2], tmp_path / "again", symlinks=True)
    save(again, NEW)  # Over the links of a save that is not yet known to be dead.
    monkeypatch.setattr(staging, "has_dead_owner", lambda _: True)
    for copy, before in zip([*copies, again], [*seen, OLD | NEW], strict=True):
        files.Target.of(copy, is_folder=True).remove_abandoned()
        assert read(copy) == before and has_no_leftovers(copy)


def test_a_new_folder_appears_whole(tmp_path):
    (parent := tmp_path / "parent").mkdir()
    with watching.snapshots(parent, tmp_path) as copies:
        save(parent / "model", NEW)
    assert [read(copy / "model") for copy in copies] == [NEW] and has_no_leftovers(parent)


@pytest.mark.parametrize("scheme", ["", "file://"], ids=["no links", "remote"])
def test_without_links_old_and_new_files_are_never_mixed(scheme, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", watching.unsupported)
    write(folder := tmp_path / "model", OLD)
    with watching.remote_store(), watching.snapshots(folder, tmp_path) as copies:
        save(f"{scheme}{folder}", NEW)
    assert len(copies) == 5 and read(folder) == OLD | NEW and has_no_leftovers(folder)
    monkeypatch.setattr(staging, "has_dead_owner", lambda _: True)
    for copy in copies:
        files.Target.of(copy, is_folder=True).remove_abandoned()
        assert not {"old", "new"} <= set(read(copy).values())
        assert [x.read_text() for x in copy.rglob("*") if x.is_file()].count("old") == 2


def test_without_links_a_commit_that_fails_is_undone(tmp_path, monkeypatch):
    def failing(source, target):
        (watching.unsupported if source.endswith("new/a") else replace)(source, target)

    replace = os.replace
    monkeypatch.setattr(os, "symlink", watching.unsupported)
    monkeypatch.setattr(os, "replace", failing)
    write(tmp_path, OLD)
    with pytest.raises(OSError, match="not supported"):
        save(tmp_path, NEW)
    assert read(tmp_path) == OLD and has_no_leftovers(tmp_path)


def test_a_remote_file_is_replaced_only_by_a_whole_one():
    def text():
        with files.local_copy("ram://folder/file", "copy") as path, open(path) as file:
            return file.read()

    with files.replacing("ram://folder/file") as staged:
        staged.write_text("old")
    with pytest.raises(KeyError), files.replacing("ram://folder/file") as staged:
        staged.write_text("half")
        raise KeyError
    seen = []
    with files.replacing("ram://folder/file", lambda: seen.append(text())) as staged:
        staged.write_text("new")
    assert [*seen, text()] == ["old", "new"] and tf.io.gfile.listdir("ram://folder") == ["file"]


def test_another_hosts_staging_folder_stays_until_it_has_long_been_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # As on Lustre with `localflock`.
    target = files.Target.of(tmp_path / "mine")
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        patch.setattr(os, "getpid", lambda: 99_999_999)  # No process here has it.
        patch.setattr(staging, "HEARTBEAT_SECONDS", 1e4)
        theirs = files.StagingFolder(files.Target.of(tmp_path / "theirs"))
    with theirs:
        write(os.path.dirname(theirs.path), {"theirs": "whole"})
        target.remove_abandoned()
        theirs.commit()
        assert (tmp_path / "theirs").read_text() == "whole"
        os.utime(f"{theirs.root}/heartbeat", (0, time.time() - 7200))
        target.remove_abandoned()
        with pytest.raises(FileNotFoundError, match="Nothing was saved"):
            theirs.commit()


def test_what_is_no_regular_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name, message in [("pipe", "regular"), ("folder", "directory"), ("no/file", "no/file")]:
        with pytest.raises(OSError, match=message), files.replacing(tmp_path / name) as staged:
            staged.write_text("new")
    assert (tmp_path / "pipe").is_fifo() and sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


def test_the_crc_of_a_file_or_of_its_start_is_the_standard_check_value(tmp_path):
    write(tmp_path, {"whole": "123456789", "longer": "123456789 and more"})
    assert files.crc32c(tmp_path / "whole") == files.crc32c(tmp_path / "longer", 9) == 0xE3069283
