"""Gives this process a loopback of its own, which can be slowed to a real network's pace."""

from __future__ import annotations

import ctypes
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CLONE_NEWNET = 0x40000000
LINKS = {
    "10 Gbit/s, 0.2 ms": "netem delay 100us rate 10gbit limit 100000",  # for a round trip
    "1 Gbit/s": "tbf rate 1gbit burst 2kb latency 2s",  # for a kernel without netem
}


def isolate() -> str | None:
    """From here on, this thread and its children reach nothing else. Gives the best of the links
    that can be had, which is none without root."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET) != 0:
        return None
    subprocess.check_call(["ip", "link", "set", "lo", "up", "mtu", "1500"])
    for link in LINKS:
        with suppress(subprocess.CalledProcessError), slowed(link):
            return link
    return None


@contextmanager
def slowed(link: str) -> Iterator[None]:
    subprocess.check_call(["tc", "qdisc", "add", "dev", "lo", "root", *LINKS[link].split()])
    try:
        yield
    finally:
        subprocess.check_call(["tc", "qdisc", "del", "dev", "lo", "root"])
