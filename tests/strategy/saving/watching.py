"""Fake stores, and snapshots of a folder as a kill at any instant would leave it."""

import contextlib
import errno
import os
import shutil

import pytest
import tensorflow as tf

from tf_crossdev._util.files import StagingFolder, filesystem


@contextlib.contextmanager
def commits():
    """Collects the staged paths that this process commits."""
    made, commit = [], StagingFolder.commit

    def recording(staged, *args):
        has_files = commit(staged, *args)
        made.append(staged.path)
        return has_files

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StagingFolder, "commit", recording)
        yield made


def unsupported(*_, **__):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@contextlib.contextmanager
def remote_store():
    """Has `file://` URLs count as remote. Unlike `ram://`, processes share them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filesystem, "strip_file_scheme", os.fspath)
        yield


@contextlib.contextmanager
def snapshots(folder, into):
    """Copies the folder after each rename that changes it. Gives the list of the copies."""
    copies = []

    def watched(rename):
        def call(source, target, **options):
            rename(source, target, **options)
            if str(folder) in str(target):
                copies.append(shutil.copytree(folder, into / str(len(copies)), symlinks=True))

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(os, "replace"), (os, "rename"), (tf.io.gfile, "rename")]:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        yield copies
