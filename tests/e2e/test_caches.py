"""The cache routes, and the format of an exported sequence."""

import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from wire import GEOMETRY, Cache, endless, exact, normal, pack, post_head, raw, rel_l2, send

from bench.launch import Server

FIXTURES = Path(__file__).parent.parent / "fixtures"
DTYPES = ["f32", "f16", "bf16", "int8"]


@pytest.fixture
def cache(server):
    made = Cache(server, "test.cache_1-A")
    yield made
    made.send("DELETE")


def rows(tensors, start, end, names="qkv"):
    return {name: tensors[name][:, :, start:end] for name in names}


def test_chunked_prefill_speculation_and_decoding_match_one_call(cache):
    tensors, wrong = normal(2, 4, 2, 150, 150, 12), normal(2, 4, 2, 150, 150, 12, seed=1)
    outputs = []
    for start, end in [(0, 70), (70, 126), (126, 130), *((i, i + 1) for i in range(130, 150))]:
        assert (
            cache.attend(rows(wrong, start, end + 3, "kv"), position=start, layer=1).tensors == {}
        )
        reply = cache.attend(rows(tensors, start, end), position=start, layer=1, causal=True)
        outputs.append(reply.output)
    assert rel_l2(torch.cat(outputs, 2), exact(tensors, is_causal=True)) < 2e-6
    assert "accuracy" not in reply.metrics
    assert cache.lengths() == {0: [0, 150], 1: [0, 150]}


def test_json_works_too(cache):
    token = [[[1.0] * 12]] * 2
    body = {"k": token, "v": token, "seq_ids": [7], "positions": [0]}
    assert list(cache.send("POST", "/attention", body).json) == ["metrics"]
    reply = cache.send("POST", "/attention", {"q": token, "seq_ids": [7]})
    assert reply.json["output"]["data"] == [1] * 24


def test_creating_again_is_harmless_and_another_geometry_conflicts(server, cache):
    cache.attend(normal(1, 2, 2, 3, 3, 12), position=0)
    again = cache.send("PUT", "", GEOMETRY).json
    assert [(each["id"], each["lengths"]) for each in again["sequences"]] == [(0, [3, 0])]
    listed = {each["name"]: each for each in send(server, "GET", "/v1/caches").json["caches"]}
    assert (
        listed[again["name"]] | {"idle_s": again["idle_s"], "sequences": again["sequences"]}
        == again
    )
    assert "layers 2" in cache.send("PUT", "", GEOMETRY | {"layers": 3}).error(409)["message"]
    assert cache.send("DELETE").status == 200
    cache.send("GET").error(404)
    cache.attend(normal(1, 2, 2, 3, 3, 12), position=0).error(404)


@pytest.mark.parametrize(
    ("name", "change", "field"),
    [
        ("a%20b", {}, "name"),
        ("x" * 129, {}, "name"),
        ("x", {"layers": 0}, "layers"),
        ("x", {"kv_heads": "8"}, "kv_heads"),
        ("x", {"head_dim": 2000}, "head_dim"),
        ("x", {"dtype": "f64"}, "dtype"),
        ("x", {"ttl_s": -1}, "ttl_s"),
        ("x", {"heads": 2}, "heads"),
    ],
)
def test_a_bad_cache_is_refused(server, name, change, field):
    assert send(server, "PUT", f"/v1/caches/{name}", GEOMETRY | change).error(400)["field"] == field


@pytest.mark.parametrize(
    ("change", "options", "status", "says"),
    [
        ({}, {}, 400, "position"),
        ({}, {"position": 4}, 409, "has length 3"),
        ({}, {"position": -1}, 400, "0 or more"),
        ({}, {"position": 0, "layer": 2}, 400, "0 to 1"),
        ({"positions": torch.tensor([0, 0])}, {"position": 0}, 400, "not both"),
        ({"seq_ids": torch.tensor([1, 1])}, {"position": 0}, 400, "twice"),
        ({"v": None}, {"position": 0}, 400, "v is missing"),
        ({"k": torch.zeros(2, 1, 3, 12)}, {"position": 0}, 400, "but the cache has 2"),
        ({"k": None, "v": None}, {"position": 0}, 400, "no k and v"),
        ({"k": None, "v": None, "seq_ids": torch.tensor([0, 5])}, {}, 404, "sequence 5"),
        ({"q": None, "sinks": torch.zeros(2)}, {"position": 0}, 400, "need q"),
    ],
)
def test_a_bad_call_is_refused(cache, change, options, status, says):
    tensors = normal(2, 2, 2, 3, 3, 12)
    cache.attend(tensors, position=0)
    assert says in cache.attend(tensors | change, **options).error(status)["message"]
    assert cache.lengths() == {0: [3, 0], 1: [3, 0]}


def test_forks_go_their_own_way(cache):
    tensors = normal(1, 2, 2, 100, 100, 12)
    cache.attend(tensors, position=0)
    before = cache.send("GET", "/sequences/0").body
    assert cache.send("POST", "/sequences/0/fork", {"to": 5, "length": 70}).status == 200
    cache.send("POST", "/sequences/0/fork", {"to": 5}).error(409)
    cache.send("POST", "/sequences/0/fork", {"to": 6, "length": 101}).error(409)
    cache.send("POST", "/sequences/9/fork", {"to": 6}).error(404)
    got = cache.attend(rows(tensors, 0, 1) | {"seq_ids": torch.tensor([5])}, position=70).output
    history = {name: tensors[name][:, :, [*range(70), 0]] for name in "kv"}
    assert rel_l2(got, exact(rows(tensors, 0, 1) | history)) < 2e-6
    assert cache.send("GET", "/sequences/0").body == before
    assert cache.send("DELETE", "/sequences/0").status == 200
    assert cache.lengths() == {5: [71, 0]}


def formula(tokens):
    """The keys and values of the fixtures. Layer 0 has 70 tokens, and layer 1 has 3."""
    index = torch.arange(2 * 70 * 12, dtype=torch.float64).view(1, 2, 70, 12)[:, :, :tokens]
    return {"k": (index * 0.7).sin().float(), "v": (index * 1.3).cos().float()}


@pytest.mark.parametrize("dtype", DTYPES)
def test_version_1_files_open_whole(server, dtype):
    file = (FIXTURES / f"sequence-v1-{dtype}.safetensors").read_bytes()
    cache = Cache(server, f"fixture-{dtype}", dtype=dtype)
    assert cache.send("PUT", "/sequences/0", file).status == 200
    assert cache.lengths() == {0: [70, 3]}
    stored, exported = safetensors.torch.load(file), cache.send("GET", "/sequences/0").tensors
    assert stored.keys() == exported.keys()
    assert all(torch.equal(stored[name], exported[name]) for name in stored)
    q = {"q": formula(70)["k"] * 2}
    for layer, tokens in enumerate([70, 3]):
        rounding = {"f16": torch.float16, "bf16": torch.bfloat16}.get(dtype, torch.float32)
        history = {name: tensor.to(rounding) for name, tensor in formula(tokens).items()}
        error = (cache.attend(q, layer=layer).output - exact(q | history)).abs().max()
        assert error < (1 / 127 if dtype == "int8" else 1e-6)  # values are at most 1


def test_int8_keys_follow_the_documented_rotation(server):
    cache = Cache(server, "rotation", dtype="int8")
    for layer, tokens in enumerate([70, 3]):
        cache.attend(formula(tokens), position=0, layer=layer)
    file = cache.send("GET", "/sequences/0").body
    assert file == (FIXTURES / "sequence-v1-int8.safetensors").read_bytes()
    stored = safetensors.torch.load(file)
    signs = torch.tensor([1 - 2 * ((i * i * 0x9E3779B1 % 2**32) >> 31) for i in range(8)])
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(8)] for i in range(8)])
    keys = formula(70)["k"][0].transpose(0, 1)
    for part in (slice(0, 8), slice(4, 12)):
        keys[..., part] = keys[..., part] * signs @ (hadamard / 8**0.5)
    scales = stored["k_scales"][:70, :, None].float()
    assert ((stored["k"][:70] * scales - keys).abs() <= 0.5001 * scales).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sequence_moves_between_backends(server, dtype):
    source = Cache(server, f"moving-{dtype}", dtype=dtype, value_dim=5)
    tensors = normal(1, 2, 2, 130, 130, 12) | {"v": normal(1, 2, 2, 130, 130, 5)["v"]}
    expected = source.attend(tensors, position=0, precision="f64").output
    file = source.send("GET", "/sequences/0").body
    with Server("--backend=openblas:portable") as other:
        target = Cache(other, "moved", dtype=dtype, value_dim=5)
        assert target.send("PUT", "/sequences/0", file).status == 200
        assert target.send("GET", "/sequences/0").body == file
        assert rel_l2(target.attend({"q": tensors["q"]}).output, expected) < 2e-6


def test_a_bad_import_leaves_the_sequence(cache):
    file = (FIXTURES / "sequence-v1-f32.safetensors").read_bytes()
    cache.send("PUT", "/sequences/0", file)
    newer = file.replace(b'"format_version":"1"', b'"format_version":"9"')
    assert cache.send("PUT", "/sequences/0", newer).error(400)["field"] == "format_version"
    assert cache.send("PUT", "/sequences/0", pack(formula(3))).error(400)["field"] == "format"
    other = (FIXTURES / "sequence-v1-f16.safetensors").read_bytes()
    assert "f16" in cache.send("PUT", "/sequences/0", other).error(409)["message"]
    cache.send("PUT", "/sequences/0", file[:-1]).error(400)
    cache.send("PUT", "/sequences/-1", file).error(400)
    assert cache.lengths() == {0: [70, 3]}


def test_a_client_that_left_writes_nothing(server):
    cache = Cache(server, "left", kv_heads=1, head_dim=1)
    body = pack(endless())
    with raw(server, post_head(len(body), f"{cache.path}/attention?position=0") + body):
        while cache.send("GET").json["bytes"] < 1 << 20:
            time.sleep(0.01)
    cache.attend({"q": torch.zeros(1, 1)}).error(404)  # which waits for the write to end
    assert cache.send("GET").json["bytes"] < 1 << 20


def test_a_full_store_refuses_until_a_cache_expires():
    with Server("--cache-memory=1M") as server:
        tensors = normal(1, 2, 2, 1, 3500, 12)
        first, second = Cache(server, "first"), Cache(server, "second")
        assert first.attend(tensors, position=0).status == 200
        assert second.attend(tensors, position=0).error(507)["code"] == "cache_full"
        assert (first.lengths(), second.lengths()) == ({0: [3500, 0]}, {})
        Cache(server, "first", ttl_s=0.05)
        while send(server, "GET", "/v1/caches").json["bytes"] > 1 << 16:
            time.sleep(0.05)
        first.send("GET").error(404)
        assert second.attend(tensors, position=0).status == 200


@pytest.mark.parametrize(
    ("method", "path", "body", "says"),
    [
        ("DELETE", "?sequence=3", None, "'sequence'"),
        ("DELETE", "", {"sequence": 3}, "takes none"),
        ("DELETE", "/sequences/0?&layer=1", None, "'layer'"),
        ("GET", "/sequences/0?length=1", None, "'length'"),
        ("POST", "/sequences/0/fork?length=0", {"to": 1}, "only timeout_ms"),
        ("POST", "/sequences/0/save", {"force": True}, "its keys are: replace"),
        ("POST", "/sequences/0/save", {"replace": 1}, "true or false"),
        ("POST", "/sequences", {"id": 3}, "takes none"),
        ("GET", "?" + "limit=1&" * 65, None, "more than 64"),
        ("PUT", "?ttl_s=1", GEOMETRY, "'ttl_s'"),
        ("POST", "/attention", {"q": [[[0] * 12]] * 2, "kv_lens": [2]}, "describes a write"),
    ],
)
def test_what_a_route_would_not_read_is_refused(cache, method, path, body, says):
    cache.attend(normal(1, 2, 2, 3, 3, 12), position=0)
    assert says in cache.send(method, path, body).error(400)["message"]
    assert cache.lengths() == {0: [3, 0]}
