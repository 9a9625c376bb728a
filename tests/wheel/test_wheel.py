"""The root package builds from a git URL, and its repaired wheel needs no library of the system."""

import os
import subprocess
import sys

from bench.launch import ROOT

USE = """
import attnd, numpy as np
from importlib.metadata import entry_points

q = np.ones((1, 2, 100, 16), np.float32)
result = attnd.Engine().attention(q, q, q, causal=True)
assert (result.output == 1).all() and result.metrics.accuracy.rel_l2 < 1e-6
assert attnd.check(lambda q, k, v: attnd.Engine(1).attention(q, k, v).output, groups=["shapes"])
(plugin,) = entry_points(group="vllm.general_plugins")
plugin.load()()
print(open("/proc/self/maps").read())
"""


def run(*command, **settings):
    return subprocess.check_output(command, text=True, **settings)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    copy = tmp_path / "copy"  # of the working tree, so that changes need not be committed
    copy.mkdir()
    files = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    present = [name for name in files.split("\0") if (ROOT / name).is_file()]
    run("cp", "--parents", *present, copy, cwd=ROOT)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]:
        run(*git, *words, cwd=copy)

    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"
    quick = os.environ | {"CPPFLAGS": "-DUNROLL="}  # halves the compile time
    run(pip, "wheel", "--no-deps", f"git+{copy.as_uri()}", cwd=tmp_path, env=quick)
    run("auditwheel", "repair", *tmp_path.glob("*.whl"), cwd=tmp_path)
    run(pip, "install", *tmp_path.glob("wheelhouse/*.whl"))
    loaded = {line.split()[-1] for line in run(python, "-c", USE, cwd="/").splitlines() if line}
    for library in "libopenblas", "libhwloc", "libjansson", "libnettle":
        paths = {path for path in loaded if library in path}
        assert paths
        assert all(path.startswith(str(tmp_path)) for path in paths)
