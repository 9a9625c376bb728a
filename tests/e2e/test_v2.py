"""The Open Inference Protocol, through Triton's own client and by hand."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from wire import TINY, attend, endless, exact, normal, rel_l2, send

from bench.launch import Server

INFER = "/v2/models/attention/infer"
LENGTH = "Inference-Header-Content-Length"
DTYPES = {
    "FP32": torch.float32,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "FP64": torch.float64,
}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def inputs(tensors, binary=True):
    """`binary` may also be the names of those that are."""
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary if isinstance(binary, bool) else name in binary
        )
        for name, array in ((name, to_numpy(tensor)) for name, tensor in tensors.items())
    ]


def got(result, name="output"):
    return torch.from_numpy(result.as_numpy(name).astype(np.float64))


def metrics(result):
    return json.loads(result.get_response()["parameters"]["metrics"])


def entry(name, **changes):
    tensor = np.array(TINY[name])
    return {
        "name": name,
        "datatype": "FP32",
        "shape": tensor.shape,
        "data": tensor.tolist(),
    } | changes


def refusal(reply, status):
    assert reply.status == status, reply.body
    assert list(reply.json) == ["error"]
    assert isinstance(reply.json["error"], str)
    return reply.json["error"]


@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize(
    ("datatype", "binary_in"),
    # The client itself refuses to send BF16 as JSON.
    [(name, True) for name in DTYPES] + [("FP32", False), ("FP16", False)],
)
def test_every_form_gives_the_bits_of_the_native_route(
    server, client, datatype, binary_in, binary_out
):
    tensors = normal(2, 4, 2, 33, 33, 7, DTYPES[datatype])
    wanted = [triton.InferRequestedOutput("output", binary_out)]
    result = client.infer(
        "attention", inputs(tensors, binary_in), outputs=wanted, parameters={"causal": True}
    )
    assert result.get_output("output")["datatype"] == datatype
    assert ("data" in result.get_output("output")) != binary_out
    assert torch.equal(got(result), attend(server, tensors, causal=True).output.double())
    assert metrics(result)["accuracy"]["pcc"] > 0.9999


@pytest.mark.parametrize("binary", [True, False, ("mask", "k", "kv_lens")])
def test_masks_lengths_and_parameters(client, binary):
    """The mask comes first and has an odd size, so the binary tensors behind it are unaligned."""
    mask = torch.arange(35) % 3 != 1
    tensors = {
        "mask": mask,
        **normal(1, 2, 2, 20, 35, 16),
        "kv_lens": torch.tensor([30], dtype=torch.int32),
    }
    parameters = {"scale": 0.5, "window_left": -1, "verify": "full", "return_lse": True}
    result = client.infer("attention", inputs(tensors, binary), parameters=parameters)
    expected = exact(tensors, attn_mask=(mask & (torch.arange(35) < 30))[None], scale=0.5)
    assert rel_l2(got(result), expected) < 2e-6
    assert got(result, "lse").shape == (1, 2, 20)
    assert metrics(result)["accuracy"]["rows_checked"] == 40


@pytest.mark.parametrize(
    "names", [["lse"], ["block_mask", "lse", "output"], ["output", "block_mask"]]
)
@pytest.mark.parametrize("in_json", [None, "lse", "output"])
def test_outputs_come_as_they_are_asked_for(server, client, names, in_json):
    tensors = normal(1, 3, 3, 21, 21, 5)
    wanted = [triton.InferRequestedOutput(name, name != in_json) for name in names]
    result = client.infer("attention", inputs(tensors), outputs=wanted)
    expected = attend(server, tensors, return_lse=True, return_block_mask=True).tensors
    assert [each["name"] for each in result.get_response()["outputs"]] == names
    for name in names:
        assert torch.equal(got(result, name), expected[name].double())


@pytest.mark.parametrize("request_id", ["7", 'a "b"\\\né', "\x01" * 9000], ids=len)
def test_the_id_is_echoed(client, request_id):
    result = client.infer("attention", inputs(normal(1, 1, 1, 1, 1, 1)), "1", request_id=request_id)
    response = result.get_response()
    assert (response["id"], response["model_name"], response["model_version"]) == (
        request_id,
        "attention",
        "1",
    )


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("attention", "1")
    assert not client.is_model_ready("attention", "2")
    assert not client.is_model_ready("resnet")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata, config = client.get_model_metadata("attention"), client.get_model_config("attention")
    assert [each["name"] for each in metadata["outputs"]] == ["output", "lse", "block_mask"]
    assert [each["name"] for each in metadata["inputs"]] == [
        each["name"] for each in config["input"]
    ]
    assert [each["name"] for each in config["input"] if not each.get("optional")] == ["q", "k", "v"]
    assert {"name": "sinks", "datatype": "FP32", "shape": [-1]} in metadata["inputs"]


def test_a_lean_model_carries_its_options_in_its_name(server, client):
    name, tensors = (
        "attention-bf16:causal:softmax=fast:out_dtype=f32",
        normal(1, 2, 1, 70, 70, 8, torch.bfloat16),
    )
    metadata = client.get_model_metadata(name)
    declared = [
        (each["name"], each["datatype"]) for each in metadata["inputs"] + metadata["outputs"]
    ]
    assert declared == [("q", "BF16"), ("k", "BF16"), ("v", "BF16"), ("output", "FP32")]
    expected = attend(server, tensors, causal=True, softmax="fast", out_dtype="f32").output
    assert torch.equal(got(client.infer(name, inputs(tensors))), expected.double())
    overridden = client.infer(name, inputs(tensors), parameters={"softmax": "accurate"})
    assert metrics(overridden)["softmax"] == "accurate"


@pytest.mark.parametrize(
    ("model", "arguments", "status", "says"),
    [
        ("resnet", {}, 404, "attention-bf16"),
        ("attention" + ":causal" * 18, {}, 404, "up to 128"),
        ('attention:scale="', {}, 404, "up to 128"),
        ("attention", {"model_version": "2"}, 404, "version 1"),
        ("attention:casual", {}, 404, "unknown option 'casual'"),
        ("attention:block_size=0", {}, 404, "positive"),
        ("attention-fp16", {}, 400, "q is FP32, but this model takes FP16"),
        ("attention", {"parameters": {"softmax": "quick"}}, 400, "accurate, fast"),
        ("attention", {"parameters": {"causal": True}}, 400, "top_left"),
        ("attention", {"sequence_id": 3}, 400, "unknown option 'sequence_id'"),
        ("attention", {"outputs": [triton.InferRequestedOutput("y")]}, 400, "output, lse"),
        ("attention", {"outputs": [triton.InferRequestedOutput("lse")] * 2}, 400, "twice"),
        (
            "attention",
            {"outputs": [triton.InferRequestedOutput("lse", False, 3)]},
            400,
            "classification",
        ),
        ("attention", {"request_compression_algorithm": "gzip"}, 400, "compressed"),
    ],
)
def test_the_client_raises_the_servers_words(client, model, arguments, status, says):
    with pytest.raises(InferenceServerException, match=says) as raised:
        client.infer(model, inputs(normal(1, 1, 1, 2, 3, 4)), **arguments)
    assert raised.value.status() == str(status)


def test_tritons_timeout_is_a_deadline(client):
    with pytest.raises(InferenceServerException) as raised:
        client.infer("attention", inputs(endless()), timeout=20_000)
    assert raised.value.status() == "504"


def binary_v(size):
    return entry("v", data=None, parameters={"binary_data_size": size})


@pytest.mark.parametrize(
    ("last", "data", "says"),
    [
        (binary_v(16), bytes(15), "v needs 16 bytes, but the body has only 15"),
        (binary_v(16), bytes(17), "1 trailing bytes"),
        (binary_v(8), bytes(8), "need 16"),
        (binary_v(-16), bytes(16), "need 16"),
        (binary_v(16) | {"data": [1, 2, 3, 4]}, bytes(16), "either data or"),
        (entry("v", data=None), b"", "either data or"),
        (entry("v", data=[1, 2, 3]), b"", "3 elements"),
        (entry("v", datatype="BYTES"), b"", "BYTES"),
        (entry("v", shape=[-1, 2]), b"", "holds -1"),
        (entry("v") | {"name": "causal"}, b"", 'belongs in "parameters"'),
        (entry("v") | {"name": 3}, b"", "must be a string"),
        (entry("v", parameters={"shared_memory_region": "r"}), b"", "shared_memory_region"),
        (entry("k"), b"", "k twice"),
        (7, b"", "must be an object"),
    ],
)
def test_a_bad_input_is_named(server, last, data, says):
    text = json.dumps({"inputs": [entry("q"), entry("k"), last]}).encode()
    assert says in refusal(send(server, "POST", INFER, text + data, {LENGTH: len(text)}), 400)


@pytest.mark.parametrize("length", [None, "0", "-1", "1e2", "9" * 30, "9999", "50"])
def test_a_wrong_length_header_is_named(server, length):
    body = json.dumps({"inputs": [entry("q"), entry("k"), binary_v(16)]}).encode() + b"\x01" * 16
    assert LENGTH in refusal(
        send(server, "POST", INFER, body, {LENGTH: length} if length else {}), 400
    )


def test_keys_limits_and_routes_refuse_in_the_protocols_form():
    """The client adds its length header to the dictionary that it is given."""
    key, tensors = {"Authorization": "Bearer key"}, normal(1, 1, 1, 64, 64, 64)
    with (
        Server("--api-key=key", "--max-json=4K") as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
    ):
        assert client.is_server_live()
        assert client.is_server_ready()
        refusal(send(server, "GET", "/v2"), 401)
        refusal(send(server, "GET", INFER, headers=key), 405)
        assert INFER in refusal(send(server, "GET", "/v2/repository", headers=key), 404)
        assert "inputs" in refusal(send(server, "POST", INFER, TINY, key), 400)
        assert (
            rel_l2(
                got(client.infer("attention", inputs(tensors), headers=dict(key))), exact(tensors)
            )
            < 2e-6
        )
        with pytest.raises(InferenceServerException, match=r"--max-json.*binary data"):
            client.infer("attention", inputs(tensors, False), headers=key)
