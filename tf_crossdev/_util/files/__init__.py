"""Replaces local and remote files so that nobody ever sees half of one, or half of a set."""

from tf_crossdev._util.files.drafts import Draft, Target, replacing
from tf_crossdev._util.files.filesystem import (
    crc32c,
    is_remote,
    local_copy,
    machine_id,
    opened,
    sync,
)

__all__ = [
    "Draft",
    "Target",
    "crc32c",
    "is_remote",
    "local_copy",
    "machine_id",
    "opened",
    "replacing",
    "sync",
]
