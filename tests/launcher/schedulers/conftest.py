import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.hosts import Hosts
from tests.keras.parity import assert_close
from tests.launcher.schedulers import job

ROOT = Path(__file__).parents[3]


class Site:
    """Hosts that have names: login, node1 and node2."""

    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.names = hosts, folder, ["login", "node1", "node2"]
        table = zip(["127.0.0.1", *hosts.addresses], ["localhost", *self.names], strict=True)
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for ip, name in table))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}

    def on(self, name, *command):
        namespace = self.hosts.names[self.names.index(name)]
        return [
            str(Path(__file__).with_name("enter.sh")),
            str(self.folder),
            namespace,
            name,
            *map(str, command),
        ]

    def start(self, name, *command, environment=(), **options):
        return subprocess.Popen(
            self.on(name, *command), env=self.environment | dict(environment), **options
        )

    def run(self, name, *command, environment=(), **options):
        done = subprocess.run(
            self.on(name, *command),
            env=self.environment | dict(environment),
            timeout=300,
            text=True,
            stdout=subprocess.PIPE,
            **options,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def remote_shell(self):
        """A program that mpiexec can take for ssh."""
        path, prefix = self.folder / "rsh", self.hosts.names[0].removesuffix("0")
        enter = Path(__file__).with_name("enter.sh")
        path.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nname=$1; shift\n'
            f'exec "{enter}" "{self.folder}" "{prefix}${{name#node}}" "$name" sh -c "$*"\n'
        )
        path.chmod(0o755)
        return path


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with Hosts(3).made() as hosts:
        yield Site(hosts, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="package")
def reports():
    """Reads what the workers of job.py wrote, and checks it against one process."""
    expected = [np.array(x) for x in job.train(contextlib.nullcontext)]

    def read(folder, count, engine):
        seen = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
        assert {(one["workers"], one["engine"]) for one in seen} == {(count, engine)}
        assert all(one["weights"] == seen[0]["weights"] for one in seen)
        assert_close([np.array(x) for x in seen[0]["weights"]], expected)
        return seen

    return read
