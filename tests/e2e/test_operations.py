"""Admission, lifecycle, access and observability."""

import http.client
import json
import re
import signal
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
import torch
from loopback import until
from wire import TINY, attend, endless, normal, pack, post_head, raw, send

import attnd
from bench.launch import BINARY, Server


def hog(server):
    """Starts a request that takes minutes. Closing the socket ends it."""
    body = pack(endless())
    connection = raw(server, post_head(len(body)) + body)
    until(lambda: server.gauge("queue_depth") == 1)
    return connection


def test_a_small_request_cannot_ask_for_hours(server):
    tensors = {name: torch.zeros(1 << 22, 1, dtype=torch.float16) for name in "qkv"}
    assert "--max-gflop" in attend(server, tensors).error(413)["message"]
    assert "--max-gflop" in attend(server, endless(), verify="full").error(413)["message"]


def test_a_full_queue_refuses_while_probes_answer_and_a_leaver_frees_it():
    with Server("--max-queue=1") as server:
        with hog(server):
            reply = send(server, "POST", "/v1/attention", TINY)
            assert (reply.error(503)["code"], reply.headers["Retry-After"]) == ("busy", "1")
            assert (
                send(server, "GET", "/healthz").status
                == send(server, "GET", "/readyz").status
                == 200
            )
        until(lambda: server.gauge("queue_depth") == 0)
        assert send(server, "POST", "/v1/attention", TINY).status == 200


def test_a_client_that_retries_at_once_is_not_refused_again_within_its_retry_after():
    with Server("--max-queue=1") as server, hog(server), closing(server.connect()) as connection:
        start = time.monotonic()
        for _ in range(2):
            connection.request("POST", "/v1/attention", json.dumps(TINY))
            reply = connection.getresponse()
            assert (reply.status, json.load(reply)["error"]["code"]) == (503, "busy")
        assert time.monotonic() - start > int(reply.headers["Retry-After"])


@pytest.mark.parametrize(("batch", "keys"), [(1, 512), (48, 4096)])
def test_a_decode_step_overtakes_a_prefill(batch, keys):
    with Server("--threads=1") as server, hog(server):
        assert attend(server, normal(batch, 64, 2, 1, keys, 32, torch.bfloat16)).status == 200
        assert server.gauge("queue_depth") == 1


def test_work_that_shows_only_in_the_run_is_counted():
    with Server("--max-gflop=2") as server:
        tensors = normal(1, 1, 1, 2048, 2048, 16)
        assert attend(server, tensors).status == 200
        spoiled = tensors | {"k": torch.full_like(tensors["k"], torch.nan)}
        rerun = {"max_rel_l2": 1e-12, "out_dtype": "f64"}
        # Only the last quarter of these queries see any key.
        aside = normal(1, 1, 1, 40000, 10000, 16)
        window = {"align": "bottom_right", "window_left": 5000, "window_right": 0}
        for reply in (
            attend(server, spoiled),
            attend(server, tensors, **rerun),
            attend(server, aside, **window),
        ):
            assert "--max-gflop" in reply.error(413)["message"]


@pytest.mark.parametrize("work", ["count", "print"])
def test_the_deadline_covers_counting_blocks_and_printing_numbers(server, work):
    """Either would take many seconds, and then succeed."""
    if work == "count":
        tensors = normal(1, 4, 1, 30000, 30000, 1) | {
            "mask": torch.zeros(4, 1, 1, dtype=torch.bool)
        }
        reply = attend(server, tensors, block_size=1, timeout_ms=300, verify="none")
    else:
        tensors = normal(1, 1, 1, 16000, 1, 1) | {"v": torch.rand(1, 1, 1, 1024)}
        reply = attend(server, tensors, headers={"Accept": "application/json"}, timeout_ms=300)
    reply.error(504)


def test_a_log_that_nobody_reads_stops_no_request():
    path = "/" + "x" * 200
    process = subprocess.Popen([BINARY, "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with process, ExitStack() as stack:
        stack.callback(process.terminate)
        address = re.search(r"http://(\S+)", process.stdout.readline().decode())[1]
        connection = stack.enter_context(closing(http.client.HTTPConnection(address, timeout=60)))
        for _ in range(5000):
            connection.request("GET", path)
            assert connection.getresponse().read()
        dropped = re.search(
            r"\nattnd_log_lines_dropped_total (\d+)", attnd.Client(address).metrics()
        )
        assert int(dropped[1]) > 0
        process.terminate()
        assert process.wait(60) == 0


def test_a_refusal_in_mid_upload_is_sent_at_once():
    head = b"POST /v1/attention HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with Server("--max-body=64K") as server, raw(server, head) as connection:
        connection.sendall((b"8000\r\n" + b" " * 0x8000 + b"\r\n") * 40)  # and it never ends
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert (reply.status, json.load(reply)["error"]["code"]) == (413, "too_large")


def test_a_unix_socket_serves_and_is_taken_over_only_when_stale(tmp_path):
    path = tmp_path / "attnd.sock"
    with Server(f"--socket={path}") as server:
        assert attnd.Client(f"unix://{path}").attention(**TINY).output.shape == (1, 2)
        with pytest.raises(RuntimeError, match="in use"):
            Server(f"--socket={path}")
        server.process.kill()
        server.process.wait()
    with Server(f"--socket={path}"):
        assert attnd.Client(f"unix://{path}").healthy()
    assert not path.exists()
    path.write_text("a file")
    with pytest.raises(RuntimeError, match="in use"):
        Server(f"--socket={path}")


def test_the_root_says_what_this_is(server):
    index = send(server, "GET", "/").json
    assert (index["name"], index["routes"][0]) == ("attnd", "POST /v1/attention")


def test_memory_in_flight_is_bounded_and_comes_back():
    with Server("--max-in-flight=16M") as server:
        large = normal(1, 1, 1, 1, 20000, 64)
        with raw(server, post_head(15 << 20)):  # a body that is only promised holds nothing
            assert attend(server, large).status == 200
        with raw(server, post_head(15 << 20) + bytes(9 << 20)):
            until(lambda: server.gauge("in_flight_bytes") >= 9 << 20)
            assert attend(server, large).error(503)["code"] == "busy"
        until(lambda: server.gauge("in_flight_bytes") == 0)
        huge_reply = normal(1, 1, 1, 9000, 1, 1) | {"v": torch.ones(1, 1, 1, 999)}
        for body in (bytes(17 << 20), b"[" + b"[]," * 100000, pack(huge_reply)):
            assert (
                "--max-in-flight"
                in send(server, "POST", "/v1/attention", body).error(413)["message"]
            )


def test_one_of_several_that_cannot_fit_together_is_served():
    body = pack(normal(1, 1, 1, 1, 20000, 64))
    with Server("--max-in-flight=16M") as server, ThreadPoolExecutor(6) as threads:
        for _ in range(20):
            replies = threads.map(lambda _: send(server, "POST", "/v1/attention", body), range(6))
            assert {200} <= {reply.status for reply in replies} <= {200, 503}
            until(lambda: server.gauge("in_flight_bytes") == 0)


@pytest.mark.parametrize("start", [b"POST /v1/attention HTTP/1.1\r\nX: ", post_head(100000)])
def test_a_trickle_is_cut_off(start):
    with (
        Server("--idle-timeout-s=1", "--transfer-timeout-s=1") as server,
        raw(server, start) as connection,
    ):

        def trickle():
            for _ in range(600):
                connection.sendall(b"a")
                time.sleep(0.1)

        with pytest.raises(ConnectionError):
            trickle()


def test_idle_connections_make_way():
    with Server("--max-connections=4") as server, ExitStack() as stack:
        idle = [stack.enter_context(raw(server)) for _ in range(12)]
        assert send(server, "POST", "/v1/attention", TINY).status == 200
        assert idle[0].recv(1) == b""


def test_sigterm_fails_readiness_and_finishes_what_is_in_flight():
    body = json.dumps(TINY).encode().ljust(64)
    with Server() as server, raw(server, post_head(128) + body) as connection:
        until(lambda: server.gauge("in_flight_bytes") > 0)
        server.process.send_signal(signal.SIGTERM)
        until(lambda: not attnd.Client(server.url).ready())
        assert send(server, "GET", "/healthz").status == 200
        assert send(server, "POST", "/v1/attention", TINY).error(503)["code"] == "draining"
        connection.sendall(b" " * 64)
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        assert server.process.wait(60) == 0


def test_sigterm_under_load_loses_no_admitted_request():
    tensors = normal(1, 2, 2, 256, 256, 32)

    def call_until_refused(_):
        answered = 0
        with suppress(OSError):
            while (reply := attend(server, tensors)).status == 200:
                answered += torch.equal(reply.output, expected)
        return answered

    with Server() as server, ThreadPoolExecutor(8) as threads:
        expected = attend(server, tensors).output
        results = threads.map(call_until_refused, range(8))
        until(lambda: server.gauge("tokens_total") > 256 * 30)
        server.process.send_signal(signal.SIGTERM)
        answered = sum(results)
        assert server.process.wait(60) == 0
        entries = [
            json.loads(line) for line in server.log().splitlines() if "/v1/attention" in line
        ]
    admitted = [entry["status"] for entry in entries if entry["status"] != 503]
    assert admitted == [200] * (answered + 1)


def test_the_drain_has_a_deadline():
    with Server("--drain-timeout-s=0") as server, hog(server):
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_the_key_guards_all_but_the_probes(tmp_path):
    (tmp_path / "key").write_text("s3cret\r\n")
    with Server(f"--api-key-file={tmp_path}/key") as server:
        for path in ("/v1/info", "/metrics", "/v1/caches", "/nowhere"):
            assert send(server, "GET", path).error(401)["code"] == "unauthorized"
        for key in ("s3cre", "s3crett", ""):
            reply = send(server, "GET", "/v1/info", headers={"Authorization": f"Bearer {key}"})
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        with raw(server, post_head(1 << 30)) as connection:
            assert connection.recv(4096).startswith(b"HTTP/1.1 401")
        assert attnd.Client(server.url).ready()
        assert "attnd_" in attnd.Client(server.url, api_key="s3cret").metrics()
        assert "s3cre" not in server.log()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--api-key="], "empty"),
        (["--api-key-file=missing"], "No such file"),
        (["--tls-cert=x"], "together"),
        ([f"--tls-cert={__file__}", f"--tls-key={__file__}"], "PEM"),
    ],
)
@pytest.mark.native  # libmicrohttpd 0.9.75 leaks its TLS state when it fails to start
def test_bad_access_settings_give_one_line(flags, says):
    result = subprocess.run(
        [BINARY, "--port=0", *flags], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert says in result.stderr


@pytest.mark.parametrize("name", ["API_KEY", "API_KEY_FILE", "TLS_CERT", "TLS_KEY"])
def test_a_blank_variable_does_not_open_the_door(name):
    env = {f"ATTND_{name}": "", "ATTND_THREADS": ""}
    result = subprocess.run([BINARY, "--port=0"], env=env, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr.decode()) == (2, f"attnd: ATTND_{name} is empty\n")


def test_tls_is_version_1_2_or_later(tmp_path):
    subprocess.run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1",
        shell=True,
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    with Server(f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key") as server:
        context = ssl.create_default_context(cafile=tmp_path / "cert")
        with attnd.Client(server.url, ssl_context=context) as client:
            assert client.attention(**normal(1, 4, 4, 300, 300, 64)).metrics.accuracy.rel_l2 < 2e-6
        for version, works in (("-tls1_1", False), ("-tls1_2", True)):
            command = [
                "openssl",
                "s_client",
                version,
                "-cipher",
                "ALL:@SECLEVEL=0",
                "-connect",
                f"127.0.0.1:{server.port}",
            ]
            assert (
                subprocess.run(command, input=b"", capture_output=True).returncode == 0
            ) == works


def test_metrics_count_what_happened():
    with Server() as server:
        attend(server, normal(1, 2, 2, 8, 8, 4), max_rel_l2=4e-8)
        send(server, "GET", "/v1/caches/%22%0aevil")
        until(
            lambda: (
                server.gauge("tokens_total") == 8 and b"404" in send(server, "GET", "/metrics").body
            )
        )
        assert server.gauge("budget_retries_total") == 1
        assert server.gauge("flops_total") == 2 * (2 * 64 * 16)
        text = send(server, "GET", "/metrics").body.decode()
    assert 'route="/v1/attention",status="200",code="ok"} 1\n' in text
    assert 'attnd_phase_seconds_count{phase="compute"} 1\n' in text
    assert "evil" not in text


def test_each_request_is_one_line_of_json_with_its_id():
    with Server() as server:
        given = send(server, "POST", "/v1/attention", TINY, {"X-Request-Id": "job-7"})
        made = send(server, "GET", "/a%0a%22%ff", headers={"X-Request-Id": 'not "plain"'})
        until(lambda: server.log().count("\n") == 2)
        entries = {entry["id"]: entry for entry in map(json.loads, server.log().splitlines())}
    assert given.headers["X-Request-Id"] == "job-7"
    assert (entries["job-7"]["status"], entries["job-7"]["bytes_out"]) == (200, len(given.body))
    assert entries[made.headers["X-Request-Id"]]["path"] == '/a\n"?'


def test_parsing_counts_against_the_deadline(server):
    """The attention itself is tiny, and four million spaces take longer than this to parse."""
    body = json.dumps(TINY | {"options": {"timeout_ms": 2}}).encode() + b" " * (4 << 20)
    assert "deadline of 2 ms" in send(server, "POST", "/v1/attention", body).error(504)["message"]
