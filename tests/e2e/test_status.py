"""GET /v1/status, and the page that shows it."""

import hashlib
import json
import re

import jsonschema
import numpy as np
import pytest
from chromium import chromium

import attnd
from attnd import cli
from bench.launch import ROOT, Server, until

MARKUP = "<img src=x onerror=alert(1)>"


def client_of(server, who):
    return attnd.Client(server.url, api_key=f"key-{who}")


def status_of(server, who):
    with client_of(server, who) as client:
        return client.status()


def total(status, member):
    return sum(interval[member] for interval in status["intervals"])


def create(client, name):
    return client.create_cache(name, layers=1, kv_heads=1, head_dim=8, dtype="f32")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Search has had three calls of attention with queries, one without, and one failure."""
    folder = tmp_path_factory.mktemp("status")
    tenants = [
        {"name": name, "key_sha256": [hashlib.sha256(f"key-{name}".encode()).hexdigest()]} | more
        for name, more in (("search", {"cache_limit": "1M"}), ("support", {}))
    ]
    (folder / "tenants").write_text(json.dumps({"tenants": tenants}))
    flags = f"--tenants-file={folder}/tenants", f"--data-dir={folder}/data", "--data-limit=1G"
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 128, 8), np.float32)
    with Server("--api-key=key-operator", *flags) as server:
        with client_of(server, "search") as search:
            results = [search.attention(q * scale, k, v, verify="full") for scale in (0.1, 1, 30)]
            server.errors = [result.metrics.accuracy.rel_l2 for result in results]
            cache = create(search, "x" * 128)
            cache.write(k, v, position=0)
            cache.publish(0, [*range(128)])
            assert (cache.match(1, [*range(64)]), cache.match(2, [9] * 64)) == (64, 0)
            with pytest.raises(attnd.NotFound):
                search.cache("missing").info()
        with client_of(server, "support") as support:
            for number in range(22):
                create(support, f"tickets-{number:02}")
            support.cache("tickets-21").write(k, v, position=0)
        until(lambda: total(status_of(server, "operator"), "calls") == 5)
        yield server


def test_the_operator_sees_all(team):
    status = status_of(team, "operator")
    document = json.loads((ROOT / "proto/openapi.json").read_text())
    jsonschema.validate(status, document | {"$ref": "#/components/schemas/Status"})
    assert (status["tenant"], status["disk"]["limit"]) == (None, 1 << 30)
    assert status["prefixes"] == {"matches": 2, "hits": 1, "hit_tokens": 64}
    assert total(status, "seconds") == pytest.approx(status["uptime_s"])
    operator, search, support = status["tenants"]
    assert (operator["name"], operator["caches"], search["cache_limit"]) == (
        "operator",
        [],
        1 << 20,
    )
    assert (support["cache_count"], len(support["caches"])) == (22, 20)
    assert (support["caches"][0]["name"], support["caches"][0]["sequences"]) == ("tickets-21", 1)


def test_a_tenant_sees_its_own(team):
    search, support = status_of(team, "search"), status_of(team, "support")
    assert [total(search, each) for each in ("calls", "verified", "failures")] == [4, 3, 1]
    assert [total(support, each) for each in ("calls", "verified", "failures")] == [1, 0, 0]
    assert total(search, "tokens") == 3 * 128
    assert (search["prefixes"]["hits"], support["prefixes"]["matches"]) == (1, 0)
    assert (search["tenant"], search["disk"]) == ("search", None)
    assert 0 < search["memory"]["bytes"] <= search["tenants"][0]["bytes"]
    assert not re.search("support|tickets|operator", json.dumps(search))
    assert not re.search("search|xxx|operator", json.dumps(support))
    with pytest.raises(attnd.AttndError) as refusal:
        status_of(team, "nobody")
    assert refusal.value.status == 401


def test_quantiles_are_those_of_the_calls(team):
    errors = iter(team.errors)
    for interval in status_of(team, "search")["intervals"]:
        if own := sorted(next(errors) for _ in range(interval["verified"])):
            median = own[(len(own) - 1) // 2]
            expected = {"p50": median, "p99": own[-1], "max": own[-1]}
            assert interval["rel_l2"] == pytest.approx(expected, rel=0.05)
    assert next(errors, None) is None


def test_attnctl_status(team, capsys, monkeypatch):
    monkeypatch.setenv("ATTND_API_KEY", "key-operator")
    assert cli.run(["status", "--url", team.url]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Prefix hits +1 of 2 \(50%\), 64 tokens reused", printed)
    assert re.search(r"search +1 +[\d.]+ KiB +1\.0 MiB\nsupport +22 ", printed)
    assert cli.run(["status", "--url", team.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["prefixes"]["hits"] == 1


def test_the_page_needs_no_key_and_holds_no_data(team):
    connection = team.connect()
    connection.request("GET", "/ui")
    reply = connection.getresponse()
    page, policy = reply.read().decode(), reply.getheader("Content-Security-Policy")
    connection.close()
    assert (reply.status, "tickets" in page) == (200, False)
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert not re.search(r"unsafe|\*|https?:", policy)


@pytest.mark.browser
@pytest.mark.native
def test_the_page_in_a_browser(team, tmp_path):
    with chromium(tmp_path) as tab, Server() as keyless:
        tab.open(f"{team.url}/ui")
        tab.wait_for("needs a key")
        tab.enter("wrong-é")
        tab.wait_for("does not accept")
        tab.enter("key-operator")
        tab.wait_for("tickets-21")
        assert "and 2 smaller ones" in tab.text()
        drawn = "[...document.querySelectorAll('.plot')].every(each => each.querySelector('path'))"
        until(lambda: tab.evaluate(drawn))
        backgrounds = set()
        for width, scheme in (1200, "light"), (340, "dark"):
            tab.emulate(width, scheme)
            fits = "[document.documentElement, tenants].every(e => e.scrollWidth <= e.clientWidth)"
            assert tab.evaluate(fits)
            backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2

        tab.evaluate("forget.click()")
        assert "tickets" not in tab.evaluate("document.querySelector('main').textContent")
        tab.enter("key-search")
        tab.wait_for("Tenant search")
        assert ("x" * 128 in tab.text(), "support" in tab.text()) == (True, False)

        # No name may hold markup today, so one is put into a reply on its way to the page.
        status = json.dumps(status_of(team, "search")).replace("search", MARKUP)
        status = status.replace("x" * 128, MARKUP)
        tab.evaluate(f"fetch = async () => Response.json({status})")
        tab.wait_for(MARKUP)
        assert (tab.text().count(MARKUP), tab.evaluate("document.images.length")) == (3, 0)

        tab.open(f"{keyless.url}/ui/")
        tab.wait_for("No attention calls")
        assert "needs a key" not in tab.text()
        keyless.process.terminate()
        tab.wait_for("does not answer")

        assert not tab.seen("Runtime.exceptionThrown")
        logged = [each["entry"] for each in tab.seen("Log.entryAdded")]
        assert not [entry for entry in logged if entry["source"] == "security"]
        asked = {each["request"]["url"] for each in tab.seen("Network.requestWillBeSent")}
        assert all(url.startswith((team.url, keyless.url, "data:")) for url in asked)
