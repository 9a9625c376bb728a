"""When servers fail or lose parts, a Cluster gives the right answer or an error."""

import itertools
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import attnd
from bench.launch import Server

Q = np.random.default_rng(0).standard_normal((1, 2, 1, 16), np.float32)
OLD, NEW = np.random.default_rng(1).standard_normal((2, 2, 1, 2, 200, 16), np.float32)
by_head_and_by_pages = pytest.mark.parametrize("heads", [2, 1])


@pytest.fixture(scope="module")
def urls(server):
    with Server() as second:
        yield [server.url, second.url]


@pytest.fixture
def clients(urls):
    return [attnd.Client(url) for url in urls]


@pytest.fixture
def cache(clients, heads):
    with create(clients, heads) as made:
        made.write(*OLD[:, :, :heads], position=0)
        yield made


def create(servers, heads):
    fields = {"layers": 1, "kv_heads": heads, "head_dim": 16, "dtype": "f32"}
    return attnd.Cluster(servers).create_cache("faults", **fields)


def part(clients, n):
    return clients[n].cache(f"faults.part-{n}-of-2")


def gives(client, output, kv):
    return np.allclose(output, client.attention(Q, *kv).output, atol=1e-5)


def fail_at(patch, client, count, arrives):
    """The client's server goes away after `count` calls. The next one may still arrive."""
    calls, attend = itertools.count(), client._link.attend

    def failing(*arguments):
        number = next(calls)
        result = attend(*arguments) if number < count + arrives else None
        if number >= count:
            raise ConnectionResetError
        return result

    patch.setattr(client._link, "attend", failing)


@by_head_and_by_pages
@pytest.mark.parametrize(("position", "rows"), [(200, 100), (50, 150), (0, 200)])
def test_a_step_that_is_cut_off_anywhere(urls, clients, cache, heads, position, rows):
    old, new = OLD[:, :, :heads], NEW[:, :, :heads, :rows]
    after = np.concatenate([old[:, :, :, :position], new], 3)
    other = attnd.Cluster(urls).cache("faults")  # which knows nothing of the failure
    for failed, count, arrives in itertools.product([[1], [0, 1]], range(4), [False, True]):
        cache.write(*old, position=0)
        with pytest.MonkeyPatch.context() as patch:
            for n in failed:
                fail_at(patch, clients[n], count, arrives)
            with pytest.raises(ConnectionResetError):
                cache.attention(Q, *new, position=position)
        with suppress(attnd.Conflict):
            output = other.attention(Q).output
            assert gives(clients[0], output, old) or gives(clients[0], output, after)
        assert gives(clients[0], other.attention(Q, *new, position=position).output, after)
        assert other.info().lengths == {0: [position + rows]}


@by_head_and_by_pages
@pytest.mark.parametrize("length", [200, 201, 130], ids=["as long", "longer", "shorter"])
def test_a_part_that_has_gone_back_to_an_older_state(clients, cache, heads, length):
    older = part(clients, 1).export_sequence(0)
    cache.write(*NEW[:, :, :heads, : length - 100], position=100)
    part(clients, 1).import_sequence(0, older)
    row = NEW[:, :, :heads, :1]
    for call in (
        lambda: cache.attention(Q),
        lambda: cache.attention(Q, *row, position=length),
        lambda: cache.attention(Q, *row, position=101),
        lambda: cache.publish(0, [*range(128)]),
        lambda: cache.fork(0, 1, length=128),
        lambda: cache.export_sequence(0),
        lambda: cache.save(0),
    ):
        with pytest.raises(attnd.Conflict, match="different writes"):
            call()
    expected = np.concatenate([OLD[:, :, :heads, :100], row], 3)
    assert gives(clients[0], cache.attention(Q, *row, position=100).output, expected)


@by_head_and_by_pages
@pytest.mark.parametrize("lost", [0, 1])
def test_a_server_that_has_restarted_empty(clients, cache, heads, lost):
    cache.publish(0, [*range(200)])
    part(clients, lost).delete()
    assert "faults" not in [each.name for each in attnd.Cluster(clients).caches()]
    for _ in "before and after", "the cache is created again":
        for arguments in {}, {"k": NEW[0, :, :heads], "v": NEW[1, :, :heads], "position": 200}:
            with pytest.raises(attnd.NotFound, match=f"server {lost} of 2"):
                cache.attention(Q, **arguments)
        create(clients, heads)
    assert cache.info().lengths[0] == [0]
    matched = cache.match(1, [*range(200)])
    assert matched == (64 if (heads, lost) == (1, 1) else 0)  # the first page is the first server's
    rest = OLD[:, :, :heads, matched:]
    output = cache.attention(Q, *rest, seq_ids=[1], position=matched).output
    assert gives(clients[0], output, OLD[:, :, :heads])
    cache.delete_sequence(0)
    assert [*cache.info().lengths] == [1]


@by_head_and_by_pages
def test_other_servers_or_another_order(urls, cache, heads):
    for others in urls[::-1], urls[:1], [*urls, urls[0]], urls[:1] * 2:
        assert "faults" not in [each.name for each in attnd.Cluster(others).caches()]
        with pytest.raises(attnd.NotFound):
            attnd.Cluster(others).cache("faults").attention(Q)


@by_head_and_by_pages
def test_a_write_of_another_process_during_a_read(monkeypatch, urls, clients, cache, heads):
    attend = clients[0]._link.attend

    def interrupted(name, arguments):
        if arguments["layer"] == 0:
            attnd.Cluster(urls).cache("faults").write(*NEW[:, :, :heads], position=0)
        return attend(name, arguments)

    monkeypatch.setattr(clients[0]._link, "attend", interrupted)
    with pytest.raises(attnd.Conflict, match="another process"):
        cache.attention(Q)


@by_head_and_by_pages
def test_a_part_that_was_shortened_directly(clients, cache, heads):
    part(clients, 1).write(*NEW[:, :, :1, :1], position=9)
    for arguments in {}, {"k": NEW[0, :, :heads], "v": NEW[1, :, :heads], "position": 200}:
        with pytest.raises(attnd.Conflict, match="server 1 of 2"):
            cache.attention(Q, **arguments)


@pytest.mark.native
@by_head_and_by_pages
def test_a_sequence_that_no_one_engine_could_hold(heads):
    kv = np.random.default_rng(0).standard_normal((2, 1, heads, 12288 // heads, 128), np.float32)
    q, fields = kv[0, :, :, :1], {"layers": 1, "kv_heads": heads, "head_dim": 128, "dtype": "f32"}
    with ExitStack() as stack:
        engines = [stack.enter_context(attnd.Engine(1, 8 << 20)) for _ in range(2)]
        with pytest.raises(attnd.CacheFull):
            engines[0].create_cache("one", **fields).write(*kv, position=0)
        cache = attnd.Cluster(engines).create_cache("two", **fields)
        cache.write(*kv, position=0)
        with pytest.raises(attnd.CacheFull):
            cache.write(*kv, position=kv.shape[3])
        expected = engines[0].attention(q, *kv).output
        np.testing.assert_allclose(cache.attention(q).output, expected, atol=1e-5)


@pytest.mark.parametrize("heads", [2, 1])
def test_transformers_and_pytorch(urls, heads):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import attnd.hf
    import attnd.pytorch

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=heads)
    model, prompt = LlamaForCausalLM(config).eval(), torch.randint(3, 50, (1, 150))
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected, cluster = model.generate(prompt, **settings).logits, attnd.Cluster(urls)
    with attnd.pytorch.offload(cluster):
        torch.testing.assert_close(model.generate(prompt, **settings).logits, expected)

    attnd.hf.register(cluster, name="attnd-cluster")
    model.set_attn_implementation("attnd-cluster")
    for matched in 0, 128:
        with attnd.hf.RemoteCache(model, prefix=prompt) as cache:
            assert cache.matched == matched
            found = model.generate(prompt, cache=cache, **settings).logits
        torch.testing.assert_close(found, expected)
    for cache in cluster.caches():
        cluster.cache(cache.name).delete()
