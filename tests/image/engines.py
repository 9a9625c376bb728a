"""Two ways to build the Dockerfile and run what comes of it, on the host's network."""

import json
import subprocess

import psutil

from bench.launch import ROOT


def output(*command):
    return subprocess.check_output(command, text=True).strip()


def flags(name, values):
    return [f"--{name}={value}" for value in values]


class Docker:
    def __init__(self):
        self._image = output("docker", "build", "--quiet", ROOT)
        self.config = json.loads(output("docker", "inspect", self._image))[0]["Config"]

    def command(self, argv, env=(), volumes=()):
        return [
            *["docker", "run", "--rm", "--read-only", "--cap-drop=ALL", "--network=host"],
            *flags("env", env),
            *flags("volume", volumes),
            *[f"--entrypoint={argv[0]}", self._image, *argv[1:]],
        ]

    def terminate(self, process):
        process.terminate()  # the client passes it on


class Buildah:
    """Needs no daemon and no registry: the base is debootstrap's, and a container is a chroot."""

    def __init__(self, folder):
        self._buildah = ["buildah", "--storage-driver=vfs"]
        self._buildah += [f"--root={folder}/store", f"--runroot={folder}/run"]
        base = self._call("from", "scratch")
        output("debootstrap", "--variant=minbase", "trixie", folder / "base")
        self._call("copy", base, folder / "base", "/")
        self._call("commit", "--quiet", "--rm", base, "base")
        options = "--isolation=chroot", "--format=docker", "--build-arg=BASE=localhost/base"
        self._call("build", *options, "--tag=attnd", ROOT)
        self.config = json.loads(self._call("inspect", "attnd"))["Docker"]["config"]
        self._container = self._call("from", "attnd")
        (folder / "empty").mkdir()
        self._covers = [f"{folder}/empty:{path}:ro" for path in ("/tmp", "/var/tmp", "/run/lock")]

    def command(self, argv, env=(), volumes=()):
        """There is no read-only root here. Instead, the user is left no place to write."""
        return [
            *[*self._buildah, "run", "--isolation=chroot"],
            *flags("env", env),
            *flags("volume", [*volumes, *self._covers]),
            *[self._container, "--", *argv],
        ]

    def terminate(self, process):
        psutil.Process(process.pid).children(recursive=True)[-1].terminate()

    def _call(self, *arguments):
        return output(*self._buildah, *arguments)
