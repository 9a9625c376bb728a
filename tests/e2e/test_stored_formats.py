"""Quantised sequences that earlier code stored open under the same PUT, and answer as they did.

tests/fixtures/quantised-ee094ba has that release's export of each config, its data directory with
the same sequences and a published prefix, and its answers. sequence-v3-* are the first adaptive
exports, with theirs.
"""

import shutil

import pytest
import safetensors
import safetensors.torch
import torch
from wire import Cache, rel_l2

from bench.launch import ROOT, Server

FIXTURES = ROOT / "tests/fixtures"
RELEASED = FIXTURES / "quantised-ee094ba"
SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 36}
LATENT = {"value_from_key": True, "value_dim": 20}
CONFIGS = {
    "int8": {"dtype": "int8", "value_dim": 8},
    "int8-sketch": {"dtype": "int8", "value_dim": 8, "sketch": True},
    "int8-centred": {"dtype": "int8", "value_dim": 8, "center_keys": True},
    "int8-latent": {"dtype": "int8", **LATENT},
    "int4": {"dtype": "int4", "value_dim": 8},
    "int4-sketch": {"dtype": "int4", "value_dim": 8, "sketch": True},
    "int4-latent": {"dtype": "int4", **LATENT},
}
VERSION_3 = ["int8", "int8-latent", "int4", "int4-latent"]
PREFIX = {"tokens": list(range(130))}


def answers_of(cache, queries):
    """f32 products, which every CPU has."""
    calls = {"decode": (1, {}), "prefill": (20, {"causal": True})}
    if cache.send("GET").json["sketch"]:
        calls["sketch"] = (1, {"sparse": "sketch", "sparse_min_weight": 0.01})
    return {
        name: cache.attend({"q": queries[:, :, :count]}, precision="f32", **options).output
        for name, (count, options) in calls.items()
    }


def assert_answers(cache, name, file):
    stored = safetensors.torch.load_file(file)
    for call, output in answers_of(cache, stored["q"]).items():
        assert rel_l2(output, stored[f"{name}/{call}"].double()) < 1e-5, call


def assert_exports(cache, file):
    exported = cache.send("GET", "/sequences/0").body
    assert dict(safetensors.deserialize(exported)) == dict(safetensors.deserialize(file))


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised") / "folder"
    shutil.copytree(RELEASED / "folder", folder)
    with Server(f"--data-dir={folder}") as server:
        yield server


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_export_imports_into_a_new_cache(server, name):
    cache = Cache(server, f"imported-{name}", **SHAPE, **CONFIGS[name])
    file = (RELEASED / f"{name}.safetensors").read_bytes()
    assert cache.send("PUT", "/sequences/0", file).status == 200
    assert_answers(cache, name, RELEASED / "answers.safetensors")
    assert_exports(cache, file)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_data_folder_opens_and_grows(restarted, name):
    cache = Cache(restarted, name, **SHAPE, **CONFIGS[name])
    assert_answers(cache, name, RELEASED / "answers.safetensors")
    assert_exports(cache, (RELEASED / f"{name}.safetensors").read_bytes())
    assert cache.send("POST", "/sequences/1/match", PREFIX).json == {"length": 128}
    k = torch.randn(1, 1, 100, 36, generator=torch.Generator().manual_seed(0))
    more = {"k": k, "v": None if "latent" in name else k[..., :8], "seq_ids": torch.tensor([1])}
    loss = cache.attend(more, position=128).metrics["quantisation"]["v_rel_l2"]
    assert loss < (0.01 if "int8" in name else 0.15)


@pytest.mark.parametrize("name", VERSION_3)
def test_version_3_files_open_whole(server, restarted, name):
    cache = Cache(server, f"version-3-{name}", **SHAPE, **CONFIGS[name])
    file = (FIXTURES / f"sequence-v3-{name}.safetensors").read_bytes()
    assert b'"format_version":"3"' in file
    assert cache.send("PUT", "/sequences/0", file).status == 200
    assert_answers(cache, name, FIXTURES / "sequence-v3-answers.safetensors")
    assert_exports(cache, file)
    without_room = Cache(restarted, name, **SHAPE, **CONFIGS[name])
    assert "adaptive" in without_room.send("PUT", "/sequences/9", file).error(409)["message"]
