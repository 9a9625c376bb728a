"""XAttention and the sketch under every spelling of a mask."""

import pytest
import torch
from wire import Cache, attend, exact, normal, rel_l2

LENGTH, PADDING = 1024, 300
SPARSE = {"sparse": "xattention", "return_block_mask": True, "block_size": 64}
SPELLINGS = {
    "-inf": (torch.float32, -torch.inf),
    "-1e9": (torch.float32, -1e9),
    "-1e4": (torch.bfloat16, -1e4),
} | {
    f"lowest-{dtype}": (dtype, torch.finfo(dtype).min)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


def spelled(visible, spelling):
    dtype, hiding = SPELLINGS[spelling]
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, hiding)


def lured(side):
    """Queries look at one block of real keys, and would look at the padding even more."""
    tensors = normal(1, 2, 1, LENGTH, LENGTH, 16)
    real = torch.arange(LENGTH) >= PADDING
    real = real if side == "left" else real.flip(0)
    tensors["q"][..., 0] = 5
    tensors["k"][:, :, 384:448, 0] = 6
    tensors["k"][:, :, ~real, 0] = 100
    return tensors, real


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["keys", "causal", "square"])
def test_padding_is_the_same_in_every_spelling(server, spelling, side, form):
    tensors, real = lured(side)
    causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    visible = {"keys": real, "causal": real & causal, "square": real & real[:, None]}[form]
    expected, got = (
        attend(server, tensors | {"mask": mask}, **SPARSE).tensors
        for mask in (visible, spelled(visible, spelling))
    )
    assert rel_l2(got["output"][:, :, real], expected["output"][:, :, real].double()) < 1e-5
    assert expected["block_mask"].float().mean() < 0.3
    dense = exact(tensors, attn_mask=visible.expand(LENGTH, LENGTH))
    seeing = real & (torch.arange(LENGTH) >= 448)
    assert rel_l2(got["output"][:, :, seeing], dense[:, :, seeing]) < 0.05


@pytest.mark.parametrize("filling", [torch.nan, 1e30])
@pytest.mark.parametrize("side", ["left", "right"])
def test_what_hidden_padding_holds_changes_nothing(server, side, filling):
    tensors, real = lured(side)
    tensors["mask"] = real & real[:, None]
    clean = attend(server, tensors, **SPARSE).tensors
    for name in "qkv":
        tensors[name][:, :, ~real] = filling
    filled = attend(server, tensors, **SPARSE).tensors
    assert torch.equal(filled["block_mask"], clean["block_mask"])
    assert torch.equal(filled["output"], clean["output"])


@pytest.mark.parametrize("kind", ["boost", "penalty", "shifted", "distance", "alibi"])
def test_the_estimate_follows_biases(server, kind):
    tensors, positions = lured("left")[0], torch.arange(LENGTH)
    tensors["k"][:, :, :PADDING, 0] = 0
    distance = -0.1 * (positions - positions[:, None]).abs()
    bias = {
        "boost": 20.0 * (positions // 64 == 11),
        "penalty": -30.0 * (positions // 64 == 6),
        "shifted": 20.0 * (positions // 64 == 11) - 50,
        "distance": distance,
        "alibi": distance,
    }[kind]
    tensors["k"][:, :, 704:768, 0] = 8 * (kind == "penalty")
    tensors["k"][:, :, 384:448, 0] *= 2 if kind == "penalty" else 1
    sent = {"alibi_slopes": torch.full((2,), 0.1)} if kind == "alibi" else {"mask": bias}
    reply = attend(server, tensors | sent, sparse_threshold=0.99, **SPARSE)
    assert reply.tensors["block_mask"].float().mean() < 0.4
    assert rel_l2(reply.output, exact(tensors, attn_mask=bias.double().expand(LENGTH, -1))) < 0.05


@pytest.mark.parametrize("spelling", [None, "-inf", "-1e9"])
def test_a_query_with_needs_of_its_own_keeps_its_keys(server, spelling):
    tensors = lured("left")[0]
    tensors["k"][:, :, :PADDING, 0] = 0
    visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    loners = [5, 500, 1023]
    visible[loners] = (torch.arange(LENGTH) >= 700) & (torch.arange(LENGTH) < 790)
    mask = spelled(visible, spelling) if spelling else visible
    output = attend(server, tensors | {"mask": mask}, **SPARSE).output
    assert rel_l2(output[:, :, loners], exact(tensors, attn_mask=visible)[:, :, loners]) < 1e-5


def test_a_sink_behind_padding_is_kept(server):
    tensors, real = lured("left")
    tensors["k"][:, :, PADDING, 0] = 12
    reply = attend(server, tensors | {"mask": real}, **SPARSE)
    assert rel_l2(reply.output, exact(tensors, attn_mask=real[None])) < 0.02


@pytest.mark.parametrize("spelling", [None, *SPELLINGS])
@pytest.mark.parametrize("padding", [slice(0, 256), slice(0, 300), slice(1792, None)], ids=str)
def test_the_sketch_sees_through_padding(server, spelling, padding):
    tensors, visible = normal(1, 2, 1, 1, 2048, 64), torch.ones(2048, dtype=torch.bool)
    visible[padding] = False
    tensors["q"][..., 0] = 8
    tensors["k"][:, :, 400::250, 0] = 9
    sink = int(visible.nonzero()[0])
    tensors["k"][:, :, sink, 0], tensors["v"][:, :, sink] = 11, 0
    tensors["k"][:, :, padding, 0] = 100
    fields = {"layers": 1, "kv_heads": 1, "head_dim": 64, "sketch": True}
    mask = spelled(visible, spelling) if spelling else visible
    reply = Cache(server, "padded-sketch", **fields).attend(
        tensors | {"mask": mask}, position=0, sparse="sketch"
    )
    assert reply.metrics["sparsity"]["keys_computed"] < 0.4 * 2 * 2048
    assert rel_l2(reply.output, exact(tensors, attn_mask=visible[None])) < 0.03
