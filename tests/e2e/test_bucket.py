"""--store-url against a mock that fails and hangs. tests/simulation tries the interleavings."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from functools import partial

import numpy as np
import pytest
from loopback import free_port, until
from replicas import outlast_lease, save_status, serving
from s3_mock import BUCKET, S3
from stored import (
    TOKEN_BYTES,
    check_filled,
    create,
    deleted_from_fixtures,
    folder_contents,
    holds,
    text,
    traces,
    write,
)

import attnd
from bench.launch import ROOT
from bench.s3_servers import KEYS

TOKENS, OTHERS = list(range(100_000, 105_000)), list(range(200_000, 205_000))
FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def s3():
    with S3() as mock:
        yield mock


@pytest.fixture
def replica(s3, tmp_path):
    return lambda name, *flags, **more: serving(tmp_path / name, s3.url, *flags, **more)


def saved(client, sequence, tokens, position=0, **fields):
    cache = create(client, **fields)
    write(cache, sequence, tokens, position)
    cache.save(sequence)
    return cache


def uploaded(s3):
    """Bytes, since it was last asked."""
    log, s3.log = s3.log, []
    return sum(size for method, _, _, size in log if method == "PUT")


# Acknowledged tokens are never replaced silently.


@pytest.mark.parametrize("then", ["restart", "next save"])
def test_a_save_that_lands_after_its_timeout_loses_nothing(replica, s3, then):
    with replica("a") as a:
        cache = create(a)
        write(cache, 0, TOKENS[:100])
        late = s3.hold("PUT", "/heads/")
        assert save_status(a, 0, "timeout_ms=700") == 504 or late.reached.is_set()
        write(cache, 0, TOKENS[100:1000], 100)
        if then == "next save":
            during = s3.hold("PUT", "/rows/")
            with ThreadPoolExecutor() as pool:
                saving = pool.submit(cache.save, 0)
                during.reached.wait()
                late.released.set()
                late.done.wait(5)
                during.released.set()
                saving.result()
        late.released.set()
    with replica("a") as a, replica("b") as b:
        assert holds(a.cache("kept"), 0, TOKENS[:1000])
        a.cache("kept").save(0)
        assert holds(b.cache("kept"), 0, TOKENS[:1000])


@pytest.mark.parametrize("keep", ["replace", "fork", "other"])
def test_two_histories_are_named_and_either_can_be_kept(replica, keep):
    ours, theirs = TOKENS[:1000], TOKENS[:100] + OTHERS[:5]
    with replica("a") as a:
        write(saved(a, 0, ours[:100]), 0, ours[100:], 100)
    with replica("b") as b:
        saved(b, 0, theirs[100:], 100)
    with replica("a") as a:
        cache = a.cache("kept")
        assert holds(cache, 0, ours)
        with pytest.raises(attnd.Conflict, match=r"two histories.* 1000 tokens.* 105;"):
            cache.save(0)
    with replica("a") as a, replica("c") as c:
        cache = a.cache("kept")
        if keep == "replace":
            cache.save(0, replace=True)
        else:
            cache.fork(0, 1)
            cache.delete_sequence(0)
            assert holds(cache, 1, ours)
        for client in a, c:
            assert holds(client.cache("kept"), 0, ours if keep == "replace" else theirs)


# No answer from what may have been replaced.


def test_a_replica_follows_saves_and_refuses_what_it_cannot_check(replica, s3):
    with replica("a") as a, replica("b") as b:
        saved(a, 0, TOKENS[:1000])
        cache = b.cache("kept")
        assert holds(cache, 0, TOKENS[:1000])
        s3.fail("GET", "heads/7", times=1)
        with pytest.raises(attnd.NotFound):
            cache.export_sequence(7)
        saved(a, 0, TOKENS[1000:1010], 1000)
        until(lambda: holds(cache, 0, TOKENS[:1010]))  # though it is in use all the while
        write(cache, 1, OTHERS[:10])
        write(a.cache("kept"), 0, TOKENS[1010:1020], 1010)
        outage = s3.fail("*", status=503)
        outlast_lease()
        with pytest.raises(attnd.Unavailable, match="503 SlowDown"):
            cache.export_sequence(0)
        write(cache, 2, OTHERS[:70])
        cache.publish(2, OTHERS[:70])
        assert cache.match(3, OTHERS) == 64
        assert holds(cache, 1, OTHERS[:10])
        assert holds(a.cache("kept"), 0, TOKENS[:1020])
        outage.times = 0
        assert holds(cache, 0, TOKENS[:1010])


def test_a_later_version_downloads_only_what_is_new(replica, s3):
    with replica("a") as a, replica("b") as b:
        saved(a, 0, TOKENS[:640])
        assert holds(b.cache("kept"), 0, TOKENS[:640])
        saved(a, 0, TOKENS[640:700], 640)
        outlast_lease()
        assert holds(b.cache("kept"), 0, TOKENS[:700])
        assert b.server.gauge("store_downloads_total") == 2


# What was deleted or has expired stays so.


def test_a_deleted_cache_stays_deleted_when_its_name_is_used_again(replica, s3, tmp_path):
    with replica("a") as a, replica("b") as b:
        cache = saved(a, 1, TOKENS[:200])
        cache.publish(1, TOKENS[:200])
        assert b.cache("kept").match(5, TOKENS) == 192
        write(cache, 0, TOKENS[:300])
        upload = s3.hold("PUT", "/rows/")
        with ThreadPoolExecutor() as pool:
            saving = pool.submit(cache.save, 0)
            upload.reached.wait()
            cache.delete()
            create(a)
            upload.released.set()
            with pytest.raises(attnd.NotFound):
                saving.result()
        saved(a, 2, OTHERS[:64])
        outlast_lease()
        for client in a, b:
            assert list(client.cache("kept").info().lengths) == [2]
            assert client.cache("kept").match(6, TOKENS) == 0
        until(lambda: traces(s3.stored() + folder_contents(tmp_path), TOKENS[:300]) == 0)


def test_expiry_reaches_the_bucket_but_spares_what_another_replica_uses(replica, s3):
    with replica("a") as a, replica("b") as b:
        cache = saved(a, 0, TOKENS[:100], sequence_ttl_s=3)
        write(cache, 0, OTHERS[:50])
        saved(a, 1, TOKENS[1000:1100], sequence_ttl_s=3)
        saved(a, 0, TOKENS[2000:2100], name="brief", ttl_s=1)

        def is_gone():
            assert holds(b.cache("kept"), 1, TOKENS[1000:1100])
            return traces(s3.stored(), TOKENS[:100] + TOKENS[2000:2100]) == 0

        until(is_gone)
        outlast_lease()
        for client in a, b:
            for name in "kept", "brief":
                with pytest.raises(attnd.NotFound):
                    client.cache(name).export_sequence(0)


def test_a_lost_pointer_loses_no_save(replica, s3):
    with replica("a") as a, replica("b") as b:
        saved(a, 0, TOKENS[:100])
        del s3.objects[next(key for key in s3.objects if "/caches/" in key)]
        saved(a, 0, TOKENS[100:200], 100)
        assert holds(b.cache("kept"), 0, TOKENS[:200])
        a.cache("kept").delete()
        until(lambda: traces(s3.stored(), TOKENS[:200]) == 0)


def test_another_bucket_costs_the_folder_nothing(replica, tmp_path):
    with replica("a") as a:
        saved(a, 0, TOKENS[:100])
    with S3() as other, serving(tmp_path / "a", other.url) as a:
        assert holds(a.cache("kept"), 0, TOKENS[:100])
        a.cache("kept").save(0)
        assert traces(other.stored(), TOKENS[:100]) == 100


# The bucket holds what was asked for, and no more.


def test_only_what_is_saved_or_published_is_uploaded(replica, s3):
    with replica("a") as a:
        cache = create(a)
        write(cache, 0, TOKENS[:4096])
        cache.publish(0, TOKENS[:64])
        assert traces(s3.stored(), TOKENS[:300]) == 64
        cache.save(0)
        uploaded(s3)
        for fork in range(1, 21):
            cache.fork(0, fork, 64)
            cache.save(fork)
        assert uploaded(s3) < 1.02 * 20 * 64 * TOKEN_BYTES
        for position in range(4096, 4196, 10):
            saved(a, 0, TOKENS[position : position + 10], position)
            assert uploaded(s3) < 1.2 * 10 * TOKEN_BYTES
        saved(a, 0, OTHERS[:1], 100)
        assert traces(s3.stored(), TOKENS[100:4196:16]) == 0
        cache.delete()
        assert len(s3.stored()) < 100  # the tombstone


def test_a_quantised_token_is_saved_without_its_pages_centres(replica, s3):
    k = np.random.default_rng(0).normal(size=(8, 100, 128)) + 200 * (np.arange(128) < 3)
    with replica("a") as a:
        cache = create(a, layers=1, kv_heads=8, head_dim=128, dtype="int8")
        for position, count in (0, 99), (99, 1):
            uploaded(s3)
            cache.write(*[k[:, position : position + count]] * 2, position=position)
            cache.save(0)
            assert uploaded(s3) < 1.2 * count * 8 * 2 * 130


def test_saves_that_fail_leave_nothing_behind(replica, s3):
    with replica("a") as a:
        cache = create(a)
        write(cache, 0, TOKENS[:100])
        failure = s3.fail("PUT", "/heads/", status=403)
        for _ in range(3):
            with pytest.raises(attnd.Unavailable):
                cache.save(0)
        failure.times = 0
        saved(a, 0, OTHERS[:100])
        assert len(s3.stored()) < 1.02 * 100 * TOKEN_BYTES


FORMATS = [
    {"dtype": "int8", "center_keys": True, "sketch": True},
    {"dtype": "int4", "window": [70, None]},
    {"dtype": "int4", "head_dim": 15},
    {"dtype": "int8", "value_from_key": True, "value_dim": 8},
    {"dtype": "bf16", "window": 10},
]


@pytest.mark.parametrize("fields", FORMATS, ids=str)
def test_any_run_of_saves_arrives_whole_within_twice_its_size(replica, s3, fields):
    random, lengths = np.random.default_rng(0), [0, 0]
    with replica("a") as a:
        cache = create(a, **fields)
        for turn in range(45):
            position = max(min(lengths) - random.choice([0, 0, 0, 20]), 0)
            k = random.normal(3, size=(2, random.choice([1, 5, 90]), fields.get("head_dim", 16)))
            for layer in range(random.choice([1, 2, 2, 2])):
                v = None if "value_from_key" in fields else k
                cache.write(k, v, position=int(position), layer=layer)
                lengths[layer] = position + k.shape[1]
            cache.save(0)
            exported = cache.export_sequence(0)
            assert len(s3.stored()) < 2 * len(exported)
            if turn % 15 == 14:
                with replica("b") as b:
                    assert b.cache("kept").export_sequence(0) == exported
        with replica("c") as c:
            step = {"q": k[:, :1] * 9, "layer": 1, "window_left": 9}
            step |= {"sparse": "sketch", "window_left": None} if "sketch" in fields else {}
            assert np.array_equal(*(x.attention(**step).output for x in (cache, c.cache("kept"))))


@pytest.mark.native
def test_many_small_saves_are_merged(replica, s3):
    with replica("a") as a, replica("b") as b:
        cache = create(a)
        for position in range(260):
            write(cache, 0, TOKENS[position : position + 1], position)
            cache.save(0)
        assert len(s3.objects) < 20
        assert holds(b.cache("kept"), 0, TOKENS[:260])


# S3 as AWS documents it.


@pytest.mark.parametrize("url", ["{host}/{bucket}/a/b", "{bucket}.{host}/a/b/", "{bucket}.{host}"])
def test_both_url_styles_with_retries_and_paged_listings(s3, tmp_path, url):
    url = "http://" + url.format(host=f"s3.localhost:{s3.server_port}", bucket=BUCKET)
    s3.page_size = 2
    with serving(tmp_path / "a", url) as a, serving(tmp_path / "b", url) as b:
        for sequence, status in enumerate([500, 503, 409, 429, 502]):
            s3.fail("PUT", "/heads/", status, times=2, applied=sequence % 2)
            saved(a, sequence, TOKENS[:10])
        assert list(b.cache("kept").info().lengths) == [0, 1, 2, 3, 4]
        assert all(key.startswith("a/b/v2/" if "/a/b" in url else "v2/") for key in s3.objects)
        b.cache("kept").delete()
        assert len(s3.objects) == 1


def test_the_check_at_start_up_names_what_is_missing(replica, s3, tmp_path):
    def refusal(url=s3.url, env=KEYS):
        with pytest.raises(RuntimeError) as caught, serving(tmp_path, url, env=env):
            pass
        return str(caught.value)

    for action in "PutObject", "GetObject", "ListBucket", "DeleteObject":
        s3.denied = {action}
        assert f"s3:{action}, but the store answers HTTP 403 AccessDenied" in refusal()
    s3.denied, s3.conditional = set(), False
    assert "conditional writes" in refusal()
    assert "NoSuchBucket" in refusal(f"{s3.url}2")
    assert "must give both" in refusal(env=KEYS | {"AWS_SECRET_ACCESS_KEY": ""})
    for url in "s3://caches", "http://me:secret@127.0.0.1/caches", f"{s3.url}?a", f"{s3.url}/a%20b":
        assert "--store-url must be like" in refusal(url)


def test_a_bucket_that_is_down_at_start_up_is_checked_once_it_answers(replica, s3, tmp_path):
    with serving(tmp_path / "b", f"http://127.0.0.1:{free_port()}/caches") as b:
        write(create(b), 0, TOKENS[:10])
        with pytest.raises(attnd.Unavailable, match="does not answer"):
            b.cache("kept").save(0)
    outage, s3.conditional = s3.fail("*"), False
    with replica("a") as a:
        outage.times = 0
        with pytest.raises(attnd.Unavailable, match="conditional writes"):
            saved(a, 0, TOKENS[:10])


@pytest.mark.parametrize("source", ["file", "process"])
def test_credentials_are_renewed(replica, s3, tmp_path, source):
    def issue(token, lifetime_s=3600):
        end = datetime.now(timezone(timedelta(hours=-7))) + timedelta(seconds=lifetime_s)
        reply = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "s", "SessionToken": token}
        (tmp_path / "the reply").write_text(json.dumps(reply | {"Expiration": end.isoformat()}))
        keys = f"aws_access_key_id = id\r\naws_secret_access_key=s\r\naws_session_token = {token}"
        profiles = (
            f"\ufeff[default]\r\naws_access_key_id = no\r\n; a comment\r\n[ops]\r\n{keys}\r\n"
        )
        (tmp_path / "credentials").write_text(profiles if source == "file" else "")

    (tmp_path / "config").write_text(
        f'[profile ops]\ncredential_process = cat "{tmp_path}/the reply"\n'
    )
    env = dict.fromkeys(KEYS, "") | {
        "AWS_PROFILE": "ops",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
    }
    first = "A+/=" * 500
    issue(first)
    with replica("a", env=env) as a:
        save = partial(saved, a, 0, TOKENS[:10])
        save()
        assert s3.credentials == ("id", first)
        issue("second", lifetime_s=2)
        s3.expired_tokens.add(first)
        save()
        assert s3.credentials == ("id", "second")
        if source == "process":  # before anything is refused
            issue("third")
            time.sleep(1.1)
            save()
            assert s3.credentials == ("id", "third")


# What earlier releases stored.


def load_bucket(s3, fixture):
    root = FIXTURES / fixture / "bucket"
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        s3.objects[str(path.relative_to(root))] = path.read_bytes()


@pytest.mark.parametrize("fixture", ["released-ee094ba", "storage-v2"])
@pytest.mark.parametrize("sweep", ["first", "last"])
def test_a_bucket_of_each_version_opens_whole(replica, s3, fixture, sweep):
    load_bucket(s3, fixture)
    s3.modified = dict.fromkeys(s3.objects, time.time())
    held = s3.hold("GET", "v1/", times=int(sweep == "last" and "v2" not in fixture))
    with replica("a") as a:
        if held.times or held.reached.is_set():
            held.reached.wait()
        else:
            until(lambda: not any(key.startswith("v1/") for key in list(s3.objects)))
        check_filled(a, most_blocks=8.5)  # forks share no pages in the bucket
        cache = a.cache("versions")
        assert cache.info().lengths == {0: [70, 70], 1: [10, 10]}
        cache.delete_sequence(1)
        held.released.set()
        until(lambda: not any(key.startswith("v1/") for key in list(s3.objects)))
    assert traces(s3.stored(), deleted_from_fixtures() + text(4, 10)) == 0
    with replica("b") as b:
        cache = b.cache("versions")
        assert list(cache.info().lengths) == [0]
        assert holds(cache, 0, text(3, 70))
        assert cache.match(5, text(6, 200)) == 64


@pytest.mark.parametrize("fixture", ["released-ee094ba", "storage-v2"])
def test_a_folder_keeps_its_place_in_its_buckets_history(replica, s3, tmp_path, fixture):
    load_bucket(s3, fixture)
    s3.modified = dict.fromkeys(s3.objects, time.time())
    shutil.copytree(FIXTURES / fixture / "folder", tmp_path / "a")
    with replica("b") as b:
        write(b.cache("versions"), 0, text(3, 80)[70:], 70)
        b.cache("versions").save(0)
    with replica("a") as a, replica("c") as c:
        cache = a.cache("versions")
        for sequence, tokens in enumerate([text(3, 80), text(4, 20), text(5, 10)]):
            assert holds(cache, sequence, tokens)
            cache.save(sequence)
            assert holds(c.cache("versions"), sequence, tokens)
