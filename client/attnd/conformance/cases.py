"""One input of the suite. A case is a few sizes and a seed, so that it can be shrunk."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnd.conformance.inputs import Array, Inputs, rounded

FEATURES = (
    *("causal", "align", "window_left", "window_right", "scale", "softcap", "layout"),
    *("mask", "block_mask", "block_size", "q_lens", "kv_lens", "sinks", "alibi_slopes"),
    *("cu_seqlens_q", "cu_seqlens_k", "block_table", "return_lse"),
)
POSITIONAL = {"causal", "window_left", "window_right", "alibi_slopes"}
TRAITS = ("logits", "values", "extreme", "empty", "poisoned")  # what makes a case's numbers hard
_UNPADDED = {"cu_seqlens_q", "cu_seqlens_k", "block_table"}
# Logits so far apart that one key takes all the weight, so that no rounding of them matters.
_FAR = {"huge": 2.0**17, "sunken": -(2.0**17), "lowest": -(2.0**103)}


@dataclass(frozen=True)
class Case:
    group: str
    seed: int = 0
    dtype: str = "f32"
    batch: int = 2
    kv_heads: int = 2
    group_size: int = 1
    queries: int = 33
    keys: int = 33
    width: int = 64
    value_width: int = 0  # 0: as wide as the keys
    page: int = 16
    variant: int = 0  # picks the options' values, and the mask's dtype and shape
    logits: str = "moderate"  # or large, high, low, rising, falling, peaked, or one of _FAR
    values: str = "moderate"  # or offset, opposed, large, huge, small or uneven
    extreme: bool = False  # the options are at the ends of their ranges
    empty: bool = False  # some rows see no key
    poisoned: bool = False  # padding holds NaN
    primed: bool = False  # other calls come first
    features: frozenset[str] = frozenset()
    required: frozenset[str] = frozenset()  # the features that the kernel cannot do without

    def __str__(self) -> str:
        heads = f"{self.kv_heads * self.group_size}/{self.kv_heads}"
        queries = "1 query" if self.queries == 1 else f"{self.queries} queries"
        keys = "1 key" if self.keys == 1 else f"{self.keys} keys"
        words = [f"{self.dtype}, batch {self.batch}, heads {heads}", queries, keys]
        words += [f"head size {self.width}"]
        words += [f"value size {self.value_width}"] * bool(self.value_width)
        words += [f"pages of {self.page}"] * ("block_table" in self.features)
        return ", ".join([*words, *self.traits, *sorted(self.features)])

    @property
    def traits(self) -> list[str]:
        present = {
            f"{self.logits} logits": self.logits != "moderate",
            f"{self.values} values": self.values != "moderate",
            "extreme options": self.extreme,
            "empty rows": self.empty,
            "NaN in padding": self.poisoned,
            "after other calls": self.primed,
        }
        return [words for words, holds in present.items() if holds]

    @property
    def is_hard(self) -> bool:
        return bool(replace(self, primed=False).traits) or self.keys > 2500

    @property
    def strains_range(self) -> bool:
        return self.logits in ("high", "low", "falling", *_FAR) or self.values in ("large", "huge")

    def is_valid(self) -> bool:
        has = self.features.__contains__
        return (
            (has("kv_lens") or not has("block_table"))
            and not (has("cu_seqlens_k") and self.features & {"kv_lens", "block_table"})
            and not (has("cu_seqlens_q") and has("q_lens"))
            and not (self.features & {"mask", "block_mask"} and self.features & _UNPADDED)
            and (has("block_mask") or not has("block_size"))
            and (
                self._is_aligned
                or (self.queries == self.keys and self._ragged_queries == self._ragged_keys)
            )
        )

    @property
    def _is_aligned(self) -> bool:
        return "align" in self.features or not self.features & POSITIONAL

    @property
    def _ragged_queries(self) -> bool:
        return bool(self.features & {"q_lens", "cu_seqlens_q"})

    @property
    def _ragged_keys(self) -> bool:
        return bool(self.features & {"kv_lens", "cu_seqlens_k"})

    def _lengths(self) -> tuple[Array, Array]:
        """The first of several sequences is not the longest."""
        shares = np.array([0.8, 1.0, *(0.6 / n for n in range(1, self.batch))][: self.batch])
        shares = np.ones(1) if self.batch == 1 and self.variant % 2 else shares
        own = np.roll(shares, 1) if self._is_aligned and self.variant % 3 == 2 else shares
        q_lens, kv_lens = (
            np.maximum(np.rint(most * (part if ragged else np.ones(self.batch))), 1)
            for most, part, ragged in (
                (self.queries, own, self._ragged_queries),
                (self.keys, shares, self._ragged_keys),
            )
        )
        if self.empty and self.batch > 1 and self._is_aligned:
            kv_lens[-1] *= not self._ragged_keys
            q_lens[0] *= not (self._ragged_queries and self.batch > 2)
        if "align" in self.features and not self.empty:
            q_lens = np.minimum(q_lens, kv_lens) if self._ragged_queries else q_lens
            kv_lens = np.maximum(q_lens, kv_lens).clip(max=self.keys)
        return q_lens.astype(np.int32), kv_lens.astype(np.int32)

    def earlier(self, seed: int = 1) -> list[Inputs]:
        """Calls that would leave most behind: one with more keys, and one with no padding."""
        if not self.primed:
            return []
        plain = replace(self, seed=self.seed + seed, empty=False, poisoned=False)
        keys = self.keys + 1024
        longer = replace(plain, keys=keys, queries=self.queries if self._is_aligned else keys)
        calls = [plain.inputs(), longer.inputs()]
        for i, call in enumerate(calls):
            if "kv_lens" in call.options and self._is_aligned:
                full = np.full_like(call.kv_lens, (self.keys, keys)[i])
                calls[i] = replace(call.but(kv_lens=full), kv_lens=full)
        return calls

    def inputs(self) -> Inputs:
        rng = np.random.default_rng(self.seed)
        q, k, v = (rounded(x, self.dtype) for x in self._tensors(rng))
        q_lens, kv_lens = self._lengths()
        for b in range(self.batch * self.poisoned):
            q[b, :, q_lens[b] :] = k[b, :, kv_lens[b] :] = v[b, :, kv_lens[b] :] = np.nan
        heads, pages = q.shape[1], k.shape[2] // self.page
        block = (16, 128, 24)[self.variant % 3] if "block_size" in self.features else 64
        blocks = rng.random((*q.shape[:2], -(-self.queries // block), -(-self.keys // block))) < 0.6
        blocks[..., 0] = True
        sinks = np.linspace(-100, 100, heads + 1)[1:] if self.extreme else np.linspace(4, 1, heads)
        options: dict[str, Any] = {
            "causal": True,
            "align": "top_left" if self.variant % 4 == 3 else "bottom_right",
            "window_left": self._pick([self.keys // 3, 15, 64, 127, 1], [0, 1 << 20]),
            "window_right": self._pick([5, 0, 17], [0, 1 << 20]),
            "scale": self._pick([1.7, 0.6], [8, 2**-10, -1]) * self.width**-0.5,
            "softcap": self._pick([5.0, 3.0], [100.0, 0.25]),
            "layout": "blhd",
            "mask": self._mask(rng) if "mask" in self.features else None,
            "block_mask": blocks,
            "block_size": block,
            "q_lens": q_lens,
            "kv_lens": kv_lens,
            "sinks": sinks.astype(np.float32),
            "alibi_slopes": 2 ** -np.linspace(0 if self.extreme else 3, 7, heads, dtype=np.float32),
            "cu_seqlens_q": np.cumsum([0, *q_lens], dtype=np.int32),
            "cu_seqlens_k": np.cumsum([0, *kv_lens], dtype=np.int32),
            "block_table": rng.permutation(self.batch * pages).astype(np.int32).reshape(len(q), -1),
            "return_lse": True,
        }
        given = {name: value for name, value in options.items() if name in self.features}
        inputs = Inputs(q, k, v, q_lens, kv_lens, given, self.dtype)
        if self.poisoned and {"block_table", "window_left"} <= self.features:
            # An engine frees the pages behind a window, and another sequence may then write them.
            for b, first in enumerate(inputs.allowed.any((1, 2)).argmax(-1)):
                k[b, :, : first - first % self.page] = np.nan
        return inputs

    def _pick(self, usual: list[Any], extreme: list[Any]) -> Any:
        choices = extreme if self.extreme else usual
        return choices[self.variant % len(choices)]

    def _tensors(self, rng: np.random.Generator) -> list[Array]:
        paged = "block_table" in self.features  # then each sequence has a page to spare
        unit = self.page * (1 if self.variant % 2 else max(128 // self.page, 2))
        keys = -(-(self.keys + self.page) // unit) * unit if paged else self.keys
        q, k, v = (
            rng.standard_normal((self.batch, *shape), np.float32)
            for shape in (
                (self.kv_heads * self.group_size, self.queries, self.width),
                (self.kv_heads, keys, self.width),
                (self.kv_heads, keys, self.value_width or self.width),
            )
        )
        root = self.width**0.25
        if self.logits == "large" or "softcap" in self.features:
            q *= 24 if self.logits == "large" else 3
        offsets = {  # a term of each key's logit
            "high": 200.0,
            "low": -200.0,
            "rising": np.linspace(-20, 20, keys),  # so that the maximum moves in every tile
            "falling": np.linspace(120, -120, keys),
            "peaked": 8.0 * (np.arange(keys) == 0),
        }
        if self.logits in offsets:
            q[..., 0], k[..., 0] = 8 * root, offsets[self.logits] / 8 * root
        if self.logits == "peaked":  # as a real first token's is, or it would drown the others
            v[:, :, 0] /= 8
        if self.logits in _FAR:
            size = _FAR[self.logits] if self.dtype != "f16" else max(_FAR[self.logits], -(2.0**26))
            half = 2.0 ** (np.log2(abs(size) * root**2) // 2)
            rank = rng.permutation(keys)  # as two digits, which every dtype holds exactly
            q[...] = 0
            q[..., :2] = np.sign(size) * half * np.array([1, 1 / 32])
            k[..., 0], k[..., 1] = half * (1 + rank // 32 / 32), half * (rank % 32 / 32)
        if self.values == "uneven":  # each sequence and head has a size of its own
            for x in q, k, v:
                x *= 2 ** rng.uniform(-1.5, 1, (*x.shape[:2], 1, 1)).astype(np.float32)
        if self.values == "huge" and self.dtype != "f16":
            v *= 2**20
        if self.values == "opposed":  # the halves of a row cancel, so their rounding shows
            v += np.where(np.arange(keys) < self.keys // 2, 8, -8)[:, None]
        if self.values == "large":  # their mean fits f16, but their sum does not
            v = v * 2**11 + 2**14
        return [q, k, {"offset": v + 4, "small": v / 2**8}.get(self.values, v)]

    def _mask(self, rng: np.random.Generator) -> Array:
        whole = (self.batch, self.kv_heads * self.group_size, self.queries, self.keys)
        shared = [(), (1,), (0,), (1, 2), (0, 1)][self.variant // 2 % 5]
        shape = [1 if axis in shared else size for axis, size in enumerate(whole)]
        seen = rng.random(shape) < 0.7
        seen[-1, -1, :, : self.keys // 2] = False  # as left padding hides whole first tiles
        seen[..., -1] = True
        seen[-1, :, ::3] &= not self.empty
        if self.variant % 2 and not self.extreme:
            return seen
        lowest = {"f16": -65504.0, "bf16": -(2.0**127) * (2 - 2**-7)}.get(self.dtype, -3.4028234e38)
        finite = self.extreme and self.variant % 2
        bias = rng.standard_normal(shape) + (100 if self.extreme and not finite else 0)
        return rounded(np.where(seen, bias, lowest if finite else -np.inf), self.dtype)
