"""attnd against PyTorch's scaled_dot_product_attention."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from wire import attend, exact, normal, rel_l2, send

from bench import models
from bench.launch import Server


@pytest.fixture(scope="module", params=["auto", "openblas"])
def backend(request):
    with Server("--backend", request.param) as running:
        yield running


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "float", "scale"])
@pytest.mark.parametrize("shape", [(2, 6, 2, 150, 211, 80), (3, 8, 2, 1, 700, 64)], ids=str)
def test_matches_sdpa(backend, dtype, kind, shape):
    tensors = normal(*shape, dtype)
    noise = torch.randn(shape[0], 1, shape[3], shape[4], generator=torch.Generator().manual_seed(1))
    mask = {"bool": noise > -0.5, "float": noise.to(dtype)}.get(kind)
    scale = {"scale": 0.05} if kind == "scale" else {}
    causal = kind == "causal"
    got = attend(
        backend, {**tensors, "mask": mask}, causal=causal, align="top_left", **scale
    ).output
    wide_mask = mask.double() if kind == "float" else mask
    expected = exact(tensors, attn_mask=wide_mask, is_causal=causal, **scale)
    assert got.dtype == dtype
    limit = 2e-6 if dtype == torch.float32 else 2 * rel_l2(expected.to(dtype), expected)
    assert rel_l2(got, expected) <= limit


def test_blhd_is_the_same_attention(backend):
    tensors = normal(2, 4, 2, 70, 70, 32)
    swapped = {name: tensor.transpose(1, 2) for name, tensor in tensors.items()}
    got = attend(backend, swapped, layout="blhd", causal=True).output
    assert torch.equal(got.transpose(1, 2), attend(backend, tensors, causal=True).output)


@pytest.mark.native
def test_a_real_layer_through_curl(server, tmp_path):
    layer = models.capture(models.GPT2, 1024)[7]
    save_file({"q": layer.q, "k": layer.k, "v": layer.v}, tmp_path / "qkv.safetensors")
    url = f"{server.url}/v1/attention?causal=true&verify=full"
    curl = ["curl", "-sSf", "--data-binary", "@qkv.safetensors", "-o", "reply", url]
    header = subprocess.check_output([*curl, "-D-"], cwd=tmp_path, text=True)
    metrics = json.loads(header.split("Attnd-Metrics: ")[1].splitlines()[0])
    output = load_file(tmp_path / "reply")["output"]
    torch.testing.assert_close(output, layer.output, rtol=1e-4, atol=1e-4)
    error = rel_l2(output, exact(vars(layer), is_causal=True))
    assert metrics["accuracy"]["rel_l2"] == pytest.approx(error, rel=1e-4)
    assert metrics["rows_redone"] == 0
    assert metrics["backend"] == send(server, "GET", "/v1/info").json["backend"]
