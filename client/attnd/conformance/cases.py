"""The suite's inputs. A case is a few sizes and a seed, so that it can be shrunk."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEATURES = (
    *("causal", "align", "window_left", "window_right", "scale", "softcap", "layout"),
    *("mask", "block_mask", "block_size", "q_lens", "kv_lens", "sinks", "alibi_slopes"),
    *("cu_seqlens_q", "cu_seqlens_k", "block_table", "return_lse"),
)
GROUPS = ("edges", "shapes", "logits", "features", "ragged", "empty", "poison", "pages", "mixed")
_POSITIONAL = {"causal", "window_left", "window_right", "alibi_slopes"}
_LENGTHS = {"kv_lens", "q_lens", "cu_seqlens_q", "cu_seqlens_k", "block_table"}
_EDGES = [n + step for n in (16, 32, 64, 128, 256, 512) for step in (-1, 0, 1)]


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
    logits: str = "moderate"  # or large, high, low or rising
    empty: bool = False  # some rows see no key
    poisoned: bool = False  # padding holds NaN
    features: frozenset[str] = frozenset()

    def __str__(self) -> str:
        heads = f"{self.kv_heads * self.group_size}/{self.kv_heads}"
        words = [f"{self.dtype}, batch {self.batch}, heads {heads}", f"{self.queries} queries"]
        words += [f"{self.keys} keys", f"head size {self.width}"]
        words += [f"{self.logits} logits"] * (self.logits != "moderate")
        words += ["empty rows"] * self.empty + ["NaN in padding"] * self.poisoned
        return ", ".join([*words, *sorted(self.features)])

    def smaller(self) -> Iterator[Case]:
        """Its neighbours, the boldest first."""
        for name in sorted(self.features):
            yield replace(self, features=self.features - {name})
        for name, plain in ("logits", "moderate"), ("empty", False), ("poisoned", False):
            if getattr(self, name) != plain:
                yield replace(self, **{name: plain})  # type: ignore[arg-type]
        for names in ("batch", "kv_heads", "group_size", "queries keys", "queries", "keys"):
            sizes = {name: getattr(self, name) for name in names.split()}
            for cut in dict.fromkeys(min(sizes.values()) >> shift for shift in range(1, 10)):
                if cut:
                    yield replace(self, **{name: size - cut for name, size in sizes.items()})

    def is_valid(self) -> bool:
        has = self.features.__contains__
        return (
            (has("kv_lens") or not has("block_table"))
            and not (has("cu_seqlens_k") and self.features & {"kv_lens", "block_table"})
            and not (has("cu_seqlens_q") and has("q_lens"))
            and not (
                self.features & {"mask", "block_mask"}
                and self.features & _LENGTHS - {"kv_lens", "q_lens"}
            )
            and (has("block_mask") or not has("block_size"))
            and (
                has("align")
                or not self.features & _POSITIONAL
                or (self.queries == self.keys and self._ragged_queries == self._ragged_keys)
            )
        )

    @property
    def _ragged_queries(self) -> bool:
        return bool(self.features & {"q_lens", "cu_seqlens_q"})

    @property
    def _ragged_keys(self) -> bool:
        return bool(self.features & {"kv_lens", "cu_seqlens_k"})

    def lengths(self) -> tuple[list[int], list[int]]:
        """The first sequence is not the longest."""
        shares = [0.8, 1.0, *(0.6 / n for n in range(1, self.batch))][: self.batch]
        q_lens, kv_lens = (
            [max(round(most * share), 1) if ragged else most for share in shares]
            for most, ragged in (
                (self.queries, self._ragged_queries),
                (self.keys, self._ragged_keys),
            )
        )
        if self.empty and self._ragged_keys and self.batch > 1 and self.is_aligned:
            kv_lens[-1] = 0
        if "align" in self.features and not self.empty:
            q_lens = [*map(min, q_lens, kv_lens)] if self._ragged_queries else q_lens
            kv_lens = [min(max(pair), self.keys) for pair in zip(q_lens, kv_lens, strict=True)]
        return q_lens, kv_lens

    @property
    def is_aligned(self) -> bool:
        return "align" in self.features or not self.features & _POSITIONAL

    def arguments(self, values: NDArray[Any] | None = None) -> dict[str, Any]:
        """NumPy arrays and options. `values`, as [keys, width], replaces v in every head."""
        rng = np.random.default_rng(self.seed)
        q, k, v = self._tensors(rng)
        if values is not None:
            v[...] = values
        q_lens, kv_lens = self.lengths()
        for b in range(self.batch * self.poisoned):
            q[b, :, q_lens[b] :] = k[b, :, kv_lens[b] :] = v[b, :, kv_lens[b] :] = np.nan
        given = {name: value for name, value in self._options(rng).items() if name in self.features}
        if "block_table" in self.features:
            k, v, given["block_table"] = self._paged(rng, k, v)
        tensors = {}
        for name, tensor, offsets, lengths in (
            ("q", q, "cu_seqlens_q", q_lens),
            *((name, t, "cu_seqlens_k", kv_lens) for name, t in (("k", k), ("v", v))),
        ):
            if offsets in self.features:
                given[offsets] = np.cumsum([0, *lengths], dtype=np.int32)
                tensor = np.concatenate([tensor[b, :, :n] for b, n in enumerate(lengths)], 1)
            swapped = offsets in self.features or "layout" in self.features
            tensors[name] = np.ascontiguousarray(tensor.swapaxes(-3, -2) if swapped else tensor)
        return tensors | given

    def _tensors(self, rng: np.random.Generator) -> list[NDArray[Any]]:
        heads = self.kv_heads * self.group_size
        q, k, v = (
            rng.standard_normal((self.batch, *shape), np.float32)
            for shape in (
                (heads, self.queries, self.width),
                (self.kv_heads, self.keys, self.width),
                (self.kv_heads, self.keys, self.value_width or self.width),
            )
        )
        root = self.width**0.25
        if self.logits == "large" or "softcap" in self.features:
            q *= 24 if self.logits == "large" else 4
        if self.logits in ("high", "low"):  # all near 200, or near -200
            q[..., 0], k[..., 0] = 14 * root, (14 if self.logits == "high" else -14) * root
        if self.logits == "rising":  # so that the maximum moves in every tile
            q[..., 0], k[..., 0] = 4 * root, np.linspace(-5, 5, self.keys) * root
        return [q, k, v]

    def _options(self, rng: np.random.Generator) -> dict[str, Any]:
        heads, (q_lens, kv_lens) = self.kv_heads * self.group_size, self.lengths()
        block = 16 if "block_size" in self.features else 64
        blocks = (
            rng.random((self.batch, heads, -(-self.queries // block), -(-self.keys // block))) < 0.6
        )
        mask: NDArray[Any] = rng.random((self.batch, heads, self.queries, self.keys)) < 0.7
        mask[:, -1, :, : self.keys // 2] = False  # as left padding hides whole first tiles
        mask[..., -1] = blocks[..., 0] = True
        mask[:, :, ::3] &= not self.empty
        if self.seed % 2:
            mask = np.where(mask, rng.standard_normal(mask.shape, np.float32), -np.inf)
        return {
            "causal": True,
            "align": "bottom_right" if self.seed % 4 else "top_left",
            "window_left": [self.keys // 3, 15, 64, 0][self.seed % 4],
            "window_right": [5, 0, 17][self.seed % 3],
            "scale": 1.7 * self.width**-0.5,
            "softcap": 5.0,
            "layout": "blhd",
            "mask": mask,
            "block_mask": blocks,
            "block_size": block,
            "q_lens": np.array(q_lens, np.int32),
            "kv_lens": np.array(kv_lens, np.int32),
            "sinks": np.linspace(1, 4, heads, dtype=np.float32),
            "alibi_slopes": 2 ** -np.linspace(2, 7, heads, dtype=np.float32),
            "return_lse": True,
        }

    def _paged(self, rng: np.random.Generator, *tensors: NDArray[Any]) -> list[NDArray[Any]]:
        count = -(-self.keys // self.page)
        table = rng.permutation(self.batch * count).astype(np.int32)
        pools = []
        for tensor in tensors:
            padding = [(0, 0), (0, 0), (0, count * self.page - self.keys), (0, 0)]
            whole = np.pad(tensor, padding, constant_values=np.nan if self.poisoned else 1)
            pages = whole.reshape(self.batch, self.kv_heads, count, self.page, -1).swapaxes(1, 2)
            pools.append(pages.reshape(len(table), *pages.shape[2:])[np.argsort(table)])
        return [*pools, table.reshape(self.batch, count)]


def _sketches(rng: random.Random, claimed: Collection[str]) -> Iterator[tuple[Case, set[str]]]:
    """Each case, and the features that it would like."""
    for i, keys in enumerate([1, 2, *_EDGES, 1025, 2049]):
        yield Case("edges", queries=[1, 7, 65][i % 3], keys=keys), set()
        if keys < 600:
            yield Case("edges", batch=1, queries=keys, keys=keys), {"causal"}
    for width in 32, 40, 80, 96, 128, 256:
        yield Case("shapes", width=width, queries=70, keys=70), set()
    for group_size, queries in (2, 70), (3, 1), (4, 1), (8, 5):
        yield Case("shapes", batch=3, group_size=group_size, queries=queries, keys=70), set()
    yield Case("shapes", value_width=32), set()
    for logits in "large", "high", "low", "rising":
        yield Case("logits", logits=logits, queries=200, keys=200), {"causal"}
        yield Case("logits", logits=logits, queries=1, keys=700), set()
        yield Case("logits", logits=logits, queries=9, keys=130), {"softcap", "sinks"}
    for name in claimed:
        wanted = {name, "block_mask"} if name == "block_size" else {name}
        for queries, keys in (150, 150), (33, 33), (1, 300), (40, 200):
            more = {"align"} if name in _POSITIONAL and queries != keys else set()
            yield Case("features", queries=queries, keys=keys), wanted | more
            if name != "causal" and keys > 33:
                yield Case("features", queries=queries, keys=keys), wanted | {"causal", "align"}
    padded, packed = {"kv_lens", "q_lens"}, {"cu_seqlens_q", "cu_seqlens_k"}
    for lengths in {"kv_lens"}, padded, packed, {"cu_seqlens_q", "kv_lens", "block_table"}:
        if not lengths <= {*claimed}:
            continue
        for queries, keys in (1, 520), (130, 130), (20, 260):
            for more in set(), {"causal", "align"}, {"causal", "align", "window_left"}:
                yield Case("ragged", batch=4, queries=queries, keys=keys), lengths | more
            if lengths != packed:
                yield Case("poison", queries=queries, keys=keys, poisoned=True), lengths
        yield Case("empty", batch=3, empty=True), lengths
    for wanted in {"mask"}, {"mask", "sinks"}, {"causal", "align"}:
        for _ in range(2 * (wanted <= {*claimed})):
            yield Case("empty", queries=90, keys=70, empty=True), wanted
    for page in (1, 16, 32, 128) * ("block_table" in claimed):
        for keys in 4 * page - 1, 4 * page, 4 * page + 1, 300:
            yield Case("pages", queries=1, keys=keys, page=page), {"block_table", "kv_lens"}
    for _ in range(40 * bool(claimed)):
        keys = rng.choice(_EDGES[:15]) + rng.choice([0, 0, 37])
        case = Case("mixed", batch=rng.randint(1, 3), group_size=rng.choice([1, 2]), keys=keys)
        wanted = {name for name in claimed if rng.random() < 0.5}
        yield replace(case, queries=rng.choice([1, 3, keys, keys])), wanted


def essentials(suite: list[Case]) -> list[Case]:
    """The first case of each group, of each feature and of each kind of logits."""
    firsts: dict[str, Case] = {}
    for case in suite:
        for trait in (case.group, f"{case.logits} logits", *case.features):
            if case.keys > 2 and (case.queries > 2 or trait not in _POSITIONAL):
                firsts.setdefault(trait, case)
    return [*dict.fromkeys(firsts.values())]


def cases(claimed: Collection[str], dtypes: list[str], seed: int) -> list[Case]:
    """Groups take turns, so that a slow kernel meets each before its time is up."""
    rng, claimed = random.Random(seed), sorted(claimed)
    groups: dict[str, list[Case]] = {group: [] for group in GROUPS}
    for sketch, wanted in _sketches(rng, claimed):
        case, own = replace(sketch, features=frozenset(wanted & {*claimed})), groups[sketch.group]
        for dtype in dtypes if case.is_valid() else []:
            own.append(replace(case, dtype=dtype, seed=4 * rng.getrandbits(20) + len(own) % 4))
    places = {case: i / len(own) for own in groups.values() for i, case in enumerate(own)}
    return sorted(places, key=places.__getitem__)
