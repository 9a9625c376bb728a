"""Encodings, options and errors, through the real binary."""

import base64
import gzip
import io
import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from wire import TINY, attend, exact, normal, pack, rel_l2, send

ROUTE = "/v1/attention"


def test_json_gives_output_and_metrics(server):
    reply = send(server, "POST", ROUTE, TINY).json
    assert reply["output"] == {
        "dtype": "f32",
        "shape": [1, 2],
        "data": pytest.approx([1.6604769, 2.6604769]),
    }
    metrics = reply["metrics"]
    assert set(metrics["time_ms"]) >= {"parse", "queue", "compute", "verify"}
    assert metrics["accuracy"]["rows_checked"] == metrics["accuracy"]["rows_total"] == 1
    assert (metrics["precision"], metrics["softmax"]) == ("f32", "accurate")


def test_a_windows_file_reads_like_a_clean_one(server):
    text = "\ufeff" + json.dumps(TINY, indent=2).replace("\n", "\r\n") + "\r\n"
    clean = send(server, "POST", ROUTE, TINY).json["output"]
    assert send(server, "POST", ROUTE, text.encode()).json["output"] == clean
    assert "UTF-8" in send(server, "POST", ROUTE, text.encode("utf-16-le")).error(400)["message"]


def test_numpy_float64_goes_in_and_comes_out(server, tmp_path):
    arrays = {name: np.random.default_rng(i).normal(size=(5, 3)) for i, name in enumerate("qkv")}
    body = safetensors.numpy.save(arrays, {"options": '{"precision": "f64"}', "note": "ignored"})
    reply = send(server, "POST", ROUTE, body)
    (tmp_path / "reply").write_bytes(reply.body)
    with safetensors.safe_open(tmp_path / "reply", "np") as file:
        assert json.loads(file.metadata()["metrics"]) == reply.metrics
        output = file.get_tensor("output")
    weights = np.exp(arrays["q"] @ arrays["k"].T / np.sqrt(3))
    np.testing.assert_allclose(output, weights @ arrays["v"] / weights.sum(1, keepdims=True), 1e-13)


def test_every_encoding_carries_the_same_bits(server):
    tensors = normal(2, 4, 2, 9, 11, 5)
    expected = attend(server, tensors).output.numpy()
    as_json = {"Accept": "application/json"}
    data = attend(server, tensors, headers=as_json).json["output"]["data"]
    assert np.array(data, np.float32).tobytes() == expected.tobytes()
    text = attend(server, tensors, headers=as_json, encoding="base64").json["output"]["base64"]
    assert base64.b64decode(text) == expected.tobytes()
    nested = {name: tensor.tolist() for name, tensor in tensors.items()}
    accept = {"Accept": "application/json;q=0.5, application/x-safetensors"}
    assert (
        send(server, "POST", ROUTE, nested, accept).output.numpy().tobytes() == expected.tobytes()
    )


def test_a_chunked_body_works(server):
    tensors = normal(1, 2, 2, 300, 300, 64)
    body = pack(tensors)
    pieces = [body[:3], *(body[i : i + 9999] for i in range(3, len(body), 9999))]
    assert rel_l2(send(server, "POST", ROUTE, iter(pieces)).output, exact(tensors)) < 2e-6


def test_the_query_string_wins(server):
    tensors = normal(1, 1, 1, 4, 4, 2)
    body = pack(tensors, {"options": '{"causal": false, "verify": "none"}'})
    reply = send(server, "POST", f"{ROUTE}?causal=True&", body)
    assert rel_l2(reply.output, exact(tensors, is_causal=True)) < 2e-6
    assert "accuracy" not in reply.metrics


def test_nonfinite_numbers_are_strings_both_ways(server):
    body = {**TINY, "q": [["NaN", 0], [1, 0]], "mask": [[0, 0], ["-Infinity", "-Infinity"]]}
    reply = send(server, "POST", f"{ROUTE}?return_lse=true", body).json
    assert reply["output"]["data"] == ["NaN", "NaN", 0, 0]
    assert reply["lse"] == {"dtype": "f32", "shape": [1, 1, 2], "data": ["NaN", "-Infinity"]}
    assert reply["metrics"]["accuracy"]["nonfinite"] == 2
    assert reply["metrics"]["accuracy"]["pcc"] is None


def test_throughput_counts_visible_pairs(server):
    metrics = attend(server, normal(2, 4, 2, 256, 256, 32), causal=True).metrics
    seconds = metrics["time_ms"]["compute"] / 1e3
    assert metrics["throughput"] == pytest.approx(
        {
            "tokens_per_s": 512 / seconds,
            "gflops": 8 * (256 * 257 / 2) * 128 / seconds / 1e9,
            "kv_gb_per_s": 4 * 256 * 64 * 4 / seconds / 1e9,
        },
        rel=5e-3,
    )
    assert metrics["sparsity"]["blocks_total"] == metrics["sparsity"]["blocks_computed"] == 80


@pytest.mark.parametrize(
    ("query", "field", "says"),
    [
        ("dropout_p=0.1", "dropout_p", "window_left"),
        ("scale=big", "scale", "'big'"),
        ("scale=1&scale=2", "scale", "twice"),
        ("causal=true", "align", "bottom_right"),
        ("causal%00x=false", "causal%00x", "unknown option"),
        ("%ff%0d%0a=1", "?\r\n", "unknown option"),
    ],
)
def test_a_bad_query_is_named(server, query, field, says):
    error = send(server, "POST", f"{ROUTE}?{query}", TINY).error(400)
    assert error["field"] == field
    assert says in error["message"]


def test_bad_bodies_leave_the_connection_usable(server):
    good = pack(normal(1, 1, 1, 2, 2, 2))
    no_heads = pack({**normal(1, 1, 1, 2, 2, 2), "k": torch.zeros(1, 0, 2, 2)})
    connection = server.connect()
    for body in (b"", b"\0" * 64, b"[" * 100000, good[:-1], good[:20], good + b"x", no_heads, good):
        connection.request("POST", ROUTE, body)
        response = connection.getresponse()
        response.read()
        assert (response.status, response.will_close) == (200 if body is good else 400, False)
    connection.close()


@pytest.mark.parametrize("metadata", [{"causal": "true"}, {"is_causal": "True"}, {"scale": "2"}])
def test_an_option_among_the_other_metadata_is_refused_unless_it_is_also_given(server, metadata):
    body = safetensors.torch.save(
        normal(1, 1, 1, 3, 3, 4), metadata | {"format": "pt", "layer": "7"}
    )
    assert "query string" in send(server, "POST", "/v1/attention", body).error(400)["message"]
    assert send(server, "POST", "/v1/attention?causal&scale=2", body).status == 200


@pytest.mark.parametrize(
    ("write", "says"),
    [
        (lambda file: np.save(file, np.ones(3)), ".npy"),
        (lambda file: np.savez(file, q=np.ones(3)), ".npz"),
        (lambda file: torch.save({"q": torch.ones(3)}, file), ".pt"),
        (lambda file: file.write(gzip.compress(b"{}", mtime=0)), "gzip"),
        (lambda file: file.write(b"--boundary\r\nContent-Disposition: form-data\r\n"), "multipart"),
    ],
)
def test_another_format_is_named(server, write, says):
    write(file := io.BytesIO())
    message = send(server, "POST", "/v1/attention", file.getvalue()).error(400)["message"]
    assert says in message
    assert "safetensors file, or JSON" in message
