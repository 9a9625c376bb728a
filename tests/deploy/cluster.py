"""Real servers on loopback behind the shipped haproxy.cfg, which finds them through dnsmasq."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack

from loopback import free_port, until

from bench.launch import ROOT, Server

DOWN, UP, STOPPING = "023"


class Cluster(ExitStack):
    """Replica `n` listens on 127.0.0.`n`. All have one port, as they would on separate hosts."""

    def __init__(self, folder, flags_of=lambda n: (), balancer_env=None):
        super().__init__()
        self._flags_of = flags_of
        self.replicas = {}
        self._port = free_port()
        self._hosts = folder / "hosts"
        self._hosts.touch()
        self._stats = str(folder / "stats")
        self._extra = folder / "stats.cfg"
        self._extra.write_text(f"global\n    stats socket {self._stats}\n")
        self._env = {
            "DNS_SERVER": f"127.0.0.1:{free_port()}",
            "LISTEN_ADDRESS": f"127.0.0.1:{free_port()}",
            "PEER_ADDRESS": f"127.0.0.1:{free_port()}",
            "REPLICAS": f"attnd.test:{self._port}",
            **(balancer_env or {}),
        }
        self.url = f"http://{self._env['LISTEN_ADDRESS']}"

    def __exit__(self, *details):
        """The replicas drain together, which spares waiting for each in turn."""
        running = [each.process for each in self.replicas.values() if each.process.poll() is None]
        for process in running:
            process.terminate()
        try:
            assert {process.wait(60) for process in running} <= {0}
        finally:
            super().__exit__(*details)

    def open(self):
        self._dns = self._spawn(
            *["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"],
            *["--bind-interfaces", "--listen-address=127.0.0.1", "--local=/test/"],
            f"--port={self._env['DNS_SERVER'].split(':')[1]}",
            f"--addn-hosts={self._hosts}",
        )
        while "read" not in self._dns.stderr.readline():  # until then, SIGHUP would kill it
            assert self._dns.poll() is None
        self._haproxy = self._spawn(*self._balancer())
        until(lambda: os.path.exists(self._stats))

    def start(self, *numbers, drain_s=5):
        """Starts these replicas, and waits until the balancer uses them."""
        for n in numbers:
            flags = f"--host=127.0.0.{n}", f"--port={self._port}", "--log=none", *self._flags_of(n)
            self.replicas[n] = self.enter_context(Server(*flags, f"--drain-delay-s={drain_s}"))
        self._hosts.write_text("".join(f"127.0.0.{n} attnd.test\n" for n in self.replicas))
        self._dns.send_signal(signal.SIGHUP)
        until(lambda: all(self._states(n) == [UP, UP] for n in numbers))

    def drain(self, n):
        """Begins a shutdown, and waits until the replica gets only calls to its own caches."""
        self.replicas[n].process.terminate()
        until(lambda: self._states(n) == [DOWN, STOPPING])

    def stop(self, n, how):
        self.replicas[n].process.send_signal(how)
        status = self.replicas[n].process.wait(60)
        until(lambda: self._states(n) == [DOWN, DOWN])
        return status

    def reload(self):
        time.sleep(12)  # in its first 10 s, HAProxy waits for a table, and hands none on
        old = self._haproxy
        self._haproxy = self._spawn(*self._balancer(), "-sf", str(old.pid))
        old.wait(60)
        until(lambda: all(self._states(n) == [UP, UP] for n in self.replicas))

    def _balancer(self):
        return "haproxy", "-f", ROOT / "deploy/haproxy.cfg", "-f", self._extra

    def _spawn(self, *command):
        process = subprocess.Popen(
            command, env=os.environ | self._env, stderr=subprocess.PIPE, text=True
        )
        self.callback(process.communicate)
        self.callback(process.terminate)
        return process

    def _states(self, n):
        """The replica's state in each backend."""
        with socket.socket(socket.AF_UNIX) as stats:
            stats.connect(self._stats)
            stats.sendall(b"show servers state\n")
            rows = [line.split() for line in stats.makefile()]
        return [row[5] if row[6] == "0" else DOWN for row in rows if row[4:5] == [f"127.0.0.{n}"]]
