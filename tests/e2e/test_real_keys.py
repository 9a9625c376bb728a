"""Quantised caches under default settings, on keys with offsets and large channels."""

import pytest
import safetensors
import torch
from key_kinds import KINDS, keys_of, pad_left
from wire import Cache, exact, rel_l2

BOUNDS = {"int8": 0.02, "int4": 0.25}
EVERY_FORMAT = pytest.mark.parametrize("dtype", BOUNDS)
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def create(server):
    made = []

    def create(fields, dtype, **more):
        made.append(Cache(server, f"real-{len(made)}", dtype=dtype, **fields, **more))
        made[-1].names = "k" if "value_from_key" in fields else "kv"
        return made[-1]

    yield create
    for cache in made:
        cache.send("DELETE")


def write(cache, tensors, start=0, end=None):
    reply = cache.attend({n: tensors[n][:, :, start:end] for n in cache.names}, position=start)
    assert reply.status == 200, reply.body


def error_of(output, tensors, first=0, **options):
    """Of the output less the mean value, which for a latent holds the keys' offsets."""
    seen = tensors | {name: tensors[name][:, :, first:] for name in "kv"}
    mean = seen["v"].mean(2, keepdim=True) * (seen["v"].mean(2, keepdim=True).abs() > 10)
    return rel_l2(output - mean, exact(seen, **options) - mean)


def bound_for(kind, dtype):
    """A channel that turns at every token is both an offset and an outlier at a page's start."""
    return BOUNDS[dtype] * (1.5 if kind == "rotating-fast" else 1)


@EVERY_FORMAT
@EVERY_KIND
def test_decoding_and_prefill_are_accurate(create, kind, dtype):
    fields, tensors = keys_of(kind, 700, 700, q_heads=1, seed=11)
    cache = create(fields, dtype)
    start = {name: tensor[:, :, :150] for name, tensor in tensors.items()}
    sent = {name: start[name] for name in "q" + cache.names}
    output = cache.attend(sent, position=0, causal=True).output
    assert error_of(output, start, is_causal=True) < bound_for(kind, dtype)
    write(cache, tensors, 150)
    for queries in 12, 40:
        step = tensors | {"q": tensors["q"][:, :, :queries]}
        output = cache.attend({"q": step["q"]}, precision="bf16").output
        assert error_of(output, step) < bound_for(kind, dtype)


@EVERY_FORMAT
@pytest.mark.parametrize("filling", ["zeros", "repeated", "noise", "huge", "nan"])
@pytest.mark.parametrize("kind", ["behind-a-sink", "dense-offset", "outliers", "latent-offsets"])
def test_padding_costs_the_keys_behind_it_nothing(create, kind, filling, dtype):
    fields, tensors = keys_of(kind, 4, 300, seed=12)
    mask = pad_left(tensors, 100, filling)
    cache = create(fields, dtype)
    write(cache, tensors)
    output = cache.attend({"q": tensors["q"], "mask": mask}).output
    assert error_of(output, tensors, first=100) < BOUNDS[dtype]


@EVERY_FORMAT
@pytest.mark.parametrize("kind", ["offsets", "rotating", "outliers", "latent-large-rotary"])
def test_the_sketch_finds_the_heavy_keys(create, kind, dtype):
    fields, tensors = keys_of(kind, 1, 2048, q_heads=1, seed=13, heavy=slice(100, None, 250))
    cache = create(fields, dtype, sketch=True)
    write(cache, tensors)
    reply = cache.attend({"q": tensors["q"]}, sparse="sketch", verify="full")
    sparsity = reply.metrics["sparsity"]
    assert sparsity["keys_computed"] < 0.3 * sparsity["keys_total"]
    assert reply.metrics["accuracy"]["rel_l2"] < 0.02
    assert error_of(reply.output, tensors) < 0.02 + BOUNDS[dtype]


@EVERY_FORMAT
@pytest.mark.parametrize("kind", ["behind-a-sink", "rotating-fast", "latent-offsets"])
def test_chunks_rollbacks_and_imports_store_the_same(create, kind, dtype):
    fields, tensors = keys_of(kind, 1, 330, seed=14)
    other = keys_of(kind, 1, 330, seed=15)[1]
    pad_left(tensors, 70, "repeated")
    whole, chunked, imported = (create(fields, dtype) for _ in range(3))
    write(whole, tensors)
    ends = [1, 2, 63, 64, 65, 70, 71, 72, 73, 75, 128, 129, 140, 330]
    for start, end in zip([0, *ends], ends, strict=False):
        write(chunked, {name: 3 * other[name] + 40 for name in "kv"}, start, start + 5)
        write(chunked, tensors, start, end)
    file = whole.send("GET", "/sequences/0").body
    assert b'"format_version":"3"' in file
    assert imported.send("PUT", "/sequences/0", file).status == 200
    for cache in chunked, imported:
        copy = cache.send("GET", "/sequences/0").body
        assert dict(safetensors.deserialize(copy)) == dict(safetensors.deserialize(file))
        assert torch.equal(*(each.attend({"q": tensors["q"]}).output for each in (cache, whole)))


def shifting_keys(seed, tokens=640, width=64):
    """In runs of 1 to 200 rows, within which most channels are constant, and a few vary."""
    generator, runs = torch.Generator().manual_seed(seed), []
    while sum(map(len, runs)) < tokens:
        length = int(200 ** torch.rand((), generator=generator))
        steady, varies = torch.rand(2, width, generator=generator) < torch.tensor([[0.5], [0.06]])
        noise = torch.rand(length, width, generator=generator) < 0.5
        runs.append(steady ^ (varies & noise))
    levels = torch.rand(width, generator=generator) / 2 + 0.5
    return torch.cat(runs)[None, None, :tokens] * levels


@EVERY_FORMAT
@pytest.mark.parametrize("latent", [False, True])
def test_gains_spoil_no_key_when_a_steady_channel_jumps(create, dtype, latent):
    """Each query sees one key, so its lse is their product."""
    fields = {"layers": 1, "kv_heads": 1, "head_dim": 64}
    fields |= {"value_from_key": True} if latent else {}
    q = torch.randn(1, 8, 640, 64, generator=torch.Generator().manual_seed(0))
    for seed in range(12):
        tensors = dict.fromkeys("kv", shifting_keys(seed))
        whole, chunked = create(fields, dtype), create(fields, dtype)
        write(whole, tensors)
        for start in range(0, 640, 33):
            write(chunked, tensors, start, start + 33)
        files = [each.send("GET", "/sequences/0").body for each in (whole, chunked)]
        assert dict(safetensors.deserialize(files[0])) == dict(safetensors.deserialize(files[1]))
        reply = whole.attend({"q": q}, causal=True, window_left=0, return_lse=True)
        errors = reply.tensors["lse"] - (q * tensors["k"]).sum(-1) / 8
        assert errors.square().mean(1).sqrt().max() < 1.5 * BOUNDS[dtype], seed


def test_offsets_leave_int8_on_the_kernels_of_plain_keys(create):
    for queries in 1, 100:
        kernels = set()
        for kind, more in ("plain", {"center_keys": False}), ("offsets", {}), ("outliers", {}):
            fields, tensors = keys_of(kind, queries, 500)
            reply = create(fields, "int8", **more).attend(tensors, position=0, precision="bf16")
            kernels.add(reply.metrics["kernel"])
        assert len(kernels) == 1
