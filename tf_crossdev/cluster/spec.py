"""The description of a cluster: its workers' addresses, and which of them this one is."""

import contextlib
import dataclasses
import hmac
import json
import re
import socket

from tf_crossdev.errors import ClusterConfigError

JOB_VARIABLE = "TF_CROSSDEV_JOB"
ENGINE_VARIABLE = "TF_CROSSDEV_ENGINE"
MIN_WORKERS_VARIABLE = "TF_CROSSDEV_MIN_WORKERS"
BALANCE_VARIABLE = "TF_CROSSDEV_BALANCE"
TIMELINE_VARIABLE = "TF_CROSSDEV_TIMELINE"
JOB_OPTIONS = (MIN_WORKERS_VARIABLE, BALANCE_VARIABLE, TIMELINE_VARIABLE)
ENGINES = ("auto", "shm", "gloo", "collective", "mpi")
MAX_WORKERS = 4096
MAX_WORKERS_PER_HOST = 64
MAX_ELASTIC_WORKERS = 256  # Each keeps two connections to every other.

_ADDRESS = re.compile(
    r"(?:grpc://)?(?:\[(?P<ipv6>[0-9a-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]{1,253}))"
    r"\s*:\s*(?P<port>[0-9]{1,5})",
    re.ASCII | re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, field: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or not 0 < int(match["port"]) < 65536:
            raise ClusterConfigError(
                f"{field} is {text!r:.300}, not a host and a port from 1 to 65535, "
                'such as "node-a:2222" or "[::1]:2222".'
            )
        return cls((match["ipv6"] or match["name"]).lower(), int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The workers by rank. Only worker 0's address is needed, and a lone worker needs none."""

    addresses: tuple[Address, ...] = ()
    rank: int = 0
    chief_job: str = ""  # TensorFlow's job name for worker 0, if that is not "worker".
    job: str = ""  # The launcher's public id, which tells apart jobs with the same addresses.
    size: int = 0  # By default, the number of addresses.
    one_host: bool = False  # Whether the launcher says that all workers are on one host.
    spare_ports: int = 0  # Further ports that worker 0 tries if its own is taken.
    is_evaluator: bool = False  # A lone worker beside a job that has its own chief.
    is_regrouped: bool = False  # Its workers have chosen it themselves, after a loss or a join.
    launcher: str = dataclasses.field(default="", compare=False)  # The source of this description.
    secret: str = dataclasses.field(default="", repr=False)  # If empty, the key file is used.

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.size or len(self.addresses) or 1)

    @property
    def description(self) -> str:
        """A public text that is the same on all workers of the job."""
        return json.dumps([self.job, self.size, *map(str, self.addresses)])

    @property
    def identity(self) -> str:
        """A name that tells this job from others on its host. It is no secret."""
        return derive_key(self.secret, "identity", self.description)[:32]

    def name(self, rank: int) -> str:
        """Returns the name of a worker in messages."""
        known = rank < len(self.addresses)
        return f"worker {rank} ({self.addresses[rank]})" if known else f"worker {rank}"

    def seems_one_host(self) -> bool:
        """Returns whether to try shared memory alone, which opens no port. It is only a guess."""
        hosts = {address.host for address in self.addresses}
        are_all_known = len(self.addresses) == self.size
        return self.one_host or (are_all_known and all(map(_is_this_host, hosts)))

    def task(self, rank: int) -> tuple[str, int]:
        """Returns TensorFlow's job name and task index for a worker."""
        if self.is_evaluator:
            return "evaluator", 0
        if self.chief_job:
            return ("worker", rank - 1) if rank else (self.chief_job, 0)
        return "worker", rank


def _is_this_host(host: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        family, *_, where = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(where)
            return True
    return False


def derive_key(secret: str, *purpose: str | int) -> str:
    """Returns a key for one purpose, which reveals neither the secret nor its other keys."""
    key = secret.encode(errors="surrogatepass")
    return hmac.digest(key, json.dumps(purpose).encode(), "sha256").hex()
