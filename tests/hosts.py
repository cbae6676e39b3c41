"""Separate hosts on one machine: network namespaces joined by a bridge in a further one."""

import contextlib
import ctypes
import functools
import json
import os
import secrets
import shutil
import subprocess

import pytest

from tests import workers

_CLONE_NEWNET = 0x40000000


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def _enter(namespace):
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


class Hosts:
    def __init__(self, count):
        prefix = f"crossdev-{secrets.token_hex(3)}"
        self.switch = f"{prefix}-switch"
        self.names = [f"{prefix}-{i}" for i in range(count)]
        self.addresses = [f"10.77.0.{i + 1}" for i in range(count)]

    @contextlib.contextmanager
    def made(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        with contextlib.ExitStack() as stack:
            for name in [self.switch, *self.names]:
                try:
                    _ip("netns", "add", name)
                except subprocess.CalledProcessError as error:
                    pytest.skip(f"network namespaces are not allowed here: {error.stderr}")
                stack.callback(_ip, "netns", "delete", name)
            self._connect(0)
            yield self

    def cut_off(self, host):
        _ip("-n", self.switch, "link", "set", f"port{host}", "nomaster")

    def filter(self, host, verdict):
        """Has nftables drop or reject all that reaches the host from the others."""
        if not shutil.which("nft"):
            pytest.skip("a partition needs nftables")
        chain = f"type filter hook input priority 0; iifname eth0 meta l4proto tcp {verdict};"
        rules = f"table inet partition {{ chain input {{ {chain} }}; }}"
        subprocess.run(self.command_on(host, "nft", "-f", "-"), input=rules, text=True, check=True)

    def shape(self, bits_a_second):
        """Limits what each host can send. The bucket holds a large segment, and a timer's tick."""
        burst = max(1 << 17, int(bits_a_second / 8 / 1000))
        rule = ["tbf", "rate", int(bits_a_second), "burst", burst, "latency", "100ms"]
        for host in range(len(self.names)):
            command = self.command_on(host, "tc", "qdisc", "replace", "dev", "eth0", "root", *rule)
            subprocess.run(command, check=True)

    def add_network(self):
        """Adds a second network, on the interface eth1, and returns the hosts' addresses."""
        self._connect(1)
        return [address.replace(".0.", ".1.") for address in self.addresses]

    def _connect(self, network):
        bridge, interface = f"bridge{network}", f"eth{network}"
        _ip("-n", self.switch, "link", "add", bridge, "up", "type", "bridge")
        for i, name in enumerate(self.names):
            port = f"port{i}" + "b" * network
            pair = [interface, "type", "veth", "peer", port, "netns", self.switch]
            _ip("-n", name, "link", "add", *pair)
            _ip("-n", self.switch, "link", "set", port, "master", bridge, "up")
            _ip("-n", name, "address", "add", f"10.77.{network}.{i + 1}/24", "dev", interface)
            _ip("-n", name, "link", "set", interface, "up")
            _ip("-n", name, "link", "set", "lo", "up")

    def bytes_sent(self, interface="eth0"):
        links = [
            json.loads(_ip("-n", name, "-j", "-s", "link", "show", interface))
            for name in self.names
        ]
        return sum(link[0]["stats64"]["tx"]["bytes"] for link in links)

    def command_on(self, host, *command):
        return ["ip", "netns", "exec", self.names[host], *map(str, command)]

    def process(self, host, function, *args, environment=()):
        enter = functools.partial(_enter, self.names[host])
        return workers.Process(function, *args, environment=environment, prepare=enter)

    def environments(self, placement):
        addresses = [f"{self.addresses[host]}:{2000 + rank}" for rank, host in enumerate(placement)]
        return workers.environments(len(placement), addresses)

    def started(self, function, placement, ranks=None, **extra):
        """Runs `function(rank)` in each worker. `placement` gives their hosts, by rank."""
        cluster = self.environments(placement)
        return workers.ended(
            [
                self.process(placement[rank], function, rank, environment=cluster[rank] | extra)
                for rank in ranks or range(len(placement))
            ]
        )

    def run(self, function, placement, **extra):
        with self.started(function, placement, **extra) as processes:
            return workers.results(processes)
