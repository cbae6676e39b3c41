"""The warnings and the timeout of a worker that waits for others to start."""

import contextvars
import time
from collections.abc import Callable, Sequence

from tf_crossdev._util import log
from tf_crossdev.cluster import JOB_VARIABLE
from tf_crossdev.errors import WorkerTimeoutError

WARN_EVERY_SECONDS = 30.0
_MAX_NAMES = 8

# Raises if a worker is known not to come. The survivors of a loss know each other already.
guard: contextvars.ContextVar[Callable[[], None]]
guard = contextvars.ContextVar("guard", default=lambda: None)


class StartupWait:
    """Names the workers that are `missing`: in a warning now and then, and in an error at last."""

    def __init__(self, names: Sequence[str], rank: int, timeout: float, missing: int = 0) -> None:
        self.names, self.rank, self.missing, self.hint = names, rank, [missing], ""
        self._start, self._timeout = time.monotonic(), timeout
        self._warn_at = min(WARN_EVERY_SECONDS, timeout / 2)

    def check(self) -> None:
        guard.get()()
        waited = time.monotonic() - self._start
        if waited < min(self._warn_at, self._timeout):
            return
        who = ", ".join(self.names[rank] for rank in self.missing[:_MAX_NAMES])
        if len(self.missing) > _MAX_NAMES:
            who += f" and {len(self.missing) - _MAX_NAMES} more"
        report = (
            f"{self.names[self.rank]} has waited {waited:.1f} s for {who} to start. {self.hint}"
        )
        if waited >= self._timeout:
            raise WorkerTimeoutError(
                f"{report.strip()}\nStart every worker, as the same user, with the same cluster "
                f"and with the same {JOB_VARIABLE} if any has it.",
                ranks=self.missing,
            )
        log.warning(report.strip())
        self._warn_at += WARN_EVERY_SECONDS


def running_twice(name: str) -> str:
    return (
        f"{name} is running twice. Give each worker its own task index, and each job its own ports."
    )
