"""Shows in TensorBoard where each worker's time has gone."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


class TimeSummaries:
    def __init__(self, callbacks: Sequence[Any], earlier: list[dict[str, float]]) -> None:
        boards = [x for x in callbacks if isinstance(x, keras.callbacks.TensorBoard)]
        folders = (str(x.log_dir) for x in boards if hasattr(x, "log_dir"))
        self._folders = [os.path.join(folder, "workers") for folder in folders]
        self._writers: list[Any] = []
        self._earlier = earlier

    def write(self, epoch: int, workers: list[dict[str, float]], *, is_chief: bool) -> None:
        """Writes the seconds of an epoch, given each worker's totals."""
        earlier, self._earlier = self._earlier, workers
        if not is_chief or len(earlier) != len(workers):  # Otherwise the ranks have changed.
            return
        self._writers = self._writers or list(map(tf.summary.create_file_writer, self._folders))
        for writer in self._writers:
            with writer.as_default(epoch):
                for rank, (now, before) in enumerate(zip(workers, earlier, strict=True)):
                    for kind, seconds in now.items():
                        tf.summary.scalar(f"{kind}/worker {rank}", max(0.0, seconds - before[kind]))
            writer.flush()
