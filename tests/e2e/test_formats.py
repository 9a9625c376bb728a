"""Caches that store less: int4, centred keys, windows, latents, and layers of their own shapes."""

import time

import pytest
import safetensors
import torch
from wire import GEOMETRY, Cache, exact, normal, rel_l2, send

from bench.launch import ROOT

DESIGNS = {
    "int4": {"dtype": "int4"},
    "int4-odd": {"dtype": "int4", "head_dim": 37, "value_dim": 5, "center_keys": False},
    "int4-sketch": {"dtype": "int4", "head_dim": 64, "sketch": True, "model": 'a "b", ü'},
    "centred": {"dtype": "int8", "center_keys": True},
    "window": {"dtype": "int4", "window": [100, None]},
    "latent": {"dtype": "int8", "value_from_key": True, "value_dim": 8},
    "layers": {"kv_heads": [2, 1], "head_dim": [12, 20], "dtype": "bf16"},
}


def tokens_for(design, count, seed=0):
    """For layer 0."""
    sizes = {"value_dim": (GEOMETRY | design)["head_dim"]} | GEOMETRY | design
    width, value_width = (
        torch.tensor(sizes[each]).flatten()[0] for each in ("head_dim", "value_dim")
    )
    tensors = normal(1, 4, 2, 1, count, int(width), seed=seed)
    tensors["k"] += 1
    return tensors | {"v": None if "value_from_key" in design else tensors["v"][..., :value_width]}


def write(cache, tensors, start, end, **options):
    part = {name: tensors[name][:, :, start:end] for name in "kv" if tensors[name] is not None}
    reply = cache.attend(part, position=start, **options)
    assert reply.status == 200, reply.body
    return reply


def export(cache, sequence=0):
    reply = cache.send("GET", f"/sequences/{sequence}")
    assert reply.status == 200, reply.body
    return reply.body


@pytest.mark.parametrize("name", DESIGNS)
def test_chunks_retries_and_imports_store_the_same(server, name):
    design = DESIGNS[name]
    whole, chunked, imported = (Cache(server, f"{name}-{i}", **design) for i in range(3))
    assert whole.send("GET").json.items() >= design.items()
    tensors = tokens_for(design, 700)
    write(whole, tensors, 0, 700)
    for start, end in (0, 1), (1, 70), (1, 70), (70, 500), (500, 610), (500, 610), (610, 700):
        write(chunked, tensors, start, end)
    file = export(whole)
    assert export(chunked) == file
    assert b'"format_version":"2"' in file
    assert imported.send("PUT", "/sequences/0", file).status == 200
    assert export(imported) == file
    step = {"window_left": 99, "verify": "full", "precision": "f32"}
    replies = [each.attend({"q": tensors["q"]}, **step) for each in (whole, chunked, imported)]
    assert all(torch.equal(reply.output, replies[0].output) for reply in replies)
    assert replies[0].metrics["accuracy"]["rel_l2"] < 2e-6


@pytest.mark.parametrize("name", DESIGNS)
def test_version_2_files_open_whole(server, name):
    file = (ROOT / f"tests/fixtures/sequence-v2-{name}.safetensors").read_bytes()
    cache, tensors = (
        Cache(server, f"{name}-released", **DESIGNS[name]),
        tokens_for(DESIGNS[name], 300),
    )
    assert cache.send("PUT", "/sequences/0", file).status == 200
    assert dict(safetensors.deserialize(export(cache))) == dict(safetensors.deserialize(file))
    tensors["v"] = tensors["k"][..., :8] if tensors["v"] is None else tensors["v"]
    seen = tensors | {each: tensors[each][:, :, -220:] for each in "kv"}
    output = cache.attend({"q": tensors["q"]}, window_left=219).output
    assert rel_l2(output, exact(seen)) < (0.2 if DESIGNS[name]["dtype"] == "int4" else 0.02)


def test_int4_is_small_and_keeps_its_ends_in_bf16(server):
    caches = {
        dtype: Cache(server, f"size-{dtype}", layers=1, head_dim=128, dtype=dtype)
        for dtype in ("bf16", "int4")
    }
    tensors = normal(1, 4, 2, 1, 8192, 128)
    loss = [write(cache, tensors, 0, 8192).metrics.get("quantisation") for cache in caches.values()]
    assert loss == [None, pytest.approx({"k_rel_l2": 0.1, "v_rel_l2": 0.1}, abs=0.015)]
    assert caches["bf16"].send("GET").json["bytes"] > 3.4 * caches["int4"].send("GET").json["bytes"]
    ends = (torch.arange(8192) < 64) | (torch.arange(8192) >= 8192 - 64)
    for mask, bound in (ends, 0.005), (~ends, 0.17):
        reply = caches["int4"].attend({"q": tensors["q"], "mask": mask}, verify="full")
        assert rel_l2(reply.output, exact(tensors, attn_mask=mask[None])) < bound
        assert reply.metrics["accuracy"]["rel_l2"] < 2e-4


def test_an_int4_prefill_sees_its_own_tokens_in_bf16(server):
    tensors = normal(1, 4, 2, 500, 500, 64)
    cache = Cache(server, "prefill-int4", head_dim=64, dtype="int4")
    assert (
        rel_l2(
            cache.attend(tensors, position=0, causal=True).output, exact(tensors, is_causal=True)
        )
        < 0.005
    )


def test_a_deep_rollback_leaves_earlier_int4_tokens_as_they_were(server):
    tensors, other = tokens_for({}, 600), tokens_for({}, 600, seed=1)
    straight, rolled = (Cache(server, name, dtype="int4") for name in ("straight", "rolled"))
    write(straight, tensors, 0, 600)
    write(rolled, tensors, 0, 230)
    write(rolled, other, 230, 600)
    for start, end in (230, 240), (240, 600):
        write(rolled, tensors, start, end)
        assert (
            rolled.attend({"q": tensors["q"]}, verify="full").metrics["accuracy"]["rel_l2"] < 2e-4
        )
    assert export(rolled) == export(straight)


@pytest.mark.parametrize("queries", [1, 40])
def test_centring_undoes_a_shared_bias_and_the_metrics_show_the_need(server, queries):
    tensors = normal(1, 4, 2, queries, 1000, 64) | {"sinks": torch.full((4,), 7.0)}
    tensors["k"][..., :4] += 150
    tensors["q"][..., :4] *= 0.01
    tensors["k"][:, :, 300] = 1e30
    tensors["mask"] = torch.arange(1000) != 300
    results = {}
    for name, design in {
        "f32": {},
        "plain": {"dtype": "int8", "center_keys": False},
        "centred": {"dtype": "int8"},
    }.items():
        cache = Cache(server, f"bias-{name}-{queries}", head_dim=64, **design)
        results[name] = cache.attend(tensors, position=0, return_lse=True)
    errors = {
        name: rel_l2(results[name].output, results["f32"].output.double()) for name in results
    }
    assert errors["centred"] < 0.02 < 0.1 < errors["plain"]
    assert (results["centred"].tensors["lse"] - results["f32"].tensors["lse"]).abs().max() < 0.005
    losses = [results[name].metrics["quantisation"]["k_rel_l2"] for name in ("centred", "plain")]
    assert losses[0] < 0.02 < 0.1 < losses[1]


def test_a_window_frees_old_tokens_and_refuses_to_miss_them(server):
    cache, tensors = Cache(server, "windowed", window=100), tokens_for({}, 3000)
    sizes = []
    for start in range(0, 3000, 100):
        write(cache, tensors, start, start + 100)
        sizes.append(cache.send("GET").json["bytes"])
    assert max(sizes) < 1.3 * sizes[3]
    assert cache.lengths() == {0: [3000, 0]}
    seen = tensors | {name: tensors[name][:, :, 2872 - 100 : 2873] for name in "kv"}
    step = tensors | {name: tensors[name][:, :, 2872:2873] for name in "kv"}
    refusals = [
        cache.attend({"q": tensors["q"]}),
        cache.attend(step, position=2000, window_left=100),
        cache.attend(step, position=2760, window_left=100),
        cache.send("POST", "/sequences/0/fork", {"to": 1, "length": 100}),
        cache.send("POST", "/sequences/0/publish", {"tokens": [1] * 64}),
    ]
    assert all("window of layer 0 has freed" in each.error(409)["message"] for each in refusals)
    assert rel_l2(cache.attend(step, position=2872, window_left=100).output, exact(seen)) < 2e-6
    assert cache.attend(step, position=0).status == 200


def test_values_come_from_keys(server):
    cache = Cache(server, "latents", value_from_key=True, value_dim=8)
    tensors = normal(1, 4, 2, 30, 200, 12)
    assert "without v" in cache.attend(tensors, position=0).error(400)["message"]
    output = cache.attend(tensors | {"v": None}, position=0).output
    assert rel_l2(output, exact(tensors | {"v": tensors["k"][..., :8]})) < 2e-6
    assert cache.send("GET").json["bytes"] < 1.2 * 256 * 2 * 12 * 4


def test_each_layer_has_its_shape(server):
    cache, tensors = (
        Cache(server, "shapes", **DESIGNS["layers"]),
        normal(1, 3, 1, 1, 9, 20, torch.bfloat16),
    )
    assert (
        rel_l2(
            cache.attend(tensors, position=0, layer=1, out_dtype="f32", precision="f32").output,
            exact(tensors),
        )
        < 2e-6
    )
    assert "the cache has 12" in cache.attend(tensors, position=0).error(400)["message"]


def test_another_model_is_a_conflict(server):
    ours, theirs, plain = (
        Cache(server, "m1", model="one"),
        Cache(server, "m2", model="two"),
        Cache(server, "m3"),
    )
    for cache in ours, plain:
        write(cache, tokens_for({}, 5), 0, 5)
        assert (
            "model two" in theirs.send("PUT", "/sequences/0", export(cache)).error(409)["message"]
        )
    assert "model one" in plain.send("PUT", "/sequences/1", export(ours)).error(409)["message"]
    assert "model one" in ours.send("PUT", "", GEOMETRY | {"model": "two"}).error(409)["message"]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"kv_heads": [2]}, "kv_heads"),
        ({"head_dim": [8, None]}, "head_dim"),
        ({"window": 0}, "window"),
        ({"window": [4, -1]}, "window"),
        ({"center_keys": True}, "center_keys"),
        ({"value_from_key": True, "value_dim": 13}, "value_dim"),
        ({"model": 7}, "model"),
        ({"model": "x" * 1025}, "model"),
        ({"sequence_ttl_s": 0}, "sequence_ttl_s"),
        ({"sketch": "yes"}, "sketch"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_field_is_named(server, change, field):
    assert send(server, "PUT", "/v1/caches/bad", GEOMETRY | change).error(400)["field"] == field


def test_idle_sequences_expire_and_the_server_can_choose_ids(server):
    cache, tensors = Cache(server, "expiring", sequence_ttl_s=2), tokens_for({}, 3)
    ids = [cache.send("POST", "/sequences", body).json["id"] for body in (None, {})]
    assert cache.lengths() == {each: [0, 0] for each in ids}
    deadline = time.monotonic() + 60
    while len(cache.lengths()) > 1 and time.monotonic() < deadline:
        assert cache.attend(tensors | {"seq_ids": torch.tensor(ids[:1])}, position=0).status == 200
        time.sleep(0.05)
    assert cache.lengths() == {ids[0]: [3, 0]}
