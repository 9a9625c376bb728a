"""Tenants: what each can see, their keys and their limits."""

import hashlib
import json
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from s3_mock import S3
from wire import TINY, endless, normal, pack, post_head, raw, send

import attnd
from bench.launch import BINARY, Server, until
from bench.s3_servers import KEYS

GEOMETRY = {"layers": 1, "kv_heads": 2, "head_dim": 32, "dtype": "f32"}
TOKEN_BYTES = 2 * 2 * 32 * 4


def sha(key):
    return hashlib.sha256(key.encode()).hexdigest()


def tenant(name, **more):
    return {"name": name, "key_sha256": [sha(f"key-{name}")]} | more


class Team:
    """A server with a tenants file. The key of NAME is key-NAME, also for the operator."""

    def __init__(self, server, path):
        self.server, self.path = server, path

    def send(self, who, method, path, body=None):
        return send(self.server, method, path, body, {"Authorization": f"Bearer key-{who}"})

    def do(self, who, method, path, body=None):
        reply = self.send(who, method, path, body)
        assert reply.status == 200, reply.body
        return reply

    def write(self, who, tokens, sequence=0, position=0, cache="c", value=1.0):
        rows = torch.full((1, 2, tokens, 32), value)
        body = pack({"k": rows, "v": rows, "seq_ids": torch.tensor([sequence])})
        return self.send(who, "POST", f"/v1/caches/{cache}/attention?position={position}", body)

    def fill(self, who, tokens=64, cache="c", value=1.0):
        """A cache whose sequence 0 has tokens that are also published."""
        path = f"/v1/caches/{cache}"
        self.do(who, "PUT", path, GEOMETRY)
        assert self.write(who, tokens, cache=cache, value=value).status == 200
        self.do(who, "POST", f"{path}/sequences/0/publish", {"tokens": list(range(tokens))})

    def match(self, who, tokens=64, sequence=99):
        path = f"/v1/caches/c/sequences/{sequence}"
        length = self.do(who, "POST", f"{path}/match", {"tokens": list(range(tokens))})
        self.do(who, "DELETE", path)
        return length.json["length"]

    def names(self, who, query=""):
        return [each["name"] for each in self.do(who, "GET", f"/v1/caches{query}").json["caches"]]

    def report(self, kind="tenants"):
        return {each["name"]: each for each in self.do("operator", "GET", "/v1/tenants").json[kind]}

    def reload(self, content):
        text = content if isinstance(content, str) else json.dumps({"tenants": content})
        self.path.write_text(text)
        before = self.server.log().count("attnd: ")
        self.server.process.send_signal(signal.SIGHUP)
        until(lambda: self.server.log().count("attnd: ") > before)


@contextmanager
def team_of(folder, tenants, *flags, env=None):
    path = folder / "tenants.json"
    path.write_text(json.dumps({"tenants": tenants}))
    with Server(f"--tenants-file={path}", "--api-key=key-operator", *flags, env=env) as server:
        yield Team(server, path)


@pytest.fixture
def team(tmp_path):
    with team_of(tmp_path, [tenant("a"), tenant("b")]) as made:
        yield made


def test_each_has_its_own_names_and_prefixes(team):
    for value, who in enumerate(["a", "operator"]):
        team.fill(who, value=float(value))
        team.fill(who, cache=f"of-{who}")
    team.do("b", "PUT", "/v1/caches/c", GEOMETRY)
    assert [team.match(who) for who in ("a", "b", "operator")] == [64, 0, 64]
    assert [each["prefix_hits"] for each in team.report().values()] == [1, 0]
    assert [team.names(who) for who in ("a", "b")] == [["c", "of-a"], ["c"]]
    assert team.names("operator") == ["c", "of-operator"]
    team.do("b", "DELETE", "/v1/caches/c")
    for value, who in enumerate(["a", "operator"]):
        reply = team.do(who, "POST", "/v1/caches/c/attention", pack({"q": torch.ones(2, 1, 32)}))
        assert reply.output.mean() == pytest.approx(value)


def test_listings_end_with_the_callers_own_caches(team):
    for who in ("operator", "a", "b"):
        for cache in ("a", "z"):
            team.fill(who, cache=cache)
    for who in ("operator", "a", "b"):
        assert team.do(who, "GET", "/v1/caches?limit=1").json["next"] == "a"
        whole = team.do(who, "GET", "/v1/caches?limit=2").json
        assert "next" not in whole
        assert whole["bytes"] == sum(each["bytes"] for each in whole["caches"])
        assert (team.names(who, "?after=a"), team.names(who, "?after=z")) == (["z"], [])
    assert team.send("operator", "GET", "/v1/caches?after=a/").error(400)["field"] == "after"
    for path in ("a/a", "a%2Fa", "..%2Fa%2Fa"):
        assert team.send("operator", "GET", f"/v1/caches/{path}").status == 404


def test_keys_rotate_and_a_bad_file_changes_nothing(team):
    def accepted():
        return {who for who in ("a", "new", "b") if team.send(who, "GET", "/v1/info").status == 200}

    team.fill("a")
    team.reload([tenant("a", key_sha256=[sha("key-a"), sha("key-new")]), tenant("b")])
    assert accepted() == {"a", "new", "b"}
    team.reload(json.dumps({"tenants": [tenant("a"), tenant("a")]}, indent=1))
    assert "line 10: the name 'a' is there twice" in team.server.log()
    assert accepted() == {"a", "new", "b"}
    team.reload([tenant("a", key_sha256=[sha("key-new")])])
    assert (accepted(), team.names("new")) == ({"new"}, ["c"])


# Every route.

OPERATOR_ONLY = {"/metrics", "/v1/tenants", "/v1/backup"}
SECRET = "s3cr3t"


def calls(team):
    """A request for each route that the server has, which works for the owner of cache SECRET."""
    sequence = "/v1/caches/{name}/sequences/{id}"
    bodies = {
        "POST /v1/attention": TINY,
        "POST /v1/diagnose": TINY | {"candidate": [[1, 2]]},
        "PUT /v1/caches/{name}": GEOMETRY,
        "POST /v1/caches/{name}/attention": pack({"q": torch.ones(2, 1, 32)}),
        "POST /v1/caches/{name}/sequences": {},
        f"POST {sequence}/publish": {"tokens": list(range(64))},
        f"POST {sequence}/match": {"tokens": list(range(64)), "replace": True},
        f"POST {sequence}/save": {},
        f"POST {sequence}/fork": {"to": 1},
        f"PUT {sequence}": team.do("a", "GET", sequence.format(name=SECRET, id=0)).body,
    }
    inputs = [{"name": name, "shape": [1, 1], "datatype": "FP32", "data": [1]} for name in "qkv"]
    routes = team.do("a", "GET", "/").json["routes"]
    for route in sorted(routes, key=lambda each: (each.startswith("DELETE"), -len(each))):
        method, pattern = route.split()
        path = pattern.format(name=SECRET, id=0, model="attention", version=1)
        if pattern.endswith("/infer"):
            yield method, path, {"inputs": inputs}
        else:
            yield method, path, bodies[route] if method in ("POST", "PUT") else None


@pytest.mark.parametrize("other", ["b", "operator"])
def test_no_route_shows_or_changes_another_tenants_cache(tmp_path, other):
    def replies():
        """Those of the routes that reach caches, which must not depend on what `a` has."""
        seen = []
        for method, path, body in everything:
            reply = team.send(other, method, path, body)
            if other != "operator":
                assert (reply.status == 403) == (path in OPERATOR_ONLY), path
                assert SECRET in path or SECRET.encode() not in reply.body, path
            if path.startswith("/v1/caches"):
                seen.append((method, path, reply.status, reply.body))
            if (method, path) == ("PUT", f"/v1/caches/{SECRET}"):
                team.do(other, "DELETE", path)
            elif SECRET in path:
                assert reply.status == 404, path
        return seen

    with team_of(tmp_path, [tenant("a"), tenant("b")], f"--data-dir={tmp_path}/data") as team:
        team.fill("a", cache=SECRET)
        everything = list(calls(team))
        export = team.do("a", "GET", f"/v1/caches/{SECRET}/sequences/0").body
        beside_it = replies()
        assert team.do("a", "GET", f"/v1/caches/{SECRET}/sequences/0").body == export
        for method, path, body in everything:
            assert team.send("a", method, path, body).status == (
                403 if path in OPERATOR_ONLY else 200
            )
        assert team.names("a") == []
        assert replies() == beside_it


def test_logs_and_metrics_name_the_tenant(team):
    request = team.do("a", "POST", "/v1/attention", TINY).headers["X-Request-Id"]
    until(lambda: request in team.server.log())
    (line,) = (each for each in team.server.log().splitlines() if request in each)
    assert json.loads(line)["tenant"] == "a"
    metrics = team.do("operator", "GET", "/metrics").body.decode()
    assert 'attnd_tenant_requests_total{tenant="a",status="200",code="ok"} 1\n' in metrics
    assert 'attnd_tenant_tokens_total{tenant="b"} 0\n' in metrics
    assert [(each["requests"], each["tokens"]) for each in team.report().values()] == [
        (1, 1),
        (0, 0),
    ]


def test_the_client_lists_tenants(team):
    with attnd.Client(team.server.url, api_key="key-operator") as client:
        assert [(each["name"], each["bytes"]) for each in client.tenants()] == [("a", 0), ("b", 0)]


# Storage.


def test_caches_outlast_their_tenants_entry_and_stay_its_own(tmp_path):
    folder = f"--data-dir={tmp_path}/data"
    with Server(folder) as server:
        Team(server, None).fill("anyone", cache="old")
    with team_of(tmp_path, [tenant("a"), tenant("b")], folder) as team:
        team.fill("a")
        assert [team.names(who) for who in ("operator", "a", "b")] == [["old"], ["c"], []]
        team.reload([tenant("b")])
        assert team.send("a", "GET", "/v1/caches").status == 401
        assert (list(team.report()), list(team.report("removed"))) == (["b"], ["a"])
    with Server(folder) as server:
        team = Team(server, None)
        assert (team.names("a"), team.send("a", "GET", "/v1/caches/c").status) == (["old"], 404)
        assert team.report("removed")["a"]["bytes"] >= 64 * TOKEN_BYTES
    with team_of(tmp_path, [tenant("b")], folder) as team:
        team.reload([tenant("a"), tenant("b")])
        assert team.match("a") == 64


def test_a_bucket_keeps_tenants_apart(tmp_path):
    with S3() as s3, ExitStack() as stack:
        first, second = (
            stack.enter_context(
                team_of(
                    tmp_path,
                    [tenant("a"), tenant("b")],
                    f"--data-dir={tmp_path}/{name}",
                    f"--store-url={s3.url}",
                    env=KEYS,
                )
            )
            for name in ("first", "second")
        )
        first.fill("a")
        first.do("a", "POST", "/v1/caches/c/sequences/0/save")
        for who in ("b", "operator"):
            assert second.send(who, "GET", "/v1/caches/c/sequences/0").status == 404
            second.do(who, "PUT", "/v1/caches/c", GEOMETRY)
            assert second.match(who) == 0
            second.do(who, "DELETE", "/v1/caches/c")
        second.do("a", "GET", "/v1/caches/c/sequences/0")
        assert second.match("a") == 64


# Limits.

LIMIT = 2 << 20
THIRD = 64 * (LIMIT * 3 // 10 // TOKEN_BYTES // 64)  # tokens: three fit, and four do not
LIMITED = [tenant("a", cache_limit="2M"), tenant("b")]
PLACES = {
    "memory": [],
    "folder": ["--data-dir={}"],
    "spilled": ["--data-dir={}", "--cache-memory=1M"],
}


@pytest.fixture(params=PLACES)
def limited(request, tmp_path):
    flags = [flag.format(tmp_path / "data") for flag in PLACES[request.param]]
    with team_of(tmp_path, LIMITED, *flags) as made:
        yield made


def test_at_its_limit_a_tenant_loses_its_own_prefixes_and_then_gets_507(limited):
    for who in ("b", "a"):
        limited.fill(who, THIRD)
        limited.do(who, "DELETE", "/v1/caches/c/sequences/0")
    assert [limited.write("a", THIRD, sequence).status for sequence in (1, 2)] == [200, 200]
    assert limited.match("a", THIRD) == THIRD
    assert limited.write("a", THIRD, 3).status == 200
    assert 0 < limited.match("a", THIRD) < THIRD
    assert "cache_limit" in limited.write("a", THIRD, 4).error(507)["message"]
    assert (limited.match("a", THIRD), limited.match("b", THIRD)) == (0, THIRD)
    assert 3 * THIRD * TOKEN_BYTES < limited.report()["a"]["bytes"] <= LIMIT
    assert limited.do("a", "GET", "/v1/caches").json["limit"] == LIMIT
    limited.do("a", "DELETE", "/v1/caches/c/sequences/1")
    assert limited.write("a", THIRD, 4).status == 200
    limited.reload([tenant("a", cache_limit="4M")])
    assert limited.write("a", THIRD, 5).status == 200
    limited.do("a", "DELETE", "/v1/caches/c")
    assert limited.report()["a"]["bytes"] == 0


def test_shared_pages_count_once(limited):
    limited.fill("a", THIRD)
    for to in range(1, 10):
        limited.do("a", "POST", "/v1/caches/c/sequences/0/fork", {"to": to})
    assert limited.report()["a"]["bytes"] < 1.2 * THIRD * TOKEN_BYTES


def test_the_limit_counts_what_was_saved_before_a_restart(tmp_path):
    with team_of(tmp_path, LIMITED, f"--data-dir={tmp_path}/data") as team:
        team.fill("a", 3 * THIRD)
        team.do("a", "POST", "/v1/caches/c/sequences/0/save")
        for _ in range(2):  # the copy that this replaces must not count
            assert team.write("a", 3 * THIRD).status == 200
        assert team.write("a", 64, position=3 * THIRD).status == 200
    with team_of(tmp_path, LIMITED, f"--data-dir={tmp_path}/data") as team:
        assert team.write("a", THIRD, 1).status == 507
        assert team.write("a", 64, position=3 * THIRD).status == 200


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "/v1/caches/c{}", GEOMETRY),
        ("POST", "/v1/caches/c/sequences", None),
        ("POST", "/v1/caches/c/sequences/0/fork", {"to": 1}),
        ("POST", "/v1/caches/c/sequences/{}/match", {"tokens": [0]}),
    ],
)
def test_bookkeeping_counts_too(tmp_path, method, path, body):
    with team_of(tmp_path, [tenant("a", cache_limit=50000)]) as team:
        team.fill("a")
        for number in range(1, 200):
            given = {"to": number} if "fork" in path else body
            if (status := team.send("a", method, path.format(number), given).status) != 200:
                break
        assert status == 507
        assert team.report()["a"]["bytes"] <= 50000


# Floods. `make load` measures the latency.


def head_of(who, length):
    return post_head(length, extra=f"Authorization: Bearer key-{who}\r\n")


def gauge(team, name):
    text = team.do("operator", "GET", "/metrics").body.decode()
    return float(text.split(f"\nattnd_{name} ")[1].split()[0])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_full_queue_is_one_tenants_own(tmp_path, threads):
    body = pack(endless())
    with (
        team_of(
            tmp_path, [tenant("a"), tenant("b")], "--max-queue=1", f"--threads={threads}"
        ) as team,
        raw(team.server, head_of("a", len(body)) + body),
    ):
        until(lambda: gauge(team, "queue_depth") == 1)
        assert team.send("a", "POST", "/v1/attention", TINY).status == 503
        team.do("b", "POST", "/v1/attention", TINY)
        team.do("b", "POST", "/v1/attention", pack(normal(1, 2, 2, 512, 512, 16)))


def test_large_bodies_leave_memory_for_another_tenant(tmp_path):
    with team_of(tmp_path, [tenant("a"), tenant("b")], "--max-in-flight=16M") as team:
        start = pack({"q": torch.zeros(3 << 20)})[: 11 << 20]
        with raw(team.server, head_of("a", (12 << 20) - 4096) + start):
            until(lambda: gauge(team, "in_flight_bytes") > 11 << 20)
            small = pack(normal(1, 1, 1, 1, 1024, 16))
            assert team.send("a", "POST", "/v1/attention", small).status == 503
            team.do("b", "POST", "/v1/attention", small)


def test_many_connections_do_not_push_out_another_tenants(tmp_path):
    def ask(connection, who):
        connection.request("GET", "/v1/info", headers={"Authorization": f"Bearer key-{who}"})
        with connection.getresponse() as reply:
            return reply.status, reply.read()

    with ExitStack() as stack:
        team = stack.enter_context(
            team_of(tmp_path, [tenant("a"), tenant("b")], "--max-connections=6")
        )
        kept, *flood = (stack.enter_context(closing(team.server.connect())) for _ in range(20))
        first = ask(kept, "b")
        for connection in flood:
            ask(connection, "a")
        assert ask(kept, "b") == first


# The file.

KEY = sha("key-a")


def file_with(**members):
    """The tenant starts on line 3, its first key is on line 6, and a third member on line 8."""
    return json.dumps({"tenants": [tenant("a") | members]}, indent=1).encode()


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (b"\xef\xbb\xbf" + file_with().replace(b"\n", b"\r\n"), None),
        (file_with(key_sha256=[KEY.upper(), KEY], cache_limit=None), None),
        (file_with(key_sha256=f"{KEY}  -\n", cache_limit=8 << 30), 8 << 30),
        (file_with(key_sha256=[sha("key-a\n") + " *key.txt"], cache_limit="8 GiB"), 8 << 30),
        (file_with(key_sha256=[sha("key-a\r\n")], cache_limit="1.5Gi"), 3 << 29),
    ],
    ids=range(5),
)
def test_files_as_people_save_them(tmp_path, content, limit):
    (tmp_path / "file").write_bytes(content)
    with Server(f"--tenants-file={tmp_path}/file", "--api-key=key-operator") as server:
        team = Team(server, None)
        assert (team.names("a"), team.report()["a"]["cache_limit"]) == ([], limit)


BAD_FILES = [
    (b"", "the file is empty"),
    (file_with().decode().encode("utf-16"), "line 1: it has zero bytes, as UTF-16 does"),
    (file_with().replace(b'"a"', b'"\xe9"'), "line 4: it is not valid UTF-8 JSON"),
    (file_with().replace(b"  }", b"  },"), "line 9: it is not valid UTF-8 JSON"),
    (
        file_with().replace(b'"a",', b'"a", "name": "b",'),
        "line 4: it is not valid UTF-8 JSON: duplicate",
    ),
    (b"[]", "line 1: the top level is"),
    (b'{\n"tenants": {}}', "line 2: tenants is"),
    (file_with(cache_limt="8G"), "line 8: a tenant has the unknown key 'cache_limt'"),
    (file_with(key_sha256=None), "line 3: a tenant has no key_sha256"),
    (file_with(name="a/b"), "line 4: name is"),
    (file_with(name="Operator"), "line 4: the name 'Operator' stands for"),
    (file_with(key_sha256=[KEY, "key-a"]), "line 7: each entry of key_sha256 must be"),
    (file_with(key_sha256=[KEY[1:]]), "line 6: each entry"),
    (file_with(key_sha256=[f"{KEY}  -\n{sha('other')}  -"]), "line 6: each entry"),
    (file_with(key_sha256=[sha("")]), "line 6: key_sha256 has the hash of an empty key"),
    (file_with(key_sha256=[sha("\n")]), "line 6: key_sha256 has the hash of an empty key"),
    (
        file_with(key_sha256=[sha("key-operator\n")]),
        "line 6: key_sha256 has the hash of the operator's",
    ),
    (
        json.dumps({"tenants": [tenant("a"), tenant("a") | {"name": "b"}]}).encode(),
        "line 1: tenants 'a' and 'b' have the same key",
    ),
    *(
        (file_with(cache_limit=bad), "line 8: cache_limit is")
        for bad in (0, -1, 1.5, "8,5G", "", True)
    ),
]


@pytest.mark.parametrize(("content", "says"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused_with_the_line_and_the_cause(tmp_path, content, says):
    (tmp_path / "file").write_bytes(content)
    command = [BINARY, "--port=0", f"--tenants-file={tmp_path}/file", "--api-key=key-operator"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (2, "")
    assert says in result.stderr
    assert "key-a" not in result.stderr


def test_the_file_counts_as_a_key(tmp_path):
    (tmp_path / "file").write_bytes(file_with())
    with Server(f"--tenants-file={tmp_path}/file") as server:
        for key, status in ("key-a", 200), ("key-operator", 401), ("", 401):
            headers = {"Authorization": f"Bearer {key}", "Host": "attnd.example"}
            assert send(server, "GET", "/v1/info", headers=headers).status == status
