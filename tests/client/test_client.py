"""The Python client against the real server."""

import asyncio
import copy
import dataclasses
import http.server
import pickle
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import torch
from loopback import until
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa
from wire import endless, exact, normal, rel_l2

import attnd
import attnd.capture
from bench.launch import ROOT, Server


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str
)
def test_torch_tensors_of_any_stride_come_back_alike(client, dtype):
    tensors = {
        name: t.transpose(1, 2)[..., ::2] for name, t in normal(2, 9, 9, 3, 3, 16, dtype).items()
    }
    result = client.attention(**tensors, return_lse=True, verify="full")
    assert (result.output.dtype, result.lse.shape) == (dtype, (2, 3, 9))
    assert result.metrics.accuracy.rel_l2 == pytest.approx(
        rel_l2(result.output, exact(tensors)), rel=1e-4
    )
    assert result.metrics.accuracy.rel_l2 < max(torch.finfo(dtype).eps, 2e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_numpy_arrays_come_back_alike(client, dtype):
    q = np.arange(12).reshape(4, 3).astype(dtype).T[::-1]
    result = client.attention(q, q, q, kv_lens=[1], scale=np.float32(0.5))
    assert result.output.dtype == dtype
    assert (result.output == q[0]).all()
    assert client.attention(q, q, q, out_dtype=np.float32).output.dtype == np.float32


@pytest.mark.parametrize("keys", [1, 512, 513])
def test_tensors_around_the_size_that_is_copied_arrive_whole(client, keys):
    """A negated view's memory holds the other sign."""
    v = torch.arange(16.0 * (keys + 1)).view(-1, 16)[1:]
    last = torch.arange(keys) == keys - 1
    for given, wanted in (v, v[-1:]), (v._neg_view(), -v[-1:]):
        assert torch.equal(client.attention(0 * v[:1], v, given, mask=last).output, wanted)


def test_a_result_is_a_dataclass_before_its_metrics_are_read(anywhere):
    result = anywhere.attention(*np.ones((3, 1, 1)))
    changed = pickle.loads(pickle.dumps(dataclasses.replace(result, output=None)))
    assert (changed.output, changed.metrics) == (None, result.metrics)


def test_an_expanded_mask_is_sent_small():
    tensors, mask = normal(4, 8, 8, 300, 300, 1), torch.arange(300) < 200
    with Server("--max-body=200K") as server:
        got = attnd.Client(server.url).attention(**tensors, mask=mask.expand(4, 8, 300, 300))
    assert rel_l2(got.output, exact(tensors, attn_mask=mask[None])) < 2e-6


def test_errors_carry_the_servers_message(client):
    q = np.ones((2, 4), np.float32)
    with pytest.raises(attnd.InvalidRequest, match="k has head size 3, but q has 4") as caught:
        client.attention(q, q[:, :3], q)
    assert (caught.value.status, caught.value.field) == (400, "k")
    with pytest.raises(attnd.InvalidRequest, match="unknown option 'is_causal'"):
        client.attention(q, q, q, is_causal=True)
    with pytest.raises(TypeError, match="complex64"):
        client.attention(q, q, q.astype(np.complex64))
    with pytest.raises(ValueError, match="ambiguous"):
        client.attention(q, q, q, mask=[1.0, 0.0])
    with pytest.raises(attnd.NotFound):
        client.cache("a b\r\n").info()


def test_the_cache_routes(client):
    tensors = normal(1, 4, 2, 1, 9, 8)
    with client.create_cache("py", layers=1, kv_heads=2, head_dim=8, dtype=torch.float32) as cache:
        cache.write(tensors["k"], tensors["v"], position=0)
        cache.fork(0, 1, length=4)
        cache.import_sequence(2, cache.export_sequence(0))
        cache.delete_sequence(0)
        assert rel_l2(cache.attention(tensors["q"], seq_ids=[2]).output, exact(tensors)) < 2e-6
        assert cache.info().lengths == {1: [4], 2: [9]}
        assert {"id": 1, "lengths": [4]} in cache.info().sequences
        assert cache.info() in client.caches()
        with pytest.raises(attnd.Conflict):
            cache.fork(1, 2)
    assert "py" not in [each.name for each in client.caches()]


def test_threads_share_a_client(client):
    def call(value):
        return client.attention(*np.full((3, 1, 1), value, np.float32)).output.item()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(call, range(200))) == list(range(200))


def test_a_timeout_leaves_the_client_usable(server):
    with attnd.Client(server.url, timeout=0.5) as client:
        with pytest.raises(TimeoutError):
            client.attention(**endless())
        assert client.info()["threads"] > 0


def test_it_reconnects_to_a_restarted_server():
    with Server() as server:
        client = attnd.Client(f"127.0.0.1:{server.port}")
        assert client.healthy()
    with Server(f"--port={server.port}"):
        assert client.healthy()
    assert not client.healthy()
    with pytest.raises(ConnectionError, match=f"cannot reach attnd .* {server.port}"):
        client.info()


def test_it_sends_its_key_retries_a_503_and_keeps_the_connection():
    statuses, seen = [503, 503, 200, 200, 503, 503, 503], []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            seen.append((self.headers["Authorization"], self.client_address))
            self.send_response_only(statuses[len(seen) - 1])
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        client = attnd.Client(f"127.0.0.1:{mock.server_port}", api_key="secret\n", retries=2)
        assert client.info() == client.info() == {}
        with pytest.raises(attnd.Unavailable):
            client.info()
        mock.shutdown()
    assert [key for key, _ in seen] == ["Bearer secret"] * len(statuses)
    assert seen[2] == seen[3]


@pytest.mark.parametrize(
    ("q", "kv", "mask", "options"),
    [
        ((5, 8), (7, 8), (5, 7), {}),
        ((3, 5, 8), (3, 7, 8), None, {"is_causal": True}),
        ((2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 1, 7), {"enable_gqa": True, "scale": 0.3}),
        ((2, 4, 5, 8), (1, 1, 7, 8), None, {}),
        ((1, 5, 8), (2, 3, 7, 8), None, {}),
        ((2, 3, 4, 5, 8), (3, 4, 7, 8), (2, 1, 1, 5, 7), {}),
        ((2, 4, 0, 8), (2, 4, 7, 8), None, {}),
    ],
)
def test_sdpa_is_a_drop_in(client, q, kv, mask, options):
    torch.manual_seed(0)
    tensors = torch.randn(q), torch.randn(kv), torch.randn(*kv[:-1], 6)
    for attn_mask in [torch.randn(mask), torch.randn(mask) > 0] if mask else [None]:
        got = client.scaled_dot_product_attention(*tensors, attn_mask, **options)
        torch.testing.assert_close(got, sdpa(*tensors, attn_mask, **options))


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_sdpa_and_capture_know_pytorchs_causal_biases(client, bias):
    tensors = *normal(1, 2, 2, 4, 16, 8).values(), bias(4, 16)
    with attnd.capture.record() as calls:
        expected = sdpa(*tensors)
    torch.testing.assert_close(client.scaled_dot_product_attention(*tensors), expected)
    torch.testing.assert_close(client.attention(**calls[0].arguments()).output, expected)


def test_sdpa_follows_autocast(client):
    q, k, v = normal(1, 2, 2, 4, 16, 8).values()
    with torch.autocast("cpu"):
        got = client.scaled_dot_product_attention(q, k, v.bfloat16())
        assert got.dtype == sdpa(q, k, v.bfloat16()).dtype
    assert got.equal(client.scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_lists_of_whole_numbers_are_floats(client):
    output = client.attention([[1, 0]], [[1, 0], [0, 1]], [[1, 2], [3, 4]]).output
    assert output[0] == pytest.approx([1.6604769, 2.6604769])


def test_sdpa_refuses_what_it_cannot_do(client):
    q, k, v = normal(1, 4, 2, 3, 3, 8).values()
    with pytest.raises(ValueError, match="enable_gqa"):
        client.scaled_dot_product_attention(q, k, v)
    with pytest.raises(NotImplementedError, match="dropout"):
        client.scaled_dot_product_attention(k, k, v, dropout_p=0.1)
    with pytest.raises(NotImplementedError, match="no_grad"):
        client.scaled_dot_product_attention(k, k, v.requires_grad_())


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone])
def test_merged_parts_equal_the_whole(client, layout, convert):
    tensors = normal(2, 4, 2, 5, 30, 8).values()
    q, k, v = (convert(t.transpose(1, 2) if layout == "blhd" else t) for t in tensors)
    shared = {"layout": layout, "return_lse": True, "q_lens": [5, 3]}
    parts = [client.attention(q, k, v, mask=np.arange(30) // 20 == i, **shared) for i in range(3)]
    output, lse = attnd.merge_states(parts, layout)
    whole = client.attention(q, k, v, **shared)
    torch.testing.assert_close((output, lse), (whole.output, whole.lse))


def test_empty_parts_merge_to_empty():
    empty = np.zeros((1, 1), np.float16), np.full((1, 1, 1), -np.inf, np.float32)
    output, lse = attnd.merge_states([empty, empty])
    assert (output.item(), output.dtype, lse.item()) == (0, np.float16, -np.inf)


@pytest.mark.native
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_the_example_outside_the_checkout(server, tmp_path, source):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    shutil.copytree(ROOT / "client", tmp_path / "repository/client")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./repository/client")
        target = next(tmp_path.glob("attnd-*.whl"))
    else:
        git = ["git", "-C", "repository", "-c", "user.name=test", "-c", "user.email=test@invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "client"]):
            run(*git, *command)
        target = f"git+file://{tmp_path}/repository#subdirectory=client"
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", target)
    assert next(tmp_path.glob("venv/lib/*/site-packages/attnd/py.typed"))
    with Server() as second:
        example = ROOT / "examples/split_context.py"
        assert "match" in run("venv/bin/python", example, server.url, second.url)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_client_and_cache_can_be_copied(client, duplicate):
    with client.create_cache("copied", layers=1, kv_heads=1, head_dim=2, dtype="f32") as cache:
        twin_client, twin_cache = duplicate((client, cache))
        twin_client.close()
        assert twin_cache.info() == cache.info() == twin_client.cache("copied").info()


@contextmanager
def answering(reply):
    """A server that sends these bytes once a request has begun, and then closes."""

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as threads:
        threads.submit(serve)
        yield attnd.Client(f"127.0.0.1:{listener.getsockname()[1]}")


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        b'3\r\n{"a\r\n4;x\r\n":1}\r\n0\r\n\r\n',
        b'HTTP/1.0 200 OK\r\n\r\n{"a":1}',
        b'HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n{"a":1}',
    ],
)
def test_a_proxys_framing_is_read(reply):
    with answering(reply) as client:
        assert client.info() == {"a": 1}


@pytest.mark.parametrize("status", [401, 413])
def test_a_gateways_early_refusal_is_heard(status):
    reply = f"HTTP/1.1 {status} No\r\nContent-Length: 2\r\n\r\nno".encode()
    with answering(reply) as client, pytest.raises(attnd.AttndError) as caught:
        client.attention(*np.zeros((3, 1 << 15, 64), np.float32))
    assert caught.value.status == status


def test_capture_sees_what_autocast_gave_the_kernel():
    q, k, v = normal(1, 2, 2, 4, 16, 8).values()
    with torch.autocast("cpu"), attnd.capture.record() as calls:
        sdpa(q, k, v, torch.randn(4, 16))
    call = calls[0]
    assert call.q.equal(q.bfloat16())
    assert call.output.equal(sdpa(call.q, call.k, call.v, call.mask))


def test_unusual_sdpa_arguments_are_right_or_refused(client):
    q, k, _ = normal(1, 12, 2, 4, 16, 8).values()
    v = torch.randn(1, 3, 16, 8)
    got = client.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    torch.testing.assert_close(got, sdpa(q, k, v, enable_gqa=True))
    with pytest.raises(ValueError, match="CausalBias has 8 rows for k"):
        client.scaled_dot_product_attention(k[:, :, :4], k, k, causal_lower_right(4, 8))
    nested = torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(2, 8)], layout=torch.jagged)
    with pytest.raises(ValueError, match="nested"):
        client.scaled_dot_product_attention(nested, nested, nested)
    with pytest.raises(attnd.InvalidRequest, match="unknown tensor 'attn_mask'"):
        client.attention(k, k, k, attn_mask=torch.ones(16, 16))


def test_a_page_costs_no_second_diagnosis(tmp_path):
    with Server() as server:
        tensors = normal(1, 1, 1, 4, 4, 8)
        client = attnd.Client(server.url)
        assert not client.diagnose(**tensors, candidate=tensors["q"], html=tmp_path / "page").passed
        assert "<html" in (tmp_path / "page").read_text()
        assert 'route="/v1/diagnose",status="200",code="ok"} 1\n' in client.metrics()


def test_the_async_client_runs_calls_together_and_cancels_them(server):
    async def use():
        async with attnd.AsyncClient(server.url) as client:
            long = asyncio.create_task(client.attention(**endless()))
            values = [np.full((3, 1, 1), value, np.float32) for value in range(40)]
            results = await asyncio.gather(*(client.attention(*each) for each in values))
            assert [result.output.item() for result in results] == list(range(40))
            geometry = {"layers": 1, "kv_heads": 1, "head_dim": 1, "dtype": "f32"}
            async with await client.create_cache("async", **geometry) as cache:
                await cache.write(*values[7][:2], position=0)
                assert (await cache.info()).lengths == {0: [1]}
            with pytest.raises(attnd.NotFound):
                await cache.info()
            ones = torch.ones(2, 2, requires_grad=True)
            with torch.no_grad():
                assert (await client.scaled_dot_product_attention(ones, ones, ones)).equal(ones)
            assert not long.done()
            long.cancel()

    asyncio.run(use())
    until(lambda: server.gauge("queue_depth") == 0)


@pytest.mark.parametrize(
    "pair", [(attnd.Client, attnd.AsyncClient), (attnd.Cache, attnd.AsyncCache)]
)
def test_the_async_classes_have_every_method(pair):
    blocking, awaited = ({name for name in vars(kind) if name[0] != "_"} for kind in pair)
    assert blocking == awaited
