"""Decode steps over caches that are far larger than the CPU's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import attnd

BEYOND_CACHE_BYTES = 1 << 30
CHUNK = 8192


class Layer(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def planted(tokens: int, peak: float) -> Layer:
    """An 8B model's layer. One key in 128 gets a logit of about `peak`, and the others about 0."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(1, 8, 4, 128, generator=generator)
    k, v = torch.randn(2, 1, 8, tokens, 128, generator=generator)
    direction = torch.nn.functional.normalize(q.mean(2, keepdim=True), dim=-1)
    q = 0.7 * q + (8 - 0.7 * q @ direction.mT) * direction
    heavy = torch.rand(1, 8, tokens, 1, generator=generator) < 1 / 128
    k += heavy * direction * peak * 128**0.5 / 8
    return Layer(q.reshape(1, 32, 1, 128).bfloat16(), k.bfloat16(), v.bfloat16())


class Steps:
    """Fills a cache with copies of the layers, a gigabyte's worth of bf16."""

    def __init__(
        self,
        client: attnd.Client,
        name: str,
        layers: Sequence[Layer],
        batch: int = 1,
        **fields: Any,
    ) -> None:
        _, heads, tokens, width = layers[0].k.shape
        copies = BEYOND_CACHE_BYTES // (len(layers) * batch * 4 * layers[0].k.numel())
        layers = list(layers) * max(copies, 1)
        self.cache = client.create_cache(
            name, layers=len(layers), kv_heads=heads, head_dim=width, **fields
        )
        self._queries = [layer.q.expand(batch, -1, -1, -1) for layer in layers]
        for number, layer in enumerate(layers):
            for at in range(0, tokens, CHUNK):
                k, v = (x[:, :, at : at + CHUNK].expand(batch, -1, -1, -1) for x in layer[1:])
                self.cache.write(k, v, layer=number, position=at)

    def metrics(self, **options: Any) -> list[attnd.Metrics]:
        return [
            self.cache.attention(q, layer=number, **options).metrics
            for number, q in enumerate(self._queries)
        ]

    def ms(self, **options: Any) -> float:
        """The server's own time for one layer."""
        return statistics.fmean(each.time_ms.compute for each in self.metrics(**options))

    def share_read(self, **options: Any) -> float:
        counts = [each.sparsity for each in self.metrics(**options)]
        return sum(each.keys_computed for each in counts) / sum(each.keys_total for each in counts)
