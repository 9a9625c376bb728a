"""Has make build the module behind attnd.Engine, since the Makefile knows each kernel's flags."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def make_module() -> str:
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    for package, found in ("make", shutil.which("make")), ("python3-dev", headers):
        if not found:
            sys.exit(f"attnd needs {package}. On Debian and Ubuntu: apt-get install {package}")
    build = f"build/{sysconfig.get_config_var('SOABI')}"
    module = f"{build}/python/_attnd.so"
    settings = [f"BUILD={build}", f"PYTHON={sys.executable}", "NEEDS=engine", "CFLAGS=-O3"]
    if subprocess.call(["make", "-s", f"-j{len(os.sched_getaffinity(0))}", *settings, module]):
        sys.exit("attnd could not be built; the lines above say why")
    return module


class Make(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        """`make vllm-plugin` passes the module that it has built already."""
        module = os.environ.get("ATTND_BUILT_MODULE") or make_module()
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module, target)


setup(ext_modules=[Extension("_attnd", [])], cmdclass={"build_ext": Make})
