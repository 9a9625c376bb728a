"""Gives this process a loopback of its own, which can be slowed to a real network's pace."""

from __future__ import annotations

import ctypes
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
LINK = "10 Gbit/s, 0.2 ms"  # for a round trip
_NETEM = ["root", "netem", "delay", "100us", "rate", "10gbit", "limit", "100000"]


def isolate() -> bool:
    """From here on, this thread and its children reach nothing else. False without root or netem."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET) != 0:
        return False
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    try:
        with slowed():
            return True
    except subprocess.CalledProcessError:
        return False


@contextmanager
def slowed() -> Iterator[None]:
    subprocess.check_call(["tc", "qdisc", "add", "dev", "lo", *_NETEM])
    try:
        yield
    finally:
        subprocess.check_call(["tc", "qdisc", "del", "dev", "lo", "root"])
