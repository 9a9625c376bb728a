"""publish and match, in memory."""

import numpy as np
import pytest
from stored import BLOCK_BYTES, create, holds, text, write
from wire import send

import attnd
from bench.launch import Server


@pytest.fixture
def cache(client):
    with create(client, "prefixes") as made:
        yield made


def test_the_longest_prefix_is_shared_and_outlives_its_sequence(cache):
    tokens = text(0, 300)
    write(cache, 0, tokens)
    cache.publish(0, np.array([tokens]))
    write(cache, 0, text(1, 100), position=100)
    cache.delete_sequence(0)
    before = cache.info().bytes
    prompts = {256: [*tokens, 1], 128: [*tokens[:191], 7], 64: tokens[:64], 0: tokens[64:]}
    for sequence, (length, prompt) in enumerate(prompts.items()):
        assert cache.match(sequence, prompt) == length
        assert holds(cache, sequence, tokens[:length])
    assert cache.info().bytes - before < BLOCK_BYTES / 4
    write(cache, 1, [5, 6], position=100)
    assert holds(cache, 0, tokens[:256])


def test_salts_and_near_misses_stay_apart(client, cache):
    tokens = text(0, 128)
    write(cache, 0, tokens)
    cache.publish(0, tokens, "tenant")
    swapped = [tokens[1], tokens[0], *tokens[2:]]
    misses = [
        (tokens, None),
        (tokens, "tenant2"),
        (swapped, "tenant"),
        (tokens[64:] + tokens[:64], "tenant"),
    ]
    misses += [([tokens[0] + 2**32, *tokens[1:]], "tenant")]
    assert [cache.match(1, *each) for each in misses] == [0] * 5
    with create(client, "others") as other:
        assert other.match(1, tokens, "tenant") == 0
    assert cache.match(1, tokens, "tenant") == 128


def test_conflicts_change_nothing(cache):
    tokens = text(0, 128)
    write(cache, 0, tokens, layers=[0])
    with pytest.raises(attnd.Conflict, match="length 0 in layer 1"):
        cache.publish(0, tokens)
    with pytest.raises(attnd.Conflict, match="replace"):
        cache.match(0, tokens)
    with pytest.raises(attnd.Conflict, match="--data-dir"):
        cache.save(0)
    with pytest.raises(attnd.NotFound):
        cache.publish(9, tokens)
    assert cache.info().lengths == {0: [128, 0]}
    assert cache.match(0, tokens, replace=True) == 0
    assert cache.info().lengths == {0: [0, 0]}


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"tokens": "a b"},
        {"tokens": [1.5]},
        {"tokens": [2**53 + 1]},
        {"tokens": [[1], [2]]},
        {"tokens": [], "salt": 3},
    ],
    ids=str,
)
def test_a_bad_prompt_is_named(server, cache, body):
    error = send(server, "POST", f"{cache.path}/sequences/0/match", body).error(400)
    assert error["field"] == ("salt" if "salt" in body else "tokens")


def test_int4_goes_on_from_a_match_as_from_a_prefill(client):
    tokens = text(0, 400)
    with create(client, "narrow", dtype="int4") as cache:
        write(cache, 0, tokens)
        cache.publish(0, tokens[:200])
        assert cache.match(1, tokens) == 192
        write(cache, 1, tokens[192:], position=192)
        assert cache.export_sequence(1) == cache.export_sequence(0)


def test_unused_prefixes_make_room_and_live_sequences_stay():
    with Server(f"--cache-memory={40 * BLOCK_BYTES}") as server, attnd.Client(server.url) as client:
        cache = create(client)
        write(cache, 99, text(99, 640))
        for seed in range(8):
            write(cache, 0, text(seed, 512))
            cache.publish(0, text(seed, 512))
            assert cache.match(0, text(0, 512), replace=True) == 512
            cache.delete_sequence(0)
        assert [cache.match(0, text(seed, 512), replace=True) for seed in (1, 7)] == [0, 512]
        with pytest.raises(attnd.CacheFull):
            write(cache, 1, text(1, 64 * 100))
        assert cache.match(0, text(0, 512), replace=True) == 512
        assert holds(cache, 99, text(99, 640))
        assert server.gauge("prefix_evictions_total") > 0
        assert server.gauge("prefix_hits_total") == server.gauge("prefix_matches_total") - 1
