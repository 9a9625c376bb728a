"""Runs `python -m attnd` as a user would."""

import os
import subprocess
import sys

from bench.launch import ROOT


def start(server, folder, *arguments, **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client"), "ATTND_URL": server.url}
    words = [sys.executable, "-m", "attnd", *arguments]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    return subprocess.Popen(words, cwd=folder, env=environment, **streams)


def command(server, folder, *arguments):
    with start(server, folder, *arguments, text=True) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)
