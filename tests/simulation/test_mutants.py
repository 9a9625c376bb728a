"""Each of these faults, put into a copy of the source, must make the simulation fail."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The file under storage/, the right code, and the faulty code.
FAULTS = {
    "a late write is taken for another replica's": (
        "replica/history.c",
        "record->pending && head->at.version == record->pending",
        "record->pending && head->at.version == record->pending && !sequence->changes.commits",
    ),
    "the later save wins after a restart": (
        "storage.c",
        "sequence->changes = row->state.changes;",
        "sequence->changes = (struct change_log){row->state.changes.commits, UNCHANGED};",
    ),
    "a save replaces another history": (
        "replica/save.c",
        "bool diverged = standing == SUPERSEDED || standing == DELETED;",
        "bool diverged = standing == DELETED;",
    ),
    "objects belong to the cache's name": (
        "bucket/bucket.c",
        "remote->name.text, remote->incarnation, rest",
        "remote->name.text, (uint64_t)MIGRATED, rest",
    ),
    "a replica keeps a cache whose name is used again": (
        "replica/cache_sync.c",
        "? !at->live : record->confirmed",
        "? !at->live : false",
    ),
    "a version that cannot be checked is served": (
        "replica/sequence_sync.c",
        "(has_changed(sequence) && !is_idle(sequence))",
        "!is_idle(sequence)",
    ),
    "a sequence in use is never checked": (
        "replica/sequence_sync.c",
        "!is_fresh(sequence_state(sequence)->checked_ns)",
        "!is_fresh(sequence->used_ns)",
    ),
    "a deletion does not fence a save that is under way": (
        "replica/save.c",
        "may_land ? head_fence(io, head, 0) : ATTN_OK",
        "may_land ? ATTN_OK : ATTN_OK",
    ),
    "the uploads of failed saves stay": (
        "bucket/sweep.c",
        "age_s(latest_s) >= UPLOAD_GRACE_S",
        "age_s(latest_s) < -UPLOAD_GRACE_S",
    ),
    "the sweep takes an upload that is under way": (
        "bucket/sweep.c",
        "sweep->uploads[i].generation <= head.at.generation &&",
        "",
    ),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    copy = tmp_path_factory.mktemp("tree")
    for name in "core", "proto", "scripts", "service", "storage", "tests/simulation":
        shutil.copytree(ROOT / name, copy / name)
    for name in "Makefile", "tests/random.h":
        shutil.copy(ROOT / name, copy / name)
    return copy


def simulate(tree, histories):
    subprocess.run(["make", "-sj2", "build/simulate"], cwd=tree, check=True)
    return subprocess.run([tree / "build/simulate", str(histories)], capture_output=True, text=True)


def test_the_sound_protocol_passes(tree):
    assert simulate(tree, 200).returncode == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_finds(tree, fault):
    name, right, wrong = FAULTS[fault]
    path = tree / "storage" / name
    source = path.read_text()
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong))
    try:
        result = simulate(tree, 20_000)
    finally:
        path.write_text(source)
    print(result.stdout)
    assert "fails. To replay it" in result.stdout
