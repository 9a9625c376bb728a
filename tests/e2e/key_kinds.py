"""Keys with the traits of real models', which a few bits hold badly unless they are transformed."""

import torch
from wire import normal

WIDTH, LATENT, ROTARY = 128, 512, 64


def rope(keys, base):
    half = keys.shape[-1] // 2
    angles = torch.arange(keys.shape[-2])[:, None] * base ** (-torch.arange(half) / half)
    first, second = keys[..., :half], keys[..., half:]
    return torch.cat(
        [
            first * angles.cos() - second * angles.sin(),
            first * angles.sin() + second * angles.cos(),
        ],
        -1,
    )


def offsets(q, k, size=200):
    k[..., [5, 40, 99]] += torch.tensor([1, -0.9, 1.1]) * size


def dense_offset(q, k):
    k += 30 * torch.randn(k.shape[-1], generator=torch.Generator().manual_seed(1))


def drifting(q, k):
    k[..., [5, 40, 99]] += torch.linspace(100, 300, k.shape[-2])[:, None]
    q[..., [5, 40, 99]] /= 20


def rotating(q, k, channels=(44, 52, 60)):
    offset = torch.zeros_like(k)
    offset[..., channels] = 200
    q[..., [*channels, *(each + WIDTH // 2 for each in channels)]] /= 50
    k += rope(offset, 1e4)


def outliers(q, k, channels=(3, 17, 18, 50, 77, 120), size=50):
    k[..., channels] *= size
    q[..., channels] /= size


def behind_a_sink(q, k):
    sink = k[..., 0, :].clone()
    offsets(q, k)
    q[..., [5, 40, 99]] /= 50
    k[..., 0, :] = sink


def parts(q, k, latent=1, rotary=1, offset=0):
    sizes = torch.tensor([latent] * LATENT + [rotary] * ROTARY)
    k[..., [7, 300, 520, 570]] += offset
    k *= sizes
    q /= sizes


KINDS = {
    "plain": lambda q, k: None,
    "offsets": offsets,
    "huge-offsets": lambda q, k: offsets(q, k, 3000),
    "dense-offset": dense_offset,
    "drifting": drifting,
    "rotating": rotating,
    "rotating-fast": lambda q, k: rotating(q, k, (2, 11, 25)),
    "outliers": outliers,
    "one-outlier": lambda q, k: outliers(q, k, [9], 300),
    "behind-a-sink": behind_a_sink,
    "latent": parts,
    "latent-large-rotary": lambda q, k: parts(q, k, rotary=24),
    "latent-small-rotary": lambda q, k: parts(q, k, latent=40),
    "latent-offsets": lambda q, k: parts(q, k, rotary=24, offset=100),
    "latent-outliers": lambda q, k: outliers(q, k, (3, 200, 530), 40),
}


def keys_of(kind, queries, keys, q_heads=4, seed=0, heavy=None):
    """The cache's fields, and q, k and v. The `heavy` keys get most of the first query's weight."""
    latent = kind.startswith("latent")
    tensors = normal(1, q_heads, 1, queries, keys, LATENT + ROTARY if latent else WIDTH, seed=seed)
    if heavy:
        query = tensors["q"][0, 0, 0]
        query[[5, 40, 99, *range(44, 61, 8), *range(108, 125, 8)]] = 0
        tensors["k"][:, :, heavy] += 9 * query / query.norm()
    KINDS[kind](tensors["q"], tensors["k"])
    fields = {"layers": 1, "kv_heads": 1, "head_dim": tensors["k"].shape[-1]}
    if latent:
        tensors["v"] = tensors["k"][..., :LATENT]
        fields |= {"value_from_key": True, "value_dim": LATENT}
    return fields, tensors


def pad_left(tensors, count, filling):
    """Overwrites the first keys, and returns the mask that hides them."""
    noise = torch.randn(tensors["k"][..., :count, :].shape, generator=torch.Generator())
    tensors["k"][..., :count, :] = {
        "zeros": 0 * noise,
        "repeated": 50 * noise[..., :1, :],
        "noise": noise,
        "huge": 1e20 * noise,
        "nan": torch.nan * noise,
    }[filling]
    return torch.arange(tensors["k"].shape[-2]) >= count
