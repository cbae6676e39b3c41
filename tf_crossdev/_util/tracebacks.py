"""Hides this package's frames from tracebacks, as Keras and TensorFlow hide their own."""

import os
import sys
import threading

import tensorflow as tf

from tf_crossdev._util import _tf

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def hide_our_frames(error: BaseException) -> None:
    """Removes our frames from the traceback of a caught error, except the one that raised it."""
    if (first := error.__traceback__) is None or not _is_enabled():
        return
    kept = first
    while (entry := kept.tb_next) is not None and entry.tb_next is not None:
        if entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.tb_next = entry.tb_next
        else:
            kept = entry
    error.__traceback__ = first.tb_next or first  # Python 3.10 puts the catching frame back.


def _is_enabled() -> bool:
    # Both switches are per thread. A replica's error is filtered later, in the caller's thread.
    if isinstance(threading.current_thread(), _tf.mirrored_run._MirroredReplicaThread):
        return False
    keras_config = getattr(sys.modules.get("keras"), "config", None)
    return all(x.is_traceback_filtering_enabled() for x in (tf.debugging, keras_config) if x)
