"""Which sources `make llama` takes, and what it does to them."""

import os
import shutil
import subprocess

import pytest

from bench.llama.ggml import ROOT

CPU = "ggml/src/ggml-cpu/ggml-cpu.c"


@pytest.fixture
def source(tmp_path):
    """The parts that matter, under a path with a space."""
    whole, own = ROOT / os.environ["ATTND_LLAMA_SOURCE"], tmp_path / "my llama.cpp"
    shutil.copytree(whole / "include", own / "include")
    shutil.copytree(whole / "ggml/src/ggml-cpu", own / "ggml/src/ggml-cpu")
    for name in "CMakeLists.txt", "src/ggml.c", "src/ggml-common.h":
        shutil.copy(whole / "ggml" / name, own / "ggml" / name)
    return own


def prepare(source, copy):
    command = ROOT / "llama/prepare-source", source, copy
    return subprocess.run(command, capture_output=True, text=True)


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_the_copy_is_patched_and_follows_the_source_which_is_left_alone(source, tmp_path):
    copy, before = tmp_path / "copy", times(source)
    assert prepare(source, copy).returncode == 0
    assert "attnd_ggml_compute" in (copy / CPU).read_text()
    assert times(source) == before

    built = times(copy)
    (source / "include/llama.h").write_text("changed")
    os.utime(source / "include/llama.h", (0, 0))  # as a release's archive may have it
    assert prepare(source, copy).returncode == 0
    newer = [path for path, time in times(copy).items() if time > built[path]]
    assert newer == [copy / "include/llama.h"]


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("ggml/CMakeLists.txt", "VERSION_MAJOR 1", "VERSION_MAJOR 7", "has version 7.0"),
        ("ggml/src/ggml.c", "result->src[5] = kv_rows", "result->src[6] = kv_rows", "differs"),
        ("ggml/src/ggml-cpu/ops.cpp", "s += mv;", "s -= mv;", "differs"),
        ("ggml/src/ggml-common.h", "#define QK8_0 32", "#define QK8_0 64", "differs"),
        (CPU, "node_n += n_fused;", "node_n += skipped;", "CPU backend has changed"),
    ],
)
def test_a_source_that_we_do_not_know_is_refused(source, tmp_path, file, old, new, reason):
    (source / file).write_text((source / file).read_text().replace(old, new))
    done = prepare(source, tmp_path / "copy")
    assert done.returncode == 1
    assert reason in done.stderr
    assert not (tmp_path / "copy").exists()


def test_wrong_folders_are_refused(source, tmp_path):
    assert "not the top of a llama.cpp" in prepare(source / "ggml", tmp_path / "copy").stderr
    assert "would write into it" in prepare(source, source / "build").stderr
