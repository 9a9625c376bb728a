"""sparse=sketch over HTTP. tests/core/test_sketch.c covers the kernels and the options."""

import pytest
import torch
from wire import Cache, attend, exact, normal, rel_l2

KEYS, WIDTH = 4096, 64


@pytest.fixture
def cache(server, request):
    made = Cache(server, request.node.originalname, layers=1, head_dim=WIDTH, sketch=True)
    yield made
    made.send("DELETE")


def peaked(seed=0):
    """Each key head has 16 keys that hold most of the weight."""
    tensors = normal(1, 4, 2, 1, KEYS, WIDTH, seed=seed)
    direction = tensors["q"][:, ::2] / tensors["q"][:, ::2].norm(dim=-1, keepdim=True)
    tensors["q"] = 8 * direction.repeat_interleave(2, 1) + 0.05 * tensors["q"]
    tensors["k"][:, :, 100::250] = 8 * direction
    return tensors


def step(cache, tensors, **options):
    return cache.attend({"q": tensors["q"]}, sparse="sketch", **options)


def written(tensors, start=0, end=KEYS):
    return {name: tensors[name][:, :, start:end] for name in "kv"}


def test_few_keys_are_read_and_verify_shows_the_cost(cache):
    tensors = peaked()
    reply = cache.attend(tensors, position=0, sparse="sketch", verify="full")
    sparsity, error = reply.metrics["sparsity"], rel_l2(reply.output, exact(tensors))
    assert sparsity["method"] == "sketch"
    assert 0.03 < sparsity["keys_computed"] / sparsity["keys_total"] < 0.08
    assert 1e-4 < error < 0.02
    assert reply.metrics["accuracy"]["rel_l2"] == pytest.approx(error, rel=0.01)
    assert cache.send("GET").json["sketch"] is True


def test_keys_that_are_not_read_keep_their_share(cache):
    tensors = peaked()
    tensors["k"][:, :, 100::250] *= 0.8
    tensors["v"] = 1 + 0.01 * tensors["v"]
    tensors["v"][:, :, 100::250] = 0
    reply = cache.attend(tensors, position=0, sparse="sketch")
    assert reply.metrics["sparsity"]["keys_computed"] < reply.metrics["sparsity"]["keys_total"] / 2
    assert rel_l2(reply.output, exact(tensors)) < 0.05


@pytest.mark.parametrize("options", [{"sparse_min_weight": 0}, {"max_rel_l2": 1e-5}])
def test_a_zero_weight_or_a_tight_budget_is_dense(cache, options):
    tensors = peaked()
    reply = cache.attend(tensors, position=0, sparse="sketch", **options)
    assert reply.metrics["sparsity"]["keys_computed"] == reply.metrics["sparsity"]["keys_total"]
    assert rel_l2(reply.output, exact(tensors)) < 2e-6


def test_flat_heads_are_read_in_full(cache):
    tensors = normal(1, 4, 2, 1, KEYS, WIDTH)
    reply = cache.attend(tensors, position=0, sparse="sketch")
    assert rel_l2(reply.output, exact(tensors)) < 2e-6


def test_chunks_rollbacks_forks_and_imports_give_the_same_sketch(cache):
    tensors = peaked()
    expected = cache.attend(tensors, position=0, sparse="sketch").output
    cache.attend(written(peaked(1), 1000), position=1000)
    assert not torch.equal(step(cache, tensors).output, expected)
    for start in range(1000, KEYS, 333):
        cache.attend(written(tensors, start, start + 333), position=start)
    assert cache.send("POST", "/sequences/0/fork", {"to": 1, "length": 2000}).status == 200
    one = {"seq_ids": torch.tensor([1])}
    cache.attend(written(tensors, 2000) | one, position=2000)
    assert cache.send("PUT", "/sequences/2", cache.send("GET", "/sequences/0").body).status == 200
    for sequence in range(3):
        ids = {"q": tensors["q"], "seq_ids": torch.tensor([sequence])}
        assert torch.equal(cache.attend(ids, sparse="sketch").output, expected)


@pytest.mark.parametrize("name", "kv")
def test_a_nan_among_the_light_keys_is_not_lost(cache, name):
    tensors = peaked()
    tensors[name][0, 0, 2001, 3] = torch.nan
    output = cache.attend(tensors, position=0, sparse="sketch").output
    assert torch.equal(output.isnan(), exact(tensors).isnan())


def test_without_a_sketch_the_error_says_how_to_get_one(server):
    tensors, plain = normal(1, 2, 2, 1, 8, 12), Cache(server, "no-sketch")
    replies = [
        attend(server, tensors, sparse="sketch"),
        plain.attend(tensors, position=0, sparse="sketch"),
    ]
    assert all('"sketch": true' in reply.error(400)["message"] for reply in replies)
    geometry = {"layers": 2, "kv_heads": 2, "head_dim": 12, "dtype": "f32", "sketch": True}
    assert "sketch" in plain.send("PUT", "", geometry).error(409)["message"]
