"""Replaces local and remote files so that nobody ever sees half of one, or half of a set."""

from tf_crossdev._util.files.drafts import Draft, Target, replacing
from tf_crossdev._util.files.filesystem import is_remote, local_copy, opened, sync

__all__ = ["Draft", "Target", "is_remote", "local_copy", "opened", "replacing", "sync"]
