"""The suite's cases: the edges of tiles, and the ends of each feature's range."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator
from dataclasses import replace

from attnd.conformance.cases import POSITIONAL, Case

GROUPS = (
    *("edges", "shapes", "features", "ragged", "pages", "mixed"),
    *("empty", "poison", "repeats", "long", "logits"),
)
# Shapes that a kernel may refuse outright.
SHAPES = {
    "group_size": [2, 3, 4, 7, 8, 16],
    "value_width": [32, 160, 320],
    "width": [16, 32, 40, 72, 80, 96, 128, 192, 256, 576],
    "page": [1, 16, 32, 48, 128, 192, 256],
}
_EDGES = [n + step for n in (16, 32, 64, 128, 256, 512) for step in (-1, 0, 1)]
# Queries, keys, group size and head size, as in prefill, decoding and drafts.
_SERVING = [
    *((140, 140, 2, 64), (1, 520, 8, 128), (4, 258, 4, 64), (70, 330, 3, 128)),
    *((1, 2100, 4, 64), (16, 512, 2, 256), (128, 512, 1, 64), (2, 200, 6, 80)),
]
_CAUSAL = {"causal", "align"}
_PAGED = {"block_table", "kv_lens"}
_EXTREMES = "scale", "softcap", "sinks", "alibi_slopes", "window_left"

Sketches = Iterator[tuple[Case, set[str]]]  # each case, and the features that it would like


def _sizes() -> Sketches:
    for i, keys in enumerate([1, 2, *_EDGES, 1025, 1100, 2049]):
        yield Case("edges", queries=[1, 7, 65][i % 3], keys=keys), set()
        if keys < 600:
            yield Case("edges", batch=1, queries=keys, keys=keys), {"causal"}
    for width in SHAPES["width"]:
        yield Case("shapes", width=width, queries=70, keys=70), set()
        # Decoding and the merge of splits are often kernels of their own.
        yield Case("shapes", batch=1, group_size=2, width=width, queries=1, keys=150), _PAGED
        yield Case("shapes", batch=1, width=width, queries=12, keys=1100), set()
    for i, size in enumerate(SHAPES["group_size"]):
        yield Case("shapes", batch=3, group_size=size, queries=[70, 1, 5][i % 3], keys=70), set()
    for size, queries, keys in (2, 70, 70), (4, 3, 300), (8, 1, 1100):
        yield Case("shapes", group_size=size, queries=queries, keys=keys), _CAUSAL
    for width in SHAPES["value_width"]:
        yield Case("shapes", value_width=width, keys=70), set()
    yield Case("shapes", batch=1, kv_heads=1, group_size=4, keys=70), set()
    yield Case("shapes", batch=1, kv_heads=40, queries=2, keys=50), set()
    yield Case("shapes", batch=67, kv_heads=1, queries=1, keys=50), {"kv_lens"}
    lone = Case("long", batch=1, kv_heads=1, queries=2)
    yield replace(lone, queries=1100, keys=1100), {"causal"}
    yield replace(lone, queries=4200, keys=50), set()
    yield replace(lone, keys=16400, values="offset"), set()
    yield replace(lone, keys=4200), _CAUSAL | {"alibi_slopes"}
    yield replace(lone, queries=4, keys=4200), _CAUSAL | {"window_left", "sinks"}
    yield replace(lone, queries=1, keys=70000), _CAUSAL | _PAGED
    for variant in 0, 1:
        yield replace(lone, queries=230, keys=320, variant=variant), {"mask"}


def _features(claimed: list[str]) -> Sketches:
    for name in claimed:
        wanted = {name, "block_mask"} if name == "block_size" else {name}
        sizes = [(150, 150), (33, 33), (1, 300), (40, 200), (4, 1100)]
        for variant, (queries, keys) in enumerate(sizes * (1 + (name == "mask"))):
            case = Case("features", queries=queries, keys=keys, variant=variant)
            more = {"align"} if name in POSITIONAL and queries != keys else set()
            yield case, wanted | more
            if name != "causal" and keys > 33:
                yield replace(case, variant=variant + 1), wanted | _CAUSAL
        case = Case("features", queries=20, keys=100)
        yield replace(case, batch=3, kv_heads=3, group_size=2), wanted | {"align"}
        yield replace(case, batch=1, kv_heads=1, queries=300, keys=300), wanted | {"align"}
        if name not in ("causal", "align", "layout", "return_lse"):
            for variant in 0, 1:
                yield (
                    replace(case, queries=40, keys=270, extreme=True, variant=variant),
                    wanted | {"align"},
                )


def _batches(claimed: set[str]) -> Sketches:
    padded, packed = {"kv_lens", "q_lens"}, {"cu_seqlens_q", "cu_seqlens_k"}
    for lengths in {"kv_lens"}, {"q_lens"}, padded, packed, _PAGED, {"cu_seqlens_q", *_PAGED}:
        if not lengths <= claimed:
            continue
        for i, (queries, keys) in enumerate([(1, 520), (130, 130), (20, 256)]):
            for j, more in enumerate([set(), _CAUSAL, _CAUSAL | {"window_left"}]):
                case = Case("ragged", batch=4, queries=queries, keys=keys, variant=i + j)
                yield case, lengths | more
            if lengths != packed:
                yield Case("poison", queries=queries, keys=keys, poisoned=True), lengths
        for more in {"layout"}, {"alibi_slopes", "sinks", "softcap", "align"}:
            yield (
                Case("ragged", batch=3, kv_heads=3, group_size=2, queries=9, keys=70),
                lengths | more,
            )
        yield Case("empty", batch=3, empty=True), lengths
        yield Case("empty", batch=3, empty=True), lengths | {"sinks", "return_lse"}
        yield Case("repeats", batch=3, queries=1, keys=600, primed=True), lengths
    for wanted in {"mask"}, {"mask", "sinks"}, _CAUSAL:
        for variant in range(2 * (wanted <= claimed)):
            yield Case("empty", queries=90, keys=70, empty=True, variant=variant), wanted
    yield Case("empty", keys=70, empty=True, extreme=True, variant=1), {"mask"}
    for page in SHAPES["page"] * ("block_table" in claimed):
        for keys in 4 * page - 1, 4 * page, 4 * page + 1, 300:
            yield Case("pages", queries=1, keys=keys, page=page), _PAGED
    for queries in (1, 20) * (_PAGED | {"window_left", "align"} <= claimed):
        yield (
            Case("poison", queries=queries, keys=520, poisoned=True),
            _PAGED | _CAUSAL | {"window_left"},
        )
    for queries, keys in (1, 300), (50, 50):
        yield Case("repeats", queries=queries, keys=keys, primed=True), set()


def _numbers() -> Sketches:
    for logits in "rising", "large", "peaked", "high", "low", "falling", "huge", "sunken", "lowest":
        case = Case("logits", batch=1, logits=logits)
        yield replace(case, queries=200, keys=200), {"causal"}
        yield replace(case, queries=2, keys=700), set()
        yield replace(case, queries=9, keys=130), {"softcap"}
        yield replace(case, queries=9, keys=130), {"sinks", "kv_lens"}
        yield replace(case, queries=70, keys=300, variant=1), {"mask", "window_left", "align"}
    for wanted in set(), {"scale"}:  # a scale that is no power of two is rounded
        yield Case("logits", batch=1, keys=256, width=128, logits="large"), wanted
    yield Case("logits", batch=3, values="uneven"), set()
    yield Case("features", extreme=True, variant=2), {"scale"}
    for values in "large", "huge", "small":
        yield Case("logits", batch=1, queries=4, keys=600, values=values), set()


def _paths(claimed: set[str]) -> Sketches:
    """Decoding, pages and packing often have their own kernels, so each meets the hard inputs."""
    step = Case("logits", group_size=2, queries=1, keys=600)
    packed = replace(step, queries=20, keys=70), {"cu_seqlens_q", "cu_seqlens_k"}
    for case, wanted in (step, set()), (step, _PAGED), packed:
        if not wanted <= claimed:
            continue
        for logits in "rising", "large", "high", "low", "huge", "sunken":
            yield replace(case, logits=logits), wanted
        for values in "large", "opposed":
            yield replace(case, values=values), wanted
        for name in sorted(claimed & {*_EXTREMES}):
            yield replace(case, group="features"), wanted | {name, "align"}
            yield replace(case, group="features", extreme=True), wanted | {name, "align"}
    for size, width in (8, 256), (16, 128), (4, 80):
        wide = replace(step, group="long", batch=1, kv_heads=1, group_size=size, width=width)
        yield replace(wide, keys=4200), _PAGED


def _mixed(rng: random.Random, claimed: list[str]) -> Sketches:
    for variant, (queries, keys, size, width) in enumerate(_SERVING):
        case = Case("mixed", queries=queries, keys=keys, group_size=size, width=width)
        yield replace(case, variant=variant, batch=2 if queries < 64 else 1), {*claimed}
    for variant in range(40 * bool(claimed)):
        keys = rng.choice(_EDGES) + rng.choice([0, 0, 37])
        case = Case("mixed", batch=rng.randint(1, 3), group_size=rng.choice([1, 2]), keys=keys)
        queries = rng.choice([1, 3, 40, keys if keys < 200 else 70])
        wanted = {name for name in claimed if rng.random() < (0.4, 0.8)[variant % 2]}
        yield replace(case, queries=queries, variant=rng.randrange(60)), wanted


def _fitted(case: Case, rng: random.Random) -> Case:
    """Without features that clash, and square if its positions would be ambiguous."""
    optional = sorted(case.features - case.required)
    rng.shuffle(optional)
    square = replace(case, queries=case.keys) if case.keys < 600 else case
    if square.is_valid() and not case.is_valid():
        return square
    if case.is_valid():
        return case
    case = replace(case, features=case.required)
    for name in 2 * optional:  # one may need another that comes later
        more = replace(case, features=case.features | {name})
        case = more if more.is_valid() or not case.is_valid() else case
    return case


def essentials(suite: list[Case]) -> list[Case]:
    """The first case of each group, of each feature and of each trait."""
    firsts: dict[str, Case] = {}
    for case in suite:
        for trait in (case.group, *case.traits, *case.features):
            if case.keys > 2 and (case.queries > 2 or trait not in POSITIONAL):
                firsts.setdefault(trait, case)
    return [*dict.fromkeys(firsts.values())]


def cases(
    claimed: Collection[str], dtypes: list[str], seed: int, required: Collection[str] = ()
) -> list[Case]:
    """Groups take turns, so that a slow kernel meets each before its time is up."""
    rng, claimed, always = random.Random(seed), sorted(claimed), frozenset(required)
    groups: dict[str, list[Case]] = {group: [] for group in GROUPS}
    sketches = (
        *_sizes(),
        *_features(claimed),
        *_batches({*claimed}),
        *_numbers(),
        *_paths({*claimed}),
    )
    distinct = dict.fromkeys(
        _fitted(replace(case, features=always | (wanted & {*claimed}), required=always), rng)
        for case, wanted in (*sketches, *_mixed(rng, claimed))
    )
    for case in distinct:
        for dtype in dtypes if case.is_valid() else []:
            groups[case.group].append(replace(case, dtype=dtype, seed=rng.getrandbits(22)))
    places = {case: i / len(own) for own in groups.values() for i, case in enumerate(own)}
    return sorted(places, key=places.__getitem__)
