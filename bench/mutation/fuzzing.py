"""Whether a mutant changes a result, by random calls that share no code with the suite's cases."""

from __future__ import annotations

import functools

import numpy as np

from bench.bugs.kernel import Arguments, Array, Kernel, normal, packed, paged
from bench.mutation.mutants import SPLIT

_CALLS = 150
_CHANGED = 0.02  # of the largest output


def _call(rng: np.random.Generator) -> Arguments:
    def pick(*choices: float) -> int:
        return int(rng.choice(choices))

    batch, kv_heads, group = pick(1, 2, 3), pick(1, 2, 3), pick(1, 1, 2)
    queries, keys = pick(1, 2, 19, 19, 75, 290), 16 * pick(1, 3, 5, 5, 9, 20, 40)
    batch, kv_heads = (1, 1) if queries * keys > 20000 else (batch, kv_heads)
    heads = kv_heads * group
    choices = {
        "causal": True,
        "window_left": pick(0, 3, 50, 280),
        "window_right": pick(0, 3, 50, 280),
        "scale": float(rng.uniform(0.05, 1)),
        "softcap": float(pick(1, 30, 100)),
        "sinks": rng.normal(0, pick(2, 50), heads).astype(np.float32),
        "alibi_slopes": rng.uniform(0, 0.5, heads).astype(np.float32),
    }
    options: Arguments = {name: value for name, value in choices.items() if rng.random() < 0.25}
    options["align"] = str(rng.choice(["top_left", "bottom_right"]))
    q_lens, kv_lens = (rng.integers(0, most + 1, batch) for most in (queries, keys))
    sizes: Arguments = {"heads": (heads, kv_heads), "d": pick(8, 24), "dtype": np.float32}
    options |= sizes | {"gain": pick(1, 1, 1, 5, 100, 30000)}
    form = rng.choice(["padded", "padded", "ragged", "paged", "packed"])
    if form == "packed":
        inputs = normal(int(q_lens.sum()), int(kv_lens.sum()), **options)
        return packed(inputs, [*q_lens], [*kv_lens])(rng)
    inputs = normal(queries, keys, batch=batch, **options)
    call = (paged(inputs, [*kv_lens]) if form == "paged" else inputs)(rng)
    call["v"] *= pick(1, 1, 1, 1000)
    if form == "ragged":
        call |= {"q_lens": q_lens, "kv_lens": kv_lens}
        for b, length in enumerate(kv_lens):
            call["k"][b, :, length:] = call["v"][b, :, length:] = np.nan
    if form != "paged" and rng.random() < 0.5:
        shape = (pick(1, batch), pick(1, heads), pick(1, queries), keys)
        seen, bias = rng.random(shape) < 0.6, rng.normal(0, pick(1, 40), shape)
        call["mask"] = seen if rng.random() < 0.5 else np.where(seen, bias, -np.inf).astype("f4")
    if rng.random() < 0.2:
        call |= {name: call[name].swapaxes(1, 2).copy() for name in "qkv"} | {"layout": "blhd"}
    return call


@functools.cache
def _calls() -> list[tuple[Arguments, Array]]:
    rng, right = np.random.default_rng(0), Kernel()
    right.split = SPLIT
    return [(call := _call(rng), right(**call)) for _ in range(_CALLS)]


def changes_a_result(kernel: Kernel) -> bool:
    """Silently: a call that raises does not count."""
    for call, right in _calls():
        try:
            output = kernel(**call)
        except Exception:
            continue
        if output.shape != right.shape:
            continue
        if not (abs(output - right) <= _CHANGED * abs(right).max(initial=0)).all():
            return True
    return False
