"""Runs `python -m attnd` as a user would."""

import os
import subprocess
import sys

from bench.launch import ROOT


def command(server, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client"), "ATTND_URL": server.url}
    words = [sys.executable, "-m", "attnd", *arguments]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
