"""Writes our warnings, wrapped into lines, through the logger named "tf_crossdev"."""

import logging
import textwrap

WIDTH = 100

logger = logging.getLogger("tf_crossdev")


def warning(message: str) -> None:
    """Reports what only this process knows, such as whom it waits for."""
    _log(logging.WARNING, message)


def job_warning(message: str, rank: int) -> None:
    """Reports what all workers find alike. Only worker 0's copy shows by default."""
    _log(logging.INFO if rank else logging.WARNING, message)


def error(message: str) -> None:
    """Reports a failure that cannot be raised from where it was found."""
    _log(logging.ERROR, message)


def _log(level: int, message: str) -> None:
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    wrapped = "\n".join(map(wrapper.fill, f"tf_crossdev: {message}".splitlines()))
    logger.log(level, "%s", wrapped, extra={"unwrapped": message}, stacklevel=3)
