"""On SIGTERM, `fit` with a `BackupAndRestore` saves its place, and later goes on from there."""

import json
import signal
import threading
from typing import Any

import tensorflow as tf

# In Keras's own training_metadata.json, which loses the field again at the next backup.
_STEPS_DONE = "tf_crossdev_steps_done"


class Notice:
    """While entered, SIGTERM is noted instead of ending the process."""

    received = False

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._ours = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._ours:
            signal.signal(signal.SIGTERM, self._note)

    def _note(self, *_: Any) -> None:
        self.received = True

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self.received and kind is None:  # It came after the last step.
                signal.raise_signal(signal.SIGTERM)


def save(backup: Any, epoch: int, steps_done: int) -> None:
    backup._current_epoch = epoch
    backup._save_model()
    metadata = {**_read(backup), _STEPS_DONE: steps_done}
    with tf.io.gfile.GFile(backup._training_metadata_path, "w") as file:
        file.write(json.dumps(metadata))


def steps_done(backup: Any) -> int:
    """Of the epoch at which the backup resumes."""
    return int(_read(backup).get(_STEPS_DONE, 0))


def _read(backup: Any) -> dict[str, Any]:
    if not tf.io.gfile.exists(backup._training_metadata_path):
        return {}
    with tf.io.gfile.GFile(backup._training_metadata_path) as file:
        return dict(json.loads(file.read()))
