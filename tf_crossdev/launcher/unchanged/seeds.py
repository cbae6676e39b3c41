"""Gives Python, NumPy and TensorFlow one seed on all workers of a job."""

import dataclasses
import functools
import os
import random
import secrets
import sys
import zlib
from collections.abc import Callable
from typing import Any

import psutil
import wrapt

from tf_crossdev._util import log
from tf_crossdev.cluster import Cluster
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.errors import ClusterConfigError

VARIABLE = "TF_CROSSDEV_SEED"
LARGEST = 2**32 - 1  # NumPy takes no more.
SCHEMA = schemas.integer(0, LARGEST)

_RENDEZVOUS_SECONDS = 600.0
_TOO_LATE = (
    "a NumPy generator that the script has made before its strategy draws the same numbers on all "
    "workers. If they are to differ, seed it by the rank, or pass --plain to tf-crossdev run."
)


def given() -> int | None:
    """Returns the seed in the environment, if there is one."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= LARGEST):
        raise ClusterConfigError(
            f"{VARIABLE} is {text!r:.100}, not a whole number from 0 to {LARGEST}."
        )
    return int(text)


def for_new_job() -> int:
    return secrets.randbelow(LARGEST) if (seed := given()) is None else seed


def agreed_on(cluster: Cluster) -> int:
    """Returns the job's seed. Under another launcher than ours, the workers meet for it."""
    if (seed := given()) is not None:
        del os.environ[VARIABLE]  # A job that the script starts is another job.
        return seed
    seed = _lasting(cluster)
    if cluster.size > 1:
        meeting = dataclasses.replace(cluster, job=f"{cluster.job} seed")
        channel = Channel(meeting, _RENDEZVOUS_SECONDS, local=cluster.seems_one_host())
        with channel.closed_on_error():
            seed = channel.share("seed", seed, SCHEMA)[0]
        channel.close(linger=_RENDEZVOUS_SECONDS)
    return seed


def _lasting(cluster: Cluster) -> int:
    """Returns a seed that follows from what outlives a restart, where the launcher has any."""
    if job := os.environ.get("SLURM_JOB_ID"):  # A job that is requeued keeps it.
        return zlib.crc32(job.encode())
    if cluster.launcher == "torchrun" and "TORCHELASTIC_RUN_ID" in os.environ:
        agent = psutil.Process(os.getppid())
        return zlib.crc32(f"{agent.pid} {agent.create_time()}".encode())
    return for_new_job()


class CommonSeed:
    """Seeds each library as soon as it is imported."""

    def __init__(self, seed: int) -> None:
        self._seed, self._is_withdrawn, self._is_in_use = seed, False, False
        self._reseeders: dict[str, Callable[[Any], Any]] = {}  # For what still has our seed.
        self._entropy = random.Random(seed)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        self._forks = 0
        self._seed_globally(random)
        wrapt.register_post_import_hook(self._seed_numpy, "numpy.random")
        wrapt.register_post_import_hook(self._seed_tensorflow, "tensorflow")

    def withdraw(self, seed: int | None) -> None:
        """Gives this worker numbers of its own again, where the script has set no seed."""
        self._is_withdrawn = True
        while self._reseeders:
            self._reseeders.popitem()[1](seed)
        if self._is_in_use:
            log.warning(_TOO_LATE)

    def _before_fork(self) -> None:
        self._forks += 1

    def _after_fork(self) -> None:
        self._entropy.seed(f"{self._entropy.getrandbits(64)} {self._forks}")

    def _seed_globally(self, module: Any) -> None:
        original = self._reseeders[module.__name__] = module.seed
        original(self._seed)

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            self._reseeders.pop(module.__name__, None)
            return original(*args, **kwargs)

        module.seed = seed

    def _seed_numpy(self, module: Any) -> None:
        def common_bits(count: int) -> int:
            self._is_in_use |= "site-packages" not in sys._getframe(1).f_code.co_filename
            return self._entropy.getrandbits(count)

        if not self._is_withdrawn:
            self._seed_globally(module)
            # Each generator without a seed, as from `default_rng()`, takes its entropy from there.
            names = vars(sys.modules["numpy.random.bit_generator"])
            entropy, names["randbits"] = names["randbits"], common_bits
            self._reseeders["entropy"] = lambda _: names.update(randbits=entropy)

    def _seed_tensorflow(self, _: Any) -> None:
        from tf_crossdev.launcher.unchanged import tensorflow_seeds

        if not self._is_withdrawn:
            self._reseeders["tensorflow"] = tensorflow_seeds.give(self._seed)
