"""`make install`, and what a program outside the checkout finds there."""

import os
import re
import shutil
import subprocess

import pytest

from bench.launch import ROOT


def run(command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = tmp_path_factory.mktemp("stage")
    run(["make", "-C", ROOT, "install", "PREFIX=/opt/attnd", f"DESTDIR={stage}"])
    return stage


@pytest.fixture
def prefix(stage):
    return stage / "opt/attnd"


def test_everything_lands_under_the_prefix_and_knows_no_destdir(stage, prefix):
    files = [path for path in stage.rglob("*") if path.is_file()]
    assert all(path.is_relative_to(prefix) for path in files)
    assert not any(bytes(stage) in path.read_bytes() for path in files)
    assert (prefix / "share/doc/attnd/docs/api.md") in files


@pytest.mark.parametrize(
    ("program", "printed"),
    [
        ("examples/attend.c", "1.6605 2.6605"),
        ("examples/paged.c", "1.6605 2.6605 and 7.0000 8.0000"),
    ],
)
def test_the_examples_build_against_the_library(stage, prefix, tmp_path, program, printed):
    env = os.environ | {
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "PKG_CONFIG_SYSROOT_DIR": f"{stage}",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
    }
    source = (ROOT / program).read_text()
    command, name = re.search(r"cc (\w+)\.c .*", source).group(0, 1)
    shutil.copy(ROOT / program, tmp_path / f"{name}.c")
    output = run(f"{command} && ./{name}", shell=True, cwd=tmp_path, env=env)
    assert output.startswith(printed)
    version = run(["pkg-config", "--modversion", "attn"], env=env)
    assert run([prefix / "bin/attnd", "--version"]) == f"attnd {version}"


def test_the_library_exports_its_header_and_nothing_else(prefix):
    header = (prefix / "include/attn.h").read_text()
    declared = re.findall(r"^(?!typedef)\w[\w *]*\b(attn_\w+)\(", header, re.M)
    exported = run(["nm", "-D", "--defined-only", "-j", prefix / "lib/libattn.so"]).split()
    assert sorted(name.split("@@")[0] for name in exported if "@@" in name) == sorted(declared)
    assert all("@@ATTN_" in name or name.startswith("ATTN_") for name in exported)


def test_the_library_has_no_way_to_change_its_hosts_environment_or_openblas(prefix):
    imported = run(["nm", "-D", "--undefined-only", "-j", prefix / "lib/libattn.so"])
    assert "cblas_sgemm" in imported
    assert re.findall(r"setenv|putenv|execv|set_num_threads|gotoblas", imported) == []


def test_the_man_page_is_clean_and_has_every_flag(prefix):
    page = prefix / "share/man/man1/attnd.1"
    run(["mandoc", "-T", "lint", "-W", "warning", page])
    text = re.sub(".\b", "", run(["mandoc", "-T", "ascii", page]))
    flags = re.findall(r"^  (--\S+)", run([prefix / "bin/attnd", "--help"]), re.M)
    assert re.findall(r"^ +(--\S+)(?: [A-Z]+)?(?:$| +[a-z])", text, re.M) == flags
    assert "@" not in text
