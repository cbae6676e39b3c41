"""Replaces local and remote files atomically: one file, or several as one change."""

from tf_crossdev._util.files.filesystem import crc32c, local_copy, machine_id, opened
from tf_crossdev._util.files.staging import StagingFolder, Target, replacing

__all__ = ["StagingFolder", "Target", "crc32c", "local_copy", "machine_id", "opened", "replacing"]
