"""Tenants: what each can see, their keys and their limits."""

import hashlib
import json
import signal
from contextlib import contextmanager

import pytest
import torch
from wire import GEOMETRY, pack, send

from bench.launch import Server, until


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
        rows = torch.full((1, 2, tokens, 12), value)
        body = pack({"k": rows, "v": rows, "seq_ids": torch.tensor([sequence])})
        return self.send(who, "POST", f"/v1/caches/{cache}/attention?position={position}", body)

    def fill(self, who, tokens=64, cache="c", value=1.0):
        """A cache whose sequence 0 has tokens that are also published."""
        path = f"/v1/caches/{cache}"
        self.do(who, "PUT", path, GEOMETRY | {"layers": 1})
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
    team.do("b", "PUT", "/v1/caches/c", GEOMETRY | {"layers": 1})
    assert [team.match(who) for who in ("a", "b", "operator")] == [64, 0, 64]
    assert [each["prefix_hits"] for each in team.report().values()] == [1, 0]
    assert [team.names(who) for who in ("a", "b")] == [["c", "of-a"], ["c"]]
    assert team.names("operator") == ["c", "of-operator"]
    team.do("b", "DELETE", "/v1/caches/c")
    for value, who in enumerate(["a", "operator"]):
        reply = team.do(who, "POST", "/v1/caches/c/attention", pack({"q": torch.ones(2, 1, 12)}))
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
